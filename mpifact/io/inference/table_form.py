"""Infer whether a table is wide (a column for each id of its last mode) or long (a row for each cell).

A table is long unless there is a signal that some column is not a mode. It is wide if that signal is strong and the
table is valid as a matrix or as records. Any other case is ambiguous. `FORM_DECISION` lists the rules in order, and
form_signals.py computes the signals.
"""

import shlex
from collections.abc import Sequence

from mpifact.errors import InputError
from mpifact.io.inference.form_signals import FormEvidence
from mpifact.io.inference.label_columns import MAX_TYPICAL_ORDER
from mpifact.io.inference.rules import Decision, Question, Rule, RuleResult, Verdict, apply_rules
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.parsing.numbers import parse_candidates
from mpifact.io.table import Table

_MIN_ROWS_TO_OVERRIDE_VALUE_NAME = 10


def is_wide(table: Table, read_options: ReadOptions, input_spec: InputSpec) -> bool:
    """Return whether `table` is wide. Raises AmbiguousInputError if it could be either wide or long."""
    return apply_rules(FORM_DECISION, FormEvidence(table, read_options, input_spec))


def reject_annotated_numbers(table: Table, column_indices: Sequence[int]) -> None:
    """Raise InputError if one of `column_indices` has numbers with a unit or a flag, which would be read as text."""
    for index in column_indices:
        column = table.columns[index]
        if column.has_units or column.has_flagged_numbers:
            cell = next(cell for cell in column.counts if not parse_candidates(cell))
            hint = "remove its unit symbol" if column.has_units else "pass --strip-flags to read it without its flag"
            raise InputError(
                f"the value {cell[:60]!r} in column {table.get_column_name(index)} is not a plain number; {hint}, "
                "or if it is a label, pass --wide and name the label columns with --modes"
            )


def _check_form_options(evidence: FormEvidence) -> RuleResult[bool]:
    if evidence.read_options.wide:
        return Verdict(True, "--wide is given")
    if evidence.read_options.specifies_form:
        return Verdict(False, "--long, --modes or --value is given without --wide")
    return None


def _check_coordinate_format(evidence: FormEvidence) -> RuleResult[bool]:
    if evidence.table.declared:
        return Verdict(False, "the file format lists the coordinates of each cell")
    return None


def _check_pivoted_header(evidence: FormEvidence) -> RuleResult[bool]:
    if evidence.table.levels:
        return Verdict(True, "the header has named levels, as in a pivot table")
    return None


def _check_value_name(evidence: FormEvidence) -> RuleResult[bool]:
    if evidence.has_column_named_value and evidence.table.sample_row_count < _MIN_ROWS_TO_OVERRIDE_VALUE_NAME:
        return Verdict(False, "a small table has a column named value")
    return None


def _check_leading_id_columns(evidence: FormEvidence) -> RuleResult[bool]:
    """Detect an apparently wide table with no header or labels, whose leading integer columns identify the rows."""
    table = evidence.table
    if not evidence.appears_wide or table.has_header or evidence.label_indices:
        return None
    if len(evidence.data_indices) > MAX_TYPICAL_ORDER + 1:
        return None
    id_indices = []
    for index in evidence.data_indices[:4]:
        if not table.columns[index].may_be_integer_ids:
            break
        id_indices.append(index)
    has_repeats = not all(table.columns[index].is_unique for index in id_indices)
    if 1 < len(id_indices) < len(evidence.data_indices) and has_repeats and table.is_unique_key(id_indices):
        return Question(
            f"its first {len(id_indices)} columns could be ids; pass --wide for a matrix, or else "
            f"--modes={','.join(map(table.get_column_name, id_indices))} and --value"
        )
    return None


def _check_integer_labels(evidence: FormEvidence) -> RuleResult[bool]:
    """Detect an apparently wide table whose first column, unlike the others, has integers that identify the rows."""
    table = evidence.table
    if not evidence.appears_wide or not table.has_header or evidence.label_indices:
        return None
    first_column, *other_columns = evidence.data_columns
    if not first_column.may_be_integer_ids:
        return None
    label_count = 1 if first_column.is_unique or not other_columns[0].is_integer else 2
    label_indices = evidence.data_indices[:label_count]
    if table.is_unique_key(label_indices) and any(not other.is_integer or other.is_boolean for other in other_columns):
        modes = shlex.quote(",".join(map(table.get_column_name, label_indices)))
        return Question(
            f"it is a matrix, and column {first_column.name} may label its rows; pass --wide if that column holds "
            f"values, or else --wide --modes={modes}"
        )
    return None


def _check_matrix(evidence: FormEvidence) -> RuleResult[bool]:
    if evidence.appears_matrix:
        return Verdict(True, f"{evidence.first_signal}, and all its data columns are numeric")
    return None


def _check_records(evidence: FormEvidence) -> RuleResult[bool]:
    if evidence.appears_records:
        return Verdict(True, f"{evidence.first_signal}, and its header names several data columns")
    return None


def _check_number_format(evidence: FormEvidence) -> RuleResult[bool]:
    """Raise InputError if the table would be a valid matrix without the units or flags on its numbers."""
    if evidence.has_strong_signal and evidence.input_spec.kind != "ones":
        reject_annotated_numbers(evidence.table, evidence.table.long_form_columns[1:])
    return None


def _check_weak_signals(evidence: FormEvidence) -> RuleResult[bool]:
    signal = evidence.first_signal or evidence.extra_column_signal or evidence.blank_text_signal
    if not signal:
        return None
    hint = "pass --wide for a matrix, --long for a row of ids for each cell, or select the id columns with --modes"
    if evidence.blank_text_signal:
        hint += "; for a list of items in each row, --baskets"
    return Question(f"{signal}, so it may be a matrix and not a list of cells; {hint}")


def _assume_long(_: FormEvidence) -> RuleResult[bool]:
    return Verdict(False, "nothing indicates more than one column of values")


def _format_verdict(_: FormEvidence, is_wide_form: bool) -> str:
    return "wide" if is_wide_form else "long"


FORM_DECISION = Decision[FormEvidence, bool](
    "form",
    (
        Rule("form-options", _check_form_options),
        Rule("coordinate-format", _check_coordinate_format),
        Rule("pivoted-header", _check_pivoted_header),
        Rule("value-name", _check_value_name),
        Rule("leading-id-columns", _check_leading_id_columns),
        Rule("integer-labels", _check_integer_labels),
        Rule("matrix", _check_matrix),
        Rule("records", _check_records),
        Rule("number-format", _check_number_format),
        Rule("weak-signals", _check_weak_signals),
        Rule("default", _assume_long),
    ),
    _format_verdict,
)
