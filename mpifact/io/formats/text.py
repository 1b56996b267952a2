"""Parse blocks of delimited text with Arrow: CSV, TSV, FROSTT, Tensor Toolbox and knowledge graph triples."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from mpifact.common import format_count
from mpifact.errors import InputError
from mpifact.io.formats.blocks import NOT_UTF8_MESSAGE, Block, TextFile, is_in_quotes, require_closed_quotes
from mpifact.io.formats.dialect import WHITESPACE
from mpifact.io.inference.column_sample import SAMPLE_ROWS
from mpifact.io.inference.layout import Layout
from mpifact.io.options import ReadOptions
from mpifact.io.parsing.numbers import MISSING_TOKENS
from mpifact.io.source import SkipReason
from mpifact.io.table import ColumnRequest, ParsedRows, Table
from mpifact.storage import arrow

BYTES_PER_ENTRY = 16  # The estimated text bytes per entry, which converts a batch size to a block size in bytes.
_SUBSTITUTE_DELIMITER = b"\x1f"  # Replaces a multi-byte separator, since Arrow's delimiter is a single byte.
_UNMATCHED_DECIMAL_MARK = "\x01"  # A placeholder decimal mark with which Arrow accepts only integers.
_CACHE_CHUNK_BYTES = 2**16  # The chunk size for byte scans, which fits in the CPU cache.
_DICTIONARY_TEXT = pa.dictionary(pa.int32(), pa.string())
_UTF8_BOM = b"\xef\xbb\xbf"


class _FieldCountError(InputError):
    """A row's field count differs from the expected field count of the table."""


def open_text_table(
    name: str, text: TextFile, layout: Layout, is_head_complete: bool, read_options: ReadOptions
) -> Table:
    """Return the table in `text`. `is_head_complete` is whether `layout` was inferred from the entire file."""

    def iter_spans(row_count: int) -> Iterator[Block]:
        block_bytes = row_count * max(BYTES_PER_ENTRY, 2 * len(layout.columns))
        return text.iter_blocks(block_bytes, layout.data_start_line, layout.dialect.quote_separator)

    return Table(
        name=name,
        description=str(layout),
        columns=layout.columns,
        has_header=layout.header is not None,
        is_fully_sampled=is_head_complete and len(layout.columns[0].cells) < SAMPLE_ROWS,
        iter_spans=iter_spans,
        read_span=_BlockParser(layout, read_options).parse_block,
        separator=layout.dialect.separator,
        declared=layout.declared,
        text=(text, layout),
    )


