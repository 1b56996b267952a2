"""Read in-memory data: tables, dense arrays, coordinate lists and sparse tensors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from mpifact.common import Array, log
from mpifact.errors import InputError, raise_if_ambiguous, require
from mpifact.io import batches, bounds
from mpifact.io.formats import baskets, coordinates, frames
from mpifact.io.formats.array_files import select_array
from mpifact.io.inference import name_matching
from mpifact.io.inference.column_sample import SAMPLE_ROWS, are_booleans
from mpifact.io.options import InputSpec, Origin, ReadOptions, ReferenceSchema
from mpifact.io.parsing import typed_cells
from mpifact.io.parsing.numbers import validate_values
from mpifact.io.parsing.time_binning import TimeBinner
from mpifact.io.source import Batch, RowSpan, SkipReason, Source, create_row_splitter
from mpifact.io.table import Table
from mpifact.io.table_reader import create_table_sources
from mpifact.parallel.communicator import Communicator
from mpifact.storage import arrow, ids, limits

_MAX_COORDINATE_LIST_COLUMNS = 9  # The maximum column count of a matrix that may be a coordinate list.
_MAX_SAMPLED_MATRIX_ROWS = 2**16


def open_object(data: Any, name: str, read_options: ReadOptions, input_spec: InputSpec, first_id: int = 0) -> Source:
    """Return the source for the Python object `data`. The indices of an unlabelled array start at `first_id`."""
    require(
        read_options.sheet is None,
        f"--sheet applies only to an Excel workbook, got {read_options.sheet!r} for a {type(data).__name__}",
    )
    is_list_of_non_tuples = isinstance(data, list) and bool(data) and not isinstance(data[0], tuple)
    if read_options.baskets or (is_list_of_non_tuples and input_spec.defaults_to_baskets(read_options)):
        return baskets.open_object_baskets(name, data)
    if hasattr(data, "data_vars"):  # An xarray Dataset.
        data = select_array(data.data_vars, read_options)
    if hasattr(data, "dims") and hasattr(data, "coords"):
        return _open_data_array(data, name, read_options, input_spec)
    if hasattr(data, "fill_value") and hasattr(data, "asformat"):  # A pydata/sparse array.
        coo_array = data.asformat("coo")
        attributes = {key: getattr(coo_array, key) for key in ("coords", "data", "shape", "fill_value")}
        data = coordinates.convert_pydata(attributes)
    elif hasattr(data, "tocoo"):  # A SciPy sparse array. This precedes the table check, since a dok_array is a dict.
        data = coordinates.convert_scipy(data, name, read_options.duplicates == "keep", first_id)
    if isinstance(data, coordinates.Coordinates):
        is_pattern = input_spec.kind == "either" and data.values.dtype == bool and data.values.all()
        values = None if is_pattern else data.values
        return _open_coordinates(data.columns, values, name, read_options, input_spec, data.shape, data.first_id)
    if table := _convert_to_table(data, name):
        return create_table_sources([table], read_options, input_spec)[0]
    if hasattr(data, "subs") and hasattr(data, "vals"):  # A pyttb sptensor.
        return _open_coordinates(list(data.subs.T), np.ravel(data.vals), name, read_options, input_spec, data.shape)
    if isinstance(data, tuple) and len(data) == 2 and _is_two_dimensional(data[0]):
        columns = _split_columns(data[0])
        values = None if data[1] is None else _convert_to_array(data[1])
        return _open_coordinates(columns, values, name, read_options, input_spec)
    if input_spec.kind == "cells" and not read_options.wide:
        return _open_coordinates(_split_columns(data), None, name, read_options, input_spec)
    return _open_array(data, name, read_options, input_spec, first_id)


def _convert_to_table(data: Any, name: str) -> Table | None:
    """Return `data` as a Table if it is a data frame, records, a dict of columns or a structured array, or None."""
    first_item = None
    if isinstance(data, dict):
        first_item = next(iter(data.values()), None)
    elif isinstance(data, list):
        first_item = next(iter(data), None)
    if isinstance(first_item, dict) or hasattr(first_item, "_fields") or hasattr(first_item, "iloc"):
        import pandas as pd

        data = pd.DataFrame(data)
    if hasattr(data, "nlevels") and hasattr(data, "to_frame"):  # A pandas Index.
        data = data.to_frame(index=False)
    if hasattr(data, "iloc"):
        return frames.open_pandas_table(data, name)
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):  # A Polars or Arrow table.
        return frames.open_arrow_table(frames.convert_to_arrow(data), name)
    fields = list(data) if isinstance(data, dict) else getattr(getattr(data, "dtype", None), "names", None)
    if not fields:
        return None
    columns = [np.atleast_1d(_convert_to_array(data[field], keep_objects=True)) for field in fields]
    shapes = sorted({column.shape for column in columns})
    require(
        len(shapes) == 1 and columns[0].ndim == 1,
        f"the columns must be one-dimensional and of equal length, got the shapes {shapes}",
    )
    return frames.open_array_table(columns, list(map(str, fields)), name, "a table")


def _open_array(data: Any, name: str, read_options: ReadOptions, input_spec: InputSpec, first_id: int) -> Source:
    """Return the source for `data`. By default an array or nested lists are dense, and a list of tuples is long."""
    is_tuple_list = isinstance(data, list) and bool(data) and isinstance(data[0], tuple)
    is_long = read_options.long or (is_tuple_list and not read_options.wide)
    is_form_specified = read_options.long or read_options.wide or input_spec.reference
    if not is_form_specified and _is_list_of_integer_rows(data):
        if is_long:
            log.warning(f"reading {name} as a list of cells, since its rows are tuples; --wide reads it as a matrix")
        else:
            log.warning(f"reading {name} as a matrix, since its rows are not tuples; --long reads each as a cell")
    if is_long:
        return _open_long_rows(data, name, read_options, input_spec)
    array = _convert_to_numeric_array(data)
    raise_if_ambiguous(
        not read_options.wide and _is_likely_coordinate_list(array, input_spec),
        "the array may be a dense matrix, or rows of ids with an optional value; "
        "pass --long if each row is a cell, or --wide if it is a matrix",
    )
    labels = [ids.create_range(first_id, length) for length in array.shape]
    return _open_dense(array, labels, name, read_options, input_spec, first_id)


def _is_list_of_integer_rows(data: Any) -> bool:
    """Return whether `data` is a list of rows of several integers, which is valid in both long and dense form."""
    if not isinstance(data, list) or not _is_two_dimensional(data):
        return False
    return all(isinstance(cell, int | np.integer) for row in data[:SAMPLE_ROWS] for cell in row) and len(data[0]) > 1


def _open_long_rows(data: Any, name: str, read_options: ReadOptions, input_spec: InputSpec) -> Source:
    """Return the source for `data`, each row of which holds the ids of a cell and possibly its value."""
    columns = _split_columns(data)
    last_column_sample = [cell for cell in map(typed_cells.format_cell, columns[-1][:SAMPLE_ROWS]) if cell]
    is_first_row_integer = all(
        isinstance(column[0], int | np.integer) and not isinstance(column[0], bool) for column in columns
    )
    if read_options.long or read_options.value or input_spec.reference:
        may_have_value = True
    elif input_spec.kind == "ones":
        may_have_value = are_booleans(last_column_sample) and not is_first_row_integer
    elif input_spec.kind == "either":
        may_have_value = any(isinstance(cell, float | np.floating) and cell % 1 > 0 for cell in columns[-1])
    else:
        may_have_value = True
    if not may_have_value:
        return _open_coordinates(columns, None, name, read_options, input_spec)
    table = frames.open_array_table(columns, [""] * len(columns), name, "a list of cells")
    return create_table_sources([table], replace(read_options, long=True), input_spec)[0]


def _is_likely_coordinate_list(array: Array, input_spec: InputSpec) -> bool:
    """Return whether `array` is a tall matrix with no missing value, whose leading columns are repeating integers."""
    if array.ndim != 2 or array.dtype == bool:
        return False
    row_count, column_count = array.shape
    if row_count < max(10, 3 * column_count) or column_count > _MAX_COORDINATE_LIST_COLUMNS:
        return False
    if input_spec.reference:
        shape = tuple(map(len, input_spec.reference.ids))
        has_column_per_mode = column_count - len(shape) in (0, 1) and array.shape[1:] != shape[1:]
        return has_column_per_mode and bool((array[:, : len(shape)] % 1 == 0).all())
    sample = np.ma.filled(array[:: row_count // _MAX_SAMPLED_MATRIX_ROWS + 1].astype(float), np.nan)
    sample_ids = sample if input_spec.kind == "ones" else sample[:, :-1]
    if sample_ids.shape[1] < 2 or np.isnan(sample).any():
        return False
    if (sample_ids % 1).any() or sample_ids.min() < 0 or sample_ids.max() <= 1:
        return False
    min_distinct_count = min(len(np.unique(column)) for column in sample_ids.T)
    return min_distinct_count < 0.9 * len(sample_ids) or row_count > 1000


def _open_coordinates(
    columns: Sequence[Any],
    values: Any,
    name: str,
    read_options: ReadOptions,
    input_spec: InputSpec,
    shape: Sequence[int] = (),
    first_id: int = 0,
) -> Source:
    """Return the source for `columns`, which hold the ids of each mode, and `values`, which may be None."""
    if input_spec.reference:
        columns = _select_mode_columns(columns, input_spec.reference)
    order = len(columns)
    _check_shape(shape or [0] * order)
    cell_count = len(columns[0])
    if values is not None:
        require(
            values.shape == (cell_count,),
            f"the values must have the shape ({cell_count},), one for each cell, got {values.shape}",
        )
        require(values.dtype.kind in "biufO", f"the values must be real numbers, got the dtype {values.dtype}")
    table_columns = list(columns)
    value_option = "none"
    if values is not None and input_spec.kind != "cells":
        table_columns.append(values)
        value_option = str(order + 1)
    table = frames.open_array_table(table_columns, [""] * len(table_columns), name, "coordinates")
    units = [unit for _, unit in read_options.mode_columns] + [None] * order
    modes_option = tuple(f"{number}:{unit}" if unit else str(number) for number, unit in enumerate(units[:order], 1))
    table_options = replace(read_options, modes=modes_option, value=value_option, long=True, wide=False)
    source = create_table_sources([table], table_options, input_spec)[0]
    origin = replace(source.origin, how=f"coordinates, counted from {first_id}" if first_id else "coordinates")
    declared_ids = [ids.create_range(first_id, length) for length in shape]
    return replace(source, origin=origin, first_id=first_id, ids=declared_ids)


def _select_mode_columns(columns: Sequence[Any], reference: ReferenceSchema) -> Sequence[Any]:
    """Return an element of `columns` for each mode of `reference`, dropping the training table's attribute columns."""
    origin = reference.origin
    training_columns = sorted([*(origin.columns or ()), *origin.attribute_columns])
    if origin.form == "long" and origin.attribute_columns and len(columns) == len(training_columns):
        columns = [columns[training_columns.index(index)] for index in origin.columns or ()]
    order = len(reference.names)
    require(len(columns) == order, f"the model has {order} modes, got {len(columns)} ids per cell")
    return columns


