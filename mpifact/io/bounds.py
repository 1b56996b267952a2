"""Validate integer ids against the shape that a file or --shape declares."""

import pyarrow as pa

from mpifact.errors import InputError, require
from mpifact.io.batches import find_first_match
from mpifact.io.options import ReadOptions
from mpifact.io.source import Batch, Source
from mpifact.parallel.communicator import Communicator
from mpifact.parallel.memory import get_memory_per_process
from mpifact.storage import arrow

_BYTES_PER_ROW = 64  # The memory in bytes per row of a mode while a store is written.
_INTEGER_PATTERN = r"^-?[0-9]+$"
# Matches an integer with no leading zeros and at most 18 digits.
_CANONICAL_INT64_PATTERN = r"^(0|-?[1-9][0-9]{0,17})$"


def check_row_memory(row_count: int, comm: Communicator) -> None:
    """Raise InputError if a process cannot hold the ids of a declared shape with `row_count` rows over all modes."""
    require(
        _BYTES_PER_ROW * row_count < get_memory_per_process(comm),
        f"its declared shape has {row_count:,} rows, whose ids exceed the memory of one process",
    )


def get_declared_shape(source: Source, read_options: ReadOptions) -> tuple[int, ...] | None:
    """Return --shape, or else the shape that `source` declares, or else None."""
    return read_options.shape or (source.declared.shape if source.declared else None)


def check_id_bounds(batch: Batch, source: Source, read_options: ReadOptions) -> None:
    """Raise InputError if an id in `batch` is not an integer where one is required, or is outside the declared shape.

    Whether a coordinate file is 0-based is known only at its end, so both 0 and the mode's length are accepted here.
    """
    shape = get_declared_shape(source, read_options)
    if not shape and not source.declared:
        return
    pattern = _CANONICAL_INT64_PATTERN if shape else _INTEGER_PATTERN
    min_id = 0 if source.declared else source.first_id
    for mode, column in enumerate(batch.ids):
        distinct_ids = column.dictionary
        if distinct_ids.type != pa.int64():
            invalid_id = find_first_match(distinct_ids, pattern, invert=True)
            if invalid_id is not None:
                requirer = "--shape" if read_options.shape else "this format"
                raise InputError(f"the id {invalid_id!r} of mode {mode + 1} is not an integer, as {requirer} requires")
        if shape:
            numbers = arrow.to_numpy(distinct_ids.cast(pa.int64()))
            out_of_range = numbers[(numbers < min_id) | (numbers >= source.first_id + shape[mode])]
            if len(out_of_range):
                raise InputError(format_bounds_error(out_of_range[0], mode, source.first_id, shape[mode], read_options))


def format_bounds_error(invalid_id: int, mode: int, first_id: int, length: int, read_options: ReadOptions) -> str:
    """Return the error message for `invalid_id` in `mode`, whose `length` valid ids start at `first_id`."""
    limit = "--shape" if read_options.shape else "the declared shape"
    last_id = first_id + length - 1
    return f"the id {invalid_id} of mode {mode + 1} is beyond {limit}, which allows {first_id} to {last_id}"
