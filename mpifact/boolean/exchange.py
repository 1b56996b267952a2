"""Redistribute fibers among the processes, so that each process holds an equal fraction of any block.

An update reads only the fibers inside one block. With contiguous ranges of the unfolding, a few processes would hold
all of them.
"""

import numpy as np

from mpifact.common import Array
from mpifact.jit.compiler import compile_kernel
from mpifact.parallel.communicator import Communicator


class FiberExchange:
    """An all-to-all exchange of per-fiber data. `fibers` has the local fiber indices, stably sorted by receiver."""

    def __init__(self, fibers: Array, comm: Communicator) -> None:
        self.fibers = np.empty_like(fibers)
        self._receiver_offsets = np.zeros(comm.size + 1, np.int64)
        self._comm = comm
        _sort_by_receiver(self.fibers, self._receiver_offsets, fibers, comm.index)

    def exchange_rows(self, array: Array, row_counts: Array | None = None) -> Array:
        """Send one row of `array` for each fiber, or `row_counts[i]` rows for fiber i. Return the received rows."""
        offsets = self._receiver_offsets
        if row_counts is not None:
            offsets = np.r_[0, row_counts.cumsum(dtype=np.int64)][offsets]
        return self._comm.exchange_rows(array, np.diff(offsets).tolist())


@compile_kernel
def _sort_by_receiver(sorted_fibers: Array, receiver_offsets: Array, fibers: Array, seed: int) -> None:
    """Assign `fibers` to the processes round-robin, and write them to `sorted_fibers` grouped by process.

    Each round is rotated pseudorandomly. Otherwise a regular tensor would give a process the same rows in every slice.
    """
    process_count = len(receiver_offsets) - 1
    count = 0
    for process in range(process_count):
        for round_index in range((len(fibers) + process_count - 1) // process_count):
            round_start = round_index * process_count
            offset = process + (((round_start + seed) * 0x9E3779B1 & 0xFFFFFFFF) * process_count >> 32)
            fiber = round_start + offset - process_count * (offset >= process_count)
            if fiber < len(fibers):
                sorted_fibers[count] = fibers[fiber]
                count += 1
        receiver_offsets[process + 1] = count
