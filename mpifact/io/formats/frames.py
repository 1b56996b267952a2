"""Read typed tables: pandas DataFrames and Series, Arrow and Polars tables, and NumPy columns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.errors import InputError, require
from mpifact.io.batches import replace_labels
from mpifact.io.inference.column_sample import SAMPLE_ROWS, Column
from mpifact.io.parsing import typed_cells
from mpifact.io.source import RowSpan, Span, create_row_splitter
from mpifact.io.table import ColumnRequest, ParsedRows, Table
from mpifact.storage import arrow

# A function that returns the rows of a span, for the columns with the specified indices.
type ColumnFetcher = Callable[[Any, Sequence[int]], list[pa.Array]]


def create_typed_table(
    name: str,
    description: str,
    header: list[str],
    row_count: int,
    fetch_columns: ColumnFetcher,
    iter_spans: Callable[[int], Iterable[Span]] | None = None,
    key_count: int = 0,
    has_times: Sequence[bool] = (),
) -> Table:
    """Return the table that `fetch_columns` reads. Its first `key_count` columns are the levels of an index.

    `has_times` flags the columns that hold times although their Arrow type is not temporal. The default column labels
    of pandas (0, 1, 2, ...) are treated as no header.
    """

    def read_span(span: Span, request: ColumnRequest) -> ParsedRows:
        try:
            columns = list(map(_normalize_type, fetch_columns(span, [*request.id_columns, *request.value_columns])))
            ids = columns[: len(request.id_columns)]
            values = columns[len(request.id_columns) :]
            if request.is_for_display:
                ids = list(map(typed_cells.format_nested, ids))
            return ParsedRows(list(map(typed_cells.to_ids, ids)), list(map(typed_cells.to_values, values)))
        except pa.ArrowException as error:
            raise InputError(f"a column cannot be read as ids or values ({error}); see --modes and --value") from None

    require(header, "the table has no columns")
    samples = map(_normalize_type, fetch_columns(RowSpan(0, min(row_count, SAMPLE_ROWS)), range(len(header))))
    has_default_labels = header == [str(index) for index in range(len(header))]
    columns = []
    for index, (column_name, sample) in enumerate(zip(header, samples, strict=True)):
        normalized_name = "" if has_default_labels else " ".join(column_name.split())
        is_temporal = _has_temporal_type(sample) or (index < len(has_times) and has_times[index])
        columns.append(Column(normalized_name, _format_sample(sample), index < key_count, is_temporal))
    return Table(
        name=name,
        description=description,
        columns=columns,
        has_header=any(column.name for column in columns),
        is_fully_sampled=row_count <= SAMPLE_ROWS,
        iter_spans=iter_spans or create_row_splitter(row_count),
        read_span=read_span,
    )


def _normalize_type(column: Any) -> pa.Array:
    """Return `column` as a contiguous array, with extension, run-end encoded and float16 types converted."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if getattr(column.type, "extension_name", "").startswith("pandas."):  # The pandas period and interval types.
        return typed_cells.from_objects(pa.table({"": column}).to_pandas()[""])
    if isinstance(column.type, pa.UuidType):
        encoded = arrow.dictionary_encode(column.storage)
        uuids = pa.ExtensionArray.from_storage(column.type, encoded.dictionary).to_pylist()
        return replace_labels(encoded, arrow.from_strings(map(typed_cells.format_cell, uuids)))
    if isinstance(column.type, pa.BaseExtensionType):  # Any other extension type, such as JSON.
        return _normalize_type(column.storage)
    if pa.types.is_run_end_encoded(column.type):
        return _normalize_type(pc.run_end_decode(column))
    return column.cast(pa.float32()) if column.type == pa.float16() else column


def _has_temporal_type(column: pa.Array) -> bool:
    data_type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return pa.types.is_timestamp(data_type) or pa.types.is_date(data_type)


def _format_sample(column: pa.Array) -> list[str]:
    """Return the stripped text of each cell of `column`."""
    cells = typed_cells.to_ids(typed_cells.format_nested(column))
    return [cell.strip() for cell in cells.cast(arrow.TEXT).to_pylist()]


def convert_to_arrow(data: Any) -> pa.Table:
    """Return the Polars or Arrow table `data` as an Arrow table. 128-bit integers, which Arrow lacks, become text."""
    casts = {}
    if isinstance(getattr(data, "schema", None), Mapping):
        casts = {name: str for name, dtype in data.schema.items() if str(dtype) in ("Int128", "UInt128")}
    try:
        return pa.table(data.cast(casts) if casts else data)
    except pa.ArrowException as error:
        raise InputError(f"a column has a type that Arrow cannot read ({error}); drop or cast it") from None