class _BlockParser:
    """Parses the blocks of a text file that has a known layout."""

    def __init__(self, layout: Layout, read_options: ReadOptions) -> None:
        self._layout = layout
        self._dialect = layout.dialect
        self._column_count = len(layout.columns)
        self._separator = layout.dialect.separator.encode()
        self._delimiter = self._separator if len(self._separator) == 1 else _SUBSTITUTE_DELIMITER
        self._null_values = [""] if read_options.blank_is_zero else list(MISSING_TOKENS)
        self._is_integer_column = [all(map(str.isdecimal, column.counts)) for column in layout.columns]
        # A block that lacks this column name cannot contain a repeated header, and needs no regular expression.
        searchable_names = [name for name in layout.header or () if name and not re.search('["\n]', name)]
        self._longest_column_name = max(searchable_names, key=len, default="").encode()

    def parse_block(self, block: Block, request: ColumnRequest) -> ParsedRows:
        """Return the columns of `block` that `request` selects, with the counts of the skipped lines."""
        skipped = Counter[SkipReason]()
        data = self._clear_comments_and_headers(block.data.removeprefix(_UTF8_BOM), skipped)
        require_closed_quotes(data, self._dialect.quote_separator)
        if self._separator == WHITESPACE.encode():
            data = _collapse_whitespace(data)
        elif self._delimiter != self._separator:
            data = data.replace(self._separator, self._delimiter)
        try:
            table, comment_count = self._parse_columns(data, self._layout.field_count, request)
        except _FieldCountError:
            stripped_data = self._strip_trailing_separators(data)
            table, comment_count = self._parse_columns(stripped_data, self._column_count, request)
        skipped[SkipReason.COMMENT] += comment_count
        skipped[SkipReason.EMPTY] += _count_empty_lines(data, len(table), skipped.total())
        ids = [table[str(index)].combine_chunks() for index in request.id_columns]
        ids = [column if pa.types.is_dictionary(column.type) else arrow.dictionary_encode(column) for column in ids]
        values = [table[str(index)].combine_chunks() for index in request.value_columns]
        return ParsedRows(ids, values, skipped)

    def _clear_comments_and_headers(self, data: bytes, skipped: Counter[SkipReason]) -> bytes:
        """Return `data` with its comment lines and repeated headers made empty, and count these lines in `skipped`.

        Repeated headers result from concatenating files.
        """
        prefixes = self._list_skippable_prefixes(data)
        if not prefixes:
            return data
        quote_separator = self._dialect.quote_separator if b'"' in data else None

        def replace_line(match: re.Match[bytes]) -> bytes:
            row = self._dialect.split_lines([match[0].decode(errors="replace").strip("\ufeff\r")])[0]
            is_header = self._layout.matches_width(row) and row.cells[: self._column_count] == self._layout.header
            reason = SkipReason.HEADER if is_header else self._layout.classify_comment(row)
            if reason is None or is_in_quotes(data, match.start(), quote_separator):
                return match[0]
            skipped[reason] += 1
            return b""

        return re.sub(rb"(?m)^(?:%s)[^\n]*" % b"|".join(prefixes), replace_line, data)

    def _list_skippable_prefixes(self, data: bytes) -> list[bytes]:
        """Return regular expressions for the start of a comment and of a header, if `data` may contain one."""
        prefixes = []
        if b"#" in data or b"%" in data:
            # If the first column is text, "#tag" is a label. `_handle_invalid_row` skips such a row if its field
            # count is wrong.
            comment_prefix = rb"[#%]" if self._layout.columns[0].is_numeric else rb"[#%]+(?![^\s])"
            prefixes.append(rb"[ \t]*" + comment_prefix)
        if self._layout.header and self._longest_column_name and self._longest_column_name in data:
            first_name = re.escape(self._layout.header[0].encode())
            prefixes.append(rb'(?:\xef\xbb\xbf)?"?' + first_name + rb'"? *' + re.escape(self._separator))
        return prefixes

    def _strip_trailing_separators(self, data: bytes) -> bytes:
        """Return `data` without the empty fields that follow the last column of a row."""
        delimiter = re.escape(self._delimiter)
        cell = rb"[^%s\r\n]*+" % delimiter
        if self._dialect.allows_quotes:
            cell = rb'(?:"[^"]*+")*+' + cell
        columns = rb"(?:%s%s){%d}%s" % (cell, delimiter, self._column_count - 1, cell)
        empty_fields = rb'(?:%s(?:"")? *)+' % delimiter
        return re.sub(rb"(?m)^(%s)%s(?=\r?$)" % (columns, empty_fields), rb"\1", data)

    def _parse_columns(self, data: bytes, field_count: int, request: ColumnRequest) -> tuple[pa.Table, int]:
        """Return the result of `_read_csv`, first trying the faster numeric types wherever they are lossless."""
        text_types = dict.fromkeys([*request.id_columns, *request.value_columns], _DICTIONARY_TEXT)
        float_types = dict.fromkeys(set(request.value_columns) - set(request.id_columns), pa.float64())
        integer_types = {index: pa.int64() for index in request.id_columns if self._is_integer_column[index]}
        read_csv = partial(self._read_csv, data, field_count, request.decimal_mark)
        if integer_types and not _has_noncanonical_integer(data):
            with contextlib.suppress(pa.ArrowInvalid):
                table, comment_count = read_csv(text_types | float_types | integer_types)
                if not any(table[str(index)].null_count for index in integer_types):
                    return table, comment_count
        with contextlib.suppress(pa.ArrowInvalid):
            return read_csv(text_types | float_types)
        try:
            return read_csv(text_types)
        except pa.ArrowInvalid as error:
            raise InputError(NOT_UTF8_MESSAGE if "UTF8" in str(error) else str(error)) from None

    def _read_csv(
        self, data: bytes, field_count: int, decimal_mark: str | None, types: dict[int, pa.DataType]
    ) -> tuple[pa.Table, int]:
        """Return the columns in `types`, and the number of comments such as "#note" identified by their field count.

        Raises _FieldCountError unless each row has `field_count` fields, and any field after the last column is empty.
        """
        invalid_rows: list[Any] = []
        comment_rows: list[Any] = []
        trailing_types = {str(index): _DICTIONARY_TEXT for index in range(self._column_count, field_count)}
        column_types = {str(index): data_type for index, data_type in types.items()} | trailing_types
        csv_read_options = csv.ReadOptions(
            use_threads=False, block_size=len(data) + 2, column_names=list(map(str, range(field_count)))
        )
        parse_options = csv.ParseOptions(
            delimiter=self._delimiter.decode(),
            quote_char='"' if self._dialect.allows_quotes else False,
            invalid_row_handler=partial(self._handle_invalid_row, invalid_rows, comment_rows),
        )
        convert_options = csv.ConvertOptions(
            column_types=column_types,
            include_columns=list(column_types),
            null_values=self._null_values,
            decimal_point=decimal_mark or _UNMATCHED_DECIMAL_MARK,
        )
        try:
            table = csv.read_csv(pa.BufferReader(data or b"\n"), csv_read_options, parse_options, convert_options)
        except pa.ArrowInvalid:
            if not invalid_rows:
                raise
            raise _FieldCountError(self._describe_invalid_row(invalid_rows[0])) from None
        for name in trailing_types:
            if any(cell.strip() for cell in table[name].combine_chunks().dictionary.to_pylist()):
                raise _FieldCountError
        return table, len(comment_rows)

    def _handle_invalid_row(self, invalid_rows: list[Any], comment_rows: list[Any], row: Any) -> str:
        """Return "skip" if Arrow's `row` with a wrong field count is empty or a comment, and "error" otherwise."""
        if not row.text.strip(f' \t"\x1a{self._delimiter.decode()}'):
            return "skip"
        if self._layout.classify_comment(self._dialect.split_lines([self._restore_separators(row.text)])[0]):
            comment_rows.append(row)
            return "skip"
        invalid_rows.append(row)
        return "error"

    def _describe_invalid_row(self, row: Any) -> str:
        line = self._restore_separators(row.text)
        return (
            f"{line[:60]!r} has {format_count(row.actual_columns, 'field')}, but the table has {self._column_count} "
            f"columns, {self._dialect}; correct or remove the row, or pass --baskets if each line is a list of items"
        )

    def _restore_separators(self, line: str) -> str:
        return line.replace(_SUBSTITUTE_DELIMITER.decode(), self._dialect.separator)


