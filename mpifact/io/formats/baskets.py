"""Read basket data, in which each row is a list of items. Rows are numbered from 0."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mpifact.errors import InputError, raise_if_ambiguous, require
from mpifact.io import batches
from mpifact.io.formats.blocks import NOT_UTF8_MESSAGE, Block, TextFile, require_closed_quotes
from mpifact.io.formats.dialect import (
    CANDIDATE_SCORE_RATIO,
    SEPARATOR_NAMES,
    SPACED_COMMENT_PATTERN,
    WHITESPACE,
    Dialect,
)
from mpifact.io.formats.text import BYTES_PER_ENTRY
from mpifact.io.inference.column_sample import SAMPLE_ROWS
from mpifact.io.options import Origin, ReadOptions, ReferenceSchema
from mpifact.io.parsing import typed_cells
from mpifact.io.source import Batch, RowSpan, SkipReason, Source, create_row_splitter
from mpifact.storage import arrow, ids

_ESTIMATED_BASKET_SIZE = 16  # The estimated items per basket, which converts a batch size in entries to a basket count.
_BYTES_PER_ITEM = BYTES_PER_ENTRY // 4  # The estimated size in bytes of a basket item, which is shorter than an entry.


def open_text_baskets(name: str, text: TextFile, read_options: ReadOptions) -> Source:
    """Return the source for `text`, which has one basket on each line."""
    sample_lines = _read_sample_lines(text)
    lines = list(sample_lines.values())
    dialect = Dialect.from_separator(read_options.separator or _detect_item_separator(lines), lines)
    start_line = min(sample_lines) + 1 if read_options.header and sample_lines else 0

    def iter_spans(entry_count: int) -> Iterator[Block]:
        return text.iter_blocks(entry_count * _BYTES_PER_ITEM, start_line, dialect.quote_separator)

    def read_batch(block: Block) -> Batch:
        require_closed_quotes(block.data, dialect.quote_separator)
        try:
            block_lines = block.data.decode("utf-8-sig").removesuffix("\n").split("\n") if block.data else []
        except UnicodeError:
            raise InputError(NOT_UTF8_MESSAGE) from None
        data_lines = [line for line in block_lines if not SPACED_COMMENT_PATTERN.match(line)]
        rows = [row.cells for row in dialect.split_lines(data_lines) if any(row.cells)]
        comment_count = len(block_lines) - len(data_lines)
        empty_count = len(data_lines) - len(rows)
        return _create_batch(rows, Counter({SkipReason.COMMENT: comment_count, SkipReason.EMPTY: empty_count}))

    return _create_source(name, f"{dialect}; baskets", iter_spans, read_batch)


def _read_sample_lines(text: TextFile) -> dict[int, str]:
    """Return the first lines of `text` that are neither empty nor comments, keyed by line index."""
    lines, _ = text.read_head()
    return {index: line for index, line in enumerate(lines) if line.strip() and not SPACED_COMMENT_PATTERN.match(line)}


def _detect_item_separator(lines: list[str]) -> str:
    """Return the first separator that occurs in nearly as many of `lines` as any other, or WHITESPACE."""
    separators = [separator for separator in SEPARATOR_NAMES if separator != WHITESPACE]
    line_counts = {separator: sum(separator in line for line in lines) for separator in separators}
    threshold = CANDIDATE_SCORE_RATIO * max(line_counts.values())
    return next((separator for separator in separators if line_counts[separator] > threshold), WHITESPACE)


def is_basket_text(text: TextFile, reference: ReferenceSchema) -> bool:
    """Return whether `text` holds baskets, like the input of `reference`, rather than (row number, item) pairs."""
    lines = list(_read_sample_lines(text).values())[:SAMPLE_ROWS]
    rows = [row.cells for row in Dialect.from_lines(lines).split_lines(lines)] if lines else []
    has_header = bool(rows) and set(reference.names) <= set(map(str.casefold, rows[0]))
    is_long_form = all(len(row) == len(rows[0]) <= 3 and row[0].isdecimal() for row in rows)
    raise_if_ambiguous(
        is_long_form and not has_header and reference.ids[1].type == pa.int64(),
        "the lines could be baskets, as in the training data, or cells; pass --baskets or --long",
    )
    return not (has_header or is_long_form)


def open_object_baskets(name: str, data: Any) -> Source:
    """Return the source for `data`, which is a list of lists of items or a DataFrame with a basket in each row."""
    require(not isinstance(data, dict), "baskets cannot be a dict, since they have no labels; pass (key, item) tuples")
    is_data_frame = getattr(data, "ndim", 1) == 2 and hasattr(data, "to_numpy")
    rows = data.to_numpy(object) if is_data_frame else list(data)

    def iter_spans(entry_count: int) -> Iterator[RowSpan]:
        return create_row_splitter(len(rows))(max(1, entry_count // _ESTIMATED_BASKET_SIZE))

    def read_batch(span: RowSpan) -> Batch:
        return _create_batch([list(_flatten_items(row)) for row in rows[span.rows]], Counter())

    return _create_source(name, "baskets", iter_spans, read_batch)


def _flatten_items(basket: Any) -> Iterable[str]:
    """Return the text of each item in the arbitrarily nested `basket`."""
    if isinstance(basket, str | bytes) or not isinstance(basket, Iterable):
        return [typed_cells.format_cell(basket)]
    return itertools.chain.from_iterable(map(_flatten_items, basket))


def _create_source(name: str, description: str, iter_spans: Any, read_batch: Any) -> Source:
    origin = Origin(f"{description}, counted from 0", "baskets")
    return Source(name, ["row", "item"], False, origin, iter_spans, read_batch, has_numbered_rows=True)


def _create_batch(rows: Sequence[list[str]], skipped: Counter[SkipReason]) -> Batch:
    """Return a batch with one entry (row index, item) for each nonblank item in `rows`."""
    baskets = [list(filter(str.strip, row)) for row in rows]
    items = batches.clean_ids(arrow.from_strings(itertools.chain.from_iterable(baskets)).dictionary_encode())
    row_indices = np.repeat(np.arange(len(rows)), list(map(len, baskets)) or 0)
    row_ids = batches.create_id_column(ids.create_range(0, len(rows)), row_indices)
    return Batch([row_ids, items], None, skipped, len(rows))