def open_arrow_table(table: pa.Table, name: str) -> Table:
    """Return a Table for the Arrow `table`. With pandas metadata, it is read as a DataFrame to restore the index."""
    if table.schema.pandas_metadata:
        return open_pandas_table(table.to_pandas(), name)

    def fetch_columns(span: RowSpan, indices: Sequence[int]) -> list[pa.Array]:
        return [table[index][span.rows] for index in indices]

    return create_typed_table(name, "a table", table.column_names, len(table), fetch_columns)


def open_array_table(columns: Sequence[Any], header: list[str], name: str, description: str) -> Table:
    """Return a Table for `columns`, which are NumPy arrays of equal length."""

    def fetch_columns(span: RowSpan, indices: Sequence[int]) -> list[pa.Array]:
        return [typed_cells.from_numpy(columns[index][span.rows]) for index in indices]

    has_times = list(map(_has_time_objects, columns))
    return create_typed_table(name, description, header, len(columns[0]), fetch_columns, has_times=has_times)


def _has_time_objects(column: Any) -> bool:
    return column.dtype.kind in "OM" and any(map(typed_cells.is_time, column[:SAMPLE_ROWS]))


def open_pandas_table(data: Any, name: str) -> Table:
    """Return a Table for the DataFrame or Series `data`.

    The levels of a named index or a MultiIndex become key columns. Any other non-default index becomes an unnamed
    first column, as in the output of `to_csv`.
    """
    import pandas as pd

    is_series = data.ndim == 1
    frame = data.to_frame(typed_cells.format_cell(data.name) or "value") if is_series else data
    is_index_key = frame.index.nlevels > 1 or frame.index.name is not None
    index_levels = []
    if is_index_key or not frame.index.equals(pd.RangeIndex(len(frame))):
        index_levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
    columns = [*index_levels, *(frame.iloc[:, index] for index in range(frame.shape[1]))]

    def fetch_columns(span: RowSpan, indices: Sequence[int]) -> list[pa.Array]:
        return [_convert_pandas_array(columns[index].array[span.rows]) for index in indices]

    level_labels = [format_labels(frame.columns.get_level_values(level)) for level in range(frame.columns.nlevels)]
    header = [typed_cells.format_cell(level.name) for level in index_levels]
    header += [" ".join(labels) for labels in zip(*level_labels, strict=True)]
    table = create_typed_table(
        name,
        "a Series" if is_series else "a DataFrame",
        header,
        len(frame),
        fetch_columns,
        key_count=len(index_levels) if is_index_key else 0,
        has_times=[_has_time_objects(column.array) for column in columns],
    )
    return table if is_series else with_levels(table, list(frame.columns.names), level_labels, len(index_levels))


def format_labels(labels: Any) -> list[str]:
    """Return the text of each label of the pandas Index `labels`."""
    cells = list(labels.to_numpy() if labels.dtype == np.float32 else labels)  # Iterating would widen a float32.
    texts = list(map(typed_cells.format_cell, cells))
    return typed_cells.strip_midnight(texts) if any(map(typed_cells.is_time, cells)) else texts


def with_levels(table: Table, level_names: list[Any], level_labels: list[list[str]], index_column_count: int) -> Table:
    """Return `table` with a mode for each level of its column labels, unless there is a single unnamed level.

    `level_labels` has each level's labels for the columns after the first `index_column_count`.
    """
    if level_names == [None]:
        return table
    levels = {
        typed_cells.format_cell(level_name) or f"column {number}": [""] * index_column_count + labels
        for number, (level_name, labels) in enumerate(zip(level_names, level_labels, strict=True), 1)
    }
    return replace(table, levels=levels)


def _convert_pandas_array(cells: Any) -> pa.Array:
    """Return the pandas ExtensionArray `cells` as an Arrow array. Mixed objects and complex numbers become text."""
    import pandas as pd

    if isinstance(cells.dtype, pd.CategoricalDtype):
        codes = pa.array(cells.codes, pa.int32(), mask=cells.codes < 0)
        return _normalize_type(_convert_pandas_array(cells.categories.array)).take(codes)
    if isinstance(cells.dtype, pd.SparseDtype):
        return _convert_pandas_array(pd.Series(cells.to_dense()).array)
    if cells.dtype.kind == "c" or (cells.dtype.kind == "O" and pd.api.types.infer_dtype(cells) != "string"):
        return typed_cells.from_objects(cells)
    return pa.array(cells.to_numpy() if isinstance(cells, pd.arrays.NumpyExtensionArray) else cells, from_pandas=True)
