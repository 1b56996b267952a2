"""The kernel that counts uncovered cells. It needs no tensor data, and reads only the factor rows inside a region.

Of the modes that are not being updated, the one with the most rows inside the region is bit-packed. The others are
merged into slabs: the distinct ANDs of one row mask from each mode.

A parameter named `template` is a mask that only supplies the vector width to `load` and `splat`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from mpifact.common import Array
from mpifact.jit.bits import clear_bits, find_lowest_bit, has_any_bit, popcount
from mpifact.jit.compiler import compile_allocating_helper, compile_helper, compile_kernel
from mpifact.jit.vectors import extract_lane, load, splat, store


@cache
def get_cell_counter(word_count: int) -> Callable[..., None]:
    """Return the kernel for masks of `word_count` words."""

    @compile_kernel
    def count_cells(
        cell_counts: Array, local_start: int, local_stop: int, region_offsets: Array, candidate_rows: Array,
        regions: Array, active_mask: Array, row_masks: Array, other_modes: Array, factors: Any,
    ) -> None:  # fmt: skip
        """Count, for each of `candidate_rows[local_start:local_stop]`, its region's cells that no other block covers.

        Region g has the candidates `region_offsets[g]:region_offsets[g + 1]`, which are indices into `row_masks`.
        """
        component_buffer = np.empty(64 * word_count, np.uint64)
        for region_index in range(len(regions)):
            start = max(region_offsets[region_index], local_start)
            stop = min(region_offsets[region_index + 1], local_stop)
            if start >= stop:
                continue
            region = load(regions, region_index * word_count, word_count)
            others = clear_bits(load(active_mask, 0, word_count), region)
            components = component_buffer[: _list_components(component_buffer, region, word_count)]
            slabs, weights, widest_masks = _build_slabs(factors, other_modes, components, region, others | region)
            others &= _compute_union(slabs, region) & _compute_union(widest_masks, region)

            # Rows with the same pattern of overlapping components have the same count.
            patterns = np.empty((stop - start, word_count), np.uint64)
            for index in range(start, stop):
                pattern = load(row_masks, candidate_rows[index] * word_count, word_count) & others
                store(patterns, (index - start) * word_count, pattern)
            patterns, pattern_indices = _deduplicate_masks(patterns, np.zeros(len(patterns)), region)
            counts = _count_uncovered_cells(patterns, slabs, weights, widest_masks, region, others, word_count)
            for index in range(start, stop):
                cell_counts[index] = counts[pattern_indices[index - start]]

    return count_cells


@compile_allocating_helper
def _build_slabs(
    factors: Any, modes: Array, components: Array, region: Any, relevant: Any
) -> tuple[Array, Array, Array]:
    """Return the slabs of `region`, their multiplicities, and its row masks in the mode with the most rows."""
    word_count = factors[0].shape[1]
    slabs = np.empty((1, word_count), np.uint64)
    weights = np.ones(1)
    widest_masks = np.empty((0, word_count), np.uint64)
    store(slabs, 0, relevant)
    for index, mode in enumerate(modes):
        masks = _gather_member_masks(factors, mode, components, relevant)
        if len(masks) > len(widest_masks):
            masks, widest_masks = widest_masks, masks
        if index:
            multiplicities = np.ones(len(masks))
            masks = _deduplicate_masks(masks, multiplicities, region)[0]
            count = 0
            products = np.zeros(len(slabs) * len(masks))
            merged = np.empty((len(products), word_count), np.uint64)
            for slab in range(len(slabs)):
                for member in range(len(masks)):
                    intersection = load(slabs, slab * word_count, region) & load(masks, member * word_count, region)
                    store(merged, count * word_count, intersection)
                    products[count] = weights[slab] * multiplicities[member]
                    count += has_any_bit(intersection & region)
            slabs = _deduplicate_masks(merged[:count], products, region)[0] if index > 1 else merged[:count]
            weights = products
    return slabs, weights, widest_masks


@compile_allocating_helper
def _gather_member_masks(factors: Any, mode: int, components: Array, relevant: Any) -> Array:
    """Return the `relevant` bits of the mask of each row of `mode` that is in any of `components`."""
    masks, row_offsets, packed_columns, column_offsets = factors
    column_words = (row_offsets[mode + 1] - row_offsets[mode] + 63) >> 6
    word_count = masks.shape[1]
    member_bits = np.zeros(column_words, np.uint64)
    for component in components:
        column = packed_columns[column_offsets[mode] + np.intp(component) * column_words :]
        for word in range(column_words):
            member_bits[word] |= column[word]
    count = 0
    for bits in member_bits:
        count += popcount(bits)
    member_masks = np.empty((count, word_count), np.uint64)
    count = 0
    for word, bits in enumerate(member_bits):
        while bits:
            row = row_offsets[mode] + 64 * word + find_lowest_bit(bits)
            store(member_masks, count * word_count, load(masks, row * word_count, relevant) & relevant)
            bits &= bits - np.uint64(1)
            count += 1
    return member_masks


@compile_allocating_helper
def _count_uncovered_cells(
    patterns: Array, slabs: Array, weights: Array, widest_masks: Array, region: Any, others: Any, word_count: int
) -> Array:
    """Return the uncovered cell count for each of `patterns`, processing 64 rows of `widest_masks` at a time.

    An inverted index lets each overlapping component visit only the patterns that contain it.
    """
    region_components = np.empty(64 * word_count, np.uint64)
    overlapping = np.empty(64 * word_count, np.uint64)
    columns = np.zeros(((len(widest_masks) + 63) >> 6, 64 * word_count), np.uint64)
    for row in range(len(widest_masks)):
        row_mask = load(widest_masks, row * word_count, region) & (region | others)
        for index in range(_list_components(overlapping, row_mask, word_count)):
            columns[np.uint64(row >> 6), overlapping[index]] |= np.uint64(1) << np.uint64(row & 63)
    offsets, pattern_indices = _build_inverted_index(patterns, region, word_count)
    counts = np.zeros(len(patterns))
    covered_bits = np.zeros(len(patterns), np.uint64)
    common_count = 0.0  # Cells that no other component overlaps.
    for slab in range(len(slabs)):
        mask = load(slabs, slab * word_count, region)
        weight = weights[slab]
        region_count = _list_components(region_components, mask & region, word_count)
        overlapping_count = _list_components(overlapping, mask & others, word_count)
        for word in range(len(columns)):
            region_bits = np.uint64(0)
            has_overlap = False
            for index in range(region_count):
                region_bits |= columns[word, region_components[index]]
            for index in range(overlapping_count):
                bits = columns[word, overlapping[index]] & region_bits
                if bits:
                    has_overlap = True
                    for offset in range(offsets[overlapping[index]], offsets[overlapping[index] + np.uint64(1)]):
                        covered_bits[np.uint32(pattern_indices[offset])] |= bits
            if has_overlap:
                for pattern in range(len(patterns)):
                    counts[pattern] += weight * np.int32(popcount(region_bits ^ covered_bits[pattern]))
                    covered_bits[pattern] = 0
            else:
                common_count += weight * popcount(region_bits)
    for pattern in range(len(patterns)):
        counts[pattern] += common_count
    return counts


@compile_allocating_helper
def _build_inverted_index(masks: Array, template: Any, word_count: int) -> tuple[Array, Array]:
    """Return (offsets, indices), where `indices[offsets[c]:offsets[c + 1]]` are the `masks` with component c."""
    offsets = np.zeros(64 * word_count + 1, np.uint64)
    components = np.empty(64 * word_count, np.uint64)
    count = np.uint64(0)
    for mask in range(len(masks)):
        for index in range(_list_components(components, load(masks, mask * word_count, template), word_count)):
            offsets[components[index]] += np.uint64(1)
    for component in range(len(offsets)):
        count += offsets[component]
        offsets[component] = count
    mask_indices = np.zeros(np.intp(count), np.int32)
    for mask in range(len(masks)):
        for index in range(_list_components(components, load(masks, mask * word_count, template), word_count)):
            offsets[components[index]] -= np.uint64(1)
            mask_indices[offsets[components[index]]] = mask
    return offsets, mask_indices


@compile_helper
def _list_components(components: Array, mask: Any, word_count: int) -> int:
    """Write the indices of the set bits of `mask` to `components`, and return their count."""
    count = 0
    for word in range(word_count):
        bits = extract_lane(mask, word)
        while bits:
            components[np.uint64(count)] = 64 * word + find_lowest_bit(bits)
            bits &= bits - np.uint64(1)
            count += 1
    return count


@compile_helper
def _compute_union(masks: Array, template: Any) -> Any:
    union = splat(0, template)
    for index in range(len(masks)):
        union |= load(masks, index * masks.shape[1], template)
    return union


@compile_allocating_helper
def _deduplicate_masks(masks: Array, weights: Array, template: Any) -> tuple[Array, Array]:
    """Move the distinct `masks` to the front and sum their `weights`. Return them, and each mask's new index."""
    word_count = masks.shape[1]
    table_size = 16
    distinct_count = 0
    while table_size < 2 * len(masks):
        table_size *= 2
    slots = np.zeros(table_size, np.int32)  # An open-addressing hash table of new indices plus 1.
    new_indices = np.zeros(len(masks), np.int32)
    for index in range(len(masks)):
        mask = load(masks, index * word_count, template)
        digest = np.uint64(0)
        for word in range(word_count):
            digest = (digest ^ (digest >> np.uint64(29)) ^ masks[index, word]) * np.uint64(0x9E3779B97F4A7C15)
        slot = np.int64((digest >> np.uint64(32)) * np.uint64(table_size) >> np.uint64(32))
        while slots[slot] and has_any_bit(mask ^ load(masks, (slots[slot] - 1) * word_count, template)):
            slot = (slot + 1) & (table_size - 1)
        if slots[slot]:
            weights[slots[slot] - 1] += weights[index]
        else:
            store(masks, distinct_count * word_count, mask)
            weights[distinct_count] = weights[index]
            distinct_count += 1
            slots[slot] = distinct_count
        new_indices[index] = slots[slot] - 1
    return masks[:distinct_count], new_indices
