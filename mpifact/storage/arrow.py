"""Convert arrays to and from Arrow. pyarrow's converters import pandas, which doubles a small job's start-up time."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from mpifact.common import Array

TEXT = pa.large_string()


def from_numpy(array: Array) -> pa.Array:
    """Return the numeric `array` as an Arrow array. A contiguous array is not copied."""
    data = pa.py_buffer(np.ascontiguousarray(array))
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, data])


def from_mask(mask: Array) -> pa.Array:
    return from_numpy(mask.astype(np.uint8)).cast(pa.bool_())


def to_numpy(array: pa.Array) -> Array:
    """Return a read-only NumPy view of `array`, which must have no nulls."""
    if array.type == pa.bool_():
        return to_numpy(array.cast(pa.uint8())).view(bool)
    return np.from_dlpack(array)


def filter_by_mask(array: pa.Array, mask: Array) -> pa.Array:
    return array.take(from_numpy(np.flatnonzero(mask)))


def dictionary_encode(column: pa.Array) -> pa.DictionaryArray:
    """Return `column` dictionary-encoded, with null as a dictionary value.

    Integers in a narrow range are encoded through a lookup table, which is faster than hashing.
    """
    if pa.types.is_signed_integer(column.type) and len(column) and not column.null_count:
        numbers = to_numpy(column).astype(np.int64, copy=False)
        minimum = int(numbers.min())
        maximum = int(numbers.max())
        if maximum - minimum < 2 * len(numbers):
            offsets = numbers - minimum
            is_used = np.zeros(maximum - minimum + 1, bool)
            is_used[offsets] = True
            indices = (is_used.cumsum(dtype=np.int32) - 1).take(offsets)
            dictionary = is_used.nonzero()[0] + minimum
            return pa.DictionaryArray.from_arrays(from_numpy(indices), from_numpy(dictionary), safe=False)
    return column.dictionary_encode(null_encoding="encode")


def from_strings(strings: Iterable[str]) -> pa.Array:
    byte_strings = [string.encode() for string in strings]
    offsets = np.cumsum([0, *map(len, byte_strings)], dtype=np.int64)
    return from_text_buffers(np.frombuffer(b"".join(byte_strings), np.uint8), offsets)


def to_text_scalar(string: str) -> pa.Scalar:
    return from_strings([string])[0]


def to_number_scalar(value: float, data_type: pa.DataType) -> pa.Scalar:
    return from_numpy(np.array([value])).cast(data_type)[0]


def from_text_buffers(data: Array, offsets: Array) -> pa.Array:
    """Return the string array whose element i is the UTF-8 text `data[offsets[i] : offsets[i + 1]]`."""
    return pa.Array.from_buffers(TEXT, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def to_text_buffers(array: pa.Array) -> tuple[Array, Array]:
    """Return the concatenated UTF-8 bytes of the strings in `array`, and their `len(array) + 1` offsets."""
    _, offset_buffer, data_buffer = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[array.offset : array.offset + len(array) + 1]
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    return data, offsets - offsets[0]


def to_bytes(array: pa.Array) -> Array:
    """Return `array` serialized in the Arrow IPC stream format."""
    batch = pa.RecordBatch.from_arrays([array], ["items"])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return np.frombuffer(sink.getvalue(), np.uint8)


def from_bytes(data: Array) -> pa.Array:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch().column(0)
