"""Detect undeclared codes for missing values, such as -999.

A code is a recurring value that is isolated from the other values of its column, or of the tensor. It is read as
missing only if it cannot be a measurement. Otherwise the input is ambiguous.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpifact.common import Array, format_count, format_truncated_list, log, sort_distinct
from mpifact.errors import AmbiguousInputError
from mpifact.storage.ids import Ids
from mpifact.storage.store import Chunk

_NINES = [float("9" * digits + decimals) for digits in range(2, 11) for decimals in ("", ".9", ".99", ".999")]
_FILL_VALUES = [32767, 32768, 65535, 2**31 - 1, 2**31, 1e20, 1e30, 1e35, 1e36, 9.969209968386869e36, 3.4028235e38]
# The absolute values of the conventional missing-value codes, in double and single precision.
_CONVENTIONAL = np.sort(np.concatenate([np.array(_NINES + _FILL_VALUES, dtype) for dtype in (float, np.float32)]))
_MAX_CANDIDATES = 6  # The maximum number of conventional codes to test, and of other frequent values to test.
_MAX_CODES_PER_TAIL = 4
_MIN_REPEATS = 3  # The minimum count of a candidate that is not a conventional code.
_MIN_GROUP_SIZE = 8  # The minimum mean entry count of a mode's ids, for their values to be compared separately.
_MAJORITY_FRACTION = 2 / 3
# The minimum number of distinct values besides a candidate code. Fewer values form a discrete scale, such as -1, 0 and
# 1.
_MIN_DISTINCT = 5
# The minimum number of distinct values besides a candidate code whose only anomaly is its sign.
_MIN_DISTINCT_BESIDE_NEGATIVE = 10
# A gap is the distance from a candidate code to the other values, as a multiple of their range.
_NEGATIVE_GAP = 0.1  # The gap above which a negative conventional code is ambiguous.
_POSITIVE_GAP = 0.5  # The gap above which a positive conventional code is ambiguous.
_FAR_GAP = 2  # The gap above which any recurring value is ambiguous, and a negative conventional code is missing.
_IMPOSSIBLE_GAP = 100  # The gap above which a positive conventional code is missing.


@dataclass(frozen=True)
class _Isolation:
    """The distance of a value from the rest of its group, for each occurrence in a group that has other values."""

    groups: Array
    gaps: Array
    is_only_negative: Array
    distinct_counts: Array


def find_missing_codes(
    sample: Chunk, mode_ids: Sequence[Ids], source_name: str, variable_modes: Sequence[int] = ()
) -> list[float]:
    """Return the values in `sample` that must be missing-value codes.

    Raises AmbiguousInputError for a value that may be a code. The message names the ids in which it is isolated,
    if they belong to one of `variable_modes`.

    >>> values = np.r_[np.linspace(700, 1300, 37), -999, -999, -9999]
    >>> sample = Chunk(list(np.indices((10, 4)).reshape(2, -1)), values)
    >>> find_missing_codes(sample, [range(10), range(4)], "sales")
    [-9999.0, -999.0]
    """
    distinct, counts = np.unique(sample.values_or_ones, return_counts=True)
    is_conventional = _CONVENTIONAL.take(_CONVENTIONAL.searchsorted(np.abs(distinct)), mode="clip") == np.abs(distinct)
    by_count = np.argsort(-counts, kind="stable")
    conventional = distinct[by_count[is_conventional[by_count]][:_MAX_CANDIDATES]]
    is_recurring = ~is_conventional & (counts >= _MIN_REPEATS)
    low_count = _count_tail_values(distinct, counts)
    high_count = _count_tail_values(distinct[::-1], counts[::-1])
    tail_indices = np.r_[:low_count, len(distinct) - high_count : len(distinct)]
    by_priority = np.r_[tail_indices, by_count[:_MAX_CANDIDATES]]
    recurring = sort_distinct(distinct[by_priority[is_recurring[by_priority]]])
    is_ordinary = ~np.isin(sample.values_or_ones, conventional)
    column_mode = _find_min_spread_mode(sample, list(map(len, mode_ids)), is_ordinary)
    groupings = [np.zeros(len(sample), np.intp)]
    if column_mode is not None:
        groupings.append(sample.coordinates[column_mode].astype(np.intp))
    codes: list[float] = []
    # For each value, the names of the affected columns, or an empty list for all columns.
    ambiguous_values: dict[float, list[str]] = {}
    for value in [*np.sort(conventional).tolist(), *recurring.tolist()]:
        is_value = sample.values_or_ones == value
        tails = (distinct[:low_count], distinct[len(distinct) - high_count :])
        adjacent_codes = next((tail for tail in tails if value in tail), [value])
        is_adjacent_code = np.isin(sample.values_or_ones, adjacent_codes)
        # If `adjacent_codes` are concentrated in a few ids, they are levels of one column's scale.
        if len(adjacent_codes) > 1 and _is_concentrated(sample, is_adjacent_code):
            is_adjacent_code = is_value
        is_other = is_ordinary & ~is_adjacent_code
        isolations = [
            _measure_isolation(value, groups, is_value, sample.values_or_ones, is_other) for groups in groupings
        ]
        column_rows = _find_isolating_groups(isolations[-1]) if column_mode is not None else []
        isolations = [isolation for isolation in isolations if len(isolation.gaps)]
        if value not in conventional:
            is_ambiguous = _is_ambiguous_value(value, isolations, sample, is_value)
        elif _is_impossible_measurement(value, isolations, sample, is_value):
            codes.append(value)
            continue
        else:
            is_ambiguous = bool(column_rows) or (is_value.sum() > 1 and _is_ambiguous_code(value, isolations))
        if is_ambiguous:
            named_rows = column_rows if column_mode in variable_modes else []
            ambiguous_values[value] = [str(mode_ids[column_mode or 0][row].as_py()) for row in named_rows]
    if ambiguous_values:
        value, column_names = next(iter(ambiguous_values.items()))
        raise AmbiguousInputError(f"{source_name}: {_format_ambiguity_message(value, column_names, codes)}")
    return codes


def _format_ambiguity_message(value: float, column_names: list[str], codes: list[float]) -> str:
    """Return the error message for `value`, which is ambiguous in `column_names`, or everywhere if that is empty.

    The suggested options repeat `codes`, since --missing=none disables their detection.
    """
    value_text = _format_value(value)
    scope = f" of {format_truncated_list(column_names)}" if column_names else ""
    arguments = [shlex.quote(f"{name}:{value_text}") for name in column_names] or [value_text]
    code_options = " ".join(f"--missing={argument}" for argument in arguments)
    data_options = " ".join(f"--missing={argument}" for argument in [*map(_format_value, codes), "none"])
    return (
        f"the value {value_text} recurs far from the others{scope}, so it may be a code for a missing value; "
        f"pass {code_options} if it is, or {data_options} if it is data"
    )


def _find_isolating_groups(isolation: _Isolation) -> list[int]:
    """Return the groups of `isolation` in which the value recurs with a gap above `_FAR_GAP`. Return an empty list
    unless the value also occurs with a gap of at most `_NEGATIVE_GAP`."""
    if not (isolation.gaps <= _NEGATIVE_GAP).any():
        return []
    groups, counts = np.unique_counts(isolation.groups[isolation.gaps > _FAR_GAP])
    return groups[counts > 1].tolist()


def _find_min_spread_mode(sample: Chunk, shape: Sequence[int], is_ordinary: Array) -> int | None:
    """Return the mode with the lowest median deviation of values within an id, among modes that average at least
    `_MIN_GROUP_SIZE` entries per id, or None. In a record table this is the column mode, since values in one row have
    different scales."""
    values = sample.values_or_ones[is_ordinary]
    spreads = {}
    for mode, length in enumerate(shape):
        if length * _MIN_GROUP_SIZE <= len(values):
            rows = sample.coordinates[mode][is_ordinary].astype(np.intp)
            counts = np.bincount(rows).clip(min=1)
            means = np.bincount(rows, values) / counts
            deviations = np.bincount(rows, np.abs(values - means[rows])) / counts
            spreads[mode] = np.sort(deviations[rows])[len(rows) // 2]
    return min(spreads, key=spreads.__getitem__, default=None)


def _count_tail_values(distinct: Array, counts: Array) -> int:
    """Return the number of leading `distinct` values before the widest gap if all of them recur, or else 1. Adjacent
    codes such as 997 and 998 are not isolated if they are tested separately."""
    gaps = np.abs(np.diff(distinct[: _MAX_CODES_PER_TAIL + 1]))
    tail_count = int(gaps.argmax()) + 1 if len(gaps) else 1
    return tail_count if counts[:tail_count].min() > 1 else 1


def report_codes(codes: list[float], cell_count: int, source_name: str) -> None:
    """Log a warning that `codes`, if there are any, were read as missing in `cell_count` cells."""
    if codes:
        log.warning(
            f"reading {' and '.join(map(_format_value, codes))} as missing in {format_count(cell_count, 'cell')} of "
            f"{source_name}; to keep those values, pass --missing=none"
        )


def _format_value(value: float) -> str:
    return repr(value).removesuffix(".0")


def _measure_isolation(value: float, groups: Array, is_value: Array, values: Array, is_other: Array) -> _Isolation:
    """Return the isolation of `value` from the `values` selected by the mask `is_other`, within each of `groups`."""
    group_count = int(groups.max()) + 1
    other_groups = groups[is_other]
    other_values = values[is_other]
    lows = np.full(group_count, np.inf)
    highs = np.full(group_count, -np.inf)
    np.minimum.at(lows, other_groups, other_values)
    np.maximum.at(highs, other_groups, other_values)
    value_groups = groups[is_value]
    value_groups = value_groups[highs[value_groups] > lows[value_groups]]
    low = lows[value_groups]
    high = highs[value_groups]
    gaps = np.maximum(low - value, value - high).clip(min=0) / (high - low)
    distinct_counts = np.zeros(group_count, int)
    if np.count_nonzero(gaps) > len(gaps) / 2:
        distinct_pairs = sort_distinct(other_groups + 1j * other_values)
        distinct_counts = np.bincount(distinct_pairs.real.astype(np.intp), minlength=group_count)
    return _Isolation(value_groups, gaps, (value < 0) & (low >= 0), distinct_counts[value_groups])


def _is_impossible_measurement(value: float, isolations: list[_Isolation], sample: Chunk, is_value: Array) -> bool:
    """Return whether the conventional code `value` cannot be a measurement in any of its occurrences."""
    if value > 0:
        is_far = any((isolation.gaps > _IMPOSSIBLE_GAP).all() for isolation in isolations)
        return is_far and is_value.sum() > 1 and not _is_concentrated(sample, is_value)
    is_round = value <= -999 or value.is_integer()  # -99.99 may be a refund.
    return any(
        ((isolation.gaps > _FAR_GAP) | (isolation.is_only_negative & is_round)).all() for isolation in isolations
    )


def _is_ambiguous_code(value: float, isolations: list[_Isolation]) -> bool:
    """Return whether the conventional code `value` is isolated in most of its occurrences."""
    min_gap = _POSITIVE_GAP if value > 0 else _NEGATIVE_GAP
    return any(
        np.mean((isolation.gaps > min_gap) | isolation.is_only_negative) >= _MAJORITY_FRACTION
        for isolation in isolations
    )


def _is_ambiguous_value(value: float, isolations: list[_Isolation], sample: Chunk, is_value: Array) -> bool:
    """Return whether `value`, which is not a conventional code, may be a missing-value code. A value that is constant
    for one id is treated as data."""
    is_far = any(
        np.mean((isolation.gaps > _FAR_GAP) & (isolation.distinct_counts >= _MIN_DISTINCT)) >= _MAJORITY_FRACTION
        for isolation in isolations
    )
    is_on_scale = any(
        np.mean((isolation.gaps <= 1) & (isolation.distinct_counts < _MIN_DISTINCT)) >= _MAJORITY_FRACTION
        for isolation in isolations
    )
    is_only_negative = (
        value.is_integer()
        and not is_on_scale
        and any(
            np.mean(isolation.is_only_negative & (isolation.distinct_counts >= _MIN_DISTINCT_BESIDE_NEGATIVE))
            >= _MAJORITY_FRACTION
            for isolation in isolations
        )
    )
    return (is_far and value < 0) or ((is_far or is_only_negative) and not _is_concentrated(sample, is_value))


def _is_concentrated(sample: Chunk, is_value: Array) -> bool:
    """Return whether, in some mode, at least `_MAJORITY_FRACTION` of the entries selected by `is_value` belong to ids
    for which `is_value` selects at least 2 entries and more than half of all entries."""
    for rows in sample.coordinates:
        _, codes, entry_counts = np.unique(rows, return_inverse=True, return_counts=True)
        value_counts = np.bincount(codes[is_value], minlength=len(entry_counts))
        is_dominated = (value_counts > 1) & (2 * value_counts > entry_counts)
        if value_counts[is_dominated].sum() >= _MAJORITY_FRACTION * is_value.sum():
            return True
    return False
