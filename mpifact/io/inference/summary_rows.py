"""Find the summary rows of a matrix, such as totals, subtotals and means. Its transpose gives the summary columns.

A summary row equals the sum or the mean of a contiguous range of other rows, its operands. A label such as "Total" is a
hint, which lowers the evidence that is needed and is never enough by itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mpifact.common import Array, sort_distinct
from mpifact.io.inference.statistic_rows import find_statistic_rows
from mpifact.io.inference.summary_evidence import (
    OperandSums,
    compute_evidence,
    find_common_resolution,
    is_evidence_sufficient,
)

_MAX_LEVELS = 6  # The maximum nesting depth of totals over subtotals.
_SIZE_TOLERANCE = 0.01  # The maximum relative error between a row's sum and its operands' sum for a per-cell check.
_EDGE_ROWS = 2  # The number of rows at each end of the matrix in which a summary needs no hint.
# The minimum operand count of a summary with no hint. In exact low-rank data, a row is often the sum of two other rows.
_MIN_OPERANDS_WITHOUT_HINT = 3
_MIN_SUBTOTAL_COVERAGE = 0.5  # The minimum fraction of rows that unhinted subtotals and their operands must cover.


@dataclass(frozen=True)
class _Candidates:
    """Candidate summary rows: row `rows[i]` may summarize the other rows in `range(starts[i], stops[i])`."""

    rows: Array
    starts: Array
    stops: Array


def find_summary_rows(values: Array, has_hint: Array, statistics: Array | None = None) -> Array:
    """Return whether each row of `values`, in which NaN is missing, is a summary of other rows. `statistics` is the
    result of `identify_statistics` for the rows' labels.

    >>> values = np.array([[1.5, 20.0], [2.25, np.nan], [4.0, 31.0], [7.75, 51.0]])
    >>> find_summary_rows(values, np.array([False, True, False, True])).tolist()
    [False, False, False, True]
    """
    is_summary = np.zeros(len(values), bool)
    if statistics is not None:
        is_summary = find_statistic_rows(values, statistics, has_hint)
    for level in range(_MAX_LEVELS):
        is_remaining = ~is_summary if is_summary.any() else slice(None)
        is_new = _find_innermost_summaries(
            values[is_remaining], has_hint[is_remaining], min_hinted_operands=1 if level else 2
        )
        if not is_new.any():
            break
        is_summary[is_remaining] = is_new
    return is_summary


def _find_innermost_summaries(values: Array, has_hint: Array, min_hinted_operands: int) -> Array:
    """Return whether each row is a summary of a range that contains no other summary without a hint."""
    row_count = len(values)
    is_summary = np.zeros(row_count, bool)
    if row_count < 3:
        return is_summary
    min_operands = np.where(has_hint, min_hinted_operands, _MIN_OPERANDS_WITHOUT_HINT)
    all_rows = np.ones(row_count, bool)
    for candidates in _iter_delimited_ranges(has_hint):
        for is_operand in [all_rows, ~has_hint] if has_hint.any() else [all_rows]:
            is_match, operand_counts = _check_arithmetic(values, is_operand, candidates, has_hint)
            is_summary[candidates.rows[is_match & (operand_counts >= min_operands[candidates.rows])]] = True
    for candidates in _iter_matching_ranges(values):
        is_match, operand_counts = _check_arithmetic(values, all_rows, candidates, has_hint)
        is_match &= operand_counts >= 2
        is_systematic = (
            is_match.sum() > 1 and np.sum(operand_counts[is_match] + 1) >= _MIN_SUBTOTAL_COVERAGE * row_count
        )
        is_summary[candidates.rows[is_match & (is_systematic | has_hint[candidates.rows])]] = True
    return is_summary


def _iter_delimited_ranges(has_hint: Array) -> Iterator[_Candidates]:
    """Yield the range of all rows for the hinted rows and the edge rows, and the ranges between hinted rows."""
    row_count = len(has_hint)
    hinted = np.flatnonzero(has_hint)
    rows = sort_distinct(np.r_[hinted, :_EDGE_ROWS, row_count - _EDGE_ROWS : row_count])
    yield _Candidates(rows, np.zeros_like(rows), np.full_like(rows, row_count))
    if len(hinted):
        yield _Candidates(hinted, np.r_[0, hinted[:-1] + 1], hinted)
        yield _Candidates(hinted, hinted + 1, np.r_[hinted[1:], row_count])


def _iter_matching_ranges(values: Array) -> Iterator[_Candidates]:
    """Yield the ranges whose sums are nearest to a row's sum: the ranges that directly precede a row, and the ranges
    of a block of subtotals below all its operands. Both searches are then repeated in reverse row order.

    The sums are over the columns with no negative value, so that a binary search finds the range.
    """
    row_count = len(values)
    sizes = np.zeros(row_count)
    for column in values.T:
        if not (column < 0).any():
            sizes += np.fmax(column, 0)
    for match_ranges in (_match_preceding_ranges, _match_subtotal_block):
        yield match_ranges(sizes)
        mirrored = match_ranges(sizes[::-1])
        yield _Candidates(row_count - 1 - mirrored.rows, row_count - mirrored.stops, row_count - mirrored.starts)


def _match_preceding_ranges(sizes: Array) -> _Candidates:
    """Return the rows whose sum in `sizes` equals the sum of two or more immediately preceding rows, within the
    relative tolerance `_SIZE_TOLERANCE`."""
    prefix_sums = np.r_[0, sizes.cumsum()]
    rows = 2 + np.flatnonzero(sizes[2:] > (1 - _SIZE_TOLERANCE) * (sizes[1:-1] + sizes[:-2]))
    targets = prefix_sums[rows] - sizes[rows]
    starts = _find_nearest_indices(prefix_sums, targets)
    is_near = np.abs(prefix_sums[starts] - targets) <= _SIZE_TOLERANCE * sizes[rows]
    return _Candidates(rows[is_near], starts[is_near], rows[is_near])


def _match_subtotal_block(sizes: Array) -> _Candidates:
    """Return a block of rows whose sums in `sizes` match the sums of consecutive ranges of all preceding rows, such as
    4 quarters after 12 months. The block has half of the total sum, or a third if a grand total follows it."""
    prefix_sums = np.r_[0, sizes.cumsum()]
    for copy_count in (2, 3):
        operand_sum = prefix_sums[-1] / copy_count
        block_start, block_stop = _find_nearest_indices(prefix_sums, np.array([operand_sum, 2 * operand_sum]))
        if block_start < 2 * (block_stop - block_start):
            continue
        rows = np.arange(block_start, block_stop)
        targets = prefix_sums[block_start : block_stop + 1] - prefix_sums[block_start]
        bounds = _find_nearest_indices(prefix_sums[: block_start + 1], targets)
        if (np.abs(np.diff(prefix_sums[bounds]) - sizes[rows]) <= _SIZE_TOLERANCE * sizes[rows]).all():
            return _Candidates(rows, bounds[:-1], bounds[1:])
    no_rows = np.empty(0, np.intp)
    return _Candidates(no_rows, no_rows, no_rows)


def _find_nearest_indices(ascending: Array, targets: Array) -> Array:
    """Return the index of the item of `ascending` that is nearest to each target."""
    upper = ascending.searchsorted(targets).clip(max=len(ascending) - 1)
    lower = np.maximum(upper - 1, 0)
    return np.where(ascending[upper] - targets < targets - ascending[lower], upper, lower)


def _check_arithmetic(
    values: Array, is_operand: Array, candidates: _Candidates, has_hint: Array
) -> tuple[Array, Array]:
    """Return whether each candidate summarizes the rows of its range selected by `is_operand`, and each candidate's
    operand count."""
    if not len(candidates.rows):
        return np.zeros(0, bool), np.zeros(0, int)
    bounds = sort_distinct(np.r_[candidates.starts, candidates.stops, 0, len(values)])
    start_indices = bounds.searchsorted(candidates.starts)
    stop_indices = bounds.searchsorted(candidates.stops)
    is_inside = (candidates.starts <= candidates.rows) & (candidates.rows < candidates.stops)

    def sum_ranges(terms: Array) -> Array:
        prefix_sums = np.r_[0, np.add.reduceat(terms, bounds[:-1], dtype=float).cumsum()]
        return prefix_sums[stop_indices] - prefix_sums[start_indices] - is_inside * terms[candidates.rows]

    operand_counts = sum_ranges(is_operand)
    is_hinted = has_hint[candidates.rows]
    covers_mode = is_hinted & (candidates.stops - candidates.starts == len(values))
    bits = np.zeros((values.shape[1], len(candidates.rows)))
    for index, column in enumerate(values.T):
        is_observed = is_operand & ~np.isnan(column)
        terms = np.where(is_observed, column, 0)
        count = sum_ranges(is_observed)
        operands = OperandSums(
            count, sum_ranges(terms), sum_ranges(terms**2), (operand_counts - count) * is_hinted, covers_mode
        )
        bits[index] = compute_evidence(column[candidates.rows], operands, find_common_resolution(column[is_observed]))
        mismatch_counts = (bits < 0).sum(axis=0)
        if not is_evidence_sufficient(np.array(np.inf), len(bits) - mismatch_counts, mismatch_counts, is_hinted).any():
            break  # No candidate could pass, even if all the other columns matched.
    totals = bits.clip(min=0).sum(axis=0)
    return is_evidence_sufficient(totals, (bits > 0).sum(axis=0), (bits < 0).sum(axis=0), is_hinted), operand_counts
