"""Read a wide table in two passes. Pass 1 scans every row to find the records, and pass 2 emits the records' cells.

Both passes are distributed over the processes. The rows parsed in the first pass are cached, up to a memory limit.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array, format_count, format_truncated_list, log
from mpifact.errors import require
from mpifact.io import batches
from mpifact.io.inference.records import MIN_CROSSED_DENSITY, RowDigest, TableRows
from mpifact.io.inference.schema import Schema
from mpifact.io.inference.statistic_rows import identify_statistics
from mpifact.io.inference.summary_evidence import has_summary_hint
from mpifact.io.inference.summary_rows import find_summary_rows
from mpifact.io.source import Batch, SkipReason, Source, Span, read_or_locate_error
from mpifact.io.stacking import Stacker
from mpifact.io.table import Table
from mpifact.io.table_reader import RecordBlock, RowBlock, TableReader
from mpifact.parallel.communicator import Communicator
from mpifact.storage import arrow, ids

_SAMPLE_COLUMN_COUNT = 6  # The number of columns sampled to detect summary rows.
_SAMPLE_ROW_COUNT = 32  # The number of rows sampled to detect summary columns.
_MAX_SAMPLED_SPANS = 32  # The maximum number of leading spans that supply candidate sample rows.
_MAX_SAMPLED_ROWS_PER_SPAN = 2048  # The maximum number of leading rows of a span that are candidate sample rows.
# The minimum number of rows with the maximum value count for `_select_sample_rows` to exclude sparser rows.
_MIN_DENSEST_ROWS = 8
_NEAR_KEY_DISTINCT_FRACTION = 0.9  # The ratio of distinct labels to rows above which a duplicate may be a data error.
# The row cache size in bytes per batch entry, in total a quarter of the memory budget; see `Workspace.batch_size`.
_CACHE_BYTES_PER_BATCH_ENTRY = 512


@dataclass(frozen=True)
class _SpanDigest:
    """The first pass's summary of one span."""

    part_index: int
    rows: RowDigest
    densest_rows: Array  # All values of the rows that have the fewest missing values.
    text_columns: set[int]


@dataclass(frozen=True)
class _RecordIndex:
    """The result of the first pass."""

    schema: Schema
    span_starts: Array  # The index of each span's first row, followed by the row count.
    first_spans: Array  # The index of each part's first span.
    is_record: Array
    non_records: dict[SkipReason, Array]  # The sorted indices of the rows that are skipped for each reason.
    label_checksum: str | None


@dataclass(frozen=True)
class _NumberedSpan:
    """A span, with the index of its first row in the entire table."""

    span: Span
    first_row: int
    count_rows: Callable[[Span], int]
    cache_key: int | None = None

    def bisect(self) -> list[_NumberedSpan]:
        halves = self.span.bisect()
        if not halves:
            return []
        starts = self.first_row, self.first_row + self.count_rows(halves[0])
        return [_NumberedSpan(half, start, self.count_rows) for half, start in zip(halves, starts, strict=True)]

    def format_location(self) -> str:
        return self.span.format_location()


def index_records(sources: Sequence[Source], batch_size: int, comm: Communicator) -> list[Source]:
    """Return `sources`, with a wide table's sources ready to read. This is collective."""
    readers = dict.fromkeys(source.reader for source in sources if source.reader and source.reader.schema.is_wide)
    wide_readers = {reader: WideReader(reader, batch_size, comm) for reader in readers}
    return [
        wide_readers[source.reader].create_source(source.part) if source.reader in wide_readers else source
        for source in sources
    ]


