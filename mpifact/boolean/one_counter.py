"""Kernels that count the uncovered ones in a partition.

A region is the union of some components' blocks, unrestricted in the mode being updated. For each region and each row
of that mode, the kernels count the ones inside the region that no other active component covers. No two regions share
a component. Only fibers inside a region are read.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from mpifact.common import Array
from mpifact.jit.bits import (
    WORDS_PER_REGISTER,
    accumulate_bit_counts,
    clear_bits,
    extract_word,
    find_lowest_bit,
    has_any_bit,
)
from mpifact.jit.compiler import compile_allocating_helper, compile_helper, compile_kernel
from mpifact.jit.vectors import allocate_scratch, load, prefetch, splat, store

_BATCH_SIZE = 512  # In fibers.
_PREFETCH_DISTANCE = 16  # In fibers.
_MAX_PREFETCH_LINES = 16  # Cache lines per fiber. The hardware prefetcher handles the rest of a longer fiber.
_SHORT_FIBER_SIZE = np.uint64(4)  # In ones.


@cache
def get_one_counter(word_count: int, order: int, is_packed: bool) -> Callable[..., None]:
    """Return the kernel for masks of `word_count` words, a tensor of `order` modes, and packed or sparse fibers."""

    @compile_kernel
    def count_ones(
        one_counts: Array, regions: Array, active_mask: Array, masks: Array,
        run_rows: Array, run_offsets: Array, middle_rows: Array, fiber_data: Any,
    ) -> None:  # fmt: skip
        active = load(active_mask, 0, word_count)
        query_mask, region_by_component = _build_region_index(regions, active)
        if is_packed:
            bits, tables, table_masks, key_bits = fiber_data
            width = 64 * (bits.shape[1] + WORDS_PER_REGISTER)
            # One byte for each row, in the interleaved order of `accumulate_bit_counts`.
            byte_counters = allocate_scratch(len(regions) * width, np.uint8).reshape((len(regions), width))
            pending_counts = np.zeros(len(regions), np.int64)
            table_rows = np.empty(len(table_masks), np.uint64)
        else:
            offsets, rows, row_masks = fiber_data
        fibers = np.empty(_BATCH_SIZE, np.uint64)
        fiber_masks = np.empty(_BATCH_SIZE * word_count, np.uint64)
        run = np.intp(0)
        next_fiber = np.uint64(0)
        while run < len(run_rows):
            count, run, next_fiber = _gather_fiber_batch(
                fibers, fiber_masks, query_mask, masks, run_rows, run_offsets, middle_rows,
                word_count, order - 2, run, next_fiber,
            )  # fmt: skip
            for index in range(count):
                fiber = fibers[index]
                mask = load(fiber_masks, index * word_count, word_count)
                prefetched_fiber = np.intp(fibers[min(index + _PREFETCH_DISTANCE, count - 1)])
                if is_packed:
                    for line in range(min((bits.shape[1] + 7) >> 3, _MAX_PREFETCH_LINES)):
                        prefetch(bits, prefetched_fiber * bits.shape[1] + 8 * line, 1)
                else:
                    prefetch(rows, np.intp(offsets[np.uint64(prefetched_fiber)]), 1)
                remaining = mask & query_mask
                while has_any_bit(remaining):
                    region = region_by_component[find_lowest_bit(remaining)]
                    components = load(regions, region * word_count, word_count)
                    remaining = clear_bits(remaining, components)
                    others = clear_bits(mask & active, components)
                    if is_packed:
                        lookup_count = _list_table_rows(table_rows, others, table_masks, key_bits)
                        _count_packed_fiber(byte_counters, region, bits, fiber, tables, table_rows, lookup_count)
                        pending_counts[region] += 1
                        if pending_counts[region] == 255:
                            _flush_byte_counters(one_counts, byte_counters, pending_counts, region)
                    else:
                        start = offsets[fiber]
                        stop = offsets[fiber + np.uint64(1)]
                        _count_sparse_fiber(one_counts, region, rows, start, stop, row_masks, others, word_count)
        if is_packed:
            for region_index in range(len(regions)):
                _flush_byte_counters(one_counts, byte_counters, pending_counts, region_index)

    return count_ones


@compile_allocating_helper
def _build_region_index(regions: Array, template: Any) -> tuple[Any, Array]:
    """Return the union of `regions`, as a vector of the width of `template`, and each component's region index."""
    union = splat(0, template)
    region_by_component = np.empty(64 * regions.shape[1], np.uint32)
    for region in range(len(regions)):
        union |= load(regions, region * regions.shape[1], template)
        for word in range(regions.shape[1]):
            bits = regions[region, word]
            while bits:
                region_by_component[64 * word + find_lowest_bit(bits)] = region
                bits &= bits - np.uint64(1)
    return union, region_by_component


