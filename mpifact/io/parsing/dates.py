"""Parse dates from text. Common layouts avoid pandas, whose import doubles the start-up time of a small job."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array
from mpifact.errors import InputError
from mpifact.storage import arrow
from mpifact.storage.ordering import MONTHS

TIME_DTYPE = "datetime64[us]"
NAT = np.datetime64("NaT", "us")
# A short date has three numeric fields, whose order is one of FIELD_ORDERS.
SHORT_DATE = r"^(?P<date>\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d))(?:|[ T,].*)$"
FIELD_ORDERS = ("dmy", "mdy", "ymd")
MONTH_AND_YEAR = "%b-%y"

_ISO_DATE = r"^\d{4}[-/]\d\d[-/]\d\d"
_ISO_TIME_OF_DAY = r"[ T]\d\d(:\d\d(:\d\d(\.\d{1,6})?)?)?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH = r"(?P<month>\d\d?)"
_MONTH_NAME = rf"(?P<month>{'|'.join(name[:length] for name in MONTHS for length in (9, 4, 3))})"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_FULL_YEAR = r"(?P<year>\d{4})"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+)?"
_TIME_OF_DAY = (
    r"(?:[ T,:]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<meridiem>[ap]m)?"
    r" ?(?:Z|UTC|GMT|(?P<sign>[-+])(?P<offset_hours>\d\d):?(?P<offset_minutes>\d\d)?)?)?"
)
_LAYOUTS = (
    rf"{_FULL_YEAR}[-/.]{_MONTH}[-/.]{_DAY}{_TIME_OF_DAY}",
    rf"{_WEEKDAY}{_DAY}\W*{_MONTH_NAME}\W*{_YEAR}{_TIME_OF_DAY}",
    rf"{_WEEKDAY}{_MONTH_NAME}\W+{_DAY}\W+{_YEAR}{_TIME_OF_DAY}",
    rf"{_FULL_YEAR}\W+{_MONTH_NAME}(?:\W+{_DAY}{_TIME_OF_DAY})?",
    rf"{_MONTH_NAME}\W*{_FULL_YEAR}",
    rf"{_MONTH}[-/]{_FULL_YEAR}",
)
_SHORT_YEAR_LAYOUT = rf"{_MONTH_NAME}\W+{_YEAR}"
_SHORT_DATE_FIELDS = {"d": _DAY, "m": _MONTH, "y": _YEAR}
# Dates with an unambiguous field order and no omitted year, which are safe to pass to a lenient parser.
_COMPLETE_DATE = re.compile(
    r"""\d{4}(?![-/.](1[3-9]|[2-9]\d))\W      # 2024/3/1 9 PM
    | [A-Za-z].*\d{4} | \d\d?\W+\d{4}$       # Fri Mar 1 10:00:00 2024; 3.2024
    | \d\d?\w*\W+[A-Za-z]{3,}\W+\d\d         # 1st March 24
    | [A-Za-z]{3,}\W+\d\d?\W+\d\d(?![:\d])   # Mar 1, 24
    """,
    re.VERBOSE,
)
_MONTH_NUMBERS = {name[:3]: index + 1 for index, name in enumerate(MONTHS)}

type Parser = Callable[[pa.Array], Array]


def parse_dates(cells: pa.Array, date_format: str | None) -> Array:
    """Return the time of each of `cells` in UTC, or NaT. A short date is parsed only under a `date_format`.

    >>> cells = arrow.from_strings(["12/31/99 1:05 PM", "1 Mar 2024", "2024-03-01T01:00+01:00", "2/30/24"])
    >>> np.datetime_as_string(parse_dates(cells, "%m/%d/%y"), "m").tolist()
    ['1999-12-31T13:05', '2024-03-01T00:00', '2024-03-01T00:00', 'NaT']
    """
    times = np.full(len(cells), NAT)
    for parse in _iterate_parsers(date_format):
        is_pending = np.isnat(times)
        if not is_pending.any():
            break
        times[is_pending] = parse(cells if is_pending.all() else arrow.filter_by_mask(cells, is_pending))
    return times


def _iterate_parsers(date_format: str | None) -> Iterator[Parser]:
    """Yield the parsers to try in order. An explicit `date_format` falls back to ISO 8601, unless it starts "%Y-"."""
    field_order = get_field_order(date_format)
    if date_format and not field_order and date_format != MONTH_AND_YEAR:
        yield partial(parse_with_format, date_format=date_format)
        if not date_format.startswith("%Y-"):
            yield _parse_iso_with_pandas
        return
    yield partial(_cast_iso, pattern=rf"{_ISO_DATE}({_ISO_TIME_OF_DAY})?$", timezone=None)
    yield partial(_cast_iso, pattern=rf"{_ISO_DATE}{_ISO_TIME_OF_DAY}(Z|[-+]\d\d:?\d\d)$", timezone="UTC")
    if field_order:
        yield partial(_parse_layout, layout=_build_short_layout(field_order))
    if date_format == MONTH_AND_YEAR:
        yield partial(_parse_layout, layout=_SHORT_YEAR_LAYOUT)
    for layout in _LAYOUTS:
        yield partial(_parse_layout, layout=layout)
    yield partial(_parse_leniently, field_order=field_order)


def get_field_order(date_format: str | None) -> str | None:
    """Return one of FIELD_ORDERS if `date_format` is a short date, which a time of day may follow, or None."""
    match = re.fullmatch(r"%([dmy])\W%([dm])\W%([dYy])", date_format or "")
    field_order = "".join(match.groups()).lower() if match else None
    return field_order if field_order in FIELD_ORDERS else None


def build_format(field_order: str, example: str) -> str:
    """Return the format of the short date `example` under `field_order`.

    >>> build_format("dmy", "1.2.2024")
    '%d.%m.%Y'
    """
    has_century = re.search(r"[0-9]{4}", example)
    directives = [f"%{'Y' if field == 'y' and has_century else field}" for field in field_order]
    return example.lstrip("0123456789")[0].join(directives)


def find_field_orders(chunks: Iterable[pa.Array]) -> tuple[list[str], pa.Array]:
    """Return the field orders valid for the short dates in `chunks`, and the distinct dates that were examined.

    The scan stops when one field order remains. A date that is invalid under all remaining orders is ignored.
    """
    field_orders = list(FIELD_ORDERS)
    examined_dates = arrow.from_strings([])
    for cells in chunks:
        matches = pc.extract_regex(cells, SHORT_DATE)
        dates = pc.unique(matches.filter(matches.is_valid()).field("date")).cast(arrow.TEXT)
        examined_dates = pc.unique(pa.concat_arrays([examined_dates, dates]))
        is_valid = {order: ~np.isnat(_parse_layout(dates, _build_short_layout(order))) for order in field_orders}
        for index in range(len(dates)):
            field_orders = [order for order in field_orders if is_valid[order][index]] or field_orders
            if len(field_orders) == 1:
                return field_orders, examined_dates
    return field_orders, examined_dates


def drop_unlikely_order(field_orders: list[str], dates: pa.Array) -> list[str]:
    """Return `field_orders` without "ymd", unless the first field of `dates` varies less than the last field."""
    fields = [re.split(r"\D", date) for date in dates.to_pylist()]
    first_count = len({int(field[0]) for field in fields})
    last_count = len({int(field[-1]) for field in fields})
    if first_count < last_count:
        return field_orders
    return [order for order in field_orders if order != "ymd"] or field_orders


def match_layouts(cells: pa.Array) -> Array:
    """Return whether each of `cells` has a day or month, and a year, in a layout that needs no format."""
    layouts = "|".join([*_LAYOUTS, _SHORT_YEAR_LAYOUT])
    pattern = re.sub(r"\?P<\w+>", "?:", layouts)
    return match_cells(cells, f"(?i)^(?:{pattern})$")


def match_cells(cells: pa.Array, pattern: str) -> Array:
    """Return whether each of `cells` matches the regular expression `pattern`."""
    return arrow.to_numpy(pc.match_substring_regex(cells, pattern))


def _build_short_layout(field_order: str) -> str:
    return "[-/.]".join(_SHORT_DATE_FIELDS[field] for field in field_order) + _TIME_OF_DAY


def _cast_iso(cells: pa.Array, pattern: str, timezone: str | None) -> Array:
    """Return the times of the cells that match `pattern`. If any such cell is invalid, all the times are NaT."""
    times = np.full(len(cells), NAT)
    is_match = match_cells(cells, pattern)
    characters, offsets = arrow.to_text_buffers(arrow.filter_by_mask(cells, is_match))
    texts = arrow.from_text_buffers(np.where(characters == ord("/"), ord("-"), characters), offsets)
    with contextlib.suppress(pa.ArrowInvalid):
        timestamps = texts.cast(pa.timestamp("us", timezone))
        times[is_match] = arrow.to_numpy(timestamps.cast(pa.int64())).view(TIME_DTYPE)
    return times


def _parse_layout(cells: pa.Array, layout: str) -> Array:
    """Return the times of the cells that match `layout`, a regular expression with a named group for each field."""
    matches = pc.extract_regex(cells, f"(?i)^{layout}$")
    is_match = arrow.to_numpy(matches.is_valid())
    matches = arrow.filter_by_mask(matches, is_match)

    def convert_field(name: str, convert: Callable[[str], float] = int, default: int = 0) -> Array:
        if name not in matches.type.names:
            return np.full(len(matches), default)
        field = matches.field(name).dictionary_encode()
        numbers = [convert(text.lower()) if text else default for text in field.dictionary.to_pylist()]
        return np.array(numbers, np.int64).take(arrow.to_numpy(field.indices))

    year = convert_field("year", _parse_year)
    month = convert_field("month", lambda text: _MONTH_NUMBERS.get(text[:3]) or int(text))
    day = convert_field("day", default=1)
    hour = convert_field("hour")
    minute = convert_field("minute")
    microsecond = convert_field("second", lambda text: int(float(text) * 1e6))
    meridiem = convert_field("meridiem", ("am", "pm").index, default=-1)
    offset = 60 * convert_field("offset_hours") + convert_field("offset_minutes")
    offset *= convert_field("sign", lambda text: int(f"{text}1"))

    months = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
    days = months + (day - 1).astype("timedelta64[D]")
    hour = np.where((meridiem >= 0) & (hour <= 12), hour % 12 + 12 * meridiem, hour)
    is_valid = (year > 0) & (month >= 1) & (month <= 12) & (days.astype(months.dtype) == months)
    is_valid &= (hour < 24) & (minute < 60) & (microsecond < 60 * 10**6)
    microseconds_since_midnight = (60 * hour + minute - offset) * 60 * 10**6 + microsecond
    times = np.full(len(cells), NAT)
    times[is_match] = np.where(is_valid, days + microseconds_since_midnight.astype("timedelta64[us]"), NAT)
    return times


def _parse_year(text: str) -> int:
    """Return the year in `text`. Two-digit years map to 1969-2068, as in POSIX."""
    year = int(text)
    if len(text) == 4:
        return year
    return year + (2000 if year < 69 else 1900)


def _parse_iso_with_pandas(cells: pa.Array) -> Array:
    times = np.full(len(cells), NAT)
    is_iso = match_cells(cells, r"^\d{4}-\d\d-")
    times[is_iso] = parse_with_format(arrow.filter_by_mask(cells, is_iso), "ISO8601")
    return times


def _parse_leniently(cells: pa.Array, field_order: str | None) -> Array:
    """Return the times of the `cells` that are complete dates in any layout that pandas can parse, or NaT."""
    texts = cells.to_pylist()
    if field_order:
        texts = _rewrite_short_dates(texts, field_order)
    cells = arrow.from_strings(texts)
    times = np.full(len(cells), NAT)
    is_iso = match_cells(cells, r"^\d{4}")
    times[is_iso] = parse_with_format(arrow.filter_by_mask(cells, is_iso), "ISO8601")
    is_pending = np.isnat(times) & np.array([bool(_COMPLETE_DATE.match(text)) for text in texts])
    if not is_pending.any():
        return times
    from pandas.tseries.api import guess_datetime_format

    with warnings.catch_warnings(action="ignore"):
        common_format = guess_datetime_format(texts[is_pending.argmax()])
    # A single format is many times faster than "mixed".
    for date_format in filter(None, [common_format, "mixed"]):
        times[is_pending] = parse_with_format(arrow.filter_by_mask(cells, is_pending), date_format)
        is_pending &= np.isnat(times)
    return times


def _rewrite_short_dates(texts: list[str], field_order: str) -> list[str]:
    """Return `texts` with each leading short date in ISO 8601, or as NaT if it is invalid."""
    matches = [re.match(SHORT_DATE, text) for text in texts]
    dates = arrow.from_strings(match["date"] if match else "" for match in matches)
    iso_dates = np.datetime_as_string(_parse_layout(dates, _build_short_layout(field_order)), "D")
    return [
        iso_date + text[match.end("date") :].removeprefix(",") if match else text
        for text, match, iso_date in zip(texts, matches, iso_dates.tolist(), strict=True)
    ]


def parse_with_format(cells: pa.Array, date_format: str) -> Array:
    """Return the times in UTC of the cells that have the strptime `date_format`, and NaT for other cells."""
    if not len(cells):
        return np.empty(0, TIME_DTYPE)
    import pandas as pd

    texts = cells.to_numpy(zero_copy_only=False)
    if re.fullmatch("(%.)+", date_format):
        texts = [text.removesuffix(".0") for text in texts]
    try:
        with warnings.catch_warnings(action="ignore"):
            times = pd.to_datetime(texts, format=date_format, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise InputError(f"--date-format={date_format} is invalid: {error}") from None
    return times.tz_localize(None).to_numpy().astype(TIME_DTYPE)
