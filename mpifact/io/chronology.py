"""Sort the ids of a mode chronologically if they are dates. The text of each id is unchanged."""

import re
import shlex
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from mpifact.common import log
from mpifact.errors import raise_if_ambiguous
from mpifact.io.parsing import dates
from mpifact.io.parsing.time_binning import NUMERIC_FORMATS
from mpifact.storage import arrow, ids

_SAMPLE_SIZE = 64  # The number of ids that are examined to decide whether a mode has dates.
# A version number such as 1.2.30, which is parsed as a date only under --date-format.
_VERSION_PATTERN = r"^(\d[-.]\d\d?|\d\d[-.]\d)[-.]\d\d$"
_MONTH_AND_NUMBER_PATTERN = r"([A-Za-z]{3,9})(\W+)(\d\d)"


def merge_ids(parts: Iterable[pa.Array], date_format: str | None) -> ids.Ids:
    """Return the distinct ids of `parts` in row order: chronological if most ids are dates, else natural.

    Raises AmbiguousInputError if the order depends on a format that neither the ids nor `date_format` determine.

    >>> merge_ids([arrow.from_strings(["1/1/00", "unknown", "12/31/99"])], None).to_pylist()
    ['12/31/99', '1/1/00', 'unknown']
    """
    mode_ids = ids.merge_distinct(parts)
    if mode_ids.type != arrow.TEXT or len(mode_ids) < 2:
        return mode_ids
    formats = _find_formats(mode_ids, None if date_format in NUMERIC_FORMATS else date_format)
    candidates = [dates.parse_dates(mode_ids, candidate_format) for candidate_format in formats]
    if not candidates or 2 * np.isnat(candidates[0]).sum() >= len(mode_ids):
        return mode_ids
    permutations = np.argsort(candidates, axis=1, kind="stable")  # NaT sorts last.
    is_ambiguous = (permutations != permutations[0]).any(axis=0)
    example = mode_ids[int(permutations[0][is_ambiguous.argmax()])].as_py()
    format_options = " or ".join(
        f"--date-format={shlex.quote(candidate_format)}" for candidate_format in formats if candidate_format
    )
    raise_if_ambiguous(
        is_ambiguous.any(),
        f"the chronological order of ids such as {example!r} depends on their date format; pass {format_options}",
    )
    unparsed_ids = arrow.filter_by_mask(mode_ids, np.isnat(candidates[0]))
    if len(unparsed_ids):
        log.warning(f"the id {unparsed_ids[0].as_py()!r} is not a date, so it is sorted after the dates of its mode")
    return mode_ids.take(arrow.from_numpy(permutations[0]))


def _find_formats(mode_ids: ids.Ids, date_format: str | None) -> list[str | None]:
    """Return the candidate date formats of `mode_ids`, or no format if most sampled ids are not dates."""
    sample = mode_ids.take(arrow.from_numpy(np.arange(0, len(mode_ids), 1 + len(mode_ids) // _SAMPLE_SIZE)))
    field_order = dates.get_field_order(date_format)
    if date_format and not field_order and np.mean(dates.match_cells(sample, r"\d")) > 0.5:
        is_parsed = ~np.isnat(dates.parse_with_format(sample, date_format))
        if is_parsed.mean() > 0.5:
            return [date_format]
    if not field_order and dates.match_cells(sample, _VERSION_PATTERN).any():
        return []
    if np.mean(dates.match_cells(sample, dates.SHORT_DATE) | dates.match_layouts(sample)) <= 0.5:
        return []
    if field_order and np.mean(~np.isnat(dates.parse_dates(mode_ids, date_format))) > 0.5:
        return [date_format]
    field_orders, short_dates = dates.find_field_orders([mode_ids])
    if not len(short_dates):
        return _find_month_formats(mode_ids, sample[0].as_py())
    example = short_dates[0].as_py()
    return [dates.build_format(order, example) for order in dates.drop_unlikely_order(field_orders, short_dates)]


def _find_month_formats(mode_ids: ids.Ids, example: str) -> list[str | None]:
    """Return the candidate formats of `mode_ids` that are not short dates. In Mar-24, 24 is a year or a day."""
    match = re.fullmatch(_MONTH_AND_NUMBER_PATTERN, example)
    if not match:
        return [None]
    fields = re.findall(_MONTH_AND_NUMBER_PATTERN, " ".join(mode_ids.to_pylist()))
    months = {month for month, _, _ in fields}
    numbers = {int(number) for _, _, number in fields}
    is_short_year_range = max(numbers) - min(numbers) < len(numbers) <= len(months)
    if is_short_year_range or min(numbers) < 1 or max(numbers) > 31:
        return [dates.MONTH_AND_YEAR]
    month_directive = "%b" if all(len(month) == 3 for month in months) else "%B"
    return [f"{month_directive}{match[2]}%y", f"{month_directive}{match[2]}%d"]
