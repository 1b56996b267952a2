"""Conversion of a filled table to a DataFrame."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array
from mpifact.io.inference.column_sample import Column
from mpifact.io.parsing.numbers import is_missing, parse_number
from mpifact.models.filling import FilledBlock, TableFiller
from mpifact.storage import arrow, ids

_MAX_INTEGER_LENGTH = 18  # The maximum length, in characters, at which every integer fits in int64.


def fill_copy(filler: TableFiller, table: Any, with_deviations: bool) -> list[Any]:
    """Return a list with a copy of `table`, a DataFrame or Series, in which only the missing cells are changed.

    With `with_deviations`, the list has a second copy that holds the standard deviations.
    """
    frame = table.to_frame() if table.ndim == 1 else table
    values, is_filled, deviations = _concatenate_blocks(list(filler.fill_blocks(with_deviations)))
    samples = filler.reader.table.columns
    index_level_count = len(samples) - frame.shape[1]  # The reader counts the index's levels as columns.
    filled = {}
    deviation_columns = {}
    for index, column_index in enumerate(filler.schema.value_columns):
        position = column_index - index_level_count
        if is_filled[:, index].any():
            filled[position] = _fill_column(
                frame.iloc[:, position], samples[column_index], values[:, index], is_filled[:, index]
            )
        deviation_columns[position] = deviations[:, index]
    copies = [_replace_columns(frame, filled)]
    if with_deviations:
        copies.append(_replace_columns(frame, deviation_columns))
    return [copy.iloc[:, 0].rename(table.name) if table.ndim == 1 else copy for copy in copies]


def _concatenate_blocks(blocks: Sequence[FilledBlock]) -> list[Array]:
    return [
        np.concatenate([getattr(block, name) for block in blocks]) for name in ("values", "is_filled", "deviations")
    ]


def _fill_column(column: Any, sample: Column, values: Array, is_filled: Array) -> Any:
    """Return the Series `column` with `values` where `is_filled`, in its dtype if that can represent `values`."""
    import pandas as pd

    estimates = values[is_filled]
    if pd.api.types.is_bool_dtype(column) or pd.api.types.infer_dtype(column) == "boolean":
        cells = column.array.copy()
        estimates = estimates >= 0.5
    elif literals := sample.boolean_literals:
        cells = column.array.copy()
        estimates = np.where(estimates >= 0.5, literals[1], literals[0])
    elif pd.api.types.is_numeric_dtype(column) and not isinstance(column.dtype, pd.SparseDtype):
        dtype = column.dtype
        if dtype.kind != "f":
            dtype = float if isinstance(dtype, np.dtype) else "Float64"  # A nullable dtype stays nullable.
        cells = column.astype(dtype).array.copy()
        estimates = estimates.astype(f"f{cells.dtype.itemsize}")
    else:
        cells = column.to_numpy(object, copy=True)
    cells[is_filled] = estimates
    filled = pd.Series(cells)
    return filled.astype(object) if column.dtype == object else filled.infer_objects()


def _replace_columns(frame: Any, columns: dict[int, Any]) -> Any:
    """Return a copy of `frame` with `columns`, keyed by column index, replaced. Runs in O(column count) time."""
    import pandas as pd

    unlabelled = frame.reset_index(drop=True)
    series = [
        pd.Series(columns[position]) if position in columns else unlabelled.iloc[:, position]
        for position in range(frame.shape[1])
    ]
    copy = pd.concat(series, axis=1).set_axis(frame.index).set_axis(frame.columns, axis=1)
    copy.attrs = frame.attrs
    return copy


def create_frames(filler: TableFiller, with_deviations: bool) -> list[Any]:
    """Return a list with the filled table, indexed by the labels that identify its rows.

    With `with_deviations`, the list also has the standard deviations in the same layout.
    """
    table = filler.reader.table
    schema = filler.schema
    value_indices = {column_index: index for index, column_index in enumerate(schema.value_columns)}
    text_columns = [column_index for column_index in range(len(table.columns)) if column_index not in value_indices]
    blocks = []
    texts = []
    for block in filler.fill_blocks(with_deviations):
        blocks.append(block)
        texts.append(block.read_text(text_columns))
    values, _, deviations = _concatenate_blocks(blocks)
    label_indices = {*(mode.column for mode in schema.modes), *schema.attribute_columns}
    label_indices |= {index for index in text_columns if table.columns[index].has_identifiers}
    other_columns = {
        column_index: _parse_cells(pa.concat_arrays(chunks), column_index in label_indices, filler.reader.decimal_mark)
        for column_index, chunks in zip(text_columns, zip(*texts, strict=True), strict=True)
    }
    filled = {
        column_index: _format_booleans(values[:, index], table.columns[column_index])
        for column_index, index in value_indices.items()
    }
    frames = [_assemble_frame(filler, other_columns | filled)]
    if with_deviations:
        deviation_columns = {column_index: deviations[:, index] for column_index, index in value_indices.items()}
        frames.append(_assemble_frame(filler, other_columns | deviation_columns))
    return frames


def _format_booleans(values: Array, sample: Column) -> Array:
    """Return `values` rounded to Boolean literals, such as yes and no, if `sample` contains such literals."""
    literals = sample.boolean_literals
    if not literals:
        return values
    words = {flag: {"True": True, "False": False}.get(word, word) for flag, word in literals.items()}
    cells = np.where(values >= 0.5, np.array(words[1], object), np.array(words[0], object))
    return np.where(np.isnan(values), np.nan, cells)


def _parse_cells(cells: pa.Array, is_label: bool, decimal_mark: str) -> Array:
    """Return `cells` as numbers if all are numeric, and otherwise as text. A missing cell is NaN.

    With `is_label`, only canonical integers become numbers, so 007 stays text.
    """
    encoded = pc.utf8_trim_whitespace(cells).dictionary_encode()
    distinct_cells = encoded.dictionary.to_pylist()
    are_all_integers = not pc.match_substring_regex(encoded.dictionary, ids.INTEGER_PATTERN).false_count
    if are_all_integers and max(map(len, distinct_cells)) <= _MAX_INTEGER_LENGTH:
        parsed = np.array(distinct_cells, np.int64)
    else:
        numbers = [np.nan if is_missing(cell) else parse_number(cell, decimal_mark) for cell in distinct_cells]
        is_numeric = not is_label and None not in numbers
        parsed = (
            np.array(numbers, float) if is_numeric else np.array([cell or np.nan for cell in distinct_cells], object)
        )
    return parsed[arrow.to_numpy(encoded.indices)]


def _find_index_columns(filler: TableFiller) -> list[int]:
    """Return the indices of the columns that identify the table's rows."""
    table = filler.reader.table
    key_columns = [column_index for column_index, column in enumerate(table.columns) if column.is_key]
    if key_columns:
        return key_columns
    if filler.schema.is_wide and filler.schema.modes:
        return [mode.column for mode in filler.schema.modes]
    return [0] if table.has_row_names else []


def _assemble_frame(filler: TableFiller, columns: dict[int, Array]) -> Any:
    """Return a DataFrame of `columns`, keyed by column index, with the input table's index and header."""
    import pandas as pd

    table = filler.reader.table
    schema = filler.schema
    index_columns = _find_index_columns(filler)
    frame = pd.DataFrame({column_index: columns[column_index] for column_index in sorted(columns)}).infer_objects()
    if index_columns:
        frame = frame.set_index(index_columns).rename_axis(
            [table.header[column_index] or None for column_index in index_columns]
        )
    levels = schema.levels or {"": [table.get_column_name(column_index) for column_index in range(len(table.columns))]}
    header_levels = [
        _parse_cells(arrow.from_strings(level[column_index] for column_index in frame.columns), True, ".")
        for level in levels.values()
    ]
    names = [name or None for name in levels]
    if len(header_levels) > 1:
        return frame.set_axis(pd.MultiIndex.from_arrays(header_levels, names=names), axis=1)
    return frame.set_axis(pd.Index(header_levels[0], name=names[0]), axis=1)