def _open_data_array(data: Any, name: str, read_options: ReadOptions, input_spec: InputSpec) -> Source:
    """Return the source for the xarray DataArray `data`. Its dimensions are the modes, and its coordinates the ids."""
    modes = [str(dimension) for dimension in data.dims]
    units = _list_time_units(modes, read_options, input_spec.reference)
    training_format = input_spec.reference.origin.date_format if input_spec.reference else None

    def compute_labels(dimension: Any, unit: str | None) -> pa.Array:
        cells = [cell.strip() for cell in frames.format_labels(data.get_index(dimension))]
        require(all(cells), f"the dimension {dimension} has a missing label")
        labels = arrow.from_strings(cells)
        if not unit:
            return labels
        binner = TimeBinner(unit, cells, read_options.date_format, training_format, lambda: [labels])
        return binner.compute_labels(labels)

    array = _convert_to_numeric_array(data.to_numpy())
    mode_labels = list(map(compute_labels, data.dims, units, strict=False))
    source = _open_dense(array, mode_labels, name, read_options, input_spec)
    origin = replace(source.origin, how=f"a DataArray; modes {', '.join(modes)}", units=units)
    return replace(source, names=modes, origin=origin)


def _list_time_units(
    modes: list[str], read_options: ReadOptions, reference: ReferenceSchema | None
) -> list[str | None]:
    """Return the time unit or None for each of `modes`, from --modes or else from the matching mode of `reference`."""
    if read_options.mode_columns:
        indices = [name_matching.resolve_column(modes, mode, "--modes") for mode, _ in read_options.mode_columns]
        require(
            indices == list(range(len(modes))),
            f"--modes must name all the dimensions in the order {','.join(modes)}, "
            f"got {','.join(modes[index] for index in indices)}",
        )
        return [unit for _, unit in read_options.mode_columns]
    if not reference:
        return [None] * len(modes)
    reference_indices = [name_matching.find_name_index(reference.names, mode) for mode in modes]
    return [None if index is None else reference.origin.get_unit(index) for index in reference_indices]