@compile_helper
def _gather_fiber_batch(
    fibers: Array, fiber_masks: Array, query_mask: Any, masks: Array, run_rows: Array, run_offsets: Array,
    middle_rows: Array, word_count: int, middle_mode_count: int, run: int, next_fiber: Any,
) -> tuple[int, int, Any]:  # fmt: skip
    """Write to `fibers` a batch of those that intersect `query_mask`. Return their count, and the next run and fiber.

    The inner loop is branchless, and batching lets the caller prefetch the fibers' data.
    """
    count = 0
    while run < len(run_rows) and count < _BATCH_SIZE // 2:
        run_mask = load(masks, run_rows[run] * word_count, query_mask)
        stop = run_offsets[run + 1]
        if has_any_bit(run_mask & query_mask):
            stop = min(stop, next_fiber + np.uint64(_BATCH_SIZE // 2))
            for fiber in range(next_fiber, stop):
                mask = run_mask
                for mode in range(middle_mode_count):
                    mask &= load(masks, middle_rows[fiber, np.uint64(mode)] * word_count, query_mask)
                fibers[np.uint64(count)] = fiber
                store(fiber_masks, count * word_count, mask)
                count += has_any_bit(mask & query_mask)
        next_fiber = stop
        run += stop == run_offsets[run + 1]
    return count, run, next_fiber


@compile_helper
def _list_table_rows(table_rows: Array, key: Array, table_masks: Array, key_bits: int) -> int:
    """Write to `table_rows` the cache table rows whose OR is the union of the columns in `key`. Return their count."""
    count = 0
    while has_any_bit(key):
        table = np.uint32(find_lowest_bit(key)) // np.uint32(key_bits)
        table_rows[count] = (table << key_bits) | (extract_word(key, table * key_bits) & ((1 << key_bits) - 1))
        key = clear_bits(key, load(table_masks, table * table_masks.shape[1], key))
        count += 1
    return count


@compile_helper
def _count_packed_fiber(
    byte_counters: Array, region: int, bits: Array, fiber: int, tables: Array, table_rows: Array, lookup_count: int
) -> None:
    fiber_words = bits.shape[1]
    for word in range(0, fiber_words, WORDS_PER_REGISTER):
        uncovered = load(bits, np.intp(fiber) * fiber_words + word, WORDS_PER_REGISTER)
        for lookup in range(lookup_count):
            covered = load(tables, np.intp(table_rows[lookup]) * fiber_words + word, WORDS_PER_REGISTER)
            uncovered = clear_bits(uncovered, covered)
        accumulate_bit_counts(byte_counters, region * byte_counters.shape[1] + 64 * word, uncovered)


@compile_helper
def _count_sparse_fiber(
    one_counts: Array, region: int, rows: Array, start: Any, stop: Any, row_masks: Array, others: Any, word_count: int
) -> None:
    if has_any_bit(others):
        for entry in range(start, stop):
            is_covered = has_any_bit(load(row_masks, rows[entry] * word_count, others) & others)
            one_counts[region, rows[entry]] += not is_covered
    elif stop - start <= _SHORT_FIBER_SIZE:  # A fixed trip count avoids a branch misprediction at the loop exit.
        for offset in range(_SHORT_FIBER_SIZE):
            one_counts[region, rows[min(start + offset, stop - np.uint64(1))]] += start + offset < stop
    else:
        for entry in range(start, stop):
            one_counts[region, rows[entry]] += 1


@compile_helper
def _flush_byte_counters(one_counts: Array, byte_counters: Array, pending_counts: Array, region: int) -> None:
    """Add the `byte_counters` of `region` to `one_counts`, and reset them."""
    if pending_counts[region]:
        for byte in range((one_counts.shape[1] + 7) // 8):
            start = byte // (8 * WORDS_PER_REGISTER) * 64 * WORDS_PER_REGISTER + byte % (8 * WORDS_PER_REGISTER)
            for bit in range(min(8, one_counts.shape[1] - 8 * byte)):
                counter = np.uint64(start + 8 * WORDS_PER_REGISTER * bit)
                one_counts[region, np.uint64(8 * byte + bit)] += byte_counters[region, counter]
        for index in range(byte_counters.shape[1]):
            byte_counters[region, index] = 0
        pending_counts[region] = 0
