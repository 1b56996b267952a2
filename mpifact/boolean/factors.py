"""Binary factor matrices in three representations: a mask for each row, bit-packed columns, and cache tables."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mpifact.common import Array, ceil_div
from mpifact.jit.bits import allocate_packed_zeros, find_lowest_bit, list_set_bits, mix_bits
from mpifact.jit.compiler import compile_helper, compile_kernel

_MAX_TABLE_BYTES = 2**15  # A cache table should fit in the L1 cache.


def to_bitset(indices: Iterable[int]) -> int:
    """Return the integer whose set bits are the distinct `indices`."""
    return sum([1 << int(index) for index in indices])


def from_bitset(bitset: int) -> list[int]:
    """Return the indices of the set bits of `bitset`, in ascending order."""
    return [index for index, digit in enumerate(reversed(f"{bitset:b}")) if digit == "1"]


def compute_key_bits(capacity: int, row_count: int, cache_rank: int | None) -> int:
    """Return the components per cache table, with R = `capacity` split evenly over ceil(R / V) tables (Lemma 2).

    V is `cache_rank`. If that is None, it is chosen so that a table for `row_count` rows fits in the L1 cache.

    >>> compute_key_bits(18, 100, cache_rank=10)
    9
    """
    if cache_rank is None:
        max_table_rows = _MAX_TABLE_BYTES // (8 * ceil_div(row_count, 64))
        cache_rank = int(np.clip(max_table_rows.bit_length() - 1, 2, 8))
    return ceil_div(capacity, ceil_div(capacity, cache_rank))


def pack_columns(columns: Array) -> Array:
    """Return `columns`, a Boolean array of shape (components, rows), bit-packed into 64-bit words."""
    packed_bytes = np.zeros((len(columns), 8 * ceil_div(columns.shape[1], 64)), np.uint8)
    packed_bytes[:, : ceil_div(columns.shape[1], 8)] = np.packbits(columns, axis=1, bitorder="little")
    return packed_bytes.view(np.uint64)


def unpack_columns(packed_columns: Array, row_count: int) -> Array:
    return np.unpackbits(packed_columns.view(np.uint8), axis=1, count=row_count, bitorder="little").view(bool)


class Factors:
    """The factors of all modes, with space for `capacity` components. They are replicated on every process."""

    def __init__(self, shape: Sequence[int], capacity: int, cache_rank: int | None) -> None:
        self.shape = tuple(shape)
        self.capacity = capacity
        self.cache_rank = cache_rank
        self.word_count = 1 << (ceil_div(capacity, 64) - 1).bit_length()  # jit/bits.py requires a power of two.
        self._row_offsets = np.cumsum([0, *shape])
        self.masks = np.zeros((self._row_offsets[-1], self.word_count), np.uint64)  # The rows of all modes, stacked.
        column_offsets = capacity * np.cumsum([0, *(ceil_div(length, 64) for length in shape)])
        packed_columns = np.zeros(column_offsets[-1], np.uint64)
        self.columns = [words.reshape(capacity, -1) for words in np.split(packed_columns, column_offsets[1:-1])]
        # The argument of the kernels that read several modes.
        self.kernel_arrays = (self.masks, self._row_offsets, packed_columns, column_offsets)
        self.column_hashes = np.zeros((len(shape), capacity), np.uint64)  # 0 for an empty column.
        self._mode_arrays = [
            (self.get_row_masks(mode), self.columns[mode], self.column_hashes[mode]) for mode in range(len(shape))
        ]
        self._singleton_masks = self.to_masks([1 << component for component in range(capacity)])
        self._cache_tables = [self._allocate_cache_tables(mode) for mode in range(len(shape))]
        self._stale_components = [0] * len(shape)  # By mode, a bitset of the columns whose table rows are out of date.

    def _allocate_cache_tables(self, mode: int) -> tuple[Array, Array, int]:
        key_bits = compute_key_bits(self.capacity, self.shape[mode], self.cache_rank)
        components = range(self.capacity)
        table_masks = self.to_masks(
            [to_bitset(components[start : start + key_bits]) for start in components[::key_bits]]
        )
        tables = allocate_packed_zeros(len(table_masks) << key_bits, self.columns[mode].shape[1])
        return tables, table_masks, key_bits

    def to_masks(self, bitsets: Sequence[int]) -> Array:
        """Return an array with a row of `word_count` words for each of `bitsets`."""
        buffer = bytearray().join([bitset.to_bytes(8 * self.word_count, "little") for bitset in bitsets])
        return np.frombuffer(buffer, np.uint64).reshape(len(bitsets), self.word_count)

    def to_singleton_masks(self, components: Sequence[int], last_bitset: int) -> Array:
        """Return a mask with one bit for each of `components`, followed by the mask of `last_bitset`."""
        masks = np.empty((len(components) + 1, self.word_count), np.uint64)
        self._singleton_masks.take(components, axis=0, out=masks[:-1])
        masks[-1] = self.to_masks([last_bitset])
        return masks

    def get_row_masks(self, mode: int) -> Array:
        return self.masks[self._row_offsets[mode] : self._row_offsets[mode + 1]]

    def get_columns(self, mode: int, components: Sequence[int]) -> Array:
        """Return the columns of `components` in `mode`, as a Boolean array of shape (components, rows)."""
        return unpack_columns(self.columns[mode][list(components)], self.shape[mode])

    def get_block_hashes(self, components: Sequence[int]) -> list[tuple[int, ...]]:
        """Return the column hashes of each of `components`. Equal blocks have equal tuples."""
        return list(zip(*self.column_hashes[:, components].tolist(), strict=True))

    def set_columns(self, mode: int, components: Sequence[int], columns: Array) -> None:
        self.set_packed_columns(mode, components, pack_columns(columns))

    def set_packed_columns(self, mode: int, components: Sequence[int], packed_columns: Array) -> None:
        _write_columns(*self._mode_arrays[mode], np.array(components, np.int64), packed_columns)
        self._stale_components[mode] |= to_bitset(components)

    def set_region_columns(self, mode: int, regions: Array, packed_columns: Array, changed_components: int) -> None:
        """Give each component of `regions[i]` the column `packed_columns[i]`.

        The bitset `changed_components` must include every component whose column changes.
        """
        _write_region_columns(*self._mode_arrays[mode], regions, packed_columns)
        self._stale_components[mode] |= changed_components

    def fill_columns(self, mode: int, components: Sequence[int], value: bool) -> None:
        """Set every entry of the columns of `components` in `mode` to `value`."""
        bitset = to_bitset(components)
        _fill_columns(*self._mode_arrays[mode], self.to_masks([bitset]), value)
        self._stale_components[mode] |= bitset

    def get_cache_tables(self, mode: int, components: int) -> tuple[Array, Array, int]:
        """Return the concatenated cache tables of `mode`, the component mask of each table, and the bits per key.

        A table has the OR of every subset of its columns (Algorithm 5). It is up to date for the bitset `components`.
        The paper caches M_s; here the mode being updated is the packed one, so that mode is cached.
        """
        if stale_components := self._stale_components[mode] & components:
            tables, _, key_bits = self._cache_tables[mode]
            _refresh_tables(tables, key_bits, self.columns[mode], self.to_masks([stale_components])[0])
            self._stale_components[mode] &= ~stale_components
        return self._cache_tables[mode]


@compile_helper
def _hash_column(columns: Array, component: int) -> Any:
    digest = np.uint64(0)
    for word in range(columns.shape[1]):
        if columns[component, word]:
            digest += mix_bits(columns[component, word] ^ mix_bits(np.uint64(word + 1)))
    return digest


@compile_helper
def _write_column(masks: Array, columns: Array, hashes: Array, component: int, source: Array, index: int) -> None:
    """Copy `source[index]` to the column of `component`, and update the row `masks` and the `hashes` to match."""
    is_changed = False
    for word in range(columns.shape[1]):
        changed_bits = columns[component, word] ^ source[index, word]
        columns[component, word] = source[index, word]
        while changed_bits:
            row = 64 * word + find_lowest_bit(changed_bits)
            masks[row, component >> 6] ^= np.uint64(1) << np.uint64(component & 63)
            changed_bits &= changed_bits - np.uint64(1)
            is_changed = True
    if is_changed:
        hashes[component] = _hash_column(columns, component)


@compile_kernel
def _write_columns(masks: Array, columns: Array, hashes: Array, components: Array, source: Array) -> None:
    for index in range(len(components)):
        _write_column(masks, columns, hashes, components[index], source, index)


@compile_kernel
def _write_region_columns(masks: Array, columns: Array, hashes: Array, regions: Array, source: Array) -> None:
    components = np.empty(len(columns), np.intp)
    for region in range(len(regions)):
        for index in range(list_set_bits(components, regions, region)):
            _write_column(masks, columns, hashes, components[index], source, region)


@compile_kernel
def _fill_columns(masks: Array, columns: Array, hashes: Array, selection: Array, value: bool) -> None:
    fill_word = ~np.uint64(0) * np.uint64(value)
    components = np.empty(len(columns), np.intp)
    for word in range(masks.shape[1]):
        preserved_bits = ~selection[0, word]
        added_bits = selection[0, word] & fill_word
        for row in range(len(masks) if selection[0, word] else 0):
            masks[row, word] = masks[row, word] & preserved_bits | added_bits
    for index in range(list_set_bits(components, selection, 0)):
        columns[components[index]].fill(fill_word)
        columns[components[index], -1] >>= np.uint64(-len(masks) % 64)
        hashes[components[index]] = hashes[components[0]] if index else _hash_column(columns, components[0])


@compile_kernel
def _refresh_tables(tables: Array, key_bits: int, columns: Array, stale_mask: Array) -> None:
    for component in range(len(columns)):
        if stale_mask[component >> 6] >> np.uint64(component & 63) & np.uint64(1):
            table_start = (component // key_bits) << key_bits
            bit = 1 << (component % key_bits)
            for key in range(table_start, table_start + (1 << key_bits)):
                if key & bit:
                    for word in range(columns.shape[1]):
                        tables[key, word] = tables[key ^ bit, word] | columns[component, word]
