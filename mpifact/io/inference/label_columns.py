"""Find the columns that label the rows of a table if it is wide. `LABEL_DECISION` lists the rules in order."""

import itertools
import math
import re
from dataclasses import dataclass
from functools import cached_property

from mpifact.common import format_truncated_list
from mpifact.io.inference.column_sample import Column
from mpifact.io.inference.rules import Decision, Rule, RuleResult, Verdict, apply_rules
from mpifact.io.options import InputSpec
from mpifact.io.parsing.numbers import parse_candidates
from mpifact.io.table import Table
from mpifact.storage.ordering import MONTHS, find_calendar_indices

MAX_TYPICAL_ORDER = 6  # The number of id columns above which a table is likely to be wide.
_MAX_LABEL_COLUMNS = 12
_SERIES_SAMPLE_SIZE = 100  # The number of column names that are tested for a series.
_NUMBER_OR_MONTH = re.compile(rf"\d+|\b({'|'.join(f'{name[:3]}({name[3:]})?' for name in MONTHS)})\b", re.IGNORECASE)


@dataclass(frozen=True)
class _LabelEvidence:
    table: Table
    is_boolean: bool  # Whether the table is read as a Boolean tensor, in which a text column may be a category.

    @cached_property
    def key_columns(self) -> list[int]:
        return [index for index in self.table.usable_columns if self.table.columns[index].is_key]

    @cached_property
    def has_row_names(self) -> bool:
        """Whether the first column holds row names, has no header and is not a key column."""
        return self.table.has_row_names and 0 in self.table.usable_columns and 0 not in self.key_columns

    @cached_property
    def candidates(self) -> list[int]:
        """The usable columns, except keys and row names."""
        indices = [index for index in self.table.usable_columns if index not in self.key_columns]
        return indices[1:] if self.has_row_names else indices

    @cached_property
    def text_columns(self) -> list[int]:
        return [index for index in self.candidates if self.table.columns[index].is_text]

    @cached_property
    def leading_columns(self) -> list[int]:
        """The keys and row names, followed by the leading candidates that hold text or ids."""
        table = self.table
        labels = list(self.key_columns)
        if self.has_row_names and not self._has_redundant_row_numbers():
            labels.append(0)
        series_start = _find_series_start(table, self.candidates)
        for index, next_index in itertools.pairwise(self.candidates):
            if not self._cannot_hold_values(index, next_index, series_start):
                is_constant_id = is_named_as_ids(table, index) and len(table.columns[index].counts) == 1
                is_redundant = not is_constant_id and labels and table.is_unique_key(labels)
                if is_redundant or not _has_ids(table, index, self.candidates, is_first=not labels):
                    break
            labels.append(index)
        return labels

    def _has_redundant_row_numbers(self) -> bool:
        """Return whether the row names are integers and the next column holds ids."""
        if not self.candidates or not self.table.columns[0].is_integer:
            return False
        return _has_ids(self.table, self.candidates[0], self.candidates, is_first=True)

    def _cannot_hold_values(self, index: int, next_index: int, series_start: int) -> bool:
        """Return whether column `index` of a valued table holds text or unique codes, or precedes `series_start`."""
        if self.is_boolean:
            return False
        table = self.table
        column = table.columns[index]
        if column.is_text or index < series_start:
            return True
        has_unique_integers = column.is_integer and column.is_unique and table.sample_row_count >= 10
        return has_unique_integers and (is_named_as_ids(table, index) or table.columns[next_index].is_text)


def find_label_columns(table: Table, input_spec: InputSpec, is_traced: bool = False) -> list[int]:
    """Return the indices of the columns that label the rows of `table`, assuming that it is wide.

    `is_traced` is for the call whose result becomes the schema. Other calls only supply evidence to another decision.
    """
    return apply_rules(LABEL_DECISION, _LabelEvidence(table, input_spec.kind == "ones"), is_traced)


def _check_unique_text_column(evidence: _LabelEvidence) -> RuleResult[list[int]]:
    text_columns = evidence.text_columns
    if evidence.leading_columns or len(text_columns) != 1 or len(evidence.candidates) <= 2:
        return None
    if evidence.table.columns[text_columns[0]].is_unique:
        return Verdict(text_columns, "the only text column is unique, and no leading column holds ids")
    return None


def _check_crossed_text_columns(evidence: _LabelEvidence) -> RuleResult[list[int]]:
    table = evidence.table
    if evidence.is_boolean or table.is_unique_key(evidence.leading_columns):
        return None
    indices = sorted({*evidence.leading_columns, *evidence.text_columns})
    combination_count = math.prod(len(table.columns[index].counts) for index in indices)
    if len(indices) > 1 and 2 * table.sample_row_count >= combination_count and table.is_unique_key(indices):
        return Verdict(indices, "together they identify the rows, and at least half of their combinations occur")
    return None


