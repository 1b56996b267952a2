"""Infer the schema of a test, query or coupled table, using the mode names and ids of a reference tensor."""

from dataclasses import replace

import numpy as np

from mpifact.errors import raise_if_ambiguous, require
from mpifact.io.inference import table_form
from mpifact.io.inference.column_sample import Column
from mpifact.io.inference.label_columns import find_label_columns
from mpifact.io.inference.name_matching import (
    VALUE_NAMES,
    find_name_index,
    is_generic_value_name,
    normalize_name,
    stem_name,
)
from mpifact.io.inference.schema import (
    ColumnScanner,
    ModeColumn,
    Schema,
    create_long_schema,
    create_wide_schema,
    get_column_ids,
    infer_schema,
    resolve_modes_option,
)
from mpifact.io.inference.value_column import ValueEvidence, infer_value_column
from mpifact.io.options import InputSpec, ReadOptions, ReferenceSchema
from mpifact.io.table import Table
from mpifact.storage import arrow, ids

_MIN_ID_OVERLAP = 0.5  # The fraction of a column's distinct cells that must be ids of a mode for the two to match.
# The minimum row count to detect swapped columns. With fewer rows, another column order may match better by chance.
_MIN_ROWS_TO_DETECT_SWAP = 20

type _Assignment = dict[int, int]  # The column index of each mode.


def match_reference_schema(
    table: Table,
    read_options: ReadOptions,
    input_spec: InputSpec,
    reference: ReferenceSchema,
    scan_columns: ColumnScanner,
) -> Schema:
    """Return the schema of `table`, with the modes of `reference` in the same order and with the same time bins."""
    schema = _SchemaMatcher(table, read_options, input_spec, reference, scan_columns).match_schema()
    has_value = bool(schema.value_columns) and not schema.is_wide
    _require_order(len(schema.get_mode_names(table)), has_value, reference)
    modes = [
        replace(mode_column, unit=mode_column.unit or reference.origin.get_unit(mode))
        for mode, mode_column in enumerate(schema.modes)
    ]
    if input_spec.kind == "cells" and not schema.is_wide:
        return replace(schema, modes=modes, value_columns=[])
    return replace(schema, modes=modes)


def infer_coupled_schema(
    table: Table,
    read_options: ReadOptions,
    input_spec: InputSpec,
    reference: ReferenceSchema,
    scan_columns: ColumnScanner,
) -> Schema:
    """Return the schema of a coupled table, whose first mode is shared with `reference`."""
    is_wide = _has_one_row_per_id(table, input_spec, reference)
    schema = infer_schema(table, replace(read_options, wide=is_wide), input_spec, scan_columns)
    if not schema.modes:
        return schema
    other_modes = list(schema.modes)
    shared_index = _find_shared_column([table.columns[mode.column] for mode in schema.modes], reference)
    shared_mode = replace(other_modes.pop(shared_index), unit=reference.origin.get_unit(0))
    if schema.is_wide and table.columns[shared_mode.column].is_unique:
        return replace(schema, modes=[shared_mode], attribute_columns=[mode.column for mode in other_modes])
    return replace(schema, modes=[shared_mode, *other_modes])


def _find_shared_column(columns: list[Column], reference: ReferenceSchema) -> int:
    """Return the index in `columns` with the shared mode's name, or else the first with any of its ids, or else 0."""
    if not reference.names[0].isdecimal():
        name_index = find_name_index([column.name for column in columns], reference.names[0])
        if name_index is not None:
            return name_index
    return next((index for index, column in enumerate(columns) if _compute_id_overlap(column, reference.ids[0])), 0)


