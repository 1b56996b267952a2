"""A wrapper for an MPI communicator. Every method is collective."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

import numpy as np

from mpifact.common import Array
from mpifact.errors import ClosedPipeError, JobError
from mpifact.parallel import signals
from mpifact.parallel.launch import get_world_comm, import_mpi

# The maximum number of array elements per MPI call. MPI counts are limited to 2^31, and a reduction allocates a
# copy of its buffer.
MAX_ELEMENTS_PER_CALL = 2**27


class Communicator:
    """The processes of `mpi_comm`. If `mpi_comm` is None, the communicator is serial and does not load MPI.

    `index` is the MPI rank of this process. In mpifact, "rank" always means the number of components.
    """

    def __init__(self, mpi_comm: Any) -> None:
        self.mpi_comm = mpi_comm
        self.index: int = mpi_comm.Get_rank() if mpi_comm else 0
        self.size: int = mpi_comm.Get_size() if mpi_comm else 1
        self.is_root = self.index == 0

    @classmethod
    def from_mpi(cls, mpi_comm: Any) -> Communicator:
        """Return the communicator for `mpi_comm` or, if `mpi_comm` is None, for all launched processes."""
        return cls(get_world_comm() if mpi_comm is None else mpi_comm)

    @classmethod
    def create_serial(cls) -> Communicator:
        return cls(None)

    @cached_property
    def machines(self) -> list[int]:
        """The machine id of each process: the lowest index among the processes that can share memory with it."""
        if self.size == 1:
            return [0]
        machine_comm = self.mpi_comm.Split_type(import_mpi().COMM_TYPE_SHARED, self.index)
        machine_id = machine_comm.bcast(self.index)
        machine_comm.Free()
        return self.allgather(machine_id)

    def allreduce_sum(self, array: Array) -> Array:
        """Sum `array` over all processes in place, and return it."""
        if self.mpi_comm:
            for chunk in _split_into_chunks(array):
                self.mpi_comm.Allreduce(import_mpi().IN_PLACE, chunk)
        return array

    def allreduce_scalar(self, value: float) -> float:
        """Return the sum of `value` over all processes."""
        return float(self.allreduce_sum(np.array([value], np.float64))[0])

    def broadcast(self, array: Array, source: int = 0) -> Array:
        """Overwrite `array` with the array of process `source`, and return it."""
        if self.mpi_comm:
            for chunk in _split_into_chunks(array):
                self.mpi_comm.Bcast(chunk, source)
        return array

    def broadcast_scalar(self, value: float) -> float:
        """Return the `value` of process 0. Use it before a branch, because CPU models can round differently."""
        return float(self.broadcast(np.array([value], np.float64))[0])

    def allgather_rows(self, array: Array, bounds: Array) -> Array:
        """Copy `array[bounds[p]:bounds[p + 1]]` from each process p to all processes in place, and return `array`."""
        if array.size > MAX_ELEMENTS_PER_CALL:
            for owner in range(self.size):
                self.broadcast(array[bounds[owner] : bounds[owner + 1]], owner)
        elif array.size and self.mpi_comm:
            row_size = array.size // len(array)
            offsets = [row_size * bound for bound in bounds.tolist()]
            counts = [stop - start for start, stop in itertools.pairwise(offsets)]
            self.mpi_comm.Allgatherv(import_mpi().IN_PLACE, [array, (counts, offsets[:-1])])
        return array

    def exchange_rows(self, array: Array, counts: Sequence[int]) -> Array:
        """Send the next `counts[p]` rows of `array` to each process p. Return the received rows in process order."""
        if self.size == 1:
            return array
        receive_counts = np.empty(self.size, np.int64)
        self.mpi_comm.Alltoall(np.array(counts, np.int64), receive_counts)
        received_rows = np.empty((receive_counts.sum(), *array.shape[1:]), array.dtype)
        row_type = import_mpi().BYTE.Create_contiguous(array.itemsize * math.prod(array.shape[1:])).Commit()
        self.mpi_comm.Alltoallv(
            [array.view(np.uint8), list(counts), row_type],
            [received_rows.view(np.uint8), receive_counts.tolist(), row_type],
        )
        row_type.Free()
        return received_rows

    def allgather[T](self, value: T) -> list[T]:
        """Return the `value` of every process, in process order."""
        return self.mpi_comm.allgather(value) if self.mpi_comm else [value]

    def gather[T](self, value: T) -> list[T]:
        """Return the `value` of every process on process 0, and an empty list on the other processes."""
        if not self.mpi_comm:
            return [value]
        return self.mpi_comm.gather(value) or []

    def allreduce_objects[T](self, value: T, merge: Callable[[T, T], T]) -> T:
        """Return the reduction of each process's `value` by `merge`, in process order.

        The reduction follows a binary tree, so that no process holds all the values at once.
        """
        if self.size == 1:
            return value
        # A duplicate communicator keeps these messages from matching the caller's receives.
        private_comm = _wrap_for_large_messages(self.mpi_comm.Dup())
        distance = 1
        while distance < self.size and not self.index & distance:
            if self.index + distance < self.size:
                value = merge(value, private_comm.recv(source=self.index + distance))
            distance *= 2
        if not self.is_root:
            private_comm.send(value, self.index - distance)
        value = private_comm.bcast(value if self.is_root else None)
        private_comm.Free()
        return value

    def compute_offset_and_total(self, count: int) -> tuple[int, int]:
        """Return the sum of `count` over the lower-indexed processes, and its sum over all processes."""
        counts = self.allgather(count)
        return sum(counts[: self.index]), sum(counts)

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise on all processes the `JobError` or `OSError` of the lowest-indexed process that fails in the block.

        An `OSError` is converted to a `JobError`. The block must not call a collective.
        """
        local_error: JobError | None = None
        try:
            yield
        except JobError as error:
            local_error = error
        except BrokenPipeError:
            local_error = ClosedPipeError("the output pipe was closed by its reader")
        except OSError as error:
            local_error = JobError(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        if self.allreduce_scalar(local_error is not None):
            raise next(filter(None, self.allgather(local_error)))

    def stop_if_signalled(self) -> None:
        """Raise `JobInterruptedError` on all processes if any process has received a stop signal."""
        if self.allreduce_scalar(len(signals.arrival_times)):
            raise signals.create_interruption_error()

    def stop_if_grace_expired(self) -> None:
        """Raise `JobInterruptedError` on all processes if the stop signal's grace period has expired on any process."""
        if self.allreduce_scalar(signals.is_grace_period_expired()):
            raise signals.create_interruption_error()

    def run_on_root[T](self, task: Callable[[], T]) -> T:
        """Run `task` on process 0, and return its result or raise its error on all processes."""
        with self.propagate_errors():
            result = task() if self.is_root else None
        return _wrap_for_large_messages(self.mpi_comm).bcast(result) if self.mpi_comm else cast(T, result)

    def iterate_in_lockstep[T](self, items: Iterator[T]) -> Iterator[T | None]:
        """Yield the local `items`, and then None until the iterators of all processes are exhausted."""
        while True:
            with self.propagate_errors():
                item = next(items, None)
            if not self.allreduce_scalar(item is not None):
                return
            yield item

    def run_round_robin[T](self, tasks: Iterable[Callable[[], T]], root_only: bool = False) -> Iterator[T | None]:
        """Run `tasks` round-robin, and yield this process's result in each round, or None if it had no task.

        `tasks` must be identical on all processes or, with `root_only`, be empty on all but process 0. An error ends
        the round on all processes, so the earliest failing task is the one reported.
        """
        remaining_tasks = iter(tasks)
        worker_count = 1 if root_only else self.size
        later_worker_count = max(worker_count - 1 - self.index, 0)
        while True:
            with self.propagate_errors():
                task = next(itertools.islice(remaining_tasks, self.index, None), None)
                result = None if task is None else task()
                for _ in itertools.islice(remaining_tasks, later_worker_count):
                    pass  # Skip the tasks of the higher-indexed processes.
            if not self.allreduce_scalar(task is not None):
                return
            yield result


def _wrap_for_large_messages(mpi_comm: Any) -> Any:
    """Return `mpi_comm` without the 2 GiB limit on pickled messages, which a list of ids can exceed."""
    from mpi4py.util import pkl5

    return pkl5.Intracomm(mpi_comm)


def _split_into_chunks(array: Array) -> list[Array]:
    """Return views of `array` with at most `MAX_ELEMENTS_PER_CALL` elements each."""
    if array.size <= MAX_ELEMENTS_PER_CALL:
        return [array]
    flat = array.reshape(-1, copy=False)
    return [flat[start : start + MAX_ELEMENTS_PER_CALL] for start in range(0, flat.size, MAX_ELEMENTS_PER_CALL)]
