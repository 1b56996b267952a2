"""Infer whether the first row of a text table is a header. `HEADER_DECISION` lists the rules in order."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpifact.io.inference.column_sample import Column
from mpifact.io.inference.name_matching import find_name_index, is_column_name, normalize_name
from mpifact.io.inference.rules import Decision, Question, Rule, RuleResult, Verdict, apply_rules
from mpifact.io.options import InputSpec, ReadOptions, ReferenceSchema
from mpifact.io.parsing.numbers import is_missing, parse_candidates, parse_ungrouped
from mpifact.storage import arrow, ids

# The minimum row count for the isolation check. In a shorter table, a row whose ids occur nowhere else is common.
_MIN_ROWS_FOR_ISOLATION = 5
# The maximum id count of a table's only row. A longer row of words is probably the header of an empty table.
_MAX_SINGLE_ENTRY_IDS = 3
_NUMERIC_SAMPLE_ROWS = 20
# The fraction of a row's numbers that must be out of range for the row to be an outlier.
_MIN_OUT_OF_RANGE_FRACTION = 0.7

type _HeaderResult = RuleResult[bool | None]


@dataclass(frozen=True)
class _HeaderEvidence:
    row: list[str]
    body: list[Column]  # The sampled rows below `row`.
    read_options: ReadOptions
    input_spec: InputSpec
    first_part_header: list[str] | None

    @property
    def reference(self) -> ReferenceSchema | None:
        return self.input_spec.reference or self.input_spec.coupled_reference

    @cached_property
    def is_comparable(self) -> bool:
        """Whether `body` gives evidence about `row`: `body` repeats a label of `row`, or has numbers or dates."""
        has_typed_column = any(column.is_numeric or column.is_date for column in self.body)
        return has_typed_column or _has_repeated_label(self.row, self.body)


def has_header(
    row: list[str],
    body: list[Column],
    read_options: ReadOptions,
    input_spec: InputSpec,
    first_part_header: list[str] | None,
) -> bool | None:
    """Return whether `row` is the header of the columns `body`, or None if there is no evidence and it is read as data.

    `first_part_header` is set for every part of a multi-part table except the first.
    """
    return apply_rules(HEADER_DECISION, _HeaderEvidence(row, body, read_options, input_spec, first_part_header))


def _check_first_part(evidence: _HeaderEvidence) -> _HeaderResult:
    row = evidence.row
    header = evidence.first_part_header
    if header is None:
        return None
    if any(header) and sorted(map(normalize_name, row)) == sorted(map(normalize_name, header)):
        return Verdict(True, "the first row repeats the header of the first part")
    if evidence.read_options.header is False:
        return Verdict(False, "--no-header is given")
    shared_name_count = sum(bool(cell) and find_name_index(header, cell) is not None for cell in row)
    if shared_name_count > 1 or (any(header) and row[0] == header[0]):
        return Verdict(True, "the first row has column names of the first part")
    if (any(header) and is_unambiguous_header(row, evidence.body)) or _is_text_above_numbers(row, evidence.body):
        return Verdict(True, "the first row of this part differs from the rows below it")
    return Verdict(False, "the first row does not match a header of the first part")


def _check_header_option(evidence: _HeaderEvidence) -> _HeaderResult:
    header = evidence.read_options.header
    if header is None:
        return None
    return Verdict(header, "--header is given" if header else "--no-header is given")


def _check_column_options(evidence: _HeaderEvidence) -> _HeaderResult:
    requested_names = [name for name, _ in evidence.read_options.mode_columns]
    if evidence.read_options.value:
        requested_names.append(evidence.read_options.value)
    for name in requested_names:
        is_name = not name.strip().isdecimal() and name != "none"
        if is_name and normalize_name(name) in map(normalize_name, evidence.row):
            return Verdict(True, f"the first row contains {name!r}, which --modes or --value names")
    return None


def _check_reference(evidence: _HeaderEvidence) -> _HeaderResult:
    """Compare the first row with the mode names and the ids of the reference tensor."""
    reference = evidence.reference
    if not reference:
        return None
    row = evidence.row
    cells = arrow.from_strings(row)
    is_id_by_mode = np.array([ids.find_rows(mode_ids, cells) != ids.UNSEEN for mode_ids in reference.ids])
    is_id = is_id_by_mode.any(axis=0)
    default_names = {f"mode {mode + 1}" for mode in range(len(reference.names))}
    reference_names = {
        normalize_name(name) for name in (*reference.names, reference.origin.value) if name and not name.isdecimal()
    }
    is_name = np.array([normalize_name(cell) in reference_names or cell in default_names for cell in row])
    if (is_name & ~is_id).any() or is_name.sum() >= max(len(reference.names), 2):
        return Verdict(True, "the first row has column names of the training data")
    is_text = np.array([not parse_candidates(cell) for cell in row])
    if (is_id_by_mode[-1] & is_text & [column.is_numeric for column in evidence.body]).sum() > 1:
        return Verdict(True, "the first row has ids of the last mode above numeric columns, as in a wide table")
    if (is_id & is_text).any():
        return Verdict(False, "the first row has ids of the training data")
    if reference.header and is_text.all():
        return Verdict(True, "the fit was given --header, and the first row has no numbers")
    return None


def _check_text_above_numbers(evidence: _HeaderEvidence) -> _HeaderResult:
    if _is_text_above_numbers(evidence.row, evidence.body):
        return Verdict(True, "the first row has text above a column of numbers or dates")
    return None


def _check_column_names(evidence: _HeaderEvidence) -> _HeaderResult:
    if _has_column_names(evidence.row, evidence.body):
        return Verdict(True, "the first row has typical column names, or words formatted unlike the labels below")
    return None


def _check_numeric_header(evidence: _HeaderEvidence) -> _HeaderResult:
    """Detect a wide table whose column names are years or other numbers."""
    if not evidence.is_comparable or evidence.read_options.long:
        return None
    numeric_row = _NumericRow(evidence.row, evidence.body)
    if not numeric_row.is_header_candidate():
        return None
    if numeric_row.has_years():
        return Verdict(True, "the first row has years, and the rows below have other numbers")
    if numeric_row.has_column_numbers():
        return Verdict(True, "the numbers in the first row label the columns of a matrix")
    if numeric_row.is_ambiguous(evidence.read_options.wide):
        return _create_question(evidence.row)
    return None


def _check_data_row(evidence: _HeaderEvidence) -> _HeaderResult:
    if evidence.is_comparable:
        return Verdict(False, "the first row has the same types or labels as the rows below it")
    return None


def _check_isolated_row(evidence: _HeaderEvidence) -> _HeaderResult:
    row = evidence.row
    if _has_digits(row):
        return None
    is_only_row = not (evidence.body[0].cells or evidence.reference) and len(row) > _MAX_SINGLE_ENTRY_IDS
    if is_only_row or _is_first_row_isolated(evidence.body, evidence.input_spec.reference):
        return _create_question(row)
    return None


def _assume_no_header(_: _HeaderEvidence) -> _HeaderResult:
    return Verdict(None, "nothing distinguishes the first row from data; pass --header if it names the columns")


def _format_verdict(_: _HeaderEvidence, is_header: bool | None) -> str:
    return "yes" if is_header else "no"


HEADER_DECISION = Decision[_HeaderEvidence, bool | None](
    "header",
    (
        Rule("first-part", _check_first_part),
        Rule("header-option", _check_header_option),
        Rule("column-options", _check_column_options),
        Rule("training-data", _check_reference),
        Rule("text-above-numbers", _check_text_above_numbers),
        Rule("column-names", _check_column_names),
        Rule("numeric-header", _check_numeric_header),
        Rule("data-row", _check_data_row),
        Rule("isolated-row", _check_isolated_row),
        Rule("default", _assume_no_header),
    ),
    _format_verdict,
)


def _create_question(row: list[str]) -> Question:
    return Question(f"its first row ({', '.join(row)[:60]}) could be a header or data; pass --header or --no-header")


def is_unambiguous_header(row: list[str], body: list[Column]) -> bool:
    """Return whether the cells of `row` alone, without any option, show that it is the header of `body`."""
    return _is_text_above_numbers(row, body) or _has_column_names(row, body)


def _has_digits(row: list[str]) -> bool:
    return any(re.search(r"\d", cell) for cell in row)


def _has_column_names(row: list[str], body: list[Column]) -> bool:
    """Return whether enough cells of `row` are typical column names, or differ in format from the labels in `body`."""
    name_count = sum(map(is_column_name, row))
    if not body[0].cells:
        return name_count > 1 or (name_count > 0 and not _has_digits(row))
    mismatch_count = sum(_has_different_format(cell, column) for cell, column in zip(row, body, strict=True))
    return name_count == len(row) or (name_count + mismatch_count > 1 and not _has_repeated_label(row, body))


def _is_text_above_numbers(row: list[str], body: list[Column]) -> bool:
    """Return whether `row` has text above columns of numbers or dates.

    A single such cell needs more evidence, since it could be an invalid value or an unusual id in a data row.
    """
    has_match = False
    mismatched_cells = []
    for index, column in enumerate(body):
        if not (column.is_numeric or column.is_date) or is_missing(row[index]):
            continue
        if column.matches_type(row[index]):
            has_match = True
        elif not column.has_non_numeric_cells or column.has_decimal_marks or column.is_date or column is body[-1]:
            mismatched_cells.append(row[index])
    if not mismatched_cells:
        return False
    has_several_mismatches = len(mismatched_cells) > 1
    if has_match:
        return not _has_repeated_label(row, body) and (has_several_mismatches or is_column_name(mismatched_cells[0]))
    return has_several_mismatches or any(map(is_column_name, row)) or not _has_repeated_label(row, body)


def _has_repeated_label(row: list[str], body: list[Column]) -> bool:
    """Return whether a cell of `row` occurs again in the text column below it."""
    return any(column.is_text and cell in column.counts for cell, column in zip(row, body, strict=True))


def _has_different_format(cell: str, column: Column) -> bool:
    """Return whether `cell` is a word above labels that all have digits, or is lowercase when none of them is."""
    if not column.is_text or len(column.cells) < 3 or not re.fullmatch(r"[^\W\d]+( [^\W\d]+)*", cell):
        return False
    labels = column.counts
    has_check_marks = len(labels) == 1 and "" in column.cells and len(next(iter(labels))) == 1
    if has_check_marks:
        return cell not in labels
    return all(re.search(r"\d", label) for label in labels) or (cell.islower() and not any(map(str.islower, labels)))


def _is_first_row_isolated(body: list[Column], reference: ReferenceSchema | None) -> bool:
    """Return whether the rows of `body`, unlike the first row, share ids with each other or with `reference`."""
    if reference:
        if not all(name.isdecimal() for name in reference.names) or len(body) != len(reference.ids):
            return False
        return any(
            (ids.find_rows(mode_ids, arrow.from_strings(column.counts)) >= 0).any()
            for mode_ids, column in zip(reference.ids, body, strict=True)
        )
    rows = list(zip(*(column.cells for column in body), strict=True))
    isolated_count = sum(all(column.counts[cell] < 2 for cell, column in zip(row, body, strict=True)) for row in rows)
    return len(rows) >= _MIN_ROWS_FOR_ISOLATION and isolated_count <= len(rows) // 20


class _NumericRow:
    """A first row, split into leading labels and the remaining cells, which may be numeric column names."""

    def __init__(self, row: list[str], body: list[Column]) -> None:
        label_count = len(list(itertools.takewhile(lambda column: column.is_text, body)))
        if label_count == 0 and not parse_candidates(row[0]):
            label_count = 1
        self._corner_cell = row[0]
        self._cells = row[label_count:]
        self._label_columns = body[:label_count]
        self._value_columns = body[label_count:]

    @cached_property
    def _numbers(self) -> list[float]:
        return [parse_ungrouped(cell) for cell in self._cells]

    @cached_property
    def _body_numbers(self) -> list[float]:
        return [number for column in self._value_columns for number in column.numbers]

    def is_header_candidate(self) -> bool:
        """Return whether the row has enough distinct numbers above numeric columns, and its label does not repeat."""
        min_cell_count = 2 if self._label_columns else 3
        if len(self._cells) < min_cell_count or not all(map(parse_candidates, self._cells)):
            return False
        if any(column.is_text for column in self._value_columns):
            return False
        is_label_repeated = len(self._label_columns) == 1 and self._corner_cell in self._label_columns[0].counts
        return bool(self._body_numbers) and len(set(self._numbers)) == len(self._numbers) and not is_label_repeated

    def has_years(self) -> bool:
        """Return whether the first row has only years, and the body has other numbers."""
        are_years = all(number in range(1900, 2101) for number in self._numbers)
        return are_years and not all(1900 <= number <= 2100 for number in self._body_numbers)

    def has_column_numbers(self) -> bool:
        """Return whether the numbers are pandas' default column names, or follow a header cell above row labels."""
        is_range_index = self._cells == [str(number) for number in range(len(self._cells))]
        if not self._label_columns:
            are_booleans = all(column.is_boolean for column in self._value_columns)
            return is_range_index and (self._value_columns[0].has_decimal_marks or are_booleans)
        labels = self._label_columns[0]
        is_blank_above_labels = not self._corner_cell and all(labels.cells) and not self._is_long_form_row()
        is_word_above_dates = labels.is_date and not labels.matches_type(self._corner_cell)
        is_corner_header = is_blank_above_labels or is_word_above_dates or is_column_name(self._corner_cell)
        return is_corner_header and (is_range_index or self._has_unique_labels())

    def is_ambiguous(self, is_wide: bool) -> bool:
        """Return whether the table may be wide and its first row differs from the body. `is_wide` is --wide."""
        has_labels = bool(self._label_columns)
        first_values = self._value_columns[0]
        has_measurements = is_wide or first_values.has_decimal_marks or first_values.has_missing_cells
        may_be_wide = is_wide or (len(self._cells) + has_labels > 3 and (has_measurements or has_labels))
        if not may_be_wide or not self._has_unique_labels():
            return False
        if self._is_outlier() or (has_labels and not self._label_columns[0].is_text):
            return True
        if not (has_labels and has_measurements and sorted(self._numbers) == self._numbers):
            return False
        is_ascending = [sorted(row) == row for row in self._parse_body_rows()]
        is_order_unusual = 2 * sum(is_ascending) < len(is_ascending)
        return is_order_unusual or _has_different_format(self._corner_cell, self._label_columns[0])

    def _is_long_form_row(self) -> bool:
        """Return whether the first row and the body both have non-integer numbers only in the last column."""
        row_fractions = [bool(number % 1) for number in self._numbers]
        body_fractions = [column.has_fractions for column in self._value_columns]
        return row_fractions == body_fractions and row_fractions[-1] and not any(row_fractions[:-1])

    def _has_unique_labels(self) -> bool:
        keys = list(zip(*(column.cells for column in self._label_columns), strict=True))
        return len(set(keys)) == len(keys)

    def _is_outlier(self) -> bool:
        """Return whether the first row is an outlier: it alone is a numeric series, most of its numbers are outside
        their columns' ranges, or it has only integers while most columns have non-integers."""
        if _is_numeric_series(self._numbers) and not any(map(_is_numeric_series, self._parse_body_rows())):
            return True
        columns = self._value_columns
        row_count = len(columns[0].cells)
        if row_count <= 2:
            return False
        samples = [(column.numbers or [0]) if row_count >= 10 else self._body_numbers for column in columns]
        is_out_of_range = [
            not min(sample) <= number <= max(sample) for number, sample in zip(self._numbers, samples, strict=True)
        ]
        if np.mean(is_out_of_range) > _MIN_OUT_OF_RANGE_FRACTION:
            return True
        are_integers = not any(number % 1 for number in self._numbers)
        return are_integers and 2 * sum(column.has_fractions for column in columns) > len(columns) + 1

    def _parse_body_rows(self) -> list[list[float]]:
        """Return the values of the first rows of the body, omitting rows with a non-numeric cell."""
        rows = zip(*(column.cells[:_NUMERIC_SAMPLE_ROWS] for column in self._value_columns), strict=True)
        return [[parse_ungrouped(cell) for cell in row] for row in rows if all(map(parse_candidates, row))]


def _is_numeric_series(numbers: Sequence[float]) -> bool:
    """Return whether `numbers` are strictly monotonic, and are evenly spaced or too many to be sorted by chance."""
    steps = np.diff(numbers).round(9)
    return set(np.sign(steps)) in ({1}, {-1}) and (len(set(steps)) == 1 or len(steps) > 3)
