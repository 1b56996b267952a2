"""Split a text file into blocks of complete rows, which processes read independently."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from mpifact.errors import InputError, require
from mpifact.storage import limits

File = Path | zipfile.Path

NOT_UTF8_MESSAGE = "the file is not valid UTF-8; pass its encoding, such as --encoding=cp1252"
# The exceptions that the decompressors and zipfile raise for corrupt data. zipfile raises NotImplementedError for an
# unknown version or compression method.
_CORRUPTION_ERRORS = (
    EOFError,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
    zstd.ZstdError,
    NotImplementedError,
)
# The decompressors, keyed by a regular expression for the format's magic number.
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda raw: io.BufferedReader(pa.CompressedInputStream(raw, "zstd")),
}
_HEAD_CHARACTERS = 2**18  # The size in characters of the text sample for layout inference.
_MIN_HEAD_LINES = 20  # The minimum line count of the layout sample, which takes precedence over _HEAD_CHARACTERS.
_LINE_COUNT_CHUNK_BYTES = 2**24
_QUOTE_SEARCH_CHARACTERS = 2**12  # The read size that extends a streamed block until its last quoted cell is closed.


def _find_decompressor(stream: IO[bytes]) -> Callable[..., Any] | None:
    """Return the function that opens the compressed `stream`, or None if it is uncompressed. Rewinds `stream`."""
    magic_number = stream.read(10)
    stream.seek(0)
    return next((opener for signature, opener in _DECOMPRESSORS.items() if re.match(signature, magic_number)), None)


@contextmanager
def _wrap_read_errors() -> Iterator[None]:
    """Convert the exceptions of an unreadable or corrupt file to InputError."""
    try:
        yield
    except _CORRUPTION_ERRORS as error:
        raise _create_corruption_error(error) from None
    except OSError as error:
        raise (InputError(error.strerror) if error.strerror else _create_corruption_error(error)) from None


def _create_corruption_error(error: Exception) -> InputError:
    return InputError(f"the file is truncated or corrupt; download or create it again ({error})")


def open_archive(file: Path | IO[bytes]) -> zipfile.ZipFile:
    """Return the zip archive `file`. Raises InputError if its central directory is corrupt."""
    with _wrap_read_errors():
        try:
            return zipfile.ZipFile(file)
        except ValueError as error:
            raise _create_corruption_error(error) from None


def _open_binary(file: File | bytes) -> IO[bytes]:
    """Return a stream of the bytes of `file`. Raises InputError for an encrypted or corrupt zip member."""
    if isinstance(file, bytes):
        return io.BytesIO(file)
    if isinstance(file, Path):
        return file.open("rb")
    require(
        not file.root.getinfo(file.at).flag_bits & 1,
        "the zip member is encrypted, which mpifact does not support; extract the archive",
    )
    try:
        return file.open("rb")
    except (ValueError, OverflowError) as error:  # The member's local header has an invalid name or offset.
        raise _create_corruption_error(error) from None


@contextmanager
def open_decompressed(file: File | bytes) -> Iterator[IO[bytes]]:
    """Yield a binary stream of the decompressed contents of `file`. Read errors are raised as InputError."""
    with _wrap_read_errors(), _open_binary(file) as stream:
        decompress = _find_decompressor(stream)
        yield decompress(stream) if decompress else stream


def is_seekable(file: File | bytes) -> bool:
    """Return whether `file` is an uncompressed file on disk, and so supports random access."""
    if not isinstance(file, Path):
        return False
    with file.open("rb") as stream:
        return _find_decompressor(stream) is None


def is_in_quotes(text: bytes, end: int, separator: bytes | None) -> bool:
    """Return whether the offset `end` of `text` is inside a quoted cell. A `separator` of None disables quoting.

    An even-length run of quotes preserves the quoting state. After an odd-length run that does not start a cell, the
    state is unquoted, for both a closing and a literal quote. The backward scan therefore stops at the last such run.

    >>> [is_in_quotes(text, len(text), b",") for text in (b'a,"b', b'a,"b,"', b'5" disk', b'"a""b')]
    [True, False, False, True]
    """
    if not separator:
        return False
    is_open = False
    while (last_quote := text.rfind(b'"', 0, end)) >= 0:
        end = last_quote
        while text[end - 1 : end] == b'"':
            end -= 1
        is_odd_run = (last_quote - end) % 2 == 0
        if is_odd_run:
            if text[end - 1 : end] not in (b"", b"\n", separator):
                break
            is_open = not is_open
    return is_open


def require_closed_quotes(text: bytes, separator: bytes | None) -> None:
    """Raise InputError if `text` ends inside a quoted cell."""
    require(
        not is_in_quotes(text, len(text), separator),
        "a quoted cell has no closing quote; add one, or remove the opening quote",
    )


def _find_row_start(text: bytes, offset: int, separator: bytes | None) -> int:
    """Return the offset of the first row of `text` that starts at or after `offset`, or `len(text)`."""
    start = text.find(b"\n", offset - 1) + 1 or len(text)
    while start < len(text) and is_in_quotes(text, start, separator):
        start = text.find(b"\n", max(text.find(b'"', start), start)) + 1 or len(text)
    return start


@dataclass(frozen=True)
class Block:
    """A lazily loaded span of complete rows, encoded in UTF-8."""

    load: Callable[[], bytes]
    count_preceding_lines: Callable[[], int]
    separator: bytes | None  # The field separator, or None if quoting is disabled.

    @cached_property
    def data(self) -> bytes:
        return self.load()

    def bisect(self) -> list[Block]:
        """Return two blocks split at a row boundary near the middle, or an empty list if there is only one row."""
        data = self.data
        split_offset = _find_row_start(data, len(data) // 2 + 1, self.separator)
        if split_offset >= len(data):
            split_offset = _find_row_start(data, 1, self.separator)
        if split_offset >= len(data):
            return []
        line_count = data.count(b"\n", 0, split_offset)
        return [
            Block(partial(bytes, data[:split_offset]), self.count_preceding_lines, self.separator),
            Block(
                partial(bytes, data[split_offset:]), lambda: self.count_preceding_lines() + line_count, self.separator
            ),
        ]

    def format_location(self) -> str:
        return f"line {self.count_preceding_lines() + 1}"


@dataclass(frozen=True)
class TextFile:
    """A possibly compressed text file, or its contents in memory."""

    file: File | bytes
    encoding: str

    def read_head(self) -> tuple[list[str], bool]:
        """Return the first lines of the file, and whether those lines are the entire file."""
        with self._open_text() as stream:
            head = stream.read(_HEAD_CHARACTERS) + _read_line(stream)
            head += "".join(_read_line(stream) for _ in range(_MIN_HEAD_LINES - head.count("\n")))
            is_complete = not stream.read(1)
        null_offset = head.find("\0")
        if null_offset >= 0:
            line_number = head.count("\n", 0, null_offset) + 1
            raise InputError(
                f"line {line_number} has a null character, so the file is not UTF-8 text; "
                "save it as CSV, or pass its --encoding"
            )
        return head.removeprefix("\ufeff").split("\n"), is_complete

    def iter_blocks(self, block_bytes: int, start_line: int, separator: bytes | None) -> Iterator[Block]:
        """Iterate over blocks of about `block_bytes` from the 0-based `start_line`. `separator` enables quoting."""
        if self._has_random_access():
            return self._iter_byte_ranges(block_bytes, start_line, separator)
        return self._iter_streamed_blocks(block_bytes, start_line, separator)

    @contextmanager
    def _open_text(self) -> Iterator[IO[str]]:
        try:
            with open_decompressed(self.file) as stream:
                yield io.TextIOWrapper(stream, self.encoding)
        except UnicodeError:
            raise InputError(
                f"the file is not valid {self.encoding}; save it as UTF-8, or pass its encoding, "
                "such as --encoding=cp1252 or --encoding=utf-16"
            ) from None

    def _has_random_access(self) -> bool:
        """Return whether a process can seek to any offset and find the next line: in UTF-8, with no bare CR."""
        with open_decompressed(self.file) as stream:
            head = stream.read(_HEAD_CHARACTERS).removesuffix(b"\r")
        is_utf8 = codecs.lookup(self.encoding).name == "utf-8"
        return is_seekable(self.file) and is_utf8 and head.count(b"\r") == head.count(b"\r\n")

    def _iter_byte_ranges(self, block_bytes: int, start_line: int, separator: bytes | None) -> Iterator[Block]:
        """Iterate over blocks that each seek to their own byte range when they are loaded."""
        with open_decompressed(self.file) as stream:
            data_offset = sum(len(stream.readline()) for _ in range(start_line))
            file_size = stream.seek(0, io.SEEK_END)

        def find_row_start(stream: IO[bytes], offset: int) -> int:
            if not data_offset < offset < file_size:
                return min(offset, file_size)
            line_start = stream.seek(offset - 1) + len(_read_line(stream))
            if not separator:
                return line_start
            # No row exceeds MAX_LINE_BYTES, so a window of that size determines the quoting state.
            window_start = stream.seek(max(data_offset, line_start - limits.MAX_LINE_BYTES))
            window = stream.read(line_start - window_start)
            if not is_in_quotes(window, len(window), separator):
                return line_start
            return window_start + _find_row_start(window + stream.read(limits.MAX_LINE_BYTES), len(window), separator)

        def load_block(offset: int) -> bytes:
            with open_decompressed(self.file) as stream:
                stop = find_row_start(stream, offset + block_bytes)
                start = find_row_start(stream, offset)
                stream.seek(start)
                return stream.read(max(stop - start, 0))

        def count_preceding_lines(offset: int) -> int:
            with open_decompressed(self.file) as stream:
                remaining_bytes = find_row_start(stream, offset)
                stream.seek(0)
                line_count = 0
                while chunk := stream.read(min(remaining_bytes, _LINE_COUNT_CHUNK_BYTES)):
                    remaining_bytes -= len(chunk)
                    line_count += chunk.count(b"\n")
                return line_count

        return (
            Block(partial(load_block, offset), partial(count_preceding_lines, offset), separator)
            for offset in range(data_offset, file_size, block_bytes)
        )

    def _iter_streamed_blocks(self, block_bytes: int, start_line: int, separator: bytes | None) -> Iterator[Block]:
        """Yield blocks by decoding the file sequentially."""
        with self._open_text() as stream:
            line_count = sum(1 for _ in itertools.islice(stream, start_line))
            while data := (stream.read(block_bytes) + _read_line(stream)).encode():
                max_length = len(data) + limits.MAX_LINE_BYTES
                while len(data) < max_length and is_in_quotes(data, len(data), separator):
                    continuation = stream.read(_QUOTE_SEARCH_CHARACTERS) + _read_line(stream)
                    if not continuation:
                        break
                    data += continuation.encode()
                yield Block(partial(bytes, data), partial(int, line_count), separator)
                line_count += data.count(b"\n")


def _read_line(stream: IO[Any]) -> Any:
    """Return the rest of the current line of `stream`. Raises InputError if it exceeds MAX_LINE_BYTES."""
    line = stream.readline(limits.MAX_LINE_BYTES + 1)
    require(len(line) <= limits.MAX_LINE_BYTES, f"a line exceeds the limit of {limits.MAX_LINE_BYTES:,} bytes")
    return line