def _has_one_row_per_id(table: Table, input_spec: InputSpec, reference: ReferenceSchema) -> bool:
    """Return whether a coupled table is labelled by the shared mode's ids, and has several numeric columns."""
    label_indices = find_label_columns(table, input_spec)
    data_columns = [
        table.columns[index]
        for index in table.long_form_columns
        if index not in label_indices and not table.columns[index].is_text
    ]
    has_long_form_names = any(column.has_id_name or is_generic_value_name(column.name) for column in data_columns)
    if not table.has_header or len(data_columns) < 2 or has_long_form_names:
        return False
    label_columns = [table.columns[index] for index in label_indices]
    return any(column.is_unique and _compute_id_overlap(column, reference.ids[0]) for column in label_columns)


def _require_order(order: int, has_value: bool, reference: ReferenceSchema) -> None:
    suffix = " beside the value" if has_value else ""
    require(
        order == len(reference.names),
        f"it has {order} id columns{suffix}, but the tensor has {len(reference.names)} modes",
    )


def _compute_id_overlap(column: Column, mode_ids: ids.Ids) -> float:
    """Return the fraction of the distinct non-empty cells of `column` that are in `mode_ids`."""
    cells = list(dict.fromkeys(filter(None, column.cells)))
    return float(np.mean(ids.find_rows(mode_ids, arrow.from_strings(cells)) != ids.UNSEEN)) if cells else 0.0


