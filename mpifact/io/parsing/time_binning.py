"""Detect the format of a column of times, and assign each time to a bin."""

import contextlib
import re
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array
from mpifact.errors import AmbiguousInputError, raise_if_ambiguous, require
from mpifact.io.parsing import dates, time_bins
from mpifact.io.parsing.numbers import is_missing
from mpifact.storage import arrow

_TICKS_PER_SECOND = {"seconds": 1, "milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}
_SPREADSHEET_FORMAT = "spreadsheet"  # The format in which a time is the number of days since 1899-12-30.
NUMERIC_FORMATS = (*_TICKS_PER_SECOND, _SPREADSHEET_FORMAT)  # The values of --date-format that are not for strptime.
# The candidate formats for digits with no separator, keyed by the number of digits.
_COMPACT_FORMATS = {6: ["%Y%m", "%y%m%d"], 8: ["%Y%m%d"], 10: ["%Y%m%d%H"], 12: ["%Y%m%d%H%M"], 14: ["%Y%m%d%H%M%S"]}
_NUMBER_PATTERN = r"^-?\d+(\.\d*)?([eE][-+]?\d+)?$"
_MAX_EPOCH_SECONDS = 1e11  # The maximum Unix time in seconds. A larger timestamp has a finer unit.
# The threshold in seconds below which a timestamp is probably relative to the start of a recording, and not to 1970.
_MAX_RELATIVE_SECONDS = 1e8
_MAX_SPREADSHEET_DAY = 54789  # The spreadsheet day number of 2050-01-01.
_UNIX_EPOCH_SPREADSHEET_DAY = 25569
_SECONDS_PER_DAY = 86400


class TimeBinner:
    """Maps the times in one column to the labels of bins of size `unit`.

    The format is `date_format`, or is detected from `sample` and, if that is ambiguous, from all the cells, which
    `scan_column()` yields. `training_format` resolves any ambiguity that remains.
    """

    def __init__(
        self,
        unit: str,
        sample: list[str],
        date_format: str | None,
        training_format: str | None,
        scan_column: Callable[[], Iterable[pa.Array]],
    ) -> None:
        self._unit = unit
        self._scan_column = scan_column
        self._training_format = training_format
        self._text_format = None if date_format in NUMERIC_FORMATS else date_format
        self._number_format = date_format if date_format in NUMERIC_FORMATS else None
        self._is_number_format_ambiguous = False
        cells = [
            cell for cell in sample if not is_missing(cell) and not re.match(time_bins.get_label_pattern(unit), cell)
        ]
        if not date_format or dates.get_field_order(date_format):
            self._number_format = self._detect_number_format(cells)
        elif self._text_format and re.fullmatch("(%.)+", self._text_format):
            self._number_format = self._text_format
        self._detect_field_order(arrow.from_strings(cells))

    @property
    def date_format(self) -> str | None:
        """The date format to save for queries, which may have too few timestamps for format detection."""
        return self._number_format if self._is_number_format_ambiguous else self._text_format

    def compute_labels(self, cells: pa.Array) -> pa.Array:
        """Return the bin label of each of `cells`, or "" if it is missing. A cell may itself be a bin label."""
        cells = pc.utf8_trim_whitespace(cells.cast(arrow.TEXT))
        bin_indices, is_parsed = self._compute_bin_indices(cells)
        for cell in arrow.filter_by_mask(cells, ~is_parsed).to_pylist():
            require(is_missing(cell), f"{cell[:60]!r} is not a time in the column's format; see --date-format")
        distinct_bins, inverse = np.unique(bin_indices[is_parsed], return_inverse=True)
        labels = arrow.from_strings([*time_bins.format_labels(distinct_bins, self._unit), ""])
        label_indices = np.full(len(cells), len(distinct_bins), np.int64)
        label_indices[is_parsed] = inverse
        return labels.take(arrow.from_numpy(label_indices))

    def _compute_bin_indices(self, cells: pa.Array) -> tuple[Array, Array]:
        """Return the bin index of each of `cells`, and whether it was parsed as a number, a bin label or a date."""
        times = _parse_numbers(cells, self._number_format)
        bin_indices = time_bins.compute_indices(times, self._unit).copy()
        is_parsed = ~np.isnat(times)
        is_label = ~is_parsed & dates.match_cells(cells, time_bins.get_label_pattern(self._unit))
        with contextlib.suppress(ValueError):
            labels = arrow.filter_by_mask(cells, is_label).to_pylist()
            bin_indices[is_label] = time_bins.parse_labels(labels, self._unit)
            is_parsed |= is_label
        if not is_parsed.all():
            times = self._parse_text(arrow.filter_by_mask(cells, ~is_parsed))
            bin_indices[~is_parsed] = time_bins.compute_indices(times, self._unit)
            is_parsed[~is_parsed] = ~np.isnat(times)
        return bin_indices, is_parsed

    def _parse_text(self, cells: pa.Array) -> Array:
        """Return the time of each of `cells`, or NaT. In a numeric column, numbers are not parsed as text dates."""
        self._detect_field_order(cells)
        has_explicit_format = self._text_format and not dates.get_field_order(self._text_format)
        if self._unit == "hourofday" and not has_explicit_format:
            cells = pc.replace_substring_regex(cells, r"^(\d\d?:\d\d)", r"1970-01-01 \1")
        times = dates.parse_dates(cells, self._text_format)
        if self._number_format:
            times[dates.match_cells(cells, _NUMBER_PATTERN)] = dates.NAT
        return times

    def _detect_field_order(self, cells: pa.Array) -> None:
        """Set the text format from the entire column, if it is unknown and any of `cells` is a short date."""
        if self._text_format or not dates.match_cells(cells, dates.SHORT_DATE).any():
            return
        field_order = self._infer_field_order()
        self._text_format = dates.build_format(field_order, "01/02/24" if field_order == "ymd" else "01/02/2024")

    def _infer_field_order(self) -> str:
        """Return the field order that is valid for the column's short dates.

        Raises AmbiguousInputError if several field orders are valid and produce different bins.
        """
        field_orders, short_dates = dates.find_field_orders(self._scan_column())
        field_orders = dates.drop_unlikely_order(field_orders, short_dates)
        if len(field_orders) == 1:
            return field_orders[0]
        candidates = [dates.parse_dates(short_dates, dates.build_format(order, "1/2/24")) for order in field_orders]
        bin_indices = np.array([time_bins.compute_indices(times, self._unit) for times in candidates])
        is_ambiguous = (bin_indices != bin_indices[0]).any(axis=0)
        if not is_ambiguous.any():
            return field_orders[0]
        training_order = dates.get_field_order(self._training_format)
        if training_order and training_order in field_orders:
            return training_order
        example = short_dates[int(is_ambiguous.argmax())].as_py()
        choices = " or ".join(f"--date-format={dates.build_format(order, example)}" for order in field_orders)
        raise AmbiguousInputError(
            f"no date determines the order of the day, month and year in {example!r}; pass {choices}"
        )

    def _detect_number_format(self, cells: list[str]) -> str | None:
        """Return a format of digits with no separator or one of NUMERIC_FORMATS, or None if `cells` are not numbers."""
        texts = [cell for cell in cells if re.match(_NUMBER_PATTERN, cell)]
        if 2 * len(texts) <= len(cells):
            return None
        numbers = np.array(texts, float)
        magnitude = np.median(np.abs(numbers))
        if self._training_format == "seconds" and magnitude < _MAX_RELATIVE_SECONDS:
            return "seconds"
        lengths = {len(text.partition(".")[0]) for text in texts}
        if lengths == {4} and all(text[:2] in ("19", "20") for text in texts):
            return None
        compact_format = _detect_compact_format(texts, max(lengths)) if len(lengths) == 1 else None
        if compact_format:
            return compact_format
        self._is_number_format_ambiguous = bool(magnitude < _MAX_RELATIVE_SECONDS)
        if lengths == {5} and all(text[0] in "234567" for text in texts):
            lacks_time_of_day = time_bins.is_finer_than_day(self._unit) and not (numbers % 1).any()
            raise_if_ambiguous(
                self._training_format != _SPREADSHEET_FORMAT
                and (lacks_time_of_day or numbers.max() > _MAX_SPREADSHEET_DAY),
                f"the time {texts[0]} may be Unix seconds or a spreadsheet serial date; pass --date-format=seconds or "
                f"--date-format={_SPREADSHEET_FORMAT}",
            )
            return _SPREADSHEET_FORMAT
        tick_units = (name for name, ticks in _TICKS_PER_SECOND.items() if magnitude < ticks * _MAX_EPOCH_SECONDS)
        return next(tick_units, "nanoseconds")


def _detect_compact_format(texts: list[str], digit_count: int) -> str | None:
    """Return the format of `digit_count` digits under which over 90% of `texts` are dates in 1900-2099, or None."""
    for compact_format in _COMPACT_FORMATS.get(digit_count, ()):
        has_plausible_year = [text[:2] in ("19", "20") or compact_format.startswith("%y") for text in texts]
        is_date = ~np.isnat(dates.parse_with_format(arrow.from_strings(texts), compact_format))
        if np.mean(is_date & has_plausible_year) > 0.9:
            return compact_format
    return None


def _parse_numbers(cells: pa.Array, number_format: str | None) -> Array:
    """Return the times of the cells that are numbers in `number_format`, to the second, and NaT for other cells."""
    if number_format is None:
        return np.full(len(cells), dates.NAT)
    if number_format not in NUMERIC_FORMATS:
        return dates.parse_with_format(cells, number_format)
    import pandas as pd

    counts = pd.to_numeric(cells.to_numpy(zero_copy_only=False), errors="coerce")
    if number_format == _SPREADSHEET_FORMAT:
        seconds = np.round((counts - _UNIX_EPOCH_SPREADSHEET_DAY) * _SECONDS_PER_DAY)
    else:
        seconds = counts // _TICKS_PER_SECOND[number_format]
    is_in_range = (seconds > -6e10) & (seconds < 2.534e11)  # The approximate Unix time range of years 1 to 9999.
    return np.where(is_in_range, np.where(is_in_range, seconds, 0).astype(np.int64).view("datetime64[s]"), dates.NAT)
