"""Parse the rows of a table according to its schema."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array
from mpifact.io import batches
from mpifact.io.column_codes import ColumnCodes
from mpifact.io.formats.multipart import MultipartTable
from mpifact.io.inference.schema import ModeColumn, Schema, infer_schema
from mpifact.io.inference.schema_matching import infer_coupled_schema, match_reference_schema
from mpifact.io.options import InputSpec, Origin, ReadOptions
from mpifact.io.parsing.numbers import ValueParser, has_only_text
from mpifact.io.parsing.time_binning import TimeBinner
from mpifact.io.source import Batch, SkipReason, Source, Span, prefix_errors, read_or_locate_error
from mpifact.io.table import ColumnRequest, Table
from mpifact.storage import arrow
from mpifact.storage.aliases import MIDNIGHT_SUFFIX


@dataclass(frozen=True)
class RowBlock:
    """Consecutive parsed rows of a table, with the columns that its schema uses."""

    labels: list[pa.DictionaryArray]  # The mode columns, followed by the attribute columns.
    categories: list[pa.DictionaryArray]
    values: Array  # The value matrix, with shape (rows, value columns). A missing value is NaN.
    skipped: Counter[SkipReason]
    text_columns: set[int]  # Value columns that are blank in the sample but contain text in these rows.

    def __len__(self) -> int:
        return len(self.values)


@dataclass(frozen=True)
class RecordBlock:
    """The values of all rows in `span` of `part`, and the indices and ids of the rows that are records."""

    part: Table
    span: Span
    values: Array
    record_rows: Array
    record_ids: list[pa.DictionaryArray]


def create_table_sources(tables: list[Table], read_options: ReadOptions, input_spec: InputSpec) -> list[Source]:
    """Return a source for each of `tables`, the parts of one table. Wide sources require `index_records` first."""
    with prefix_errors(tables[0].name):
        reader = TableReader(MultipartTable(tables, read_options), read_options, input_spec)
    return [reader.create_source(table, reader.schema) for table in reader.parts.tables]


def _resolve_schema(parts: MultipartTable, read_options: ReadOptions, input_spec: InputSpec) -> Schema:
    """Return the schema of `parts`, matched to the reference in `input_spec` if there is one."""
    table = parts.merged_table
    if input_spec.reference:
        return match_reference_schema(table, read_options, input_spec, input_spec.reference, parts.scan_columns)
    if input_spec.coupled_reference:
        return infer_coupled_schema(table, read_options, input_spec, input_spec.coupled_reference, parts.scan_columns)
    return infer_schema(table, read_options, input_spec, parts.scan_columns)


class TableReader:
    """Infers one schema for all `parts` of a table, and parses their spans with that schema."""

    def __init__(self, parts: MultipartTable, read_options: ReadOptions, input_spec: InputSpec) -> None:
        self.parts = parts
        self.table = parts.merged_table
        self.read_options = read_options
        self.input_spec = input_spec
        self.schema = _resolve_schema(parts, read_options, input_spec)
        reference = input_spec.reference or input_spec.coupled_reference
        self._time_binners = self._create_time_binners(reference.origin.date_format if reference else None)
        self._date_columns = {index for index in range(len(self.table.columns)) if self._is_date_column(index)}
        value_columns = self.schema.value_columns
        self._value_parsers = {
            separator: ValueParser(read_options, separator, partial(parts.scan_columns, value_columns, separator))
            for separator in {part.separator for part in parts.tables}
        }
        self._column_codes = ColumnCodes(read_options.column_codes, self.table, self.schema)
        if not reference:  # A test, query or coupled file may lack some columns of the training data.
            self._column_codes.check_names(parts.scan_columns)
        if self.table.separator:
            sample_cells = (cell for index in value_columns for cell in parts.tables[0].columns[index].counts)
            self._value_parsers[self.table.separator].detect_decimal_mark(sample_cells)

    @property
    def decimal_mark(self) -> str:
        return self._value_parsers[self.table.separator].decimal_mark or "."

    def _create_time_binners(self, reference_date_format: str | None) -> dict[ModeColumn, TimeBinner]:
        """Return a binner for each mode that has a time unit."""
        return {
            mode: TimeBinner(
                mode.unit,
                self.table.columns[mode.column].cells,
                self.read_options.date_format,
                reference_date_format,
                partial(self.parts.scan_columns, [mode.column]),
            )
            for mode in self.schema.modes
            if mode.unit
        }

    def _is_date_column(self, column_index: int) -> bool:
        """Return whether the column has a timestamp type and all its timestamps are at midnight."""
        if not self.table.columns[column_index].has_time_type:
            return False
        return all(
            pc.match_substring_regex(cells, r"^\d{4}-\d\d-\d\d ").true_count
            == pc.ends_with(cells, MIDNIGHT_SUFFIX).true_count
            for cells in self.parts.scan_columns([column_index])
        )

    def create_source(self, part: Table, schema: Schema) -> Source:
        """Return a source that reads `part` in long form, with the mode names and the origin of `schema`."""
        table = self.table
        with prefix_errors(part.name):
            self.parts.map_columns(part, schema.columns)
        mode_names = schema.get_mode_names(table)
        ignores_values = schema.is_wide and self.input_spec.kind in ("ones", "cells")
        has_inferred_long_modes = not (schema.is_wide or self.read_options.modes)
        has_only_keys = all(table.columns[mode.column].is_key for mode in schema.modes)
        has_header_or_is_text = table.has_header or part.separator is not None
        return Source(
            name=part.name,
            names=mode_names,
            has_values=bool(schema.value_columns) and not ignores_values,
            origin=self._create_origin(part, schema, len(mode_names)),
            spans=part.iter_spans,
            read=partial(self._read_long_batch, part),
            first_id=int(part.declared is not None),
            declared=part.declared,
            has_default_modes=has_inferred_long_modes and not self.read_options.long,
            may_have_attributes=(
                has_inferred_long_modes and not (part.declared or has_only_keys) and has_header_or_is_text
            ),
            reader=self,
            part=part,
        )

    def _create_origin(self, part: Table, schema: Schema, order: int) -> Origin:
        """Return the Origin that describes `part`, read with `schema` as a tensor with `order` modes."""
        table = self.table
        value_column = schema.value_columns[0] if schema.value_columns and not schema.is_wide else None
        detected_formats = (binner.date_format for binner in self._time_binners.values() if binner.date_format)
        return Origin(
            how=f"{part.description}; {schema.describe(table)}",
            form="wide" if schema.is_wide else "long",
            header=table.header if table.has_header else None,
            width=len(table.columns),
            columns=[mode.column for mode in schema.modes],
            value=None if value_column is None else table.columns[value_column].name or None,
            value_column=value_column,
            value_columns=schema.value_columns,
            attribute_columns=schema.attribute_columns,
            units=[mode.unit for mode in schema.modes] + [None] * (order - len(schema.modes)),
            date_format=self.read_options.date_format or next(detected_formats, None),
            missing=self.read_options.missing,
        )

    def read_rows(self, part: Table, span: Span) -> RowBlock:
        """Return the parsed labels, categories and values in `span` of `part`."""
        schema = self.schema
        parser = self._value_parsers[part.separator]
        part_indices = self.parts.map_columns(part, ())
        label_columns = [*schema.modes, *map(ModeColumn, schema.attribute_columns)]
        id_columns = [*(label.column for label in label_columns), *schema.category_columns]
        request = ColumnRequest(
            [part_indices[index] for index in id_columns],
            [part_indices[index] for index in schema.value_columns],
            parser.decimal_mark,
        )
        cells = part.read_span(span, request)
        labels = [self._parse_labels(label, column) for label, column in zip(label_columns, cells.ids, strict=False)]
        row_count = len([*cells.ids, *cells.values][0])
        values, text_columns = self._parse_values(parser, cells.values, row_count)
        values = self._column_codes.mask_codes(values, labels)
        return RowBlock(labels, cells.ids[len(labels) :], values, cells.skipped, text_columns)

    def _parse_values(self, parser: ValueParser, columns: Sequence[pa.Array], row_count: int) -> tuple[Array, set[int]]:
        """Return the value `columns` as a matrix, and the indices of the text-only columns, which become NaN."""
        text_columns = set()
        parsed_columns = []
        for column_index, column in zip(self.schema.value_columns, columns, strict=True):
            sample = self.table.columns[column_index]
            if self.schema.is_wide and not sample.counts and has_only_text(column):
                text_columns.add(column_index)
                parsed_columns.append(np.full(len(column), np.nan))
            else:
                column_name = self.table.get_column_name(column_index)
                parsed_columns.append(parser.parse_column(column, column_name, sample.sample_numbers))
        if len(parsed_columns) == 1:
            return parsed_columns[0][:, None], text_columns
        return np.array(parsed_columns).reshape(len(parsed_columns), row_count).T, text_columns

    def read_text(self, part: Table, span: Span, columns: Sequence[int], row_count: int) -> list[pa.Array]:
        """Return the unparsed text of `columns` in `span`. A column that `part` lacks has `row_count` empty strings."""
        part_indices = self.parts.map_columns(part, ())
        present_columns = [index for index in columns if index in part_indices]
        texts = {}
        if present_columns:
            request = ColumnRequest([part_indices[index] for index in present_columns], is_for_display=True)
            for index, column in zip(present_columns, part.read_span(span, request).ids, strict=True):
                texts[index] = self._strip_midnight_suffix(index, column).cast(arrow.TEXT)
        return [texts[index] if index in texts else arrow.from_strings([""] * row_count) for index in columns]

    def iterate_records(self, batch_size: int) -> Iterator[RecordBlock]:
        """Yield all rows of a long table in blocks of about `batch_size`. A row with all its ids is a record."""
        for part in self.parts.tables:
            for span in part.iter_spans(batch_size):
                block = read_or_locate_error(part.name, partial(self.read_rows, part), span)
                is_record = np.ones(len(block), bool)
                for column in block.labels:
                    is_record &= ~batches.find_blank_rows(column)
                record_rows = np.flatnonzero(is_record)
                record_ids = [batches.select_rows(column, record_rows) for column in block.labels]
                yield RecordBlock(part, span, block.values, record_rows, record_ids)

    def _read_long_batch(self, part: Table, span: Span) -> Batch:
        block = self.read_rows(part, span)
        ids = list(map(batches.require_single_lines, block.labels))
        values = block.values[:, 0] if self.schema.value_columns else None
        if values is not None and self.input_spec.keep_unknown:
            # A row with a blank first id keeps its NaN, so that it is still counted if it is an empty line.
            values = np.where(batches.find_blank_rows(ids[0]), values, batches.encode_boolean_values(values))
        return batches.create_batch(ids, values, block.skipped, is_text=part.separator is not None)

    def _parse_labels(self, label: ModeColumn, column: pa.DictionaryArray) -> pa.DictionaryArray:
        column = batches.strip_spaces(column)
        if label in self._time_binners:
            return batches.replace_labels(column, self._time_binners[label].compute_labels(column.dictionary))
        return self._strip_midnight_suffix(label.column, column)

    def _strip_midnight_suffix(self, column_index: int, column: pa.DictionaryArray) -> pa.DictionaryArray:
        if column_index in self._date_columns and column.dictionary.type == arrow.TEXT:
            return batches.replace_labels(column, pc.replace_substring(column.dictionary, MIDNIGHT_SUFFIX, ""))
        return column
