"""A table of rows that every process reads, with one copy per machine in an MPI shared-memory window.

Only the owner of a row writes it. A `fence` must separate each read of a row from the next write, and that write from
the next read. Rows are sent between machines without their padding.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from mpifact.common import Array, format_bytes, log
from mpifact.parallel.communicator import Communicator
from mpifact.parallel.huge_pages import remap_to_huge_pages
from mpifact.parallel.job import register_cleanup
from mpifact.parallel.launch import import_mpi
from mpifact.parallel.memory import has_shared_memory_capacity

ALIGNMENT_BYTES = 64  # The alignment in bytes: the size of the widest SIMD register, and of a cache line.
# One `bounds` sequence per section of the table, in which process p owns rows bounds[p]:bounds[p + 1].
SectionBounds = Sequence[Sequence[int]]
RowUnpacker = Callable[[Array, Array], None]  # A callback that takes the destination rows and the received rows.


class SharedTable:
    """Processes share one copy if they are on the same machine and have the same `layout_key`, which identifies how
    they pad a row. The lowest-indexed process of each copy is its leader, and exchanges rows with the other leaders.
    """

    def __init__(self, dtype: Any, layout_key: Hashable, comm: Communicator) -> None:
        self._dtype = np.dtype(dtype)
        self._comm = comm
        self.rows = self._exchange_buffer = self._buffer = np.empty(0, dtype)
        self._window: Any = None
        # The communicator of the processes that share this copy of the table.
        self._local_comm = Communicator.create_serial()
        self._leader_comm = Communicator.create_serial()
        keys = comm.allgather((comm.machines[comm.index], layout_key))
        leader_by_key: dict[Hashable, int] = {}
        for process, key in enumerate(keys):
            leader_by_key.setdefault(key, process)
        self._assign_leaders([leader_by_key[key] for key in keys])
        register_cleanup(self._close)

    def _assign_leaders(self, leaders: list[int]) -> None:
        """Create the subcommunicators and the packing order, where `leaders[p]` is the leader of process p."""
        comm = self._comm
        local_leader = leaders[comm.index]
        self._close()
        self.is_leader = local_leader == comm.index
        self._copy_count = len(set(leaders))
        if comm.size > 1:
            self._local_comm = Communicator(comm.mpi_comm.Split(local_leader))
            self._leader_comm = Communicator(comm.mpi_comm.Split(0 if self.is_leader else import_mpi().UNDEFINED))
        # The order of the processes in the exchange buffer, and the index in that order at which each copy starts.
        self._pack_order = np.argsort(leaders, kind="stable")
        self._copy_bounds = np.r_[np.flatnonzero(np.diff(np.sort(leaders), prepend=-1)), comm.size]
        remote_processes = [process for process, leader in enumerate(leaders) if leader != local_leader]
        self._processes_to_unpack = remote_processes[self._local_comm.index :: self._local_comm.size]

    def allocate_rows(self, row_count: int, width: int, max_published_elements: int) -> None:
        """Set `rows` to zeros of shape (`row_count`, `width`).

        `max_published_elements` is an upper bound on the elements that one call of `publish_rows` exchanges.
        """
        table_size = row_count * width
        buffer_size = table_size
        if self._copy_count > 1:
            buffer_size += max_published_elements
        if self._comm.allreduce_scalar(buffer_size > len(self._buffer)):
            if self._copy_count < self._comm.size and not self._check_shared_capacity(buffer_size):
                self._assign_leaders(list(range(self._comm.size)))
                self.allocate_rows(row_count, width, max_published_elements)
                return
            self._allocate_buffer(buffer_size)
        self.rows = self._buffer[:table_size].reshape(row_count, width)
        self._exchange_buffer = self._buffer[table_size:]
        self.fence()
        np.array_split(self.rows, self._local_comm.size)[self._local_comm.index].fill(0)
        self.fence()

    def _check_shared_capacity(self, element_count: int) -> bool:
        """Free the current window, and return whether shared memory can hold `element_count` elements."""
        self._free_buffer()
        self._comm.allreduce_scalar(0)  # A barrier: every process has freed its window.
        byte_count = element_count * self._dtype.itemsize
        has_capacity = has_shared_memory_capacity(byte_count, self._comm)
        if not has_capacity:
            log.warning(
                f"/dev/shm has insufficient space for {format_bytes(byte_count)}; "
                "each process stores a private copy of the active columns"
            )
        return has_capacity

    def _allocate_buffer(self, element_count: int) -> None:
        self._free_buffer()
        byte_count = element_count * self._dtype.itemsize
        if self._local_comm.size == 1:
            raw_buffer = np.empty(byte_count + ALIGNMENT_BYTES, np.uint8)
        else:
            raw_buffer = self._allocate_window(byte_count + ALIGNMENT_BYTES)
        padding = -raw_buffer.ctypes.data % ALIGNMENT_BYTES
        self._buffer = raw_buffer[padding:][:byte_count].view(self._dtype)

    def _allocate_window(self, byte_count: int) -> Array:
        """Allocate a shared-memory window of `byte_count` bytes, and return its buffer."""
        local_bytes = byte_count if self.is_leader else 0
        self._window = import_mpi().Win.Allocate_shared(local_bytes, comm=self._local_comm.mpi_comm)
        buffer = np.frombuffer(self._window.Shared_query(0)[0], np.uint8)
        # The leader creates the huge pages, and the other processes then map them.
        if self.is_leader:
            buffer = remap_to_huge_pages(buffer)
        self.fence()
        if not self.is_leader:
            buffer = remap_to_huge_pages(buffer)
        self.fence()
        return buffer

    def _free_buffer(self) -> None:
        self.rows = self._exchange_buffer = self._buffer = np.empty(0, self._dtype)
        if self._window:
            self._window.Free()

    def _close(self) -> None:
        self._free_buffer()
        for comm in (self._local_comm, self._leader_comm):
            if comm.mpi_comm:
                comm.mpi_comm.Free()

    def fence(self) -> None:
        """Synchronize the processes that share this copy, and make their writes visible to each other."""
        if self._window:
            self._window.Fence()

    def publish_rows(self, sections: SectionBounds, lane_count: int, unpack: RowUnpacker | None = None) -> None:
        """Make the first `lane_count` elements of the rows in `sections` visible to all processes.

        `unpack` writes the rows received from another machine into this copy. By default they are copied unchanged.
        """
        if self._copy_count > 1:
            self._exchange_rows(sections, lane_count, unpack or _copy_rows)
        self.fence()

    def _exchange_rows(self, sections: SectionBounds, lane_count: int, unpack: RowUnpacker) -> None:
        """Pack the locally owned rows, allgather them among the leaders, and unpack the remote rows."""
        row_counts = np.diff(sections).sum(axis=0)[self._pack_order]
        packed_bounds = np.r_[0, row_counts.cumsum()]
        packed_starts = np.empty(len(row_counts), np.int64)
        packed_starts[self._pack_order] = packed_bounds[:-1]
        packed_rows = self._exchange_buffer[: packed_bounds[-1] * lane_count].reshape(-1, lane_count)

        def iterate_sections(process: int) -> Iterator[tuple[Array, Array]]:
            """Yield the rows of `process` in each section, with their slice of `packed_rows`."""
            start = packed_starts[process]
            for bounds in sections:
                rows = self.rows[bounds[process] : bounds[process + 1]]
                stop = start + len(rows)
                yield rows, packed_rows[start:stop]
                start = stop

        for rows, send_rows in iterate_sections(self._comm.index):
            send_rows[:] = rows[:, :lane_count]
        self.fence()
        if self.is_leader:
            self._leader_comm.allgather_rows(packed_rows, packed_bounds[self._copy_bounds])
        self.fence()
        for process in self._processes_to_unpack:
            for rows, received_rows in iterate_sections(process):
                unpack(rows, received_rows)


def _copy_rows(rows: Array, received_rows: Array) -> None:
    rows[:, : received_rows.shape[1]] = received_rows
