"""Save a copy of the input table in its store, from which `fill` reconstructs the complete table.

A text table is saved byte for byte with its layout, and a typed table in Arrow's IPC stream format.
"""

import dataclasses
import mmap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mpifact.common import Array
from mpifact.io.formats import frames
from mpifact.io.formats.blocks import File, TextFile
from mpifact.io.formats.dialect import Dialect
from mpifact.io.formats.multipart import add_partition_columns
from mpifact.io.formats.text import open_text_table
from mpifact.io.inference.column_sample import SAMPLE_ROWS, Column
from mpifact.io.inference.layout import Layout
from mpifact.io.options import ReadOptions
from mpifact.io.source import DeclaredMetadata
from mpifact.io.table import ColumnRequest, Table
from mpifact.storage import arrow
from mpifact.storage.store import Store

METADATA_KEY = "table"
_TABLE_NAME = "the training table"
_ROWS_PER_BATCH = 2**20


@dataclass(frozen=True)
class TableCopy:
    """The parts of a saved table, and the options that its cells were parsed with."""

    tables: list[Table]
    read_options: ReadOptions


def create_copy(tables: list[Table], read_options: ReadOptions) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the store metadata and the datasets that hold a copy of `tables`, the parts of one table."""
    parts = []
    datasets = {}
    for number, table in enumerate(tables, 1):
        description, data = _copy_text(table) if table.text else _copy_typed_table(table)
        datasets[f"table/{number}"] = data
        parts.append(description)
    return {METADATA_KEY: {"parts": parts, "read_options": read_options.get_format_options().to_dict()}}, datasets


def get_copy(store: Store) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the result of `create_copy` that is saved in `store`, or empty dicts if it has no copy."""
    if METADATA_KEY not in store.metadata:
        return {}, {}
    names = [f"table/{index + 1}" for index in range(len(store.metadata[METADATA_KEY]["parts"]))]
    return {METADATA_KEY: store.metadata[METADATA_KEY]}, {name: store.read_dataset(name) for name in names}


def open_copy(store: Store) -> TableCopy | None:
    """Return the table that `store` was converted from, or None if it has no copy."""
    metadata, datasets = get_copy(store)
    if not metadata:
        return None
    read_options = ReadOptions(**metadata[METADATA_KEY]["read_options"])
    tables = [
        _open_text(description, data.tobytes(), read_options)
        if "layout" in description
        else _open_typed_table(description, data)
        for description, data in zip(metadata[METADATA_KEY]["parts"], datasets.values(), strict=True)
    ]
    return TableCopy(tables, read_options)


def _copy_text(table: Table) -> tuple[dict[str, Any], Array]:
    """Return the description and the original bytes of the text `table`."""
    assert table.text
    text, layout = table.text
    description = {
        "encoding": text.encoding,
        "column_names": [column.name for column in layout.columns],
        "layout": dataclasses.asdict(replace(layout, columns=[])),
        "partition_labels": table.partition_labels,
    }
    return description, np.frombuffer(_map_bytes(text.file), np.uint8)


def _map_bytes(file: File | bytes) -> Any:
    """Return a buffer with the contents of `file`, memory-mapped if it is on disk."""
    if isinstance(file, Path):
        with file.open("rb") as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
    return file if isinstance(file, bytes) else file.read_bytes()


def _open_text(description: dict[str, Any], data: bytes, read_options: ReadOptions) -> Table:
    """Return the table that `_copy_text` saved as `description` and `data`, with its sample rows read again."""
    text = TextFile(data, description["encoding"])
    column_names = description["column_names"]
    layout = _deserialize_layout(description["layout"], len(column_names))
    lines, is_head_complete = text.read_head()
    lines = lines[layout.data_start_line :]
    rows = [row for row in layout.dialect.split_lines(lines[:SAMPLE_ROWS]) if any(row.cells)]
    layout = layout.with_rows([row for row in rows if not row.has_comment_prefix])
    data_rows = [
        row for row in rows if not layout.classify_comment(row) and row.cells[: len(layout.columns)] != layout.header
    ]
    samples = zip(layout.with_rows(data_rows).columns, column_names, strict=True)
    layout = replace(layout, columns=[replace(column, name=name) for column, name in samples])
    table = open_text_table(_TABLE_NAME, text, layout, is_head_complete and len(lines) <= SAMPLE_ROWS, read_options)
    return add_partition_columns(table, description["partition_labels"])


def _deserialize_layout(saved_fields: dict[str, Any], column_count: int) -> Layout:
    """Return the layout with `saved_fields` and `column_count` empty columns."""
    fields = dict(saved_fields)
    fields["dialect"] = Dialect(**fields["dialect"])
    if fields["declared"]:
        fields["declared"] = DeclaredMetadata(**fields["declared"])
    fields["columns"] = [Column("", [])] * column_count
    return Layout(**fields)


def _copy_typed_table(table: Table) -> tuple[dict[str, Any], Array]:
    """Return the description of `table`, and its rows as an Arrow IPC stream."""
    description = {
        "columns": [dataclasses.asdict(replace(column, cells=[])) for column in table.columns],
        "has_header": table.has_header,
        "levels": table.levels,
    }
    # Partition columns come last, and can be read only as ids.
    indices = range(len(table.columns))
    partition_indices = [
        column_index
        for column_index in indices
        if table.columns[column_index].is_key and table.header[column_index] in table.partition_labels
    ]
    request = ColumnRequest(partition_indices, indices[: len(indices) - len(partition_indices)])
    sink = pa.BufferOutputStream()
    writer = None
    for span in table.iter_spans(_ROWS_PER_BATCH):
        rows = table.read_span(span, request)
        columns = [
            column.cast(arrow.TEXT) if pa.types.is_dictionary(column.type) else column
            for column in (*rows.values, *rows.ids)
        ]
        batch = pa.RecordBatch.from_arrays(columns, list(map(str, indices)))
        writer = writer or pa.ipc.new_stream(sink, batch.schema)
        writer.write_batch(batch)
    if writer:
        writer.close()
    return description, np.frombuffer(sink.getvalue(), np.uint8)


def _open_typed_table(description: dict[str, Any], data: Array) -> Table:
    """Return the table that `_copy_typed_table` saved as `description` and `data`."""
    if len(data):
        arrow_table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    else:
        arrow_table = pa.table({str(index): arrow.from_strings([]) for index in range(len(description["columns"]))})
    table = frames.open_arrow_table(arrow_table, _TABLE_NAME)
    samples = zip(description["columns"], table.columns, strict=True)
    columns = [Column(**fields | {"cells": column.cells}) for fields, column in samples]
    return replace(table, columns=columns, has_header=description["has_header"], levels=description["levels"])
