"""Algorithm 3, Partition: one process's columns of an unfolding, stored as fibers."""

import math
from dataclasses import dataclass

import numpy as np

from mpifact.boolean.exchange import FiberExchange
from mpifact.common import Array, ceil_div
from mpifact.jit.bits import allocate_packed_zeros
from mpifact.jit.compiler import compile_kernel
from mpifact.parallel.communicator import Communicator
from mpifact.storage.partitioning import plan_partitions
from mpifact.storage.store import Chunk, Store, get_sort_order

ENTRIES_PER_ROUND = 2**20  # Read by each process between exchanges. Every exchange waits for the slowest reader.


@dataclass(frozen=True)
class Fibers:
    """The coordinates of fibers along one mode, in runs that share a row of the slowest-varying mode.

    Run r has the row `run_rows[r]` and the fibers `run_offsets[r]:run_offsets[r + 1]`. `middle_rows` has each fiber's
    rows in the remaining modes. All rows are indices into the stacked `Factors.masks`.
    """

    run_rows: Array
    run_offsets: Array
    middle_rows: Array


@dataclass(frozen=True)
class FiberPartition:
    """A process's nonempty fibers.

    Packed fiber f is `bits[f]`. Sparse fiber f is `rows[sparse_offsets[f]:sparse_offsets[f + 1]]`.
    """

    packed: Fibers
    bits: Array
    sparse: Fibers
    sparse_offsets: Array
    rows: Array


