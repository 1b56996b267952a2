"""Convert between times, bin indices and bin labels. Consecutive bins of a time mode have consecutive indices."""

import datetime
import functools
import re

import numpy as np

from mpifact.common import Array
from mpifact.storage.ordering import WEEKDAYS

_NUMPY_UNITS = {"second": "s", "minute": "m", "hour": "h", "day": "D", "month": "M", "year": "Y"}
_LABEL_PATTERNS = {
    "second": r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d",
    "minute": r"\d{4}-\d\d-\d\dT\d\d:\d\d",
    "hour": r"\d{4}-\d\d-\d\dT\d\d",
    "day": r"\d{4}-\d\d-\d\d",
    "week": r"\d{4}-W\d\d",
    "month": r"\d{4}-\d\d",
    "year": r"\d{4}",
    "hourofday": r"[01]?\d|2[0-3]",
    "weekday": r"[1-7]-\w{3}",
}
_UNIT_SUFFIX_PATTERNS = {
    "second": "s|secs?|seconds?",
    "minute": "mins?|minutes?",
    "hour": "h|hrs?|hours?",
    "day": "d|days?",
    "week": "w|weeks?",
    "month": "mo|months?",
    "year": "y|years?",
}
_EPOCH = datetime.date(1970, 1, 1)
_EPOCH_WEEKDAY = _EPOCH.weekday()  # The weekday index of the epoch, with Monday as 0.
_MIN_DATE = np.array(["0001-01-01"], "datetime64[D]")

UNITS = (*_LABEL_PATTERNS, "or a multiple such as 15min, 6h or 2d")  # The time units, as listed in messages.


def is_unit(text: str) -> bool:
    return _parse_unit(text)[1] > 0


def is_finer_than_day(unit: str) -> bool:
    """Return whether the bin of a time in `unit` depends on its time of day."""
    return _parse_unit(unit)[0] in ("second", "minute", "hour", "hourofday")


@functools.cache
def _parse_unit(unit: str) -> tuple[str, int]:
    """Return the base unit, a key of _LABEL_PATTERNS, and the bin width in base units (0 if `unit` is invalid).

    >>> _parse_unit("15min"), _parse_unit("week"), _parse_unit("5m")
    (('minute', 15), ('week', 1), ('5m', 0))
    """
    for base_unit, suffix in _UNIT_SUFFIX_PATTERNS.items():
        if match := re.fullmatch(rf"([0-9]{{1,9}}) ?(?:{suffix})", unit):
            return base_unit, int(match[1])
    return unit, int(unit in _LABEL_PATTERNS)


def get_label_pattern(unit: str) -> str:
    return f"^({_LABEL_PATTERNS[_parse_unit(unit)[0]]})$"


def compute_indices(times: Array, unit: str) -> Array:
    """Return the bin index of each of `times`. The origin is 1970, or year 0 for years, so that 10y gives decades."""
    base_unit, width = _parse_unit(unit)
    if base_unit == "year":
        return (times.astype("datetime64[Y]").view(np.int64) + _EPOCH.year) // width
    if base_unit in _NUMPY_UNITS:
        return times.astype(f"datetime64[{_NUMPY_UNITS[base_unit]}]").view(np.int64) // width
    if base_unit == "hourofday":
        return compute_indices(times, "hour") % 24
    weeks, weekdays = np.divmod(compute_indices(times, "day") + _EPOCH_WEEKDAY, 7)
    return weekdays if base_unit == "weekday" else weeks // width


def parse_labels(labels: list[str], unit: str) -> Array:
    """Return the bin index of each of `labels` in `unit`. Raises ValueError for an invalid date."""
    base_unit = _parse_unit(unit)[0]
    if base_unit in _NUMPY_UNITS:
        return compute_indices(np.array(labels, "datetime64[s]"), unit)
    if base_unit == "week":
        return compute_indices(
            np.array([datetime.date.fromisoformat(label) for label in labels], "datetime64[D]"), unit
        )
    if base_unit == "weekday":
        return np.array([int(label.partition("-")[0]) - 1 for label in labels], np.int64)
    return np.array([int(label) for label in labels], np.int64)


def format_labels(indices: Array, unit: str) -> list[str]:
    """Return the label of each bin in `indices`, which is its start time in the base unit of `unit`.

    >>> times = np.array(["2024-03-01T07:40"], "datetime64")
    >>> units = ("15min", "6h", "day", "week", "3mo", "10y", "weekday")
    >>> [format_labels(compute_indices(times, unit), unit)[0] for unit in units]
    ['2024-03-01T07:30', '2024-03-01T06', '2024-03-01', '2024-W09', '2024-01', '2020', '5-Fri']
    """
    base_unit, width = _parse_unit(unit)
    if base_unit == "hourofday":
        return [f"{index:02}" for index in indices.tolist()]
    if base_unit == "weekday":
        return [f"{index + 1}-{WEEKDAYS[index][:3].title()}" for index in indices.tolist()]
    starts = np.maximum(indices * width, compute_indices(_MIN_DATE, base_unit))
    if base_unit == "year":
        return [f"{year:04}" for year in starts.tolist()]
    if base_unit == "week":
        weeks = ((_EPOCH + datetime.timedelta(7 * start)).isocalendar() for start in starts.tolist())
        return [f"{week.year:04}-W{week.week:02}" for week in weeks]
    return np.datetime_as_string(starts.astype(f"datetime64[{_NUMPY_UNITS[base_unit]}]")).tolist()
