"""Detect columns in different units, outliers and bounds from a sample of a tensor's values, before the fit."""

import math
from dataclasses import replace

import numpy as np

from mpifact.common import Array, format_count, log
from mpifact.completion.dataset import UNBOUNDED, Bounds, Moments, Tensor
from mpifact.completion.extremes import exempt_clustered_extremes
from mpifact.completion.fields import find_fields
from mpifact.completion.settings import CompletionSettings
from mpifact.completion.transforms import ColumnScaler, Transform
from mpifact.io.conversion import CODES_CHECKED_KEY
from mpifact.io.inference.missing_codes import find_missing_codes
from mpifact.parallel.communicator import Communicator
from mpifact.storage.store import Chunk

_MAX_OUTLIER_FRACTION = 0.02  # The maximum fraction of the entries that may be outliers in each tail.
_GAP = 2  # The minimum distance between an outlier and the inliers, as a multiple of the inliers' range.
_SKEW = 6  # The minimum ratio of the median to the 5th percentile, and of the 95th to the median, in skewed data.
# The minimum fraction and number of values that must equal the minimum or the maximum for it to count as a bound.
_MIN_BOUND_FRACTION, _MIN_BOUND_COUNT = (
    0.01,
    5,
)


def standardize_tensor(
    tensor: Tensor, sample: Chunk, shared_mode: int | None, settings: CompletionSettings, comm: Communicator
) -> Tensor:
    """Return `tensor` with its transform, outliers, bounds and mean."""
    store = tensor.store
    if not store.metadata.get(CODES_CHECKED_KEY):  # The conversion did not remove missing-value codes.
        tensor = replace(tensor, missing_codes=find_missing_codes(sample, store.ids, "the data"))
    sample = tensor.remove_outliers(sample)
    is_centered = settings.bias_options[0]
    scaler = find_fields(sample, store.shape, shared_mode, is_centered, settings.rank == "auto")
    tensor = replace(tensor, transform=Transform(column_scaler=scaler))
    tensor = replace(tensor, fences=_find_fences(tensor.standardize_values(sample)))
    moments = _compute_inlier_moments(tensor, comm)
    if moments.value_count < store.entries:
        tensor = exempt_clustered_extremes(tensor, comm)
        if tensor.outlier_exempt_ids:
            moments = _compute_inlier_moments(tensor, comm)
    bounds = _find_bounds(tensor.remove_outliers(sample).values_or_ones, moments)
    if scaler:
        chunks = map(tensor.remove_outliers, store.iterate_local_chunks(comm))
        moments = Moments.from_values(map(tensor.standardize_values, chunks), comm)
        _log_scaled_mode(store.names[scaler.mode])
    if shared_mode is None and _is_skewed(tensor.remove_outliers(sample), scaler):
        log.warning(
            "the values are very skewed, so the largest dominate the fit, and its estimates and intervals are "
            "inaccurate; fit their logarithms instead"
        )
    if outliers := store.entries - moments.value_count:
        log.warning(f"excluded {format_count(outliers, 'outlier')} from the fit; explain lists outliers")
    return replace(
        tensor, mean=moments.mean, transform=Transform(moments.compute_scale(is_centered), scaler), bounds=bounds
    )


def _compute_inlier_moments(tensor: Tensor, comm: Communicator) -> Moments:
    chunks = map(tensor.remove_outliers, tensor.store.iterate_local_chunks(comm))
    return Moments.from_values((chunk.values_or_ones for chunk in chunks), comm)


def standardize_small_tensor(tensor: Tensor, entries: Chunk, settings: CompletionSettings) -> Tensor:
    """Return `tensor` with a column scaler if all its `entries` indicate different units. Centering would prevent an
    exact fit at a low rank."""
    is_full_rank = settings.rank != "auto" and int(settings.rank or 0) >= min(tensor.store.shape)
    scaler = find_fields(entries, tensor.store.shape, None, settings.bias_options[0] and is_full_rank, is_full_rank)
    if not scaler:
        return tensor
    _log_scaled_mode(tensor.store.names[scaler.mode])
    mean = float(scaler.standardize_values(entries.values_or_ones, entries.coordinates).mean())
    return replace(tensor, mean=mean, transform=Transform(column_scaler=scaler))


def _is_skewed(sample: Chunk, scaler: ColumnScaler | None) -> bool:
    """Return whether the scaled values of `sample` are positive and span a wide range, as log-normal values do."""
    values = sample.values_or_ones / (scaler.scales[sample.coordinates[scaler.mode]] if scaler else 1)
    low, middle, high = np.quantile(values, [0.05, 0.5, 0.95])
    return bool(values.min() > 0 and high > _SKEW * middle and middle > _SKEW * low)


def _log_scaled_mode(name: str) -> None:
    log.info(f"the ids of {f'mode {name}' if name.isdecimal() else name} differ in scale, so each is standardised")


def _find_fences(values: Array) -> Bounds:
    """Return the lower and upper outlier thresholds of `values`.

    Outliers are a few values that a wide gap separates from all other values. A long tail has no such gap.

    >>> _find_fences(np.r_[np.arange(101.0), 5000])
    (-200.0, 300.0)
    """
    values, max_outlier_count = np.sort(values), max(1, int(_MAX_OUTLIER_FRACTION * len(values)))
    # The inliers are constant, so only the extreme values are informative.
    if values[max_outlier_count] >= values[-1 - max_outlier_count]:
        return UNBOUNDED

    def find_max_inlier(rising: Array) -> float:
        ends = rising[-1 - max_outlier_count :]
        return float(ends[np.argmax(np.r_[np.diff(ends) > _GAP * (ends[:-1] - rising[max_outlier_count]), True])])

    low, high = -find_max_inlier(-values[::-1]), find_max_inlier(values)
    return low - _GAP * (high - low), high + _GAP * (high - low)


def _find_bounds(values: Array, moments: Moments) -> Bounds:
    is_bound = [
        np.sum(values == end) >= max(_MIN_BOUND_COUNT, _MIN_BOUND_FRACTION * len(values))
        for end in (moments.minimum, moments.maximum)
    ]
    low = moments.minimum if is_bound[0] else 0.0 if moments.minimum >= 0 else -math.inf
    return low, moments.maximum if is_bound[1] else math.inf
