"""Detect a mode whose ids are in different units, such as a table's columns of metres and of dollars."""

import math
from collections.abc import Sequence

import numpy as np

from mpifact.common import Array
from mpifact.completion.transforms import ColumnScaler
from mpifact.storage.store import Chunk

# The minimum entry count from which an id's scale is estimated: in general, and for a short mode of a dense tensor.
_MIN_SCALE_ENTRIES, _MIN_SCALE_ENTRIES_IF_DENSE = (
    10,
    2,
)
_DENSE = 1 / 8  # The minimum ratio of sampled entries to cells in a dense tensor.
# The maximum length of a short mode. A longer mode with few entries per id lists records, whose magnitudes may differ.
_FEW_FIELDS = 30
# The lag-1 autocorrelation of the centers above which they indicate a trend or seasonality, and not different units.
_SMOOTH = 0.6
# The minimum ratios that indicate different units: between consecutive sorted scales, and between any two scales.
_JUMP, _SPAN = 5, 100
# The lower `_SPAN` for a dense matrix whose rank is automatic, and so can compensate for an inaccurate center.
_SHEET_SPAN = 10
_CLIPPED_FRACTION = 0.02  # The fraction of an id's entries that is clipped in each tail if its quartiles are equal.
# The factor by which a longer mode's geometric mean scale must be smaller for that mode to be selected.
_FAR_TIGHTER = 3


def find_fields(
    sample: Chunk, shape: Sequence[int], shared: int | None, is_centred: bool, is_rank_open: bool
) -> ColumnScaler | None:
    """Return a scaler for the mode whose ids are in different units, or None if there is no such mode.

    The mode `shared` is excluded, because its factor cannot hold one tensor's scales. Rows that lack the largest column
    differ in scale too, so if two modes qualify, the shorter mode is selected unless the longer mode's scales are
    smaller by the factor `_FAR_TIGHTER`.
    """
    modes = [mode for mode in np.argsort(shape, kind="stable").tolist() if mode != shared]
    is_dense = len(sample) >= _DENSE * math.prod(shape)
    is_sheet = is_dense and len(shape) == 2 and is_rank_open
    scalers: list[ColumnScaler] = []
    for mode in modes:
        is_shortest = shape[mode] == min(shape)
        min_entry_count = (
            _MIN_SCALE_ENTRIES_IF_DENSE
            if is_dense and (is_shortest or shape[mode] <= _FEW_FIELDS)
            else _MIN_SCALE_ENTRIES
        )
        scalers += filter(
            None, [_fit_column_scaler(sample, mode, shape[mode], min_entry_count, is_sheet and is_shortest)]
        )
    if not scalers:
        return None
    looseness = [np.log(item.scales[sample.coordinates[item.mode]]).mean() for item in scalers]
    best = scalers[int(np.argmin(looseness + math.log(_FAR_TIGHTER) * np.arange(len(scalers))))]
    return best if is_centred else ColumnScaler(best.mode, 0 * best.centers, np.hypot(best.centers, best.scales))


def _fit_column_scaler(
    sample: Chunk, mode: int, length: int, min_entry_count: int, is_sheet: bool
) -> ColumnScaler | None:
    """Return a scaler for `mode` if the scales of its ids in `sample` indicate different units, and otherwise None."""
    rows = sample.coordinates[mode].astype(np.intp)
    counts = np.bincount(rows, minlength=length) if length <= len(rows) else np.zeros(0, int)
    usable = (item for item in range(_MIN_SCALE_ENTRIES, 0, -1) if counts[counts >= item].sum() >= 0.9 * len(rows))
    if (entry_threshold := next(usable, 0)) < min_entry_count:
        return None
    order = np.lexsort((sample.values_or_ones, rows))
    rows, values = rows[order], sample.values_or_ones[order]
    centres, scales = _compute_row_moments(
        rows, _clip_outliers(rows, values, counts) if entry_threshold == _MIN_SCALE_ENTRIES else values, counts
    )
    is_varied = scales > 1e-12 * np.abs(centres)
    if not (is_known := is_varied & (counts >= entry_threshold)).any():
        return None
    do_agree = (counts > 2) | ((counts == 2) & (3 * scales < np.abs(centres - np.median(centres[is_known]))))
    sizes = np.sort(np.r_[scales[is_known], max(_compute_center_spread(centres[do_agree]), scales[is_known].max())])
    sizes = sizes[len(sizes) // 10 :]  # Ignore the smallest 10% of the scales: a few low-variance ids are harmless.
    has_jump = (sizes[1:] / sizes[:-1]).max() >= _JUMP * _MIN_SCALE_ENTRIES / entry_threshold
    if not (has_jump or sizes[-1] >= _SPAN * sizes[0] or (is_sheet and sizes[-2] >= _SHEET_SPAN * sizes[0])):
        return None
    defaults, unclipped_scales = (
        (np.median(centres[is_known]), np.median(scales[is_known])),
        _compute_row_moments(rows, values, counts)[1],
    )
    scales = np.where(
        is_varied, scales, np.where(unclipped_scales > 1e-12 * np.abs(centres), unclipped_scales, 1e-3 * sizes[0])
    )
    pairs = zip((centres, scales), defaults, strict=True)
    centres, scales = (np.r_[np.where(counts, item, rest), rest] for item, rest in pairs)
    return ColumnScaler(mode, centres, scales)


def _compute_center_spread(centres: Array) -> float:
    """Return the standard deviation of `centres`, or 0 if at least 8 have a lag-1 autocorrelation above `_SMOOTH`."""
    apart = centres - centres.sum() / max(len(centres), 1)
    is_smooth = len(apart) >= 8 and apart[1:] @ apart[:-1] > _SMOOTH * (apart @ apart)
    return 0.0 if is_smooth else math.sqrt(apart @ apart / max(len(apart), 1))


def _clip_outliers(rows: Array, values: Array, counts: Array) -> Array:
    """Return `values`, which must be sorted within each row, clipped at each row's Tukey outer fences.

    A row whose quartiles are equal is clipped by `_CLIPPED_FRACTION` in each tail instead.
    """

    def get_quantiles(fraction: float) -> tuple[Array, Array]:
        ends, few = counts.cumsum()[rows], np.minimum(np.ceil(fraction * counts), (counts - 1) // 2).astype(int)[rows]
        return values[ends - counts[rows] + few], values[ends - 1 - few]

    low, high = get_quantiles(0.25)
    fenced = values.clip(low - 3 * (high - low), high + 3 * (high - low))
    return np.where(high > low, fenced, values.clip(*get_quantiles(_CLIPPED_FRACTION)))


def _compute_row_moments(rows: Array, values: Array, counts: Array) -> tuple[Array, Array]:
    means = np.bincount(rows, values, len(counts)) / counts.clip(min=1)
    return means, np.sqrt(np.bincount(rows, (values - means[rows]) ** 2, len(counts)) / counts.clip(min=1))
