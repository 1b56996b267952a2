"""Convert typed cells to ids and values. Text matches pandas' CSV output, except that integral floats are integers."""

import datetime
import sys
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array
from mpifact.errors import require
from mpifact.io.batches import replace_labels
from mpifact.storage import arrow
from mpifact.storage.aliases import MIDNIGHT_SUFFIX


def is_null(cell: Any) -> bool:
    """Return whether `cell` is None, NaN, NaT, masked or pandas.NA."""
    pandas = sys.modules.get("pandas")  # The pandas null sentinels cannot occur unless pandas has been imported.
    if cell is None or cell is np.ma.masked or (pandas and (cell is pandas.NA or cell is pandas.NaT)):
        return True
    return isinstance(cell, float | np.floating | Decimal | np.datetime64 | np.timedelta64) and cell != cell


def format_cell(cell: Any) -> str:
    """Return the text of `cell`, or "" if it is null. A date includes a time of day, which `strip_midnight` removes.

    >>> [format_cell(cell) for cell in (1e10, np.float32(0.1), True, None, datetime.date(2024, 3, 1))]
    ['10000000000', '0.1', 'True', '', '2024-03-01 00:00:00']
    """
    if isinstance(cell, str):
        return cell
    if is_null(cell):
        return ""
    if isinstance(cell, float | np.floating) and cell.is_integer():
        return str(int(Decimal(str(cell))))
    if isinstance(cell, np.datetime64):
        return str(cell.astype("datetime64[us]").item())
    if isinstance(cell, datetime.timedelta | np.timedelta64):
        import pandas as pd

        return str(pd.Timedelta(cell))
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return f"{cell}{MIDNIGHT_SUFFIX}" if type(cell) is datetime.date else str(cell)


def is_time(cell: Any) -> bool:
    return isinstance(cell, datetime.date | np.datetime64) and not is_null(cell)


def from_objects(cells: Any) -> pa.DictionaryArray:
    """Return the text of the Python objects `cells`, dictionary-encoded."""
    return arrow.from_strings(map(format_cell, cells)).dictionary_encode()


def from_numpy(column: Array) -> pa.Array:
    """Return `column` as an Arrow array. Real numbers and booleans stay typed, and other dtypes become text."""
    if column.dtype.kind not in "biuf":
        return from_objects(column)
    data = np.ma.getdata(column)
    dtype = _get_arrow_compatible_dtype(data.dtype)
    if hasattr(column, "mask"):
        return pa.array(data.astype(dtype), mask=np.ma.getmaskarray(column))
    if dtype.kind == "b":
        return pa.array(data.astype(dtype))
    return arrow.from_numpy(data.astype(dtype, copy=False))


def _get_arrow_compatible_dtype(dtype: np.dtype) -> np.dtype:
    """Return `dtype` in native byte order, with float16 widened to float32 and long double narrowed to float64."""
    if dtype == np.float16:
        return np.dtype(np.float32)
    if dtype.itemsize > 8:
        return np.dtype(np.float64)
    return dtype.newbyteorder("=")


def format_nested(column: pa.Array) -> pa.Array:
    """Return `column` as text if it holds lists or structs, and unchanged otherwise."""
    return from_objects(column.to_pylist()) if pa.types.is_nested(column.type) else column


def to_ids(column: pa.Array) -> pa.DictionaryArray:
    """Return `column` dictionary-encoded, as int64 or as text. A null becomes the empty string."""
    require(
        not pa.types.is_nested(column.type),
        f"a column of type {column.type} cannot be a mode; select other columns with --modes",
    )
    if pa.types.is_dictionary(column.type):
        encoded = arrow.dictionary_encode(column.indices)
        labels = column.dictionary
        if labels.type == pa.string_view():
            labels = labels.cast(arrow.TEXT)
        distinct_cells = labels.take(encoded.dictionary)
    else:
        encoded = arrow.dictionary_encode(column)
        distinct_cells = encoded.dictionary
    return replace_labels(encoded, _cast_to_id_type(distinct_cells))


def _cast_to_id_type(cells: pa.Array) -> pa.Array:
    """Return `cells` as int64 if they are all exactly representable integers, and as text otherwise."""
    data_type = cells.type
    if pa.types.is_integer(data_type) and data_type != pa.uint64() and not cells.null_count:
        return cells.cast(pa.int64())
    if pa.types.is_floating(data_type):
        numbers = arrow.to_numpy(cells.fill_null(arrow.to_number_scalar(np.nan, data_type)))
        max_exact_integer = 2**24 if data_type.bit_width < 64 else 2**53
        if (np.abs(numbers) < max_exact_integer).all() and not (numbers % 1).any():
            return arrow.from_numpy(numbers.astype(np.int64))
        return arrow.from_strings(map(format_cell, numbers))
    if pa.types.is_timestamp(data_type) and data_type.tz is None:
        return pc.replace_substring_regex(cells.cast(arrow.TEXT), r"\.0+$", "").fill_null(arrow.to_text_scalar(""))
    if pa.types.is_integer(data_type) or data_type in (pa.string(), pa.large_string(), pa.string_view()):
        return cells.cast(arrow.TEXT).fill_null(arrow.to_text_scalar(""))
    return arrow.from_strings(map(format_cell, cells.to_pylist()))


def to_values(column: pa.Array) -> pa.Array:
    """Return `column` unchanged if its type is numeric or boolean, and as dictionary-encoded text otherwise."""
    data_type = column.type
    if (
        pa.types.is_integer(data_type)
        or pa.types.is_boolean(data_type)
        or pa.types.is_decimal(data_type)
        or data_type in (pa.float32(), pa.float64())
    ):
        return column
    ids = to_ids(format_nested(column))
    return replace_labels(ids, ids.dictionary.cast(arrow.TEXT))


def strip_midnight(labels: list[str]) -> list[str]:
    """Return `labels` without their time of day if it is midnight in all nonempty labels, and else unchanged."""
    are_all_dates = all(label.endswith(MIDNIGHT_SUFFIX) for label in labels if label)
    return [label.removesuffix(MIDNIGHT_SUFFIX) for label in labels] if are_all_dates else labels
