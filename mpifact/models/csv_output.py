"""CSV files of ids and numbers, formatted and written by all processes."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array, ceil_div
from mpifact.parallel.communicator import Communicator
from mpifact.storage import arrow
from mpifact.storage.ids import Ids
from mpifact.storage.shared_writer import SharedWriter

_NUMBERS_PER_BATCH = 2**17


def format_csv_lines(ids: Sequence[pa.Array], numbers: Array) -> Array:
    """Return the bytes of a CSV line for each row: its `ids`, quoted only where necessary, then its `numbers`."""
    cells = [_quote_cells(column.cast(arrow.TEXT)) for column in ids]
    cells += [arrow.from_numpy(column).cast(arrow.TEXT) for column in np.atleast_2d(numbers.T)]
    return _join_cells(cells, ",")


def join_lines(columns: Sequence[pa.Array], separator: str) -> Array:
    """Return the bytes of a line for each row of the text `columns`, with cells quoted only where necessary."""
    return _join_cells([_quote_cells(column, separator) for column in columns], separator)


def _join_cells(columns: Sequence[pa.Array], separator: str) -> Array:
    # The empty last column ends each row with a separator, which is then overwritten with a newline.
    rows = pc.binary_join_element_wise(*columns, arrow.to_text_scalar(""), arrow.to_text_scalar(separator))
    buffer, offsets = arrow.to_text_buffers(rows)
    buffer = buffer.copy()
    buffer[offsets[1:] - 1] = ord("\n")
    return buffer


def _quote_cells(cells: pa.Array, separator: str = ",") -> pa.Array:
    """Return `cells`, with CSV quoting on each cell that contains `separator`, a quote or a line break."""
    buffer = arrow.to_text_buffers(cells)[0].tobytes()
    special_characters = f'"\n\r{separator}'
    if not any(byte in buffer for byte in special_characters.encode()):
        return cells
    quote = arrow.to_text_scalar('"')
    quoted = pc.binary_join_element_wise(quote, pc.replace_substring(cells, '"', '""'), quote, arrow.to_text_scalar(""))
    return pc.if_else(pc.match_substring_regex(cells, f"[{special_characters}]"), quoted, cells)


def guard_formulas(cells: pa.Array) -> pa.Array:
    """Return `cells` with an apostrophe before each cell that a spreadsheet would evaluate as a formula.

    >>> guard_formulas(arrow.from_strings(["=1+1", "-A1", "-2,5", "-", "007"])).to_pylist()
    ["'=1+1", "'-A1", '-2,5', '-', '007']
    """
    is_formula = pc.match_substring_regex(cells, r"^\s*[=+\-@]")
    if not is_formula.true_count:
        return cells
    is_number = pc.match_substring_regex(cells, r"^\s*([-+][\d.,' ]*([eE][-+]?\d+)?%?|--|(?i:[-+](inf|nan)))\s*$")
    return _prepend_apostrophe(cells, pc.and_not(is_formula, is_number))


def escape_labels(labels: pa.Array) -> pa.Array:
    """Return `labels` as text, with an apostrophe before each label that a spreadsheet would evaluate or reformat."""
    texts = labels.cast(arrow.TEXT)
    is_unsafe = pc.match_substring_regex(texts, r"^([=+\-@\t\r']|0\d+(\.\d*)?$|\d+[eE]\d+$|\d{16,}$)")
    is_negative_integer = pc.match_substring_regex(texts, r"^-[1-9]\d{0,14}$")
    return _prepend_apostrophe(texts, pc.and_not(is_unsafe, is_negative_integer))


def _prepend_apostrophe(cells: pa.Array, mask: pa.Array) -> pa.Array:
    prefixed = pc.binary_join_element_wise(arrow.to_text_scalar("'"), cells, arrow.to_text_scalar(""))
    return pc.if_else(mask, prefixed, cells)


def write_in_order(path: Path, rounds: Iterable[Array | None], comm: Communicator) -> None:
    """Write every process's bytes in `rounds` to `path`, ordered by round and then by process."""

    def create_file() -> None:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"")

    comm.run_on_root(create_file)
    writer = SharedWriter(path, comm)
    file_size = 0
    for data in rounds:
        comm.stop_if_grace_expired()
        offset, round_size = comm.compute_offset_and_total(0 if data is None else len(data))
        with writer.write_collectively():
            if data is not None:
                writer.write(file_size + offset, data)
        file_size += round_size
    writer.flush_remote_writes()


def write_table(path: Path, ids: Ids, numbers: Array, comm: Communicator) -> None:
    """Write a CSV line for each of `ids` with its row of `numbers`. Formatting is parallelized over `comm`."""
    batch_size = ceil_div(_NUMBERS_PER_BATCH, max(1, int(np.prod(numbers.shape[1:]))))

    def format_batch(start: int) -> Array:
        return format_csv_lines([ids[start : start + batch_size]], numbers[start : start + batch_size])

    tasks = (partial(format_batch, start) for start in range(0, len(ids), batch_size))
    write_in_order(path, comm.run_round_robin(tasks), comm)
