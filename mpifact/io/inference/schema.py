"""The schema of a table: its form and the role of each column. It is inferred once, and applies to all rows."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from mpifact.common import format_truncated_list
from mpifact.errors import AmbiguousInputError, require
from mpifact.io.inference import name_matching, table_form
from mpifact.io.inference.label_columns import find_label_columns
from mpifact.io.inference.value_column import ValueEvidence, infer_value_column, is_event_time
from mpifact.io.options import InputSpec, Origin, ReadOptions
from mpifact.io.parsing.numbers import BOOLEAN_TOKENS, parse_candidates
from mpifact.io.table import Table
from mpifact.storage import limits

# A function that takes column indices, and yields the distinct cells of those columns in each span of the table.
ColumnScanner = Callable[[Sequence[int]], Iterable[pa.Array]]

_UTC_OFFSET = re.compile(r":\d\d[.\d]* ?[-+]\d\d:?\d\d$")


@dataclass(frozen=True)
class ModeColumn:
    column: int
    unit: str | None = None  # The width of the time bins, if the column is binned.

    def describe(self, table: Table) -> str:
        """Return the column's name in `table`, followed by its binning if it has any."""
        description = table.get_column_name(self.column)
        if self.unit:
            description += f" by {self.unit}"
            if any(map(_UTC_OFFSET.search, table.columns[self.column].counts)):
                description += " in UTC"
        return description


@dataclass(frozen=True)
class Schema:
    """The roles of a table's columns. A long table has at most one value column, and does not use `levels`,
    `category_columns` or `attribute_columns`."""

    modes: list[ModeColumn]
    value_columns: list[int]
    levels: dict[str, list[str]] = field(default_factory=dict)  # For each mode of the header, the id of each column.
    # The indices of the one-hot encoded columns, whose ids have the form column=text.
    category_columns: list[int] = field(default_factory=list)
    attribute_columns: list[int] = field(default_factory=list)  # The indices of the label columns that are not modes.

    @property
    def is_wide(self) -> bool:
        return bool(self.levels)

    @property
    def columns(self) -> list[int]:
        """The indices of all columns that have a role."""
        mode_indices = [mode.column for mode in self.modes]
        return [*mode_indices, *self.attribute_columns, *self.value_columns, *self.category_columns]

    def get_mode_names(self, table: Table) -> list[str]:
        """Return the name of each mode. An unnamed row mode of a wide table is called "row", or "row N" if several."""
        if not self.is_wide:
            return [table.get_column_name(mode.column) for mode in self.modes]
        row_mode_names = []
        for number, mode in enumerate(self.modes, 1):
            default_name = f"row {number}" if len(self.modes) > 1 else "row"
            row_mode_names.append(table.columns[mode.column].name.removeprefix("Unnamed: 0") or default_name)
        return [*(row_mode_names or ["row"]), *self.levels]

    def describe(self, table: Table) -> str:
        """Return a one-line description of the roles of the columns of `table`."""
        if self.is_wide:
            label_names = self.get_mode_names(table)[: len(self.modes)]
            row_ids = f"labelled by {', '.join(label_names)}" if label_names else "counted from 0"
            column_count = len(self.value_columns) + len(self.category_columns)
            clauses = [f"a matrix of {column_count:,} columns, its rows {row_ids}"]
        else:
            clauses = [f"modes {', '.join(mode.describe(table) for mode in self.modes)}"]
            clauses += [f"value {table.get_column_name(index)}" for index in self.value_columns]
        used_indices = set(self.columns) - set(self.attribute_columns)
        unused_names = [
            table.get_column_name(index)
            for index, column in enumerate(table.columns)
            if index not in used_indices and (column.name or column.counts)
        ]
        if unused_names:
            clauses.append(f"unused: {format_truncated_list(unused_names)}")
        return "; ".join(clauses)


def infer_schema(table: Table, read_options: ReadOptions, input_spec: InputSpec, scan_columns: ColumnScanner) -> Schema:
    """Return the schema of `table`, without a reference tensor. Raises AmbiguousInputError if several are plausible."""
    if table_form.is_wide(table, read_options, input_spec):
        return _infer_wide_schema(table, read_options, input_spec, scan_columns)
    modes = resolve_modes_option(table, read_options)
    mode_indices = [mode.column for mode in modes]
    value_index = infer_value_column(ValueEvidence(table, read_options, input_spec, mode_indices, scan_columns))
    return create_long_schema(table, modes or _infer_mode_columns(table, input_spec, value_index), value_index)


def _infer_mode_columns(table: Table, input_spec: InputSpec, value_index: int | None) -> list[ModeColumn]:
    """Return the modes of a long table: all columns except `value_index`, timestamps and optional text."""
    indices = [index for index in table.long_form_columns if index != value_index]
    if input_spec.keep_counts or (input_spec.allow_events and value_index is None):
        indices = [index for index in indices if not is_event_time(table, index)]
    elif value_index is not None:
        indices = [index for index in indices if not table.is_timestamp(index)]
    return list(map(ModeColumn, _drop_optional_columns(table, indices)))


def _drop_optional_columns(table: Table, indices: list[int]) -> list[int]:
    """Return `indices` without text columns that have many blanks, such as flags, if the rest identify the rows."""
    required_indices = [index for index in indices if not table.columns[index].has_many_blanks]
    is_sufficient = 2 <= len(required_indices) < len(indices) and table.is_unique_key(required_indices)
    return required_indices if is_sufficient else indices


