"""Parse numbers in locale-specific formats, and detect a table's decimal mark."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array
from mpifact.errors import AmbiguousInputError, InputError, require
from mpifact.io.options import ReadOptions
from mpifact.storage import arrow, limits

MISSING_TOKENS = (
    "", "NA", "N/A", "n/a", "na", "#N/A", "#NA", "#N/A N/A", "<NA>", "NaN", "nan", "NAN", "-NaN", "-nan", "NaT", "null",
    "NULL", "None", "\\N", "?", "-", "--", ":", "..", "...", "\u2026", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN",
)  # fmt: skip
BOOLEAN_TOKENS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "t": 1.0, "f": 0.0, "y": 1.0, "n": 0.0}

_CASEFOLDED_MISSING_TOKENS = frozenset(map(str.casefold, MISSING_TOKENS))
# A number followed by a footnote flag, such as "82.5 b" or "78.1*". Group 1 is the number.
_FLAGGED_NUMBER_PATTERN = re.compile(
    r"(.*?[\d:.])(?:\s+[A-Za-z]{1,3}|[eprsuEPR]|\s*[*+\u2020\u2021]+|\s*[(\[][A-Za-z]{1,3}[)\]])"
)
_DECISIVE_VOTE_COUNT = 20  # The count of unambiguous cells at which decimal mark detection stops.
_THOUSANDS_SEPARATORS = {".": ",", ",": "."}  # The thousands separator for each decimal mark.
# The number pattern for each decimal mark. Its groups are the sign, integer part, thousands separator, fraction and
# exponent.
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"([-+]?)(?=\d|[{mark}]\d)(\d*|[1-9]\d{{0,2}}([{separator} '])\d{{3}}(?:\3\d{{3}})*)"
        rf"(?:[{mark}](\d{'*' if mark == '.' else '+'}))?(e[-+]?\d+)?|[-+]?inf(?:inity)?",
        re.IGNORECASE | re.ASCII,
    )
    for mark, separator in _THOUSANDS_SEPARATORS.items()
}
_DECIMAL_MARKS = tuple(_THOUSANDS_SEPARATORS)


def is_missing(cell: str) -> bool:
    return cell.casefold() in _CASEFOLDED_MISSING_TOKENS


def parse_number(cell: str, decimal_mark: str) -> float | None:
    """Return the value of `cell` with `decimal_mark`, or None if it is not a number.

    >>> parse_number("1.250,5", ",")
    1250.5
    >>> [parse_number(cell, ".") for cell in ("(3.2)", "\u22121 234", "12-", "3,5")]
    [-3.2, -1234.0, -12.0, None]
    """
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").replace("\u2019", "'")
    if cell.endswith((")", "-")):
        cell = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", cell)
    match = _NUMBER_PATTERNS[decimal_mark].fullmatch(cell)
    if not match:
        return None
    sign, integer_part, thousands_separator, fraction, exponent = match.groups("")
    if not integer_part and not fraction:  # The cell is an infinity.
        return float(cell)
    return float(f"{sign}{integer_part.replace(thousands_separator, '')}.{fraction}{exponent}")


@functools.lru_cache(2**16)
def parse_candidates(cell: str) -> frozenset[float]:
    """Return the values of `cell` under each decimal mark. The set is empty if `cell` is not a number."""
    if cell.isdecimal():
        return frozenset([float(cell)])
    numbers = [parse_number(cell, mark) for mark in _DECIMAL_MARKS]
    return frozenset(number for number in numbers if number is not None)


def parse_ungrouped(cell: str) -> float:
    """Return the value of `cell`, taking an ambiguous separator as a decimal mark, or 0 if it is not a number.

    >>> parse_ungrouped("-1.250"), parse_ungrouped("1,250"), parse_ungrouped("x")
    (-1.25, 1.25, 0.0)
    """
    return min(parse_candidates(cell), key=abs, default=0.0)


def strip_flag(cell: str) -> str:
    """Return `cell` without a flag after its number. A letter that may be a multiplier, as in 5k, is not a flag.

    >>> [strip_flag(cell) for cell in ("82.5 b", "78.1*", "3e", ": c", "5k", "plan b")]
    ['82.5', '78.1', '3', ':', '5k', 'plan b']
    """
    match = _FLAGGED_NUMBER_PATTERN.fullmatch(cell)
    return match[1] if match and (parse_candidates(match[1]) or is_missing(match[1])) else cell


def has_only_text(column: pa.Array) -> bool:
    """Return whether the parsed `column` has no number, and has text other than missing-value tokens."""
    if not pa.types.is_dictionary(column.type):
        return False
    cells = [cell.strip() for cell in column.dictionary.to_pylist()]
    return not all(map(is_missing, cells)) and not any(parse_candidates(strip_flag(cell)) for cell in cells)


class ValueParser:
    """Parses the value columns of a table. `scan_cells()` yields their cells in chunks, starting with the sample.

    The decimal mark is detected lazily, at the first cell that depends on it, by scanning only as far as necessary.
    """

    def __init__(
        self, read_options: ReadOptions, separator: str | None, scan_cells: Callable[[], Iterable[pa.Array]]
    ) -> None:
        self.decimal_mark: str | None = read_options.decimal
        self._read_options = read_options
        self._scan_cells = scan_cells
        # The locales that separate fields with semicolons write 1250 as 1.250.
        self._may_point_group_thousands = separator == ";"

    def parse_column(self, column: pa.Array, name: str, sample_numbers: frozenset[float]) -> Array:
        """Return the values of `column`, with NaN for missing. `sample_numbers` are numbers from its first rows."""
        if pa.types.is_dictionary(column.type):
            cells = [cell.strip() for cell in column.dictionary.to_pylist()]
            if self._read_options.strip_flags:
                cells = list(map(strip_flag, cells))
            self._check_boolean_tokens(cells, name, sample_numbers)
            distinct_values = np.array([self._parse_cell(cell, name) for cell in cells])
            return validate_values(distinct_values, self._read_options).take(arrow.to_numpy(column.indices))
        if not pa.types.is_floating(column.type):
            column = column.cast(pa.float64(), safe=False)
        if column.null_count:
            column = pc.coalesce(column, _get_blank_value(self._read_options.blank_is_zero, column.type))
        return validate_values(arrow.to_numpy(column), self._read_options)

    def detect_decimal_mark(self, cells: Iterable[str]) -> None:
        """Set `decimal_mark` if it is unknown and any of `cells` parses differently with "." and ","."""
        if self.decimal_mark is None and any(parse_number(cell, ".") != parse_number(cell, ",") for cell in cells):
            self.decimal_mark = self._infer_decimal_mark()

    def _check_boolean_tokens(self, cells: list[str], name: str, sample_numbers: frozenset[float]) -> None:
        """Raise InputError if a Boolean token occurs with a number. Multi-letter tokens may occur with 0 and 1."""
        missing_values = self._read_options.missing or ()
        tokens = [cell for cell in cells if cell.casefold() in BOOLEAN_TOKENS and cell not in missing_values]
        if not tokens:
            return
        numbers = sample_numbers.union(*map(parse_candidates, cells)).difference(self._read_options.missing_numbers)
        for token in tokens:
            allowed_numbers = {0, 1} if len(token) > 1 else set()
            require(
                numbers <= allowed_numbers,
                f"the value {token!r} in column {name} occurs among numbers, so it may not mean "
                f"{BOOLEAN_TOKENS[token.casefold()]:g}; replace it with a number, or pass --missing={token}",
            )

    def _parse_cell(self, cell: str, name: str) -> float:
        """Return the value of `cell`, or NaN if it is missing. Raises InputError, citing the column `name`."""
        if is_missing(cell) or cell in (self._read_options.missing or ()):
            return 0.0 if self._read_options.blank_is_zero and not cell else math.nan
        self.detect_decimal_mark([cell])
        number = BOOLEAN_TOKENS.get(cell.casefold(), parse_number(cell, self.decimal_mark or "."))
        if number is not None:
            return number
        if parse_candidates(cell):
            hint = f"the other values have the decimal mark {self.decimal_mark!r}; see --decimal"
        elif strip_flag(cell) != cell:
            hint = "pass --strip-flags to read it without its flag"
        else:
            hint = (
                "correct it, or see --value and --missing; in a wide table, --wide with --modes names the label columns"
            )
        raise InputError(f"the value {cell[:60]!r} in column {name} is not a number; {hint}")

    def _infer_decimal_mark(self) -> str:
        """Return the decimal mark by majority vote in the first chunk that has an unambiguous cell.

        Raises AmbiguousInputError if every mark could be a thousands separator, as in 1,250.
        """
        ambiguous_cells: dict[str, str] = {}
        for cells in self._scan_cells():
            votes = self._count_decimal_mark_votes(cells, ambiguous_cells)
            if any(votes.values()):
                return max(votes, key=votes.__getitem__)
            if list(ambiguous_cells) == ["."] and not self._may_point_group_thousands:
                return "."
        if not ambiguous_cells:
            return "."
        mark, cell = min(ambiguous_cells.items())
        raise AmbiguousInputError(
            f"the {'comma' if mark == ',' else 'point'} in the value {cell!r} could mark decimals or thousands; "
            f"pass --decimal={mark} for decimals, or --decimal={_THOUSANDS_SEPARATORS[mark]} for thousands"
        )

    def _count_decimal_mark_votes(self, cells: pa.Array, ambiguous_cells: dict[str, str]) -> dict[str, int]:
        """Return, for each decimal mark, the number of `cells` that are valid only with that mark.

        The first cell that is valid with both marks is added to `ambiguous_cells`, keyed by the mark that it contains.
        """
        votes = dict.fromkeys(_DECIMAL_MARKS, 0)
        for cell in cells.filter(pc.match_substring_regex(cells, "[.,]")).to_pylist():
            number_text = strip_flag(cell) if self._read_options.strip_flags else cell
            valid_marks = [mark for mark in _DECIMAL_MARKS if parse_number(number_text, mark) is not None]
            if len(valid_marks) == 1:
                votes[valid_marks[0]] += 1
                if votes[valid_marks[0]] == _DECISIVE_VOTE_COUNT:
                    break
            elif valid_marks:
                ambiguous_cells.setdefault("," if "," in number_text else ".", number_text)
        return votes


@functools.cache
def _get_blank_value(is_zero: bool, data_type: pa.DataType) -> pa.Scalar:
    return arrow.to_number_scalar(0.0 if is_zero else np.nan, data_type)


def validate_values(values: Array, read_options: ReadOptions) -> Array:
    """Return `values` as float64, with NaN for the --missing numbers, which are compared in the dtype of `values`.

    Raises InputError for a magnitude above MAX_ABS_VALUE.
    """
    numbers = values.astype(np.float64, copy=False)
    for missing_number in read_options.missing_numbers:
        numbers = np.where(values == missing_number, np.nan, numbers)
    if len(numbers) and max(np.fmax.reduce(numbers), -np.fmin.reduce(numbers)) > limits.MAX_ABS_VALUE:
        invalid_value = numbers[np.abs(numbers) > limits.MAX_ABS_VALUE][0]
        raise InputError(
            f"the value {invalid_value} is not a finite number below {limits.MAX_ABS_VALUE}; "
            f"correct it, or pass --missing={invalid_value}"
        )
    return numbers
