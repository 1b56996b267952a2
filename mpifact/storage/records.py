"""Entries as NumPy structured arrays, with an index field for each mode and an optional "value" field."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpifact.common import Array
from mpifact.storage.store import Chunk, get_index_dtype


def get_record_dtype(shape: Sequence[int], has_values: bool) -> np.dtype[Any]:
    fields = [(str(mode), get_index_dtype(length)) for mode, length in enumerate(shape)]
    if has_values:
        fields.append(("value", np.dtype(np.float64)))
    return np.dtype(fields, align=True)


def to_records(coordinates: Sequence[Array], values: Array | None, shape: Sequence[int]) -> Array:
    records = np.empty(len(coordinates[0]), get_record_dtype(shape, values is not None))
    for mode, indices in enumerate(coordinates):
        records[str(mode)] = indices
    if values is not None:
        records["value"] = values
    return records


def get_record_values(records: Array) -> Array | None:
    return records["value"] if "value" in (records.dtype.names or ()) else None


def to_chunk(records: Array) -> Chunk:
    """Return a chunk whose arrays are views of the fields of `records`."""
    return Chunk([records[name] for name in records.dtype.names or () if name != "value"], get_record_values(records))


def concatenate_records(arrays: Sequence[Array], dtype: np.dtype[Any]) -> Array:
    """Return the concatenation of the record `arrays`. It copies raw bytes; `np.concatenate` copies field by field."""
    return np.concatenate([np.empty(0, np.uint8), *(array.view(np.uint8) for array in arrays)]).view(dtype)


def pack_sort_keys(records: Array, modes: Sequence[int], shape: Sequence[int], max_bits: int = 64) -> tuple[Array, int]:
    """Pack the longest prefix of `modes` that fits in `max_bits`. Return each record's key and the prefix length."""
    keys = records[str(modes[0])].astype(np.uint64)
    free_bits = max_bits - (shape[modes[0]] - 1).bit_length()
    for packed_count, mode in enumerate(modes[1:], 1):
        mode_bits = (shape[mode] - 1).bit_length()
        if mode_bits > free_bits:
            return keys, packed_count
        free_bits -= mode_bits
        keys <<= np.uint64(mode_bits)
        keys |= records[str(mode)]
    return keys, len(modes)


def sort_records(records: Array, modes: Sequence[int], shape: Sequence[int]) -> Array:
    """Return `records` stably sorted by `modes`, with the first mode most significant.

    Each key has its record's index in the low bits, since sorting such keys is several times faster than `argsort`.
    """
    index_bits = max(len(records) - 1, 0).bit_length()
    keys, packed_count = pack_sort_keys(records, modes, shape, 64 - index_bits)
    if packed_count < len(modes):
        records = sort_records(records, modes[packed_count:], shape)
        keys, _ = pack_sort_keys(records, modes[:packed_count], shape)
    keys <<= np.uint64(index_bits)
    keys |= np.arange(len(records), dtype=np.uint64)
    keys.sort()
    keys &= np.uint64(2**index_bits - 1)
    return records.take(keys.view(np.int64))


def merge_duplicates(records: Array, order: int, policy: str) -> tuple[Array, int]:
    """Merge the sorted `records` that share a cell. Return the merged records and the number of duplicates.

    `policy` is "keep", "last", "least" (the minimum), "mean", "sum" or "net". "net" sums counts, and drops each cell
    whose sum is <= 0. Records without values are always merged.
    """
    if policy == "net":
        summed, duplicate_count = merge_duplicates(records, order, "sum")
        is_positive = summed["value"] > 0
        return summed if is_positive.all() else summed[is_positive], duplicate_count
    is_first = np.zeros(len(records), bool)
    is_first[:1] = True
    for mode in range(order):
        indices = records[str(mode)]
        is_first[1:] |= indices[1:] != indices[:-1]
    duplicate_count = int(len(records) - np.count_nonzero(is_first))
    values = get_record_values(records)
    if not duplicate_count or (values is not None and policy == "keep"):
        return records, duplicate_count
    starts = np.flatnonzero(is_first)
    merged = records.take(starts)
    if values is not None:
        merged["value"] = _reduce_runs(values, starts, policy)
    return merged, duplicate_count


def _reduce_runs(values: Array, starts: Array, policy: str) -> Array:
    """Return the value that `policy` assigns to each run of `values`. The runs begin at `starts`."""
    run_lengths = np.diff(starts, append=len(values))
    if policy == "last":
        return values[starts + run_lengths - 1]
    if policy == "least":
        return np.minimum.reduceat(values, starts)
    sums = np.add.reduceat(values, starts)
    return sums / run_lengths if policy == "mean" else sums
