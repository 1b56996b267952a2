"""The interface of all input formats: a source is split into spans, and each span is read as a batch of entries."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Protocol

import pyarrow as pa

from mpifact.common import Array, format_count
from mpifact.errors import AmbiguousInputError, InputError
from mpifact.io.options import Origin
from mpifact.storage.store import Store


class SkipReason(Enum):
    """The reason that an input row or cell is not an entry. Each value is the noun and suffix of its log message."""

    NO_ID = "row", " with a missing id"
    NO_VALUE = "row", " with a missing value"
    TOTAL = "row", " of totals"
    LIKE_COMMENT = "line", " that could be a row, but starts with a comment prefix"
    ZERO = "row", " with a value of 0"
    NEGATIVE = "row", " with a negative count"
    COMMENT = "comment", ""
    HEADER = "repeated header", ""
    EMPTY = "empty line", ""
    UNKNOWN = "missing cell", ""

    def format_count(self, count: int) -> str:
        noun, suffix = self.value
        return format_count(count, noun) + suffix


@dataclass(frozen=True)
class Batch:
    """Parsed entries: each mode's ids, dictionary-encoded as text or int64, and optionally their values.

    Every id in a dictionary becomes a row of its mode, even if no entry refers to it.
    """

    ids: list[pa.DictionaryArray]
    values: Array | None
    skipped: Counter[SkipReason] = field(default_factory=Counter)
    # The number of input rows without a label, which the first mode numbers from 0 in this batch.
    unlabelled_row_count: int = 0

    def __len__(self) -> int:
        return len(self.ids[0])


class Span(Protocol):
    """A contiguous range of an input, which one process reads."""

    def bisect(self) -> Sequence[Span]:
        """Return the two halves of the span, or an empty sequence if it has a single row."""

    def format_location(self) -> str:
        """Return the start of the span for an error message, such as "line 8"."""


@dataclass(frozen=True)
class RowSpan:
    start: int
    stop: int
    noun: str = "row"  # The term for a row in error messages.

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)

    def bisect(self) -> list[RowSpan]:
        middle = (self.start + self.stop) // 2
        return [replace(self, stop=middle), replace(self, start=middle)] if middle > self.start else []

    def format_location(self) -> str:
        return f"{self.noun} {self.start + 1}"


def create_row_splitter(row_count: int, noun: str = "row") -> Callable[[int], Iterator[RowSpan]]:
    """Return a function that splits `row_count` rows into spans of at most `batch_size` rows."""

    def iterate_spans(batch_size: int) -> Iterator[RowSpan]:
        for start in range(0, row_count, batch_size):
            yield RowSpan(start, min(start + batch_size, row_count), noun)

    return iterate_spans


@dataclass(frozen=True)
class DeclaredMetadata:
    """The metadata that a coordinate file declares. Its ids are 1-based, or 0-based if the id 0 occurs."""

    shape: tuple[int, ...] | None = None
    entry_count: int | None = None
    is_sptensor: bool = False
    has_values: bool = True  # Whether the last column holds values, which it may for a Boolean tensor too.


@dataclass(frozen=True)
class Source:
    """An opened input. `spans(batch_size)` splits it into spans of about `batch_size` entries for `read`."""

    name: str
    names: list[str]  # The mode names.
    has_values: bool
    origin: Origin
    spans: Callable[[int], Iterable[Span]]
    read: Callable[[Any], Batch]
    first_id: int = 0
    ids: list[pa.Array] = field(default_factory=list)  # For each mode, ids that get a row even without an entry.
    declared: DeclaredMetadata | None = None
    has_numbered_rows: bool = False
    has_default_modes: bool = False  # Whether the columns are modes by default, since no option selects any.
    # Whether the input is a long table whose modes are named by neither options nor an index.
    may_have_attributes: bool = False
    is_root_only: bool = False  # Whether only process 0 can read the input.
    store: Store | None = None  # The opened store, if the input is a tensor store.
    reader: Any = None  # The `TableReader`, if the input is a table.
    part: Any = None  # The `Table` that this source reads, which is one part of the table of `reader`.
    wide_reader: Any = None  # The `WideReader`, if the table is wide.

    @property
    def is_table(self) -> bool:
        return self.origin.form in ("long", "wide") and self.origin.width is not None and not self.store

    @property
    def variable_modes(self) -> range:
        """The modes whose ids `--missing=COLUMN:VALUE` can name: all modes if long, the last mode if wide."""
        order = len(self.names)
        return range(order - 1 if self.origin.form == "wide" else 0, order) if self.is_table else range(0)


class LocatedInputError(InputError):
    """An InputError whose message already starts with the name of the input."""


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Prefix the message of an InputError in the block with `name`, unless it already names an input."""
    try:
        yield
    except InputError as error:
        if isinstance(error, LocatedInputError) or str(error).startswith(name):
            raise
        raise LocatedInputError(f"{name}: {error}") from None


def read_or_locate_error[T](name: str, read: Callable[[Any], T], span: Span) -> T:
    """Return `read(span)`, or raise its InputError prefixed with `name` and the location of the first invalid row.

    The parsers report no line numbers, so the row is found by bisecting `span`.
    """
    with prefix_errors(name):
        try:
            return read(span)
        except InputError as error:
            if isinstance(error, AmbiguousInputError | LocatedInputError) or str(error).startswith(name):
                raise
            cause = error
        while halves := span.bisect():
            failure = _find_first_failure(read, halves)
            if failure is None:
                raise cause
            span, cause = failure
        raise LocatedInputError(f"{name}, {span.format_location()}: {cause}")


def _find_first_failure(read: Callable[[Any], object], spans: Sequence[Span]) -> tuple[Span, InputError] | None:
    """Return the first of `spans` for which `read` raises InputError, with that error, or None if all succeed."""
    for span in spans:
        try:
            read(span)
        except InputError as error:
            return span, error
    return None