class WideReader:
    """Reads a wide table in spans of about `batch_size` cells. The constructor runs the first pass, collectively."""

    def __init__(self, reader: TableReader, batch_size: int, comm: Communicator) -> None:
        self.reader = reader
        initial_schema = reader.schema
        cells_per_row = len(initial_schema.value_columns) + len(initial_schema.category_columns)
        self._rows_per_span = max(1, batch_size // max(1, cells_per_row))
        self._cache: dict[int, RowBlock] = {}
        self._free_cache_bytes = batch_size * _CACHE_BYTES_PER_BATCH_ENTRY
        sample_counts = [
            reader.table.columns[column_index].counts.total() for column_index in initial_schema.value_columns
        ]
        self._sample_columns = np.argsort(np.negative(sample_counts), kind="stable")[:_SAMPLE_COLUMN_COUNT]
        used_columns = set(initial_schema.columns)
        self._text_columns = [
            column_index
            for column_index, column in enumerate(reader.table.columns)
            if column_index not in used_columns and column.counts
        ]
        digests = self._scan_spans(comm)
        self._index = comm.run_on_root(lambda: self._create_index(digests))
        self.schema = self._index.schema
        label_columns = [*(mode.column for mode in initial_schema.modes), *initial_schema.attribute_columns]
        self._mode_indices = [label_columns.index(mode.column) for mode in self.schema.modes]
        self._is_value_column = np.isin(initial_schema.value_columns, self.schema.value_columns)
        self._record_numbers = self._get_first_record_number() + np.r_[0, self._index.is_record.cumsum()]
        self._stacker = Stacker(self.schema, reader.read_options, reader.input_spec)

    @property
    def column_ids(self) -> list[pa.Array]:
        """The id of each value column, for each level of the header."""
        return self._stacker.header

    def _get_first_record_number(self) -> int:
        """Return the first record's id: 0, or the next unused id if the labels differ from the training labels."""
        reference = self.reader.input_spec.reference
        checksum = self._index.label_checksum
        if not (reference and checksum and self.reader.input_spec.row_id_policy == "inferred"):
            return 0
        is_renumbered = bool(self.reader.schema.modes)
        if not is_renumbered and reference.origin.label_checksum in (None, checksum):
            return 0
        return pc.max(reference.ids[0]).as_py() + 1 if reference.ids[0].type == pa.int64() else len(reference.ids[0])

    def _scan_spans(self, comm: Communicator) -> list[_SpanDigest]:
        """Return every span's digest on process 0, and an empty list on the other processes."""
        parts = self.reader.parts.tables
        spans = ((index, span) for index, part in enumerate(parts) for span in part.iter_spans(self._rows_per_span))
        tasks = (partial(self._compute_digest, number, *span) for number, span in enumerate(spans))
        digests: list[_SpanDigest] = []
        for digest in comm.run_round_robin(tasks):
            digests += filter(None, comm.gather(digest))
            comm.stop_if_grace_expired()
        return digests

    def _compute_digest(self, span_number: int, part_index: int, span: Span) -> _SpanDigest:
        """Parse `span`, cache its rows if the cache has capacity, and return its digest."""
        part = self.reader.parts.tables[part_index]
        block = read_or_locate_error(part.name, partial(self.reader.read_rows, part), span)
        self._free_cache_bytes -= block.values.nbytes + sum(column.nbytes for column in block.labels + block.categories)
        if self._free_cache_bytes >= 0:
            self._cache[span_number] = block
        is_observed = ~np.isnan(block.values)
        if self.reader.read_options.blank_is_zero and block.labels:
            is_observed &= block.values != 0
        has_value = is_observed.any(axis=1)
        has_text = np.zeros(len(block), bool)
        if not has_value.all():
            columns = [*self._text_columns, *block.text_columns, *self.reader.schema.category_columns]
            for cells in self.reader.read_text(part, span, columns, len(block)):
                has_text |= arrow.to_numpy(pc.utf8_length(pc.utf8_trim_whitespace(cells))) > 0
        density_order = np.argsort(-is_observed[:_MAX_SAMPLED_ROWS_PER_SPAN].sum(axis=1), kind="stable")
        candidate_count = _SAMPLE_ROW_COUNT if span_number < _MAX_SAMPLED_SPANS else 0
        densest_rows = block.values[density_order[:candidate_count]]
        rows = RowDigest(block.labels, block.values[:, self._sample_columns], has_value, has_text)
        return _SpanDigest(part_index, rows, densest_rows, block.text_columns)

    def _create_index(self, digests: list[_SpanDigest]) -> _RecordIndex:
        """Return the final schema and the classification of every row, from the `digests` of all spans."""
        reader = self.reader
        input_spec = reader.input_spec
        require(digests, f"{reader.table.name}: it has no entries")
        rows = TableRows([digest.rows for digest in digests])
        schema, summary_rows = self._exclude_summaries(rows, digests)
        has_text_columns = bool(self._text_columns or schema.category_columns)
        masks = rows.find_non_records(summary_rows, has_text_columns, reader.table.separator is not None)
        is_record = ~np.any(list(masks.values()), axis=0)
        has_fixed_modes = input_spec.reference or input_spec.coupled_reference or reader.read_options.merges_rows
        if input_spec.row_id_policy == "inferred" and not has_fixed_modes:
            schema = self._choose_modes(schema, rows, is_record)
        elif self._has_duplicate_unseen_labels(schema, rows):
            schema = replace(schema, modes=[], attribute_columns=[schema.modes[0].column, *schema.attribute_columns])
        elif schema.modes:
            is_blank = np.any([column.is_blank for column in rows.labels[: len(schema.modes)]], axis=0)
            masks[SkipReason.NO_ID] = is_record & is_blank
            is_record &= ~is_blank
        span_starts = np.cumsum([0, *(len(digest.rows.has_value) for digest in digests)])
        first_spans = np.searchsorted([digest.part_index for digest in digests], range(len(reader.parts.tables)))
        non_records = {reason: np.flatnonzero(mask) for reason, mask in masks.items()}
        label_checksum = rows.labels[0].compute_checksum(is_record) if rows.labels and not schema.modes else None
        return _RecordIndex(schema, span_starts, first_spans, is_record, non_records, label_checksum)

    def _has_duplicate_unseen_labels(self, schema: Schema, rows: TableRows) -> bool:
        """Return whether the table's only label mode has duplicates, and no label in common with the reference."""
        reference = self.reader.input_spec.reference
        if not reference or self.reader.input_spec.row_id_policy != "inferred":
            return False
        if len(schema.modes) != 1 or schema.modes[0].unit:
            return False
        labels = rows.labels[0]
        has_duplicates = len(labels.distinct) - labels.is_blank.any() < np.count_nonzero(~labels.is_blank)
        return bool(has_duplicates and (ids.find_rows(reference.ids[0], labels.distinct) == ids.UNSEEN).all())

    def _exclude_summaries(self, rows: TableRows, digests: list[_SpanDigest]) -> tuple[Schema, Array]:
        """Return the schema without its summary columns and text columns, and the indices of the summary rows."""
        table = self.reader.table
        input_spec = self.reader.input_spec
        schema = self.reader.schema
        if input_spec.reference and input_spec.row_id_policy == "training":
            row_count = input_spec.reference.origin.row_count
            require(
                row_count in (None, len(rows)),
                f"{table.name} has {len(rows):,} rows, but had {row_count} when the model was fitted",
            )
            return schema, np.array(input_spec.reference.origin.summary_rows, np.intp)
        if input_spec.row_id_policy == "literal":
            return schema, np.empty(0, np.intp)
        is_summary = np.zeros(len(schema.value_columns), bool)
        if not input_spec.reference:  # Otherwise the reference's ids determine the value columns.
            column_names = arrow.from_strings(
                " ".join(level[column_index] for level in schema.levels.values())
                for column_index in schema.value_columns
            )
            sample_rows = _select_sample_rows(digests)
            is_summary = find_summary_rows(
                sample_rows.T, has_summary_hint(column_names), identify_statistics(column_names)
            )
            _warn_summaries(table, "column", arrow.filter_by_mask(column_names, is_summary).to_pylist())
        summary_rows = rows.find_summaries()
        _warn_summaries(table, "row", [rows.describe_row(row) for row in summary_rows.tolist()])
        text_columns = set().union(*(digest.text_columns for digest in digests))
        values = [
            column_index
            for column_index in np.array(schema.value_columns, int)[~is_summary].tolist()
            if column_index not in text_columns
        ]
        return replace(schema, value_columns=values), summary_rows

    def _choose_modes(self, schema: Schema, rows: TableRows, is_record: Array) -> Schema:
        """Return `schema` with the label columns that identify the records as modes, and other labels as attributes."""
        table = self.reader.table
        is_explicit = self.reader.read_options.modes or all(table.columns[mode.column].is_key for mode in schema.modes)
        key_indices = rows.choose_modes(is_record, 0 if is_explicit else MIN_CROSSED_DENSITY)
        attributes = [mode.column for index, mode in enumerate(schema.modes) if index not in key_indices]
        if attributes and not key_indices:
            column_names = format_truncated_list([table.get_column_name(column_index) for column_index in attributes])
            is_near_key = any(len(column.distinct) > _NEAR_KEY_DISTINCT_FRACTION * len(rows) for column in rows.labels)
            log.log(
                logging.WARNING if is_near_key else logging.INFO,
                f"the labels in {column_names} do not identify the rows of {table.name}, so its records are numbered",
            )
        return replace(schema, modes=[schema.modes[index] for index in key_indices], attribute_columns=attributes)

    def create_source(self, part: Table) -> Source:
        """Return a source that reads the records of `part` as entries, one for each cell."""
        source = self.reader.create_source(part, self.schema)
        summary_rows = self._index.non_records[SkipReason.TOTAL].tolist()
        origin = replace(
            source.origin,
            summary_rows=summary_rows,
            row_count=len(self._index.is_record),
            label_checksum=self._index.label_checksum,
        )
        return replace(
            source,
            origin=origin,
            spans=lambda _batch_size: self._iterate_spans(part),
            read=partial(self._read_batch, part),
            wide_reader=self,
        )

    def _iterate_spans(self, part: Table) -> Iterator[_NumberedSpan]:
        """Yield the same spans of `part` as the first pass read, with their row offsets."""
        part_index = next(index for index, table in enumerate(self.reader.parts.tables) if table is part)
        first_span = int(self._index.first_spans[part_index])
        for number, span in enumerate(part.iter_spans(self._rows_per_span), first_span):
            first_row = int(self._index.span_starts[number])
            yield _NumberedSpan(span, first_row, lambda half: len(self.reader.read_rows(part, half)), number)

    def iterate_records(self) -> Iterator[RecordBlock]:
        """Yield all rows of the table in blocks. This is not collective."""
        for part in self.reader.parts.tables:
            for span in self._iterate_spans(part):
                yield self._read_records(part, span)[0]

    def _read_records(self, part: Table, span: _NumberedSpan) -> tuple[RecordBlock, RowBlock]:
        """Return the records in `span` and its parsed rows, which are taken from the cache if possible."""
        block = self._cache.pop(span.cache_key, None) if span.cache_key is not None else None
        if block is None:
            block = self.reader.read_rows(part, span.span)
        record_rows = np.flatnonzero(self._index.is_record[span.first_row : span.first_row + len(block)])
        labels = [block.labels[index] for index in self._mode_indices]
        if len(record_rows) < len(block):
            labels = [batches.select_rows(column, record_rows) for column in labels]
        record_ids = list(map(batches.require_single_lines, labels))
        if not record_ids:
            offsets = np.arange(len(record_rows))
            record_numbers = arrow.from_numpy(self._record_numbers[span.first_row] + offsets)
            record_ids = [batches.create_id_column(record_numbers, offsets)]
        values = block.values if self._is_value_column.all() else block.values[:, self._is_value_column]
        return RecordBlock(part, span.span, values, record_rows, record_ids), block

    def _read_batch(self, part: Table, span: _NumberedSpan) -> Batch:
        records, block = self._read_records(part, span)
        skipped = Counter(block.skipped)
        for reason, rows in self._index.non_records.items():
            start, stop = rows.searchsorted([span.first_row, span.first_row + len(block)])
            skipped[reason] += int(stop - start)
        values = records.values[records.record_rows] if len(records.record_rows) < len(block) else records.values
        categories = [batches.select_rows(column, records.record_rows) for column in block.categories]
        return self._stacker.stack_records(records.record_ids, values, categories, skipped)


def _select_sample_rows(digests: list[_SpanDigest]) -> Array:
    """Return the sample rows for summary column detection: the densest rows, if at least _MIN_DENSEST_ROWS exist.

    Sparser rows are unreliable, since a summary may have been computed before some of its terms were removed.
    """
    rows = np.concatenate([digest.densest_rows for digest in digests])
    value_counts = np.count_nonzero(~np.isnan(rows), axis=1)
    densest_rows = rows[value_counts == value_counts.max(initial=0)]
    return (densest_rows if len(densest_rows) >= _MIN_DENSEST_ROWS else rows)[:_SAMPLE_ROW_COUNT]


def _warn_summaries(table: Table, noun: str, labels: list[str]) -> None:
    if labels:
        log.warning(
            f"not fitting {format_count(len(labels), f'summary {noun}')} of {table.name}, computed from other "
            f"{noun}s: {format_truncated_list(labels)}"
        )