def _open_dense(
    array: Array, labels: list[pa.Array], name: str, read_options: ReadOptions, input_spec: InputSpec, first_id: int = 0
) -> Source:
    """Return the source for `array`, with the `labels` of each axis as ids. NaN and masked cells are missing."""
    _check_shape(array.shape)
    kind = "ones" if input_spec.kind == "either" and array.dtype == bool else input_spec.kind
    has_values = kind not in ("ones", "cells")
    batches_have_values = has_values or input_spec.keep_unknown or input_spec.keep_counts

    def read_batch(span: RowSpan) -> Batch:
        cells = array.flat[span.rows]
        if hasattr(cells, "mask"):
            cells = np.where(cells.mask, np.nan, cells.data)
        values = validate_values(cells, read_options)
        if read_options.blank_is_zero:
            values = np.nan_to_num(values)
        if input_spec.keep_unknown:
            values = batches.encode_boolean_values(values)
        skipped = Counter[SkipReason]()
        entry_offsets = np.flatnonzero(batches.find_entries(values, kind, skipped))
        indices = np.unravel_index(span.start + entry_offsets, array.shape)
        columns = list(map(_encode_labels, labels, indices, strict=True))
        return Batch(columns, values[entry_offsets] if batches_have_values else None, skipped)

    shape_text = " x ".join(f"{length:,}" for length in array.shape)
    origin = Origin(f"a dense array of {shape_text}, counted from {first_id}", missing=read_options.missing)
    modes = [str(mode + 1) for mode in range(array.ndim)]
    iter_spans = create_row_splitter(array.size, "cell")
    return Source(name, modes, has_values, origin, iter_spans, read_batch, first_id, labels)


