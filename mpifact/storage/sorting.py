"""A stable, distributed sample sort that holds only a few shards in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mpifact.common import Array, ceil_div
from mpifact.parallel.communicator import Communicator
from mpifact.storage.progress import Shard
from mpifact.storage.records import concatenate_records, pack_sort_keys, sort_records
from mpifact.storage.spool import Spool

_SAMPLES_PER_BUCKET = 256


class Sorter:
    """Sorts shards of records into buckets of about `bucket_size` records.

    The input order, which the sort preserves for equal keys, is the first shard of every process, then the second,
    and so on.
    """

    def __init__(
        self, shape: Sequence[int], dtype: np.dtype[Any], bucket_size: int, spool: Spool, comm: Communicator
    ) -> None:
        self._shape = shape
        self._dtype = dtype
        self._bucket_size = bucket_size
        self._spool = spool
        self._comm = comm

    def sort(self, shards: list[Shard], modes: Sequence[int], save_if_due: Callable[[], None]) -> Iterator[Array]:
        """Yield this process's bucket in each round, sorted by `modes`. This is collective.

        Buckets are ordered over the processes as shards are, and all records of a cell are in one bucket. The records
        of each shard are regrouped by bucket; `shards` holds every record whenever `save_if_due` is called.
        """
        comm = self._comm
        splitters = self._choose_splitters(shards, modes, save_if_due)
        bucket_count = len(splitters) + 1
        bucket_bounds = np.zeros((len(shards), bucket_count + 1), np.int64)
        self._spool.start_new_file()
        for shard, shard_bounds in zip(shards, bucket_bounds, strict=True):
            save_if_due()
            with comm.propagate_errors():
                shard_bounds[1:] = self._group_by_bucket(shard, modes, splitters).cumsum()
        self._spool.start_new_file()
        for first_bucket in range(0, bucket_count, comm.size):
            save_if_due()
            bucket = self._exchange_buckets(shards, bucket_bounds[:, first_bucket : first_bucket + comm.size + 1])
            yield sort_records(bucket, modes, self._shape)

    def _choose_splitters(self, shards: list[Shard], modes: Sequence[int], save_if_due: Callable[[], None]) -> Array:
        """Return the keys that separate the buckets: quantiles of a regular sample of all processes' records."""
        comm = self._comm
        record_count = int(comm.allreduce_scalar(sum(len(shard.records) for shard in shards)))
        bucket_count = ceil_div(max(record_count, 1), self._bucket_size * comm.size) * comm.size
        stride = max(1, record_count // (bucket_count * _SAMPLES_PER_BUCKET))
        local_samples = [np.zeros(1, np.uint64)]
        for shard in shards:
            save_if_due()
            with comm.propagate_errors():
                local_samples.append(pack_sort_keys(shard.records[:][::stride], modes, self._shape)[0])
        sample = np.sort(np.concatenate(comm.allgather(np.concatenate(local_samples))))
        return sample[len(sample) * np.arange(1, bucket_count) // bucket_count]

    def _group_by_bucket(self, shard: Shard, modes: Sequence[int], splitters: Array) -> Array:
        """Reorder the records of `shard` stably by bucket, and return the number of records in each bucket."""
        records = shard.records[:]
        buckets = np.searchsorted(splitters, pack_sort_keys(records, modes, self._shape)[0], "right")
        permutation = buckets.astype(np.min_scalar_type(len(splitters))).argsort(kind="stable")  # A radix sort.
        records = records.take(permutation)
        shard.records = records  # Releases the old array's memory budget before `add` allocates from it.
        shard.records = self._spool.add(records)
        return np.bincount(buckets, minlength=len(splitters) + 1)

    def _exchange_buckets(self, shards: list[Shard], bounds: Array) -> Array:
        """Send records `bounds[s, p]:bounds[s, p + 1]` of each shard s to process p.

        Return the records that this process receives, in input order.
        """
        comm = self._comm
        sent_lengths = np.diff(bounds).T
        with comm.propagate_errors():
            sent_slices = [
                shard.records[shard_bounds[process] : shard_bounds[process + 1]]
                for process in range(comm.size)
                for shard, shard_bounds in zip(shards, bounds, strict=True)
            ]
        received = comm.exchange_rows(concatenate_records(sent_slices, self._dtype), sent_lengths.sum(axis=1).tolist())
        if comm.size == 1:
            return received
        del sent_slices  # Slices of spilled shards are copies, which would raise the peak memory.
        shard_count = len(shards)
        received_lengths = comm.exchange_rows(sent_lengths.ravel(), [shard_count] * comm.size)
        slices = np.split(received, np.cumsum(received_lengths)[:-1])
        ordered_slices = [records for index in range(shard_count) for records in slices[index::shard_count]]
        return concatenate_records(ordered_slices, self._dtype)
