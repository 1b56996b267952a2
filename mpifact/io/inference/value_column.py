"""Infer which column of a long table holds the values, if any. `VALUE_DECISION` lists the rules in order."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from mpifact.errors import require
from mpifact.io.inference.column_sample import are_booleans
from mpifact.io.inference.name_matching import (
    VALUE_NAMES,
    find_name_index,
    is_count_name,
    is_generic_value_name,
    is_quantity_name,
    normalize_name,
)
from mpifact.io.inference.rules import Decision, Question, Rule, RuleResult, Verdict, apply_rules
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.parsing.numbers import BOOLEAN_TOKENS, is_missing, parse_candidates
from mpifact.io.table import Table

_MAX_BOOLEAN_TOKENS = 100  # The maximum number of distinct cells in a span of a Boolean column.

type _ValueResult = RuleResult[int | None]


@dataclass(frozen=True)
class ValueEvidence:
    table: Table
    read_options: ReadOptions
    input_spec: InputSpec
    mode_indices: list[int]  # The columns that are already known to be modes.
    scan_columns: Callable[[Sequence[int]], Iterable[pa.Array]]  # See `schema.ColumnScanner`.

    @cached_property
    def candidates(self) -> list[int]:
        """The indices of the columns that are neither keys nor known modes."""
        table = self.table
        return [
            index
            for index in table.long_form_columns
            if index not in self.mode_indices and not table.columns[index].is_key
        ]

    @cached_property
    def non_timestamp_indices(self) -> list[int]:
        return [index for index in self.table.long_form_columns if not self.table.is_timestamp(index)]

    @cached_property
    def last_index(self) -> int | None:
        """The index of the last column that is neither a key nor a timestamp."""
        indices = [index for index in self.non_timestamp_indices if not self.table.columns[index].is_key]
        return indices[-1] if indices else None

    @cached_property
    def numeric_candidates(self) -> list[int]:
        """The numeric candidates that are neither timestamps nor named as ids."""
        table = self.table
        return [
            index
            for index in self.candidates
            if table.columns[index].is_numeric and not table.columns[index].has_id_name
            if not table.is_timestamp(index)
        ]

    @property
    def has_extra_column(self) -> bool:
        """Whether a candidate value column exists and, if `mode_indices` is empty, two other columns remain as
        modes."""
        return bool(self.candidates) and (bool(self.mode_indices) or len(self.table.long_form_columns) >= 3)

    @cached_property
    def is_value_required(self) -> bool:
        """Whether the table must have a value column, and so cannot be a list of Boolean entries or events."""
        if self.input_spec.kind == "values":
            return not (self.input_spec.allow_events and self._has_only_ids())
        if self.input_spec.kind != "either" or self.mode_indices or not self.has_extra_column:
            return False
        columns = [self.table.columns[index] for index in self.candidates]
        has_fractions = any(column.has_fractions and not column.has_id_name for column in columns)
        return has_fractions or not (columns[-1].is_text or columns[-1].has_id_name)

    @property
    def is_last_candidate_measurement(self) -> bool:
        index = self.candidates[-1]
        column = self.table.columns[index]
        return not (column.is_text or (column.has_id_name and column.is_integer) or self.table.is_timestamp(index))

    def _has_only_ids(self) -> bool:
        """Return whether every candidate clearly holds ids or times, or the table has only two columns, of ids."""
        table = self.table
        columns = [table.columns[index] for index in self.candidates if not table.is_timestamp(index)]
        columns = [column for column in columns if column.counts or is_quantity_name(column.name)]
        is_last_text = bool(columns) and columns[-1].is_text and not any(map(parse_candidates, columns[-1].counts))
        if is_last_text and columns[-1].has_units:
            return False
        key_count = sum(column.is_key for column in table.columns)
        if not self.mode_indices and len(columns) + key_count == 2:
            return len(self.candidates) > 1 and all(
                column.is_text or (column.is_integer and not is_quantity_name(column.name)) for column in columns
            )
        if is_last_text and not table.has_header:
            return not any(column.has_fractions for column in columns)
        are_ids = all(column.is_text or (column.is_integer and column.has_id_name) for column in columns)
        return are_ids and (not columns or is_last_text or columns[-1].is_integer)


def infer_value_column(evidence: ValueEvidence) -> int | None:
    """Return the index of the value column, or None if every row is an event or has the implicit value 1."""
    return apply_rules(VALUE_DECISION, evidence)


def is_event_time(table: Table, index: int) -> bool:
    """Return whether column `index` holds event times, which are too fine-grained for a mode unless they are binned."""
    if table.is_timestamp(index):
        return True
    column = table.columns[index]
    if len(table.long_form_columns) <= 2 or column.is_key:
        return False
    is_unnamed_last = not table.has_header and not table.declared and index == len(table.columns) - 1
    has_time_of_day = column.is_date and any(":" in cell and not cell.endswith("00:00:00") for cell in column.counts)
    return has_time_of_day or (is_unnamed_last and column.is_unix_time)


def _check_value_option(evidence: ValueEvidence) -> _ValueResult:
    table = evidence.table
    name = evidence.read_options.value
    if name is None:
        return None
    if name.casefold() == "none" and find_name_index(table.header, "none") is None:
        return Verdict(None, "--value=none is given")
    index = table.find_column(name, "--value")
    require(
        index not in evidence.mode_indices,
        f"column {table.get_column_name(index)} is named in both --modes and --value",
    )
    return Verdict(index, "--value names it")


def _check_value_name(evidence: ValueEvidence) -> _ValueResult:
    columns = evidence.table.columns
    indices = [
        index
        for index in evidence.candidates
        if normalize_name(columns[index].name) in VALUE_NAMES and not columns[index].is_text
    ]
    if len(indices) != 1:
        return None
    return _select_value_or_count(evidence, indices[0], "it is the only numeric column with a name such as rating")


def _check_coordinate_format(evidence: ValueEvidence) -> _ValueResult:
    declared = evidence.table.declared
    if not declared:
        return None
    if evidence.candidates and declared.has_values:
        return _select_value(evidence, evidence.candidates[-1], "the file format has the value in the last column")
    return Verdict(None, "the file lists only coordinates")


def _check_only_measurement(evidence: ValueEvidence) -> _ValueResult:
    """Select a required value column that is not the last column."""
    if not evidence.is_value_required:
        return None
    table = evidence.table
    indices = [index for index in evidence.numeric_candidates if table.has_header or table.columns[index].has_fractions]
    if len(indices) != 1 or evidence.is_last_candidate_measurement:
        return None
    column = table.columns[indices[0]]
    is_named_measurement = table.has_header and (column.has_fractions or is_quantity_name(column.name))
    if is_named_measurement or table.columns[evidence.candidates[-1]].is_text:
        return _select_value(evidence, indices[0], "it is the only column of measurements")
    return None


def _check_last_column(evidence: ValueEvidence) -> _ValueResult:
    """Select the last candidate as the required value column, or raise InputError if it cannot hold values."""
    if not evidence.is_value_required:
        return None
    require(evidence.candidates, "it has no values; name their column with --value, or use dbtf for Boolean data")
    require(
        not evidence.mode_indices or len(evidence.candidates) == 1,
        "several columns could be the value; name it with --value",
    )
    index = evidence.candidates[-1]
    column = evidence.table.columns[index]
    if column.is_text:
        cell = next(cell for cell in column.counts if not parse_candidates(cell))
        require(
            any(map(parse_candidates, column.counts)) or column.has_units,
            f"it has no values: its last column holds {cell[:60]!r}, which is not a number; name the value column "
            "with --value, pass --implicit if each row is an event, or use dbtf for Boolean data",
        )
    else:
        require(
            evidence.mode_indices or evidence.is_last_candidate_measurement,
            f"the last column ({evidence.table.get_column_name(index)}) appears to hold ids or times; name the value "
            "column with --value",
        )
    return _select_value(evidence, index, "a value is required, and this is the last column that is not a mode")


# The remaining rules apply where a value is optional. They keep a possible value column from being read as a mode or
# silently ignored.


def _check_column_count(evidence: ValueEvidence) -> _ValueResult:
    if evidence.has_extra_column:
        return None
    return Verdict(None, "every column is needed as a mode")


def _check_trailing_quantity(evidence: ValueEvidence) -> _ValueResult:
    index = evidence.last_index
    if index is None or index not in evidence.numeric_candidates:
        return None
    column = evidence.table.columns[index]
    if column.has_decimal_marks or is_quantity_name(column.name):
        return _select_value_or_count(evidence, index, "the last column has decimals or is named like a quantity")
    return None


def _check_quantity_name(evidence: ValueEvidence) -> _ValueResult:
    indices = [index for index in evidence.numeric_candidates if is_quantity_name(evidence.table.columns[index].name)]
    if len(indices) != 1:
        return None
    return _select_value_or_count(evidence, indices[0], "it is the only column that is named like a quantity")


def _check_boolean_columns(evidence: ValueEvidence) -> _ValueResult:
    for index in evidence.candidates:
        column = evidence.table.columns[index]
        is_last = index == evidence.last_index
        has_boolean_words = column.is_boolean and not column.numbers
        may_be_value = has_boolean_words or ((is_last or evidence.table.has_header) and not column.has_id_name)
        if not may_be_value or not _are_booleans_or_signs(column.counts):
            continue
        tokens = _scan_boolean_tokens(evidence, index)
        if not tokens:
            continue
        if is_last and all(BOOLEAN_TOKENS.get(token.casefold()) or 1 in parse_candidates(token) for token in tokens):
            return _select_value_or_count(evidence, index, "the last column is 1 or true in every row")
        if is_last or len(tokens) > 1:
            return _create_role_question(evidence, index, f"holds only {' and '.join(tokens)}")
    return None


def _check_event_modes(evidence: ValueEvidence) -> _ValueResult:
    if evidence.input_spec.keep_counts and evidence.mode_indices:
        return Verdict(None, "the modes are known, and each row is one event")
    return None


def _check_zero_values(evidence: ValueEvidence) -> _ValueResult:
    """Detect an integer column that contains 0 and is determined by the other columns, as a value would be."""
    table = evidence.table
    is_only_numeric = table.has_header and len(evidence.numeric_candidates) == 1
    for index in evidence.numeric_candidates:
        if not (is_only_numeric or (index == evidence.last_index and not evidence.mode_indices)):
            continue
        id_indices = evidence.mode_indices or [other for other in evidence.non_timestamp_indices if other != index]
        id_columns = [table.columns[other] for other in id_indices]
        are_ids = any(column.is_text for column in id_columns) or all(column.has_id_name for column in id_columns)
        if 0 in table.columns[index].numbers and are_ids and table.is_unique_key(id_indices):
            return _create_role_question(evidence, index, "contains 0 and is determined by the other columns")
    return None


def _assume_no_value(_: ValueEvidence) -> _ValueResult:
    return Verdict(None, "every column appears to hold ids or times")


def _format_verdict(evidence: ValueEvidence, index: int | None) -> str:
    return "none" if index is None else f"column {evidence.table.get_column_name(index)}"


VALUE_DECISION = Decision[ValueEvidence, int | None](
    "value",
    (
        Rule("value-option", _check_value_option),
        Rule("value-name", _check_value_name),
        Rule("coordinate-format", _check_coordinate_format),
        Rule("only-measurement", _check_only_measurement),
        Rule("last-column", _check_last_column),
        Rule("column-count", _check_column_count),
        Rule("trailing-quantity", _check_trailing_quantity),
        Rule("quantity-name", _check_quantity_name),
        Rule("boolean-columns", _check_boolean_columns),
        Rule("event-modes", _check_event_modes),
        Rule("zero-values", _check_zero_values),
        Rule("default", _assume_no_value),
    ),
    _format_verdict,
)


def _select_value(evidence: ValueEvidence, index: int, reason: str) -> _ValueResult:
    """Return a `Verdict` for column `index`, or a `Question` if the column may hold event times."""
    if evidence.input_spec.allow_events and not evidence.mode_indices and is_event_time(evidence.table, index):
        return Question(
            f"column {evidence.table.get_column_name(index)} may be times or values; pass --implicit if each row is "
            "an event, or name the column with --value"
        )
    return Verdict(index, reason)


def _select_value_or_count(evidence: ValueEvidence, index: int, reason: str) -> _ValueResult:
    """Return the result of `_select_value`, unless events are counted and column `index` may not hold counts. A count
    column needs a quantity name and integer cells. A column that contains 0 also needs a count name, since a count of 0
    removes the event."""
    table = evidence.table
    column = table.columns[index]
    is_exempt = not table.has_header or column.is_boolean or is_generic_value_name(column.name)
    if not evidence.input_spec.keep_counts or is_exempt:
        return _select_value(evidence, index, reason)
    is_quantity = is_quantity_name(column.name)
    if is_quantity and not column.has_fractions and (is_count_name(column.name) or 0 not in column.numbers):
        return _select_value(evidence, index, reason)
    name = table.get_column_name(index)
    problem = "holds measurements, which are neither ids nor counts" if column.has_fractions else "may not hold counts"
    if is_quantity or not evidence.mode_indices:
        return Question(
            f"column {name} {problem}; exclude it with --modes and --value=none, or weight the events by it with "
            f"--value={shlex.quote(name)}"
        )
    return Verdict(None, f"column {name} {problem}")


def _are_booleans_or_signs(cells: Iterable[str]) -> bool:
    """Return whether `cells` are Boolean tokens in any mix of formats, or are -1 and 1."""
    tokens = {cell.casefold() for cell in cells}
    return are_booleans(tokens) or tokens == {"-1", "1"} or (len(tokens) > 1 and tokens <= {*BOOLEAN_TOKENS, "0", "1"})


def _scan_boolean_tokens(evidence: ValueEvidence, index: int) -> list[str]:
    """Return the distinct Boolean tokens in all rows of column `index`, or an empty list if it has other numbers."""
    tokens: set[str] = set()
    for cells in evidence.scan_columns([index]):
        if len(cells) > _MAX_BOOLEAN_TOKENS:
            return []
        for cell in cells.to_pylist():
            if not is_missing(cell) and (parse_candidates(cell) or cell.casefold() in BOOLEAN_TOKENS):
                tokens.add(cell)
        if not _are_booleans_or_signs(tokens):
            return []
    return sorted(tokens)


def _create_role_question(evidence: ValueEvidence, index: int, observation: str) -> Question:
    """Return a `Question` on whether column `index` is the value column. `observation` describes the evidence."""
    table = evidence.table
    name = table.get_column_name(index)
    if evidence.mode_indices:
        other_role = "unused"
        other_option = "--value=none"
    else:
        other_role = "a mode"
        other_option = f"--modes={shlex.quote(','.join(map(table.get_column_name, table.long_form_columns)))}"
    return Question(
        f"column {name} {observation}, so it may be {other_role} or the value; say which with {other_option} or "
        f"--value={shlex.quote(name)}"
    )
