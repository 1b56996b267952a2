"""A table that is split across several files, whose columns are aligned with the first file's columns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.errors import InputError, require
from mpifact.io import batches
from mpifact.io.inference import name_matching
from mpifact.io.inference.column_sample import SAMPLE_ROWS, Column
from mpifact.io.options import ReadOptions
from mpifact.io.parsing.numbers import parse_candidates, strip_flag
from mpifact.io.source import prefix_errors, read_or_locate_error
from mpifact.io.table import ColumnRequest, ParsedRows, Table
from mpifact.storage import arrow

_SCAN_SPAN_CELLS = 2**16


class MultipartTable:
    """`merged_table` has the columns of the first part, with sample rows from as many parts as SAMPLE_ROWS requires."""

    def __init__(self, tables: list[Table], read_options: ReadOptions) -> None:
        self.tables = tables
        self._first_table = tables[0]
        self._read_options = read_options
        self._column_map_cache: dict[int, dict[int, int]] = {}
        self.merged_table = self._merge_samples()

    def _merge_samples(self) -> Table:
        """Return the first part with its sample extended. Raises InputError if the parts' columns are incompatible."""
        first_table = self._first_table
        read_options = self._read_options
        samples = [list(column.cells) for column in first_table.columns]
        row_count = first_table.sample_row_count
        for table in self.tables[1:]:
            with prefix_errors(table.name):
                indices = self._align_columns(table)
            if row_count < SAMPLE_ROWS:
                row_count += table.sample_row_count
                for cells, index in zip(samples, indices, strict=True):
                    cells += [""] * table.sample_row_count if index is None else table.columns[index].cells
        require(
            row_count, "the table has a header and no entries" if first_table.has_header else "the table has no entries"
        )
        if len(self.tables) == 1 and read_options.missing is None and not read_options.strip_flags:
            return first_table
        columns = [
            replace(column, cells=_apply_value_options(cells, read_options))
            for column, cells in zip(first_table.columns, samples, strict=True)
        ]
        is_fully_sampled = row_count < SAMPLE_ROWS and all(table.is_fully_sampled for table in self.tables)
        return replace(first_table, columns=columns, is_fully_sampled=is_fully_sampled)

    def _align_columns(self, table: Table) -> list[int | None]:
        """Return, for each column of the first part, the index of the matching column in `table`, or None.

        Columns are matched by name if both parts have a header, unless --modes has column numbers, and else by index.
        """
        first_table = self._first_table
        mode_columns = self._read_options.mode_columns
        are_modes_numbers = bool(mode_columns) and all(name.strip().isdecimal() for name, _ in mode_columns)
        do_headers_differ = first_table.has_header and table.has_header and first_table.header != table.header
        if do_headers_differ and not are_modes_numbers:
            indices = [name_matching.find_name_index(table.header, name) for name in first_table.header]
            unmatched = [index for index in table.long_form_columns if index not in indices]
            extra_names = [table.get_column_name(index) for index in unmatched if not table.is_timestamp(index)]
            if extra_names and not mode_columns:
                raise InputError(
                    f"the column {extra_names[0]} is not in {first_table.name}; select the columns with --modes"
                )
            return indices
        require(
            len(table.columns) == len(first_table.columns) or mode_columns,
            f"the file has {len(table.columns)} columns, but {first_table.name} has {len(first_table.columns)}",
        )
        return [index if index < len(table.columns) else None for index in range(len(first_table.columns))]

    def map_columns(self, table: Table, columns: Sequence[int]) -> dict[int, int]:
        """Map the first part's column indices to indices in `table`, which must have all of `columns`."""
        if id(table) not in self._column_map_cache:
            self._column_map_cache[id(table)] = {
                first_index: index for first_index, index in enumerate(self._align_columns(table)) if index is not None
            }
        column_map = self._column_map_cache[id(table)]
        for index in columns:
            if index not in column_map:
                name = self._first_table.get_column_name(index)
                raise InputError(f"the file lacks the column {name} of {self._first_table.name}")
        return column_map

    def scan_columns(self, columns: Sequence[int], separator: Any = ...) -> Iterator[pa.Array]:
        """Yield the distinct cells of `columns`: for each part, from its sample and then from each span.

        If `separator` is passed, only the parts with that separator are scanned. A value of None selects typed parts.
        """
        for table in self.tables:
            if separator not in (..., table.separator):
                continue
            with prefix_errors(table.name):
                column_map = self.map_columns(table, columns)
            yield from _scan_table(table, [column_map[index] for index in columns])