def resolve_modes_option(table: Table, read_options: ReadOptions) -> list[ModeColumn]:
    """Return the columns that --modes names. Numbers are positions, unless all of them are names in the header."""
    requested_names = [name.strip() for name, _ in read_options.mode_columns]
    header = table.header
    if all(map(str.isdecimal, requested_names)) and not set(requested_names) <= set(header):
        header = [f"column {name}" if name.isdecimal() else name for name in header]
    return [
        ModeColumn(name_matching.resolve_column(header, name, "--modes"), unit)
        for name, unit in read_options.mode_columns
    ]


def create_long_schema(table: Table, modes: list[ModeColumn], value_index: int | None, min_order: int = 2) -> Schema:
    """Return a long schema. Raises InputError if `modes` are fewer than `min_order`, too many, or empty columns."""
    suffix = "" if value_index is None else " beside the value"
    require(
        len(modes) >= min_order,
        f"a tensor needs 2 id columns or more, got {len(modes)}{suffix}; see --modes, or --wide for a matrix",
    )
    require(
        len(modes) <= limits.MAX_ORDER,
        f"it has {len(modes)} id columns, and the limit is {limits.MAX_ORDER}; select fewer with --modes",
    )
    for mode in modes:
        is_empty = table.sample_row_count and not any(table.columns[mode.column].cells)
        require(not is_empty, f"column {table.get_column_name(mode.column)} is empty; select the others with --modes")
    return Schema(modes, [] if value_index is None else [value_index])


def _infer_wide_schema(
    table: Table, read_options: ReadOptions, input_spec: InputSpec, scan_columns: ColumnScanner
) -> Schema:
    """Return a schema with every label column as a mode. `WideReader` keeps the columns that identify records."""
    require(
        read_options.value is None,
        f"--value={read_options.value} cannot be combined with --wide: every data column of a matrix holds values",
    )
    modes = resolve_modes_option(table, read_options)
    if not modes:
        label_indices = find_label_columns(table, input_spec, is_traced=True)
        if input_spec.kind != "ones":
            table_form.reject_annotated_numbers(table, label_indices[1:])
        modes = list(map(ModeColumn, label_indices))
    return create_wide_schema(table, modes, [], read_options, input_spec, scan_columns)


def create_wide_schema(
    table: Table,
    modes: list[ModeColumn],
    attribute_indices: list[int],
    read_options: ReadOptions,
    input_spec: InputSpec,
    scan_columns: ColumnScanner,
) -> Schema:
    """Return the schema of a wide table whose label columns are `modes` and `attribute_indices`."""
    label_indices = {*(mode.column for mode in modes), *attribute_indices}
    if table.has_row_names:
        label_indices.add(0)
    candidates = table.usable_columns if table.has_header else range(len(table.columns))
    data_indices = [index for index in candidates if index not in label_indices]
    levels = get_column_ids(table, data_indices, input_spec)
    value_indices, category_indices = _classify_data_columns(table, data_indices, input_spec)
    require(value_indices or category_indices, "it has no numeric columns other than its labels")
    id_counts = Counter(
        tuple(level[index] for level in levels.values()) for index in (*value_indices, *category_indices)
    )
    column_id, count = id_counts.most_common(1)[0]
    require(count == 1, f"{count} columns are named {' '.join(column_id)}; rename them")
    schema = Schema(modes, value_indices, levels, category_indices, attribute_indices)
    if (
        input_spec.kind == "ones"
        and not read_options.blank_is_zero
        and _may_blanks_be_zeros(table, schema, scan_columns)
    ):
        raise AmbiguousInputError(
            "the matrix has blanks and no zero; if the blanks are zeros, pass --blank-is-zero, "
            "and if not, write the zeros explicitly"
        )
    return schema


def _classify_data_columns(table: Table, data_indices: list[int], input_spec: InputSpec) -> tuple[list[int], list[int]]:
    """Return the value columns and the category columns. Text is a category in Boolean data, and otherwise unused."""
    columns = table.columns
    if input_spec.kind == "ones":
        value_indices = [index for index in data_indices if not columns[index].is_text]
        return value_indices, [index for index in data_indices if columns[index].is_text]
    table_form.reject_annotated_numbers(table, data_indices)
    value_indices = [index for index in data_indices if not columns[index].is_categorical]
    if not input_spec.reference:  # With a reference tensor, the reference's ids determine the data columns.
        value_indices = [index for index in value_indices if not columns[index].has_identifiers] or value_indices
    return value_indices, []


def get_column_ids(table: Table, data_indices: list[int], input_spec: InputSpec) -> dict[str, list[str]]:
    """Return the id of each column in each mode of a wide table's header.

    With no header, the columns have their names from training, or else `data_indices` are numbered from 0.
    """
    if table.levels:
        return table.levels
    column_indices = range(len(table.columns))
    if table.has_header:
        return {"column": [table.get_column_name(index) for index in column_indices]}
    origin = input_spec.reference.origin if input_spec.reference else Origin()
    if origin.header and origin.width == len(table.columns):
        return {"column": origin.header}
    first_index = min(data_indices, default=0)
    return {"column": [str(index - first_index) for index in column_indices]}


def _may_blanks_be_zeros(table: Table, schema: Schema, scan_columns: ColumnScanner) -> bool:
    """Return whether a Boolean table has blank cells, but no zero in any row and no column of several categories."""
    if not any("" in table.columns[index].cells for index in (*schema.value_columns, *schema.category_columns)):
        return False
    if any(len(table.columns[index].counts) > 1 for index in schema.category_columns):
        return False
    if not schema.value_columns:
        return True
    cells = (cell for span_cells in scan_columns(schema.value_columns) for cell in span_cells.to_pylist())
    return not any(0 in parse_candidates(cell) or BOOLEAN_TOKENS.get(cell.casefold()) == 0 for cell in cells)
