"""A cache of decisions: the best column of a region, with its coverage counts.

The best column depends only on the region and on the components that overlap it. A move changes few components, and a
search revisits the same blocks often, so most counts are cache hits.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpifact.common import Array
from mpifact.jit.bits import list_set_bits, mix_bits
from mpifact.jit.compiler import compile_helper, compile_kernel

MAX_CACHE_BYTES = 2**24  # For the cached columns of one mode.
MAX_CACHE_ENTRIES = 2**16


class DecisionCache:
    """The decisions of one mode. Entry i has the fields of `ColumnUpdates` in `totals[i]`, and `columns[i]`."""

    def __init__(self, column_words: int) -> None:
        self.totals = np.empty((0, 5))
        self.columns = np.empty((0, column_words), np.uint64)
        self._capacity = min(MAX_CACHE_BYTES // (8 * column_words), MAX_CACHE_ENTRIES)
        self._indices_by_key: dict[int, int] = {}

    def clear(self) -> None:
        self._indices_by_key.clear()

    def get_or_compute(self, keys: list[int], compute_missing: Callable[[list[int], Array, Array], None]) -> Array:
        """Return the entry index of each of `keys`. A full cache is cleared first.

        `compute_missing` receives the positions in `keys` of the cache misses, and the rows of `totals` and `columns`
        to fill for them.
        """
        indices_by_key = self._indices_by_key
        if len(indices_by_key) + len(keys) > len(self.totals):
            capacity = max(self._capacity, len(keys))
            self.totals = np.empty((capacity, 5))
            self.columns = np.empty((capacity, self.columns.shape[1]), np.uint64)
            indices_by_key.clear()
        if misses := {key: position for position, key in enumerate(keys) if key not in indices_by_key}:
            start = len(indices_by_key)
            stop = start + len(misses)
            compute_missing(list(misses.values()), self.totals[start:stop], self.columns[start:stop])
            indices_by_key.update(zip(misses, range(start, stop), strict=True))
        return np.fromiter(map(indices_by_key.__getitem__, keys), np.intp, len(keys))


@compile_kernel
def compute_cache_keys(keys: Array, masks: Array, modes: Array, salt: int, column_hashes: Array, factors: Any) -> None:
    """Write to `keys` a hash of each region's blocks and of the active blocks that overlap one in all of `modes`.

    `masks` has the regions, followed by the active set.
    """
    active_components = np.empty(column_hashes.shape[1], np.intp)
    region_components = np.empty(column_hashes.shape[1], np.intp)
    active_count = list_set_bits(active_components, masks, len(keys))
    for region in range(len(keys)):
        region_size = list_set_bits(region_components, masks, region)
        region_hash = np.uint64(0)
        overlap_hash = np.uint64(0)
        for member in range(region_size):
            region_hash += _hash_block(column_hashes, region_components[member])
        for index in range(active_count):
            other = active_components[index]
            if not masks[region, other >> 6] >> np.uint64(other & 63) & np.uint64(1):
                for member in range(region_size):
                    if _has_overlap(factors, modes, region_components[member], other):
                        overlap_hash += _hash_block(column_hashes, other)
                        break
        keys[region] = mix_bits(region_hash + np.uint64(salt)) + overlap_hash


@compile_helper
def _hash_block(column_hashes: Array, component: int) -> Any:
    digest = np.uint64(0)
    for mode in range(len(column_hashes)):
        digest = mix_bits(digest + column_hashes[mode, component] + np.uint64(1))
    return digest


@compile_helper
def _has_overlap(factors: Any, modes: Array, component: int, other: int) -> bool:
    """Return whether `component` and `other` share a row in each of `modes`."""
    _, row_offsets, packed_columns, column_offsets = factors
    for mode in modes:
        column_words = (row_offsets[mode + 1] - row_offsets[mode] + 63) >> 6
        common = np.uint64(0)
        left = column_offsets[mode] + component * column_words
        right = column_offsets[mode] + other * column_words
        for word in range(column_words):
            common = packed_columns[np.uint64(left + word)] & packed_columns[np.uint64(right + word)]
            if common:
                break
        if not common:
            return False
    return True