def _scan_table(table: Table, columns: list[int]) -> Iterator[pa.Array]:
    """Yield the distinct cells of `columns` in the sample of `table`, and then in each span if there are more rows."""
    yield arrow.from_strings(dict.fromkeys(cell for index in columns for cell in table.columns[index].cells))
    if table.is_fully_sampled:
        return
    request = ColumnRequest(columns)
    for span in table.iter_spans(max(1, _SCAN_SPAN_CELLS // len(columns))):
        rows = read_or_locate_error(table.name, lambda subspan: table.read_span(subspan, request), span)
        yield pc.utf8_trim_whitespace(pa.concat_arrays([column.dictionary.cast(arrow.TEXT) for column in rows.ids]))


def _apply_value_options(cells: list[str], read_options: ReadOptions) -> list[str]:
    """Return the sample `cells` with --strip-flags applied, and with NA for the values of --missing.

    A --missing number within the range of the other numbers is not replaced, since it could be an id.
    """
    if read_options.strip_flags:
        cells = list(map(strip_flag, cells))
    if read_options.missing is None:
        return cells
    numbers = {number for cell in set(cells) for number in parse_candidates(cell)}
    other_numbers = numbers.difference(read_options.missing_numbers)
    is_binary = other_numbers == {0, 1}
    lower_bound = min(other_numbers, default=-math.inf) - 1
    upper_bound = max(other_numbers, default=math.inf) + 1
    codes = {number for number in read_options.missing_numbers if is_binary or not lower_bound <= number <= upper_bound}
    return ["NA" if cell in read_options.missing or codes & parse_candidates(cell) else cell for cell in cells]


def add_partition_columns(table: Table, partition_labels: dict[str, str]) -> Table:
    """Return `table` with a constant key column appended for each of `partition_labels` that its header lacks."""
    new_labels = {name: label for name, label in partition_labels.items() if name not in table.header}
    if not new_labels:
        return table
    new_columns = [Column(name, [label] * table.sample_row_count, is_key=True) for name, label in new_labels.items()]
    labels_by_index = dict(enumerate(new_labels.values(), len(table.columns)))

    def read_span(span: Any, request: ColumnRequest) -> ParsedRows:
        stored_indices = [index for index in request.id_columns if index not in labels_by_index]
        if not stored_indices and not request.value_columns:
            stored_indices = [0]  # One column is required for the row count.
        rows = table.read_span(span, replace(request, id_columns=stored_indices))
        row_count = len([*rows.ids, *rows.values][0])
        stored_columns = iter(rows.ids)
        ids = [
            _create_constant_column(labels_by_index[index], row_count)
            if index in labels_by_index
            else next(stored_columns)
            for index in request.id_columns
        ]
        return replace(rows, ids=ids)

    return replace(
        table,
        columns=[*table.columns, *new_columns],
        read_span=read_span,
        levels={name: labels + [""] * len(new_columns) for name, labels in table.levels.items()},
        partition_labels=partition_labels,
    )


def _create_constant_column(label: str, row_count: int) -> pa.DictionaryArray:
    """Return `row_count` copies of `label`. An empty column has an empty dictionary, so that it adds no id."""
    return batches.create_id_column(arrow.from_strings([label] if row_count else []), np.zeros(row_count))
