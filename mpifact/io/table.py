"""The format-independent representation of a table, before roles are assigned to its columns."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from mpifact.io.formats.blocks import TextFile
from mpifact.io.inference import name_matching
from mpifact.io.inference.column_sample import Column
from mpifact.io.inference.layout import Layout
from mpifact.io.source import DeclaredMetadata, SkipReason, Span


@dataclass(frozen=True)
class ColumnRequest:
    """The indices of the columns to read. A reader may parse values itself only if `decimal_mark` is unambiguous."""

    id_columns: Sequence[int]
    value_columns: Sequence[int] = ()
    decimal_mark: str | None = None
    is_for_display: bool = False  # Whether `id_columns` are only displayed, and so may hold lists or structs.


@dataclass(frozen=True)
class ParsedRows:
    """The requested columns of one span. Ids are dictionary-encoded, as are values that are still text."""

    ids: list[pa.DictionaryArray]
    values: list[pa.Array]
    skipped: Counter[SkipReason] = field(default_factory=Counter)


@dataclass(frozen=True)
class Table:
    """A sample of a table's first rows in `columns`, and the functions that read all of its rows.

    `iter_spans(row_count)` yields spans of about `row_count` rows, and `read_span(span, request)` parses one of them.
    """

    name: str
    description: str
    columns: list[Column]
    has_header: bool
    is_fully_sampled: bool  # Whether `columns` contains every row.
    iter_spans: Callable[[int], Iterable[Span]]
    read_span: Callable[[Any, ColumnRequest], ParsedRows]
    separator: str | None = None  # The field separator, or None unless the table is delimited text.
    declared: DeclaredMetadata | None = None
    levels: dict[str, list[str]] = field(
        default_factory=dict
    )  # For each level of a pivoted header, a label per column.
    text: tuple[TextFile, Layout] | None = None
    # The keys and values of parent directories named key=value.
    partition_labels: dict[str, str] = field(default_factory=dict)

    @cached_property
    def header(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def sample_row_count(self) -> int:
        return len(self.columns[0].cells)

    def get_column_name(self, index: int) -> str:
        """Return the name of the column at `index`, or its 1-based number if it is unnamed."""
        return self.columns[index].name or str(index + 1)

    def find_column(self, name: str, option: str) -> int:
        """Return the index of the column `name`. Raises InputError, citing `option`, if there is none."""
        return name_matching.resolve_column(self.header, name, option)

    @cached_property
    def has_row_names(self) -> bool:
        """Whether the first column is the unnamed index column that pandas and R write."""
        return self.has_header and self.columns[0].name in ("", "Unnamed: 0") and bool(self.columns[0].counts)

    @cached_property
    def usable_columns(self) -> list[int]:
        """The column indices, excluding unnamed empty columns and the periods that terminate RDF triples.

        Columns of free-text notes are excluded too, provided that two modes remain.
        """
        nonempty = [index for index, column in enumerate(self.columns) if column.name or set(column.cells) - {"", "."}]
        without_notes = [index for index in nonempty if not self.columns[index].is_notes_column]
        if len(without_notes) == 2:
            second_column = self.columns[without_notes[1]]
            has_two_modes = second_column.is_text or second_column.has_id_name
        else:
            has_two_modes = len(without_notes) > 2
        return without_notes if has_two_modes else nonempty

    @cached_property
    def long_form_columns(self) -> list[int]:
        """The indices of the candidate mode and value columns if the table is in long form."""
        first_column = self.columns[0]
        has_row_numbers = (
            self.has_row_names and not first_column.is_key and (first_column.is_integer or first_column.is_unique)
        )
        if has_row_numbers and len(self.usable_columns) > 2:
            return self.usable_columns[1:]
        return self.usable_columns

    def is_timestamp(self, index: int) -> bool:
        """Return whether the column at `index` holds Unix times, given its name or, without a header, its index."""
        column = self.columns[index]
        if column.is_key or self.declared:
            return False
        if name_matching.normalize_name(column.name) == "timestamp":
            return column.is_numeric
        if self.has_header:
            return bool(re.search(r"time|date|^ts$|_at$", column.name, re.IGNORECASE)) and column.is_unix_time
        return index >= max(3, len(self.columns) - 1) and column.is_unix_time

    def is_unique_key(self, columns: Sequence[int]) -> bool:
        """Return whether the nonempty sample rows are distinct in the columns with the indices `columns`."""
        rows = [row for row in zip(*(self.columns[index].cells for index in columns), strict=True) if any(row)]
        return len(set(rows)) == len(rows)