def load_partition(
    store: Store, mode: int, comm: Communicator, min_packed_size: int | None = None, is_unknown: bool = False
) -> FiberPartition:
    """Read this process's range of unfolding `mode` in chunks, redistribute the fibers, and return those received.

    The fibers hold the ones, or with `is_unknown` the unknown cells. A fiber with at least `min_packed_size` entries
    is bit-packed. The default packs those that it makes no larger, which are then also faster to count.
    """
    other_modes = get_sort_order(mode, store.order)[:-1]
    row_dtype = _get_row_dtype(store.shape[mode])
    fiber_words = ceil_div(store.shape[mode], 64)
    min_packed_size = min_packed_size or 8 * fiber_words // row_dtype.itemsize
    with comm.propagate_errors():
        plan = plan_partitions([store.read_offsets(other_modes[0])], comm.size, row_cost=0)
        start, stop = plan.get_entry_range(comm.index)
    round_count = max(comm.allgather(ceil_div(stop - start, ENTRIES_PER_ROUND)))

    # Each chunk may split a fiber in two, and may send a process one fiber more than the average.
    # The packed capacity must be an upper bound, because `bits` would lose its padding if it grew.
    slack = 2 * round_count * comm.size
    packed_capacity = store.entries // (min_packed_size * comm.size) + slack
    sparse_capacity = _compute_max_fiber_count(store, mode) // comm.size + slack
    packed = _FibersBuilder(store.shape, other_modes, packed_capacity)
    bits = _GrowableArray(allocate_packed_zeros(packed_capacity, fiber_words))
    sparse = _FibersBuilder(store.shape, other_modes, sparse_capacity)
    sparse_offsets = _GrowableArray(np.zeros(sparse_capacity + 1, np.uint64), length=1)
    rows = _GrowableArray(np.empty(store.entries * 9 // (8 * comm.size), row_dtype))

    chunks = store.iterate_chunks(mode, start, stop, ENTRIES_PER_ROUND)
    empty_chunk = Chunk([np.empty(0, row_dtype)] * store.order, None)
    for _ in range(round_count):
        with comm.propagate_errors():
            chunk = next(chunks, empty_chunk).select_boolean_cells(is_unknown)
        entry_rows = chunk.coordinates[mode].astype(row_dtype, copy=False)
        # A fiber that spans two chunks is stored as two fibers.
        fiber_offsets = _find_run_offsets([chunk.coordinates[other] for other in other_modes])
        fiber_sizes = np.diff(fiber_offsets).astype(np.uint32)

        exchange = FiberExchange(np.flatnonzero(fiber_sizes >= min_packed_size), comm)
        packed.exchange_coordinates(chunk, fiber_offsets, exchange)
        send_buffer = np.zeros((len(exchange.fibers), fiber_words), np.uint64)
        _pack_fibers(send_buffer, entry_rows, fiber_offsets, exchange.fibers)
        bits.extend(exchange.exchange_rows(send_buffer))

        exchange = FiberExchange(np.flatnonzero(fiber_sizes < min_packed_size), comm)
        sparse.exchange_coordinates(chunk, fiber_offsets, exchange)
        fiber_sizes = fiber_sizes[exchange.fibers]
        send_buffer = np.empty(fiber_sizes.sum(), row_dtype)
        _concatenate_fibers(send_buffer, entry_rows, fiber_offsets, exchange.fibers)
        sparse_offsets.extend(rows.length + exchange.exchange_rows(fiber_sizes).cumsum(dtype=np.uint64))
        rows.extend(exchange.exchange_rows(send_buffer, fiber_sizes))
    return FiberPartition(packed.build_fibers(), bits.values, sparse.build_fibers(), sparse_offsets.values, rows.values)


def estimate_partition_bytes(store: Store) -> int:
    """Return an approximate upper bound on the size of the partitions of `store`, over all modes and processes."""
    bytes_per_fiber = 4 * store.order * (2 if store.unknown_count else 1)
    return sum(
        store.entries * _get_row_dtype(length).itemsize + _compute_max_fiber_count(store, mode) * bytes_per_fiber
        for mode, length in enumerate(store.shape)
    )


def _compute_max_fiber_count(store: Store, mode: int) -> int:
    return min(store.entries, math.prod(store.shape) // store.shape[mode])


def _get_row_dtype(row_count: int) -> np.dtype:
    return np.dtype(np.uint16 if row_count <= 2**16 else np.uint32)


def _find_run_offsets(columns: list[Array]) -> Array:
    """Return the start of each run of rows that are equal in all of `columns`, followed by the row count."""
    is_boundary = np.zeros(len(columns[0]) + 1, bool)
    is_boundary[[0, -1]] = True
    for column in columns:
        is_boundary[1:-1] |= column[1:] != column[:-1]
    return np.flatnonzero(is_boundary)


class _GrowableArray:
    """An append-only array in a preallocated `buffer`, whose unwritten pages take no physical memory."""

    def __init__(self, buffer: Array, length: int = 0) -> None:
        self._buffer = buffer
        self.length = length

    @property
    def values(self) -> Array:
        return self._buffer[: self.length]

    def extend(self, rows: Array) -> None:
        new_length = self.length + len(rows)
        if new_length > len(self._buffer):
            values = self.values
            self._buffer = np.empty((2 * new_length, *rows.shape[1:]), self._buffer.dtype)
            self._buffer[: self.length] = values
        self._buffer[self.length : new_length] = rows
        self.length = new_length


class _FibersBuilder:
    """Accumulates the coordinates of the fibers that this process receives."""

    def __init__(self, shape: tuple[int, ...], other_modes: list[int], capacity: int) -> None:
        self._other_modes = other_modes
        self._row_offsets = np.cumsum([0, *shape], dtype=np.uint32)[other_modes]
        self._run_rows = _GrowableArray(np.empty(0, np.uint32))
        self._run_offsets = _GrowableArray(np.empty(0, np.uint64))
        self._middle_rows = _GrowableArray(np.empty((capacity, len(other_modes) - 1), np.uint32))

    def exchange_coordinates(self, chunk: Chunk, fiber_offsets: Array, exchange: FiberExchange) -> None:
        """Send the coordinates of the fibers of `chunk` that `exchange` lists, and append those received."""
        first_entries = fiber_offsets[exchange.fibers]
        coordinates = exchange.exchange_rows(
            np.stack([chunk.coordinates[mode][first_entries] for mode in self._other_modes], 1, dtype=np.uint32)
        )
        run_starts = _find_run_offsets([coordinates[:, 0]])[:-1]
        self._run_rows.extend(coordinates[run_starts, 0] + self._row_offsets[0])
        self._run_offsets.extend(self._middle_rows.length + run_starts)
        self._middle_rows.extend(coordinates[:, 1:] + self._row_offsets[1:])

    def build_fibers(self) -> Fibers:
        run_offsets = np.append(self._run_offsets.values, np.uint64(self._middle_rows.length))
        return Fibers(self._run_rows.values, run_offsets, self._middle_rows.values)


@compile_kernel
def _pack_fibers(bits: Array, entry_rows: Array, fiber_offsets: Array, fibers: Array) -> None:
    """Write each of `fibers` to a row of `bits`. Rows ascend, so the current word stays in a register."""
    for index, fiber in enumerate(fibers):
        word = np.uint64(0)
        previous_word_index = np.uint64(0)
        for entry in range(np.uint64(fiber_offsets[fiber]), np.uint64(fiber_offsets[fiber + 1])):
            row = np.uint64(entry_rows[entry])
            word_index = row >> np.uint64(6)
            word = word * np.uint64(word_index == previous_word_index) | np.uint64(1) << (row & np.uint64(63))
            bits[np.uint64(index), word_index] = word
            previous_word_index = word_index


@compile_kernel
def _concatenate_fibers(output_rows: Array, entry_rows: Array, fiber_offsets: Array, fibers: Array) -> None:
    count = np.uint64(0)
    for fiber in fibers:
        for entry in range(np.uint64(fiber_offsets[fiber]), np.uint64(fiber_offsets[fiber + 1])):
            output_rows[count] = entry_rows[entry]
            count += np.uint64(1)
