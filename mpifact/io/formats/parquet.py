"""Read a Parquet file, one row group at a time."""

import ast
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from mpifact.errors import InputError
from mpifact.io.formats import frames
from mpifact.io.formats.array_files import wrap_library_errors
from mpifact.io.formats.blocks import File, open_decompressed
from mpifact.io.parsing import typed_cells
from mpifact.io.source import RowSpan
from mpifact.io.table import Table
from mpifact.storage import arrow

# An element of pandas' "index_columns" metadata: the name of a stored column, or the description of a RangeIndex.
type _IndexLevel = str | dict[str, Any]


def open_parquet_table(file: File) -> Table:
    """Return the table in `file`. An index or pivoted columns in its pandas metadata are read as in a DataFrame."""
    schema, metadata, pandas_metadata = _read_metadata(file)
    row_group_sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
    row_offsets = np.cumsum([0, *row_group_sizes])
    index_levels = [
        level
        for level in pandas_metadata.get("index_columns", ())
        if _is_valid_index_level(level, schema, metadata.num_rows) and not _is_default_index(level)
    ]
    fields = [*index_levels, *(name for name in schema.names if name not in index_levels)]
    header = [_get_field_name(field) for field in fields]

    def fetch_columns(span: RowSpan, indices: Sequence[int]) -> list[pa.Array]:
        requested_fields = [fields[index] for index in indices]
        stored_names = list(dict.fromkeys(field for field in requested_fields if isinstance(field, str)))
        first_group, last_group = np.searchsorted(row_offsets, [span.start, span.stop - 1], "right") - 1
        start = span.start - int(row_offsets[first_group])
        stop = start + span.stop - span.start
        rows = None
        if stop > start:
            rows = _read_first_rows(file, range(first_group, last_group + 1), stored_names, stop)
        rows = rows or schema.empty_table()
        return [
            rows[field][start:stop] if isinstance(field, str) else _expand_range_index(field, span)
            for field in requested_fields
        ]

    def iter_row_groups(_row_count: int) -> Iterator[RowSpan]:
        return (RowSpan(start, stop) for start, stop in itertools.pairwise(row_offsets.tolist()) if stop > start)

    level_count = len(index_levels)
    key_count = level_count if level_count > 1 or any(header[:level_count]) else 0
    table = frames.create_typed_table(
        str(file), "Parquet", header, int(row_offsets[-1]), fetch_columns, iter_row_groups, key_count
    )
    level_names, level_labels = _parse_column_levels(pandas_metadata.get("column_indexes", ()), header[level_count:])
    return frames.with_levels(table, level_names, level_labels, level_count)


def _read_metadata(file: File) -> tuple[pa.Schema, Any, dict[str, Any]]:
    """Return the Arrow schema, the Parquet metadata and the pandas metadata of `file`."""
    with wrap_library_errors("Parquet"), open_decompressed(file) as stream:
        try:
            schema = parquet.read_schema(stream)
            metadata = parquet.read_metadata(stream)
        except pa.ArrowNotImplementedError as error:
            raise InputError(f"a column has a type that Arrow cannot read ({error}); save it as text") from None
        if any(b"pandas." in value for field in schema for value in (field.metadata or {}).values()):
            _register_pandas_types()
            schema = parquet.read_schema(stream)
        return schema, metadata, schema.pandas_metadata or {}


def _register_pandas_types() -> None:
    """Make pandas register its extension types. Otherwise, Arrow reads periods as integer ordinals."""
    import pandas as pd

    pa.array(pd.array([], "period[D]"))


def _parse_column_levels(
    column_indexes: Sequence[dict[str, Any]], column_names: list[str]
) -> tuple[list[Any], list[list[str]]]:
    """Return the name of each level in pandas' `column_indexes` metadata, and its label for each of `column_names`."""
    level_names = [level["name"] for level in column_indexes] or [None]
    with wrap_library_errors("Parquet"):
        column_labels = [ast.literal_eval(name) if len(level_names) > 1 else [name] for name in column_names]
    if level_names == [None] and any(level.get("pandas_type") == "datetime" for level in column_indexes):
        level_names = ["column"]
    level_labels = [typed_cells.strip_midnight(list(map(str, labels))) for labels in zip(*column_labels, strict=True)]
    return level_names, level_labels


def _is_valid_index_level(level: _IndexLevel, schema: pa.Schema, row_count: int) -> bool:
    """Return whether `level` matches the table. Arrow leaves stale metadata when it drops rows or columns."""
    if isinstance(level, str):
        return level in schema.names
    return len(range(level["start"], level["stop"], level["step"])) == row_count


def _is_default_index(level: _IndexLevel) -> bool:
    """Return whether `level` is an unnamed RangeIndex 0, 1, 2, ..."""
    return not isinstance(level, str) and level["name"] is None and (level["start"], level["step"]) == (0, 1)


def _get_field_name(field: _IndexLevel) -> str:
    """Return the name of `field`, or "" for an unnamed index level."""
    name = field if isinstance(field, str) else field["name"]
    return "" if name is None or str(name).startswith("__index_level_") else str(name)


def _expand_range_index(range_index: dict[str, Any], span: RowSpan) -> pa.Array:
    """Return the values of `range_index` for the rows of `span`."""
    return arrow.from_numpy(range_index["start"] + range_index["step"] * np.arange(span.start, span.stop))


def _read_first_rows(file: File, row_groups: range, column_names: list[str], row_count: int) -> pa.Table | None:
    """Return at least the first `row_count` rows of `row_groups` in `file`, or None if there is no record batch."""
    batches: list[pa.RecordBatch] = []
    with wrap_library_errors("Parquet"), open_decompressed(file) as stream:
        for batch in parquet.ParquetFile(stream).iter_batches(row_count, row_groups, column_names, use_threads=False):
            batches.append(batch)
            if sum(map(len, batches)) >= row_count:
                break
        return pa.Table.from_batches(batches) if batches else None