def _encode_labels(labels: pa.Array, indices: Array) -> pa.DictionaryArray:
    """Return `labels[indices]`, with a dictionary that is limited to the range of `indices`."""
    start = int(indices.min()) if len(indices) else 0
    stop = int(indices.max()) + 1 if len(indices) else 0
    return batches.create_id_column(labels[start:stop], indices - start)


def _is_two_dimensional(data: Any) -> bool:
    if hasattr(data, "ndim"):
        return data.ndim == 2
    return (
        isinstance(data, list | tuple)
        and bool(data)
        and isinstance(data[0], list | tuple | np.ndarray)
        and np.ndim(np.array(data[0], object)) == 1
    )


def _convert_to_array(data: Any, keep_objects: bool = False) -> Array:
    """Return `data` as an ndarray.

    A list gets the dtype object, since coercion to a common dtype would change its items. The exception is a flat list
    of int and float, unless `keep_objects` is set.
    """
    if isinstance(data, np.ndarray):
        return np.asarray(data) if isinstance(data, np.matrix) else data
    if hasattr(data, "to_numpy"):
        return data.to_numpy()
    if not isinstance(data, list | tuple):
        return np.asarray(data)
    if any(hasattr(row, "mask") and np.ndim(row) for row in data):
        return np.ma.stack(data)
    is_numeric = not keep_objects and all(type(cell) in (int, float) for cell in data)
    return np.array(data, None if is_numeric else object)


def _convert_to_numeric_array(data: Any) -> Array:
    """Return `data` as an array of real numbers, with NaN for nulls. Raises InputError for any other item."""
    array = _convert_to_array(data)
    if array.dtype == object and array.ndim:
        cells = [np.nan if typed_cells.is_null(cell) else cell for cell in array.flat]
        for cell in cells:
            if not isinstance(cell, int | float | np.number | np.bool_) or isinstance(cell, complex):
                raise InputError(
                    f"a matrix must contain only numbers, got {str(cell)[:40]!r}; "
                    "pass --long if each row holds the ids of a cell, or --baskets if it is a list of items"
                )
        array = np.array(cells).reshape(array.shape)
    require(
        array.dtype.kind in "biuf",
        f"the data must be a path, a table or an array of numbers, got the dtype {array.dtype}",
    )
    return array


def _split_columns(rows: Any) -> list[Any]:
    """Return the columns of `rows`, an array or a list with the ids of one cell in each row."""
    if hasattr(rows, "iloc"):
        return [rows.iloc[:, index].to_numpy() for index in range(rows.shape[1])]
    array = _convert_to_array(rows, keep_objects=True)
    require(array.size, "the list of cells is empty")
    require(
        not isinstance(array.flat[0], list | tuple), "the rows differ in length; for lists of items, pass --baskets"
    )
    if array.ndim == 1:
        array = array[None]
    require(array.ndim == 2, f"cells must be two-dimensional, with one row of ids each, got the shape {array.shape}")
    return list(array.T)


def _check_shape(shape: Sequence[int]) -> None:
    """Raise InputError if `shape` exceeds the limits on the order, the number of rows or the memory."""
    require(2 <= len(shape) <= limits.MAX_ORDER, f"a tensor must have 2 to {limits.MAX_ORDER} modes, got {len(shape)}")
    row_count = sum(shape)
    require(
        row_count <= limits.MAX_ROWS, f"the modes have {row_count:,} rows in total; the limit is {limits.MAX_ROWS:,}"
    )
    bounds.check_row_memory(row_count, Communicator.create_serial())
