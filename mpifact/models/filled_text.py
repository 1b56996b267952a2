"""CSV and TSV output of a filled table, which preserves the input's cell text, separator and decimal mark."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array
from mpifact.io.inference.column_sample import Column
from mpifact.io.table import Table
from mpifact.models.csv_output import guard_formulas, join_lines
from mpifact.models.filling import FilledBlock, TableFiller
from mpifact.storage import arrow

SEPARATORS = {".csv": ",", ".tsv": "\t"}


def write_tables(filler: TableFiller, paths: Sequence[Path]) -> None:
    """Write the filled table to `paths[0]`, and the standard deviations to `paths[1]` if that path is present."""
    table = filler.reader.table
    separators = [_choose_separator(path, table) for path in paths]
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(path.open("wb")) for path in paths]
        for file, separator in zip(files, separators, strict=True):
            file.write("\ufeff".encode())  # The byte order mark makes a spreadsheet detect UTF-8.
            for row in _list_header_rows(table):
                cells = guard_formulas(arrow.from_strings(row))
                file.write(join_lines([cells[index : index + 1] for index in range(len(cells))], separator).data)
        for block in filler.fill_blocks(with_deviations=len(paths) > 1):
            if len(block.values):
                tables = _format_block(filler, block, len(paths))
                for file, separator, columns in zip(files, separators, tables, strict=True):
                    file.write(join_lines(columns, separator).data)


def _choose_separator(path: Path, table: Table) -> str:
    """Return the separator for the suffix of `path`. For CSV, a semicolon separator of `table` is preserved, since
    many locales require it."""
    separator = SEPARATORS[path.suffix.lower()]
    return ";" if (separator, table.separator) == (",", ";") else separator


def _list_header_rows(table: Table) -> list[list[str]]:
    """Return the cells of the preamble rows above `table`, and of its header row."""
    rows = []
    if table.text:
        text, layout = table.text
        rows = [row.cells for row in layout.dialect.split_lines(text.read_head()[0][: layout.table_start_line])]
    if table.has_header:
        rows.append(table.header)
    return rows


def _format_block(filler: TableFiller, block: FilledBlock, table_count: int) -> list[list[pa.Array]]:
    """Return the columns of the filled table and, if `table_count` is 2, the columns of the deviation table."""
    table = filler.reader.table
    decimal_mark = filler.reader.decimal_mark
    cells = block.read_text(range(len(table.columns)))
    value_indices = {column_index: index for index, column_index in enumerate(filler.schema.value_columns)}
    filled = []
    deviation_columns = []
    for column_index, column in enumerate(cells):
        index = value_indices.get(column_index)
        if index is None:
            filled.append(guard_formulas(column))
            deviation_columns.append(filled[-1])
            continue
        is_filled = block.is_filled[:, index]
        estimates = _format_estimates(block.values[is_filled, index], table.columns[column_index], decimal_mark)
        filled.append(pc.replace_with_mask(column, arrow.from_mask(is_filled), estimates))
        if table_count > 1:
            deviation_columns.append(_format_numbers(block.deviations[:, index], decimal_mark))
    return [filled, deviation_columns][:table_count]


def _format_estimates(estimates: Array, sample: Column, decimal_mark: str) -> pa.Array:
    """Return `estimates` as text, rounded to Boolean literals, such as yes and no, if `sample` has such literals."""
    if literals := sample.boolean_literals:
        indices = arrow.from_numpy((estimates >= 0.5).astype(np.int8))
        return arrow.from_strings([literals[0], literals[1]]).take(indices)
    return _format_numbers(estimates, decimal_mark)


def _format_numbers(numbers: Array, decimal_mark: str) -> pa.Array:
    texts = pc.replace_substring(arrow.from_numpy(numbers).cast(arrow.TEXT), "nan", "")
    return texts if decimal_mark == "." else pc.replace_substring(texts, ".", decimal_mark)