def _count_empty_lines(data: bytes, row_count: int, skipped_count: int) -> int:
    """Return the number of lines of `data` that are neither among its `row_count` rows nor already skipped."""
    line_count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    if data and not data.endswith(b"\n"):
        line_count += 1
    empty_count = line_count - row_count - skipped_count
    if empty_count > 0 and b'"' in data:  # A row with a quoted line break spans several lines.
        empty_count = len(re.findall(rb"^[ \t\r]*\n", data, re.MULTILINE)) - skipped_count
    return max(empty_count, 0)


def _has_noncanonical_integer(data: bytes) -> bool:
    """Return whether `data` contains a number such as 007, 0x7 or -0, which would not round-trip through int64."""
    for start in range(0, len(data), _CACHE_CHUNK_BYTES):
        stop = start + _CACHE_CHUNK_BYTES
        padded_chunk = (data[start - 1 : start] or b"\n") + data[start:stop] + (data[stop : stop + 1] or b"\n")
        characters = np.frombuffer(padded_chunk, np.uint8)
        previous = characters[:-2]
        following = characters[2:]
        # Subtraction wraps in uint8, so each comparison tests a range: "0" to "9", and "." to "9".
        precedes_digit_or_x = (following - ord("0") < 10) | (following | 32 == ord("x"))
        starts_number = previous - ord(".") > 11
        follows_minus = (previous == ord("-")) & (following != ord("."))
        if (((precedes_digit_or_x & starts_number) | follows_minus) & (characters[1:-1] == ord("0"))).any():
            return True
    return False


def _collapse_whitespace(data: bytes) -> bytes:
    """Return `data` with each run of spaces and tabs replaced by one space, and with each line stripped."""
    characters = np.frombuffer(data, np.uint8)
    chunk_starts = range(0, len(characters), _CACHE_CHUNK_BYTES)
    whitespace_masks = (characters[start : start + _CACHE_CHUNK_BYTES + 1] <= ord(" ") for start in chunk_starts)
    has_extra_whitespace = (
        data.startswith(b" ") or data.endswith(b" ") or any((mask[1:] & mask[:-1]).any() for mask in whitespace_masks)
    )
    if not has_extra_whitespace and b"\t" not in data:
        return data
    precedes_whitespace = np.pad(characters <= ord(" "), 1, constant_values=True)[2:]
    characters = np.frombuffer(data.replace(b"\t", b" "), np.uint8)
    characters = characters[(characters != ord(" ")) | ~precedes_whitespace]
    is_line_start = np.r_[True, characters[:-1] == ord("\n")][: len(characters)]
    return characters[(characters != ord(" ")) | ~is_line_start].tobytes()
