"""Type evidence from the first rows of a column."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from mpifact.io.inference import name_matching
from mpifact.io.parsing.numbers import BOOLEAN_TOKENS, is_missing, parse_candidates, parse_ungrouped, strip_flag

SAMPLE_ROWS = 2000
SCATTERED_FRACTION = 0.75  # The ratio of distinct cells to all cells above which a column rarely repeats.
_BOOLEAN_WORDS = ({"true", "false"}, {"yes", "no"})
_BOOLEAN_LETTERS = ({"t", "f"}, {"y", "n"})
_DECIMAL_PATTERN = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_QUALIFIED_NUMBER_PATTERN = re.compile(
    r"[<>\u2264\u2265~$\u20ac\u00a3(]?\s*[-+]?\d[\d.,]*\s*\S{0,3}"
)  # Matches an annotated number, such as <0.5 or 3 kg.
_MIN_SCATTERED_COUNT = 10
_MIN_DISTINCT_WORDS = 5
_MAX_EXACT_DIGITS = 16
_IDENTIFIER_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(id|zip|(zip|post)?code|phone))$|[a-z](Id|ID)$")
_DATE_PATTERN = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d\d?([ T].*)?|\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4}([ T,].*)?"
)


def are_booleans(cells: Iterable[str]) -> bool:
    """Return whether the non-missing `cells` are all 0 or 1, or all from one pair such as TRUE and FALSE."""
    words = {cell.casefold() for cell in cells}
    are_boolean_words = any(words <= pair for pair in _BOOLEAN_WORDS) or words in _BOOLEAN_LETTERS
    return bool(words) and (are_boolean_words or all(parse_candidates(word) & {0, 1} for word in words))


@dataclass(frozen=True)
class Column:
    """The sampled cells of one column, as text."""

    name: str  # The column name, or "" if the column is unnamed.
    cells: list[str]
    is_key: bool = False  # Whether the column is an index level or a partition key, which is always a mode.
    has_time_type: bool = False  # Whether the source has a time type, so that mpifact formatted `cells`.

    @cached_property
    def counts(self) -> Counter[str]:
        """The number of occurrences of each non-missing cell."""
        return Counter({cell: count for cell, count in Counter(self.cells).items() if not is_missing(cell)})

    @cached_property
    def _numeric_cells(self) -> list[str]:
        return [cell for cell in self.counts if _DECIMAL_PATTERN.fullmatch(cell) or parse_candidates(cell)]

    @cached_property
    def is_numeric(self) -> bool:
        """Whether most cells are numbers, or all are numbers or Boolean tokens."""
        number_count = sum(map(self.counts.__getitem__, self._numeric_cells))
        if 2 * number_count > self.counts.total() or self.is_boolean:
            return True
        boolean_count = sum(count for cell, count in self.counts.items() if cell.casefold() in BOOLEAN_TOKENS)
        return bool(number_count) and number_count + boolean_count == self.counts.total()

    @property
    def is_text(self) -> bool:
        return bool(self.counts) and not self.is_numeric

    @property
    def has_units(self) -> bool:
        """Whether the cells are numbers with a percent or currency sign, as in 12% or $5."""
        return self.is_text and all(parse_candidates(cell.strip("%$€£¥ ")) for cell in self.counts)

    @property
    def has_flagged_numbers(self) -> bool:
        """Whether the cells are decimal numbers, some with a trailing flag, as in 82.5 b."""
        numbers = (parse_candidates(strip_flag(cell)) for cell in self.counts)
        return self.is_text and all(numbers) and any("." in cell or "," in cell for cell in self.counts)

    @cached_property
    def is_categorical(self) -> bool:
        """Whether the column of a record table is categorical, and not numeric with a few text cells. A column of codes
        such as ticket numbers is categorical, even if most cells are numeric."""
        if not self.has_non_numeric_cells:
            return False
        word_count = sum(not _QUALIFIED_NUMBER_PATTERN.fullmatch(cell) for cell in self.counts)
        is_varied = word_count >= max(_MIN_DISTINCT_WORDS, len(self.counts) / 10)
        has_measurements = len(self._numeric_cells) > 2 or any(
            parse_ungrouped(cell) % 1 for cell in self._numeric_cells
        )
        return is_varied or (self.is_text and not has_measurements)

    @property
    def has_identifiers(self) -> bool:
        """Whether the integers are codes and not quantities: zero-padded, too long for a float, or mostly
        distinct under a name such as zip or customer_id."""
        if not self.counts or not all(map(str.isdecimal, self.counts)):
            return False
        is_named = bool(_IDENTIFIER_NAME_PATTERN.search(self.name)) and 2 * len(self.counts) > self.counts.total()
        return is_named or any(len(cell) > _MAX_EXACT_DIGITS or (cell[0] == "0" and cell[1:]) for cell in self.counts)

    @property
    def is_notes_column(self) -> bool:
        """Whether the column has a notes-like name, and is mostly blank or distinct in nearly every row."""
        is_sparse = self.counts.total() < 0.75 * len(self.cells)
        is_varied = len(self.counts) > 0.9 * len(self.cells)
        return (
            name_matching.normalize_name(self.name) in name_matching.NOTE_NAMES
            and not self.is_numeric
            and (is_sparse or is_varied)
        )

    @cached_property
    def sample_numbers(self) -> frozenset[float]:
        """Up to 5 distinct numbers from the column, which show whether it has any number other than 0 and 1."""
        return frozenset(map(parse_ungrouped, self._numeric_cells[:5]))

    @property
    def boolean_literals(self) -> dict[float, str]:
        """The tokens for 0 and 1 in a column of words such as yes and no. It is empty for other columns."""
        literals = {BOOLEAN_TOKENS.get(cell.casefold(), -1): cell for cell in reversed(self.counts)}
        if not literals or -1 in literals:
            return {}
        is_yes_or_no = next(iter(literals.values()))[0] in "yYnN"
        return ({0.0: "no", 1.0: "yes"} if is_yes_or_no else {0.0: "False", 1.0: "True"}) | literals

    @property
    def has_non_numeric_cells(self) -> bool:
        return len(self._numeric_cells) < len(self.counts) and not self.is_boolean

    @cached_property
    def is_boolean(self) -> bool:
        return len(self.counts) <= 6 and are_booleans(self.counts)

    @cached_property
    def has_fractions(self) -> bool:
        return self.is_numeric and any(number % 1 for cell in self._numeric_cells for number in parse_candidates(cell))

    @property
    def has_scattered_fractions(self) -> bool:
        """Whether the column holds unsorted non-integers that rarely repeat, and so cannot hold ids."""
        if not self.has_fractions or len(self.counts) < _MIN_SCATTERED_COUNT:
            return False
        is_sorted = self.numbers in (sorted(self.numbers), sorted(self.numbers, reverse=True))
        return len(self.counts) >= SCATTERED_FRACTION * self.counts.total() and not is_sorted

    @property
    def has_many_blanks(self) -> bool:
        """Whether the column holds text, and a quarter or more of its cells are empty."""
        return self.is_text and self.cells.count("") >= max(2, len(self.cells) / 4)

    @cached_property
    def has_decimal_marks(self) -> bool:
        """Whether any number has a decimal mark, even as in 1.0."""
        return self.has_fractions or (
            self.is_numeric and any("." in cell or "," in cell for cell in self._numeric_cells)
        )

    @cached_property
    def is_integer(self) -> bool:
        """Whether every cell is an integer, and none is missing."""
        return self.is_numeric and not (
            self.has_missing_cells or self.has_fractions or len(self._numeric_cells) < len(self.counts)
        )

    @property
    def may_be_integer_ids(self) -> bool:
        """Whether the column holds integers that have no decimal marks and are not only 0 and 1."""
        return self.is_integer and not (self.has_decimal_marks or self.is_boolean)

    @property
    def has_missing_cells(self) -> bool:
        return self.counts.total() < len(self.cells)

    @property
    def is_unique(self) -> bool:
        return len(self.counts) == len(self.cells)

    @property
    def numbers(self) -> list[float]:
        """The value of each distinct numeric cell, in order of first occurrence."""
        return [parse_ungrouped(cell) for cell in self._numeric_cells]

    @cached_property
    def is_date(self) -> bool:
        return bool(self.counts) and all(map(_DATE_PATTERN.fullmatch, self.counts))

    def matches_type(self, cell: str) -> bool:
        """Return whether `cell` has the type of this column, which holds numbers, Booleans or dates."""
        if self.is_date:
            return bool(_DATE_PATTERN.fullmatch(cell))
        return bool(parse_candidates(cell) and self._numeric_cells) or are_booleans([cell, *list(self.counts)[:6]])

    @cached_property
    def has_id_name(self) -> bool:
        return name_matching.is_id_name(self.name)

    @property
    def is_unix_time(self) -> bool:
        """Whether every cell is a plausible Unix time, in seconds or milliseconds."""
        return bool(self.counts) and all(re.fullmatch(r"([6-9]|1\d|2[01])\d{8}(\d{3})?", cell) for cell in self.counts)
