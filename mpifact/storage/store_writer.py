"""Write a store from entries that are distributed over the processes in any order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mpifact.common import Array
from mpifact.errors import require
from mpifact.parallel.communicator import Communicator
from mpifact.storage.hdf5 import SharedFile, get_array_specs
from mpifact.storage.ids import Ids
from mpifact.storage.progress import ConversionProgress, ConversionState, Shard
from mpifact.storage.records import get_record_dtype, get_record_values, merge_duplicates, to_chunk
from mpifact.storage.sorting import Sorter
from mpifact.storage.spool import Spool, SpooledArray
from mpifact.storage.store import (
    UNKNOWN_VALUE,
    Store,
    compute_entry_checksum,
    get_dataset_name,
    get_dataset_specs,
    get_sort_order,
)

MAX_BATCH_SIZE = 2**19  # The maximum entry count of a batch. A batch of this size still sorts within the CPU cache.
_MIN_BATCH_SIZE = 2**10
# The bytes of memory budget per batch entry, so that batches fit in memory in addition to the spool.
_MEMORY_PER_BATCH_ENTRY = 2048
_STORED_POLICY_NAMES = {"least": "merge", "net": "sum"}  # The metadata's names for the internal duplicate policies.


@dataclass(frozen=True)
class Workspace:
    """One process's resources for a conversion: `memory` bytes, and the directory of `progress` for spill files."""

    progress: ConversionProgress
    memory: int
    spool: Spool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "spool", Spool(self.progress.directory, self.memory // 3))

    @property
    def batch_size(self) -> int:
        """The number of entries that are parsed or sorted at a time."""
        return int(np.clip(self.memory // _MEMORY_PER_BATCH_ENTRY, _MIN_BATCH_SIZE, MAX_BATCH_SIZE))


@dataclass
class EncodedTensor:
    """A tensor that is ready to write: the records in the shards of `state` hold row indices into `ids`."""

    state: ConversionState
    ids: list[Ids]
    names: list[str]
    has_values: bool
    # A function that returns additional store metadata, given this process's records after duplicates are merged.
    compute_metadata: Callable[[list[SpooledArray]], dict[str, Any]]
    arrays: dict[str, Array] = field(default_factory=dict)  # Additional datasets, which process 0 writes.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(mode_ids) for mode_ids in self.ids)


def compute_unknown_metadata(record_arrays: list[SpooledArray], comm: Communicator) -> dict[str, Any]:
    """Return the metadata of a Boolean store with unknown cells: their count in all processes' `record_arrays`."""
    with comm.propagate_errors():
        local_count = sum(int(np.sum(records[:]["value"] == UNKNOWN_VALUE)) for records in record_arrays)
    return {"unknown": int(comm.allreduce_scalar(local_count))}


def write_store(path: Path, tensor: EncodedTensor, duplicates: str, workspace: Workspace, comm: Communicator) -> Store:
    """Write `tensor` to `path`, resuming from `tensor.state`, and return the store. This is collective.

    `duplicates` is the policy for `merge_duplicates`.
    """
    shape = tensor.shape
    state = tensor.state
    save_if_due = workspace.progress.save_if_due
    sorter = Sorter(shape, get_record_dtype(shape, tensor.has_values), workspace.batch_size, workspace.spool, comm)
    if "unfoldings" not in state.metadata:  # This key counts the unfoldings that have been written.
        buckets = sorter.sort(state.shards, get_sort_order(0, len(shape)), save_if_due)
        _initialize_store(path, tensor, buckets, duplicates, workspace.spool, comm)
        state.metadata["unfoldings"] = 0
    file = SharedFile(path, comm)
    for unfolding in range(state.metadata["unfoldings"], len(shape)):
        if unfolding == 0:
            buckets = _read_shards(state.shards, save_if_due, comm)
        else:
            buckets = sorter.sort(state.shards, get_sort_order(unfolding, len(shape)), save_if_due)
        _write_unfolding(file, unfolding, buckets, shape, comm)
        state.metadata["unfoldings"] += 1
    state.shards = []
    with comm.propagate_errors():
        return Store(path)


def _read_shards(shards: list[Shard], save_if_due: Callable[[], None], comm: Communicator) -> Iterator[Array]:
    for shard in shards:
        save_if_due()
        with comm.propagate_errors():
            records = shard.records[:]
        yield records


def _initialize_store(
    path: Path, tensor: EncodedTensor, buckets: Iterable[Array], duplicates: str, spool: Spool, comm: Communicator
) -> None:
    """Merge the duplicates in the sorted `buckets`, and create the file `path` with its unfoldings unwritten.

    The merged buckets, which are in the order of unfolding 0, replace the shards of `tensor`.
    """
    merged_records: list[SpooledArray] = []
    local_duplicate_count = 0
    local_checksum = 0
    for bucket in buckets:
        with comm.propagate_errors():
            bucket, duplicate_count = merge_duplicates(bucket, len(tensor.shape), duplicates)
            local_duplicate_count += duplicate_count
            local_checksum += compute_entry_checksum(to_chunk(bucket).coordinates, get_record_values(bucket))
            merged_records.append(spool.add(bucket))
    entry_count = int(comm.allreduce_scalar(sum(map(len, merged_records))))
    require(entry_count, "every count is cancelled by a negative count, so there are no events")
    metadata = {
        "shape": tensor.shape,
        "names": tensor.names,
        "entries": entry_count,
        "valued": tensor.has_values,
        "repeats": int(comm.allreduce_scalar(local_duplicate_count)),
        "duplicates": _STORED_POLICY_NAMES.get(duplicates, duplicates) if tensor.has_values else "merge",
        "checksum": sum(comm.allgather(local_checksum)) % 2**64,
    }
    metadata |= tensor.compute_metadata(merged_records)
    specs = {**get_dataset_specs(tensor.shape, entry_count, tensor.has_values), **get_array_specs(tensor.arrays)}
    file = SharedFile.create(path, "store", metadata, tensor.ids, specs, comm)
    file.write_from_root(tensor.arrays)
    file.write_checksums()
    tensor.state.shards = [Shard(records) for records in merged_records]


def _write_unfolding(
    file: SharedFile, unfolding: int, buckets: Iterable[Array], shape: tuple[int, ...], comm: Communicator
) -> None:
    """Write the indices, values, offsets and checksums of `unfolding`, from this process's sorted `buckets`."""
    slowest_mode, *indexed_modes = get_sort_order(unfolding, len(shape))
    # The entry count of each row, shifted by 1 so that the cumulative sum gives the offsets.
    row_entry_counts = np.zeros(shape[slowest_mode] + 1, np.int64)
    written_count = 0
    for bucket in buckets:
        local_offset, round_count = comm.compute_offset_and_total(len(bucket))
        first_entry = written_count + local_offset
        values = get_record_values(bucket)
        with file.write_collectively():
            for mode in indexed_modes:
                file.write(get_dataset_name(unfolding, mode), first_entry, bucket[str(mode)])
            if values is not None:
                file.write(get_dataset_name(unfolding, "values"), first_entry, values)
        rows = bucket[str(slowest_mode)]
        if len(rows):
            row_entry_counts[int(rows[0]) + 1 : int(rows[-1]) + 2] += np.bincount(rows - rows[0])
        written_count += round_count
    offsets = comm.allreduce_sum(row_entry_counts).cumsum()
    comm.run_on_root(lambda: file.write(get_dataset_name(unfolding, "offsets"), 0, offsets))
    file.write_checksums()