def _check_category_columns(evidence: _LabelEvidence) -> RuleResult[list[int]]:
    labels = evidence.leading_columns
    has_categories = evidence.is_boolean and any(index not in labels for index in evidence.text_columns)
    if has_categories and not evidence.table.columns[min(labels, default=0)].is_unique:
        return Verdict(evidence.key_columns, "the first column is not unique, so the text columns are categories")
    return None


def _select_leading_columns(evidence: _LabelEvidence) -> RuleResult[list[int]]:
    if not evidence.leading_columns:
        return Verdict([], "no leading column holds text or ids")
    return Verdict(sorted(evidence.leading_columns), "the leading columns that hold text or ids label the rows")


def _format_verdict(evidence: _LabelEvidence, labels: list[int]) -> str:
    if not labels:
        return "none"
    return format_truncated_list([evidence.table.get_column_name(index) for index in labels])


LABEL_DECISION = Decision[_LabelEvidence, list[int]](
    "labels",
    (
        Rule("unique-text-column", _check_unique_text_column),
        Rule("crossed-text-columns", _check_crossed_text_columns),
        Rule("category-columns", _check_category_columns),
        Rule("leading-columns", _select_leading_columns),
    ),
    _format_verdict,
)


def _find_series_start(table: Table, candidates: list[int]) -> int:
    """Return the candidate column at which a series of names, such as years, starts, or else the first candidate."""
    names = [table.columns[index].name for index in candidates]
    for start in range(min(len(names) - 2, _MAX_LABEL_COLUMNS)):
        if is_series(names[start : start + _SERIES_SAMPLE_SIZE]):
            return candidates[start]
    return candidates[0] if candidates else 0


def _has_ids(table: Table, index: int, candidates: list[int], is_first: bool) -> bool:
    """Return whether column `index` holds text, or numbers under an id name.

    If `is_first`, unique integers also qualify if they are consecutive or are named unlike the other `candidates`.
    """
    column = table.columns[index]
    if column.is_text:
        return True
    if is_named_as_ids(table, index) and not column.has_missing_cells and (column.is_integer or column.is_unique):
        return True
    if not (is_first and table.has_header and column.is_integer and column.is_unique):
        return False
    are_consecutive = all(current - previous == 1 for previous, current in itertools.pairwise(column.numbers))
    if are_consecutive and table.sample_row_count >= 10:
        return True
    other_names = [table.columns[other].name for other in candidates if other != index]
    return have_common_pattern(other_names) and not have_common_pattern([column.name, *other_names])


def is_named_as_ids(table: Table, index: int) -> bool:
    """Return whether the name of column `index` implies ids, in the context of the other column names.

    "day" implies ids. "day 1" to "day 30" are value columns, as are a few such columns whose cells cannot be ids.
    """
    column = table.columns[index]
    last_name = table.columns[table.usable_columns[-1]].name
    if not column.has_id_name or not have_common_pattern([column.name, last_name]):
        return column.has_id_name
    matches = (other for other in table.columns if have_common_pattern([other.name, last_name]))
    similar_columns = list(itertools.islice(matches, MAX_TYPICAL_ORDER + 1))
    has_values = any(other.has_fractions or other.has_missing_cells or other.is_boolean for other in similar_columns)
    return len(similar_columns) <= MAX_TYPICAL_ORDER and not has_values


def is_series(names: list[str]) -> bool:
    """Return whether `names` are months, weekdays, dates or numbers, and so are ids of one mode and not mode names."""
    are_numbers = all(map(parse_candidates, names)) and names != [str(index) for index in range(len(names))]
    are_periods = all(re.fullmatch(r"\d{4}\W?([QW]\d\d?|\d\d)|\d\d?:\d\d", name) for name in names)
    are_times = are_periods or Column("", names).is_date or find_calendar_indices(names) is not None
    return len(names) > 1 and all(names) and (are_numbers or are_times)


def have_common_pattern(names: list[str]) -> bool:
    """Return whether `names` form a series, or differ only in a number or a month.

    >>> have_common_pattern(["q1", "q2"]), have_common_pattern(["Jan", "Feb"]), have_common_pattern(["user", "q1"])
    (True, True, False)
    """
    patterns = {_NUMBER_OR_MONTH.sub("0", name) for name in names}
    return is_series(names) or (len(names) > 1 and len(patterns) == 1 and "0" in patterns.pop())