class _SchemaMatcher:
    """Assigns the columns of a table to the modes and the value of a reference tensor."""

    def __init__(
        self,
        table: Table,
        read_options: ReadOptions,
        input_spec: InputSpec,
        reference: ReferenceSchema,
        scan_columns: ColumnScanner,
    ) -> None:
        self._table = table
        self._read_options = read_options
        self._input_spec = input_spec
        self._reference = reference
        self._scan_columns = scan_columns
        self._origin = reference.origin
        self._order = len(reference.names)

    def match_schema(self) -> Schema:
        if self._input_spec.row_id_policy == "training":
            return self._get_training_schema()
        if self._is_wide():
            return self._match_wide_schema()
        if self._read_options.modes:
            modes = resolve_modes_option(self._table, self._read_options)
            return create_long_schema(self._table, modes, self._match_value_column([mode.column for mode in modes]))
        return self._match_long_schema()

    def _get_training_schema(self) -> Schema:
        """Return the roles that the columns of the training table had in the fit."""
        origin = self._origin
        modes = list(map(ModeColumn, origin.columns or ()))
        value_indices = origin.value_columns or []
        if origin.form != "wide":
            return Schema(modes, value_indices)
        label_indices = {*(origin.columns or ()), *origin.attribute_columns}
        data_indices = [index for index in range(len(self._table.columns)) if index not in label_indices]
        levels = get_column_ids(self._table, data_indices, self._input_spec)
        return Schema(modes, value_indices, levels, attribute_columns=origin.attribute_columns)

    def _is_wide(self) -> bool:
        table = self._table
        is_training_wide = self._origin.form == "wide"
        if self._read_options.specifies_form or table.declared or table.levels:
            return self._read_options.wide or bool(table.levels)
        if len(self._assign_by_name()) == self._order:
            return False
        if table.has_header:
            return is_training_wide if table.header == self._origin.header else self._has_ids_in_header()
        if not is_training_wide or len(table.columns) != self._origin.width:
            return False
        return len(table.columns) > self._order + 1 or table_form.is_wide(table, self._read_options, self._input_spec)

    def _has_ids_in_header(self) -> bool:
        """Return whether the header has ids of the last mode, or names a column that training one-hot encoded."""
        columns = self._table.columns
        last_mode_ids = self._reference.ids[-1]
        is_training_wide = self._origin.form == "wide"
        if is_training_wide:
            labels = last_mode_ids.cast(arrow.TEXT).to_pylist()
            category_names = {label.partition("=")[0] for label in labels if "=" in label}
            if any(column.name in category_names for column in columns if column.name and not column.is_key):
                return True
        data_names = [column.name for column in columns if column.name and not column.is_text]
        min_count = 1 if is_training_wide else 2
        if len(data_names) < min_count:
            return False
        return _compute_id_overlap(Column("", data_names), last_mode_ids) > _MIN_ID_OVERLAP

    def _match_wide_schema(self) -> Schema:
        """Return a wide schema in which the columns whose names are ids of the reference's last mode are data."""
        table = self._table
        origin = self._origin
        is_reference_id = ids.find_rows(self._reference.ids[-1], arrow.from_strings(table.header)) != ids.UNSEEN
        inferred_labels = [
            index
            for index in find_label_columns(table, self._input_spec)
            if table.columns[index].is_key or not is_reference_id[index]
        ]
        modes, label_indices = self._match_row_modes(inferred_labels)
        mode_indices = [mode.column for mode in modes]
        attribute_indices = [index for index in label_indices if index not in mode_indices]
        schema = create_wide_schema(
            table, modes, attribute_indices, self._read_options, self._input_spec, self._scan_columns
        )
        if origin.form == "wide" and origin.header and origin.value_columns is not None and not table.levels:
            unused_names = set(origin.header) - {origin.header[index] for index in origin.value_columns}
            column_ids = schema.levels["column"]
            value_indices = [index for index in schema.value_columns if column_ids[index] not in unused_names]
            schema = replace(schema, value_columns=value_indices)
        if self._input_spec.kind != "ones":
            for index in np.flatnonzero(is_reference_id).tolist():
                column = table.columns[index]
                first_cell = next(iter(column.counts), "")
                require(
                    not column.is_categorical or index in mode_indices,
                    f"column {column.name} has the text {first_cell[:60]!r}, and had numbers in training",
                )
        return schema

    def _match_row_modes(self, label_indices: list[int]) -> tuple[list[ModeColumn], list[int]]:
        """Return the row modes of a wide table and its label columns, given the inferred `label_indices`."""
        table = self._table
        origin = self._origin
        row_mode_count = self._order - max(len(table.levels), 1)
        named_modes = {mode: index for mode, index in self._assign_by_name().items() if mode < row_mode_count}
        if self._read_options.modes:
            modes = resolve_modes_option(table, self._read_options)
        elif origin.form == "wide" and origin.width == len(table.columns) and not table.has_header:
            modes = list(map(ModeColumn, origin.columns or ()))
            label_indices = origin.attribute_columns
        elif len(named_modes) == row_mode_count:
            modes = [ModeColumn(named_modes[mode]) for mode in range(row_mode_count)]
        elif origin.form == "wide" and not origin.columns and origin.attribute_columns:
            modes = []
        elif row_mode_count > 1 or len(label_indices) < 2:
            modes = list(map(ModeColumn, label_indices))
        else:
            modes = [ModeColumn(max(label_indices, key=lambda index: self._compute_overlap(index, mode=0)))]
        if self._input_spec.row_id_policy == "numbered" and row_mode_count == 1:
            return [], sorted({*label_indices, *(mode.column for mode in modes)})
        return modes, label_indices

    def _compute_overlap(self, column_index: int, mode: int) -> float:
        return _compute_id_overlap(self._table.columns[column_index], self._reference.ids[mode])

    def _has_mode_ids(self, column_index: int, mode: int) -> bool:
        return self._compute_overlap(column_index, mode) >= _MIN_ID_OVERLAP

    def _assign_by_name(self) -> _Assignment:
        """Return the column of each mode whose name, or whose number if it is unnamed, is in the header."""
        table = self._table
        mode_names = self._reference.names
        matches = {mode: find_name_index(table.header, name) for mode, name in enumerate(mode_names)}
        stems = [stem_name(name) for name in table.header]
        for mode, stem in enumerate(map(stem_name, mode_names)):
            if matches[mode] is None and stems.count(stem) == 1 and stems.index(stem) not in matches.values():
                matches[mode] = stems.index(stem)
        unnamed_modes = [mode for mode, name in enumerate(mode_names) if name.isdecimal()]
        for mode in unnamed_modes:
            matches[mode] = find_name_index(table.header, str(mode + 1))
        assignment = {mode: index for mode, index in matches.items() if index is not None}
        if len(assignment) < self._order:
            for mode in set(assignment) & set(unnamed_modes):
                index = assignment.pop(mode)
                require(
                    index == mode or len(table.columns) > self._order + 1,
                    f"column {table.get_column_name(index)} is at position {index + 1}, expected {mode + 1}; "
                    "see --modes",
                )
        return assignment

    def _match_long_schema(self) -> Schema:
        """Return a long schema. Modes are matched by name, then by position, and the positions are checked by ids."""
        table = self._table
        origin = self._origin
        named_modes = self._assign_by_name()
        width = len(table.columns)
        has_training_width = origin.width == width if origin.width else width > self._order
        has_training_layout = origin.form != "wide" and has_training_width
        if has_training_layout and origin.columns and max(origin.columns) < width and not named_modes:
            assignment = dict(enumerate(origin.columns))
        else:
            assignment = self._assign_by_position(named_modes)
        if len(named_modes) < self._order:
            assignment = self._assign_by_ids(named_modes, assignment) or assignment
        mode_indices = [assignment[mode] for mode in sorted(assignment)]
        _require_order(len(mode_indices), len(table.long_form_columns) > len(mode_indices), self._reference)
        if origin.value:
            for mode, index in assignment.items():
                require(
                    mode in named_modes or normalize_name(table.columns[index].name) != normalize_name(origin.value),
                    f"no column matches mode {self._reference.names[mode]}; "
                    f"{origin.value} is the value column of the training data",
                )
        value_index = self._match_value_column(mode_indices)
        return create_long_schema(table, list(map(ModeColumn, mode_indices)), value_index, min(2, self._order))

    def _assign_by_position(self, named_modes: _Assignment) -> _Assignment:
        """Return `named_modes`, with the other modes assigned to the other columns from left to right.

        The value column is skipped. Surplus columns get mode numbers beyond the order, which `_require_order` rejects.
        """
        table = self._table
        candidates = [index for index in table.long_form_columns if index not in named_modes.values()]
        modes = [mode for mode in range(self._order) if mode not in named_modes]
        if len(candidates) > len(modes) + 1:
            candidates = [index for index in candidates if not table.is_timestamp(index)]
        surplus_count = len(candidates) - len(modes)
        has_value = surplus_count == 1 or self._input_spec.kind == "values" or (table.declared and surplus_count > 0)
        if candidates and has_value:
            candidates.remove(self._guess_value_column(candidates))
        if modes:
            modes += range(self._order, self._order + len(candidates))
        return named_modes | dict(zip(modes, candidates, strict=False))

    def _guess_value_column(self, candidates: list[int]) -> int:
        """Return the candidate column with a value-like name, or else the last candidate, unless that candidate is a
        text column after a column of non-integers."""
        columns = self._table.columns
        named_index = self._find_named_value()
        if named_index is not None and named_index in candidates:
            return named_index
        fractional_indices = [index for index in candidates if columns[index].has_fractions]
        if fractional_indices and columns[candidates[-1]].is_text:
            return fractional_indices[-1]
        return candidates[-1]

    def _find_named_value(self) -> int | None:
        """Return the column that --value names, or that has the training value's name or a name such as "rating"."""
        requested_name = self._read_options.value
        if requested_name is not None and requested_name.casefold() != "none":
            return self._table.find_column(requested_name, "--value")
        matches = (find_name_index(self._table.header, name) for name in (self._origin.value, *VALUE_NAMES) if name)
        return next((index for index in matches if index is not None), None)

    def _assign_by_ids(self, named_modes: _Assignment, initial: _Assignment) -> _Assignment | None:
        """Return the only assignment that matches the reference's ids, or None if `initial` should be kept."""
        table = self._table
        modes = [mode for mode in range(self._order) if mode not in named_modes and not self._origin.get_unit(mode)]
        if len(initial) == self._order and self._is_assignment_plausible(initial, modes):
            return None
        assignment = {mode: index for mode, index in initial.items() if mode not in modes and mode < self._order}
        candidates = [index for index in table.long_form_columns if index not in assignment.values()]
        if not any(table.columns[index].has_fractions for index in initial.values()):
            # An unassigned numeric column is probably the value, and small values would match integer ids.
            candidates = [
                index for index in candidates if index in initial.values() or not table.columns[index].is_numeric
            ]
        matches = {mode: {index for index in candidates if self._has_mode_ids(index, mode)} for mode in modes}
        while matches:
            resolved_mode = next((mode for mode, indices in matches.items() if len(indices) == 1), None)
            if resolved_mode is None:
                return None
            assignment[resolved_mode] = matches.pop(resolved_mode).pop()
            for indices in matches.values():
                indices.discard(assignment[resolved_mode])
        if not self._swaps_overlapping_modes(initial, assignment):
            return assignment
        column_names = ",".join(table.get_column_name(assignment[mode]) for mode in sorted(assignment))
        raise_if_ambiguous(
            table.sample_row_count >= _MIN_ROWS_TO_DETECT_SWAP,
            f"more ids match the tensor in the column order {column_names}; name them in a header, or with --modes",
        )
        return None

    def _is_assignment_plausible(self, assignment: _Assignment, modes: list[int]) -> bool:
        """Return whether the column of each of `modes` has that mode's ids, or else holds new ids.

        A column holds new ids if it matches none of `modes` and the table has no other column to choose.
        """
        unmatched_indices = [assignment[mode] for mode in modes if not self._has_mode_ids(assignment[mode], mode)]
        if not unmatched_indices:
            return True
        if len(self._table.long_form_columns) != len(assignment):
            return False
        return not any(self._has_mode_ids(index, mode) for index in unmatched_indices for mode in modes)

    def _swaps_overlapping_modes(self, initial: _Assignment, assignment: _Assignment) -> bool:
        """Return whether `assignment` moves a column between modes that share ids, such as a graph's endpoints."""
        mode_ids = self._reference.ids
        initial_modes = {index: mode for mode, index in initial.items() if mode < self._order}
        for mode, index in assignment.items():
            initial_mode = initial_modes.get(index, mode)
            if initial_mode != mode and (ids.find_rows(mode_ids[mode], mode_ids[initial_mode]) != ids.UNSEEN).any():
                return True
        return False

    def _match_value_column(self, mode_indices: list[int]) -> int | None:
        """Return the value column, given `mode_indices`. A column keeps its training role, or stays unused."""
        table = self._table
        origin = self._origin
        kind = self._input_spec.kind
        candidates = [index for index in table.long_form_columns if index not in mode_indices]
        if kind == "cells" or (not candidates and kind != "values"):
            return None
        if self._read_options.value is None:
            named_index = find_name_index(table.header, origin.value) if origin.value else None
            if named_index in candidates:
                return named_index
            if origin.has_only_modes and kind == "ones" and not table.declared:
                return None
            is_role_reusable = origin.value_column in candidates or (origin.value_column is None and kind == "ones")
            if origin.form != "wide" and is_role_reusable and self._has_training_columns(mode_indices):
                return origin.value_column
            if len(candidates) == 1:
                column = table.columns[candidates[0]]
                if not column.is_text and not column.has_id_name:
                    return candidates[0]
        evidence = ValueEvidence(table, self._read_options, self._input_spec, mode_indices, self._scan_columns)
        return infer_value_column(evidence)

    def _has_training_columns(self, mode_indices: list[int]) -> bool:
        """Return whether the table has the training table's column names, or else its width and `mode_indices`."""
        table = self._table
        origin = self._origin
        if origin.header and table.has_header:
            return sorted(map(normalize_name, origin.header)) == sorted(map(normalize_name, table.header))
        return mode_indices == origin.columns and origin.width in (None, len(table.columns))
