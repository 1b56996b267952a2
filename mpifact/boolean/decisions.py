"""Kernels that compute a factor's entries from the reduced counts."""

import numpy as np

from mpifact.common import Array
from mpifact.jit.bits import find_lowest_bit, pack_nonzero_bits
from mpifact.jit.compiler import compile_allocating_helper, compile_helper, compile_kernel


@compile_helper
def _is_member(row_masks: Array, row: int, regions: Array, region: int) -> bool:
    common = np.uint64(0)
    for word in range(row_masks.shape[1]):
        common |= row_masks[row, word] & regions[region, word]
    return common != 0


@compile_kernel
def list_candidate_rows(
    region_offsets: Array, candidate_rows: Array, one_counts: Array, columns: Array, regions: Array, only_members: bool
) -> None:
    """Write to `candidate_rows` each region's members and, unless `only_members`, its rows with an uncovered one.

    `one_counts` is read 64 elements at a time, so its buffer must be padded after the last element.
    """
    count = 0
    row_count = one_counts.shape[1]
    for region in range(len(regions)):
        first_word = 0
        while regions[region, first_word] == 0:
            first_word += 1
        component = 64 * first_word + find_lowest_bit(regions[region, first_word])
        for word in range(columns.shape[1]):
            bits = columns[component, word]
            if not only_members:
                bits |= pack_nonzero_bits(one_counts, region * row_count + 64 * word)
            while bits and 64 * word + find_lowest_bit(bits) < row_count:
                candidate_rows[count] = 64 * word + find_lowest_bit(bits)
                bits &= bits - np.uint64(1)
                count += 1
        region_offsets[region + 1] = count


@compile_allocating_helper
def _select_rows(
    rows: Array, one_counts: Array, cell_counts: Array, one_weight: float,
    row_masks: Array, regions: Array, region: int, min_size: int,
) -> Array:  # fmt: skip
    """Return a mask of the `rows` with a positive gain, extended to `min_size` rows by those with the smallest loss.

    Current members win ties, so that repeated updates converge.
    """
    is_selected = np.empty(len(rows), np.bool_)
    count = 0
    for index, row in enumerate(rows):
        is_selected[index] = (
            len(rows) >= min_size and one_weight * one_counts[row] > cell_counts[index] - one_counts[row]
        )
        count += is_selected[index]
    for _ in range(min_size - count if count else 0):
        best_index = 0
        best_gain = -np.inf
        for index, row in enumerate(rows):
            gain = one_weight * one_counts[row] - (cell_counts[index] - one_counts[row])
            if not is_selected[index] and (
                gain > best_gain or (gain == best_gain and _is_member(row_masks, row, regions, region))
            ):
                best_index = index
                best_gain = gain
        is_selected[best_index] = True
    return is_selected


@compile_kernel
def subtract_unknown_cells(
    cell_counts: Array, region_offsets: Array, candidate_rows: Array, unknown_counts: Array
) -> None:
    for region in range(len(unknown_counts)):
        for index in range(region_offsets[region], region_offsets[region + 1]):
            cell_counts[index] -= unknown_counts[region, candidate_rows[index]]


@compile_kernel
def compute_best_columns(
    totals: Array, columns: Array, region_offsets: Array, candidate_rows: Array, one_counts: Array, cell_counts: Array,
    one_weight: float, row_masks: Array, regions: Array, min_size: int,
) -> None:  # fmt: skip
    """Write each region's best column, bit-packed, to `columns` (Algorithm 4, line 12).

    A row is selected if the weighted ones that it would cover exceed the zeros. A row of `totals` has the ones and
    zeros that only the region covers now, the same two counts with the best column, and the number of changed rows.
    """
    totals.fill(0)
    columns.fill(0)
    for region in range(len(regions)):
        start = region_offsets[region]
        rows = candidate_rows[start : region_offsets[region + 1]]
        is_selected = _select_rows(
            rows, one_counts[region], cell_counts[start:], one_weight, row_masks, regions, region, min_size
        )
        for index, row in enumerate(rows):
            one_count = one_counts[region, row]
            zero_count = cell_counts[start + index] - one_counts[region, row]
            was_member = _is_member(row_masks, row, regions, region)
            is_member = is_selected[index]
            totals[region, 0] += was_member * one_count
            totals[region, 1] += was_member * zero_count
            totals[region, 2] += is_member * one_count
            totals[region, 3] += is_member * zero_count
            totals[region, 4] += was_member != is_member
            columns[region, row >> 6] |= np.uint64(is_member) << np.uint64(row & 63)
