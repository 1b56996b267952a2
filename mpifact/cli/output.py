"""Write the rows that the processes compute, batch by batch, to a file or to stdout."""

import contextlib
import itertools
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mpifact.cli import console
from mpifact.common import Array, expand_path
from mpifact.errors import escape_control_characters, require
from mpifact.models.csv_output import escape_labels, format_csv_lines, write_in_order
from mpifact.parallel.communicator import Communicator
from mpifact.runtime.inputs import InputPaths
from mpifact.runtime.output_directory import stage_output_file
from mpifact.storage import arrow

OUTPUT_OPTIONS_HELP = """\
  -o FILE --output=FILE  Write to this file instead of standard output. A .csv file has a header, and its formulas
                       are escaped for spreadsheets; a .parquet file preserves ids exactly.
  --force              Overwrite that file if it exists."""
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".json", ".npy", ".npz", ".h5", ".mat", ".feather", ".gz", ".zip")
Batch = tuple[list[pa.Array], Array]  # One id column per mode, and the numeric values of the rows.
Batches = Iterable[Batch | None]  # This process's batch in each round, or None if it has no rows in that round.


@dataclass(frozen=True)
class OutputTarget:
    """The destination of a command's output rows: the file at `path`, or stdout if `path` is None."""

    path: str | None
    force: bool
    protected_files: InputPaths

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any], protected_files: InputPaths) -> OutputTarget:
        """Return the target that `output` and `force` specify, and remove both from `keywords`."""
        return cls(keywords.pop("output", None), keywords.pop("force", False), protected_files)

    def write_batches(self, batches: Batches, header: list[str], id_column_count: int, comm: Communicator) -> None:
        """Write `batches` collectively. The first `id_column_count` columns of `header` hold ids."""
        if not self.path:
            print_batches(batches, comm)
            return
        with stage_output_file(expand_path(self.path), self.force, self.protected_files, comm) as staging_path:
            suffix = staging_path.suffix.lower()
            require(suffix not in _UNSUPPORTED_SUFFIXES, f"--output does not support {suffix}; use .csv or .parquet")
            if suffix in (".parquet", ".pq"):
                _write_parquet(staging_path, batches, header, id_column_count, comm)
                return
            if suffix == ".csv":
                batches = map(_escape_ids, itertools.chain([_create_header_batch(header, comm)], batches))
            write_in_order(staging_path, (batch and format_csv_lines(*batch) for batch in batches), comm)


def _create_header_batch(header: list[str], comm: Communicator) -> Batch | None:
    """Return `header` as a one-row batch on process 0, and None on the other processes."""
    if not comm.is_root:
        return None
    return [arrow.from_strings([name]) for name in header], np.empty((1, 0))


def _escape_ids(batch: Batch | None) -> Batch | None:
    if batch is None:
        return None
    id_columns, values = batch
    return list(map(escape_labels, id_columns)), values


def print_batches(batches: Batches, comm: Communicator) -> None:
    """Write `batches` to stdout as CSV lines. Control characters in ids are escaped only if stdout is a terminal."""
    should_escape = comm.is_root and console.is_terminal(sys.stdout)
    for batch in batches:
        chunks = [chunk.data for chunk in comm.allgather(batch and format_csv_lines(*batch)) if chunk is not None]
        with comm.propagate_errors():
            if comm.is_root:
                for chunk in chunks:
                    data = escape_control_characters(str(chunk, "utf-8")).encode() if should_escape else chunk
                    sys.stdout.buffer.write(data)


def _write_parquet(path: Path, batches: Batches, header: list[str], id_column_count: int, comm: Communicator) -> None:
    from pyarrow import parquet

    schema = pa.schema(
        [(name, arrow.TEXT if index < id_column_count else pa.float64()) for index, name in enumerate(header)]
    )
    with contextlib.ExitStack() as stack:
        with comm.propagate_errors():
            writer: Any = stack.enter_context(parquet.ParquetWriter(path, schema)) if comm.is_root else None
        for batch in batches:
            gathered_batches = comm.allgather(batch)
            with comm.propagate_errors():
                if comm.is_root:
                    for id_columns, values in filter(None, gathered_batches):
                        writer.write_table(_to_arrow_table(id_columns, values, schema))
        comm.run_on_root(stack.close)


def _to_arrow_table(id_columns: list[pa.Array], values: Array, schema: pa.Schema) -> pa.Table:
    columns = [column.cast(arrow.TEXT) for column in id_columns]
    columns += map(arrow.from_numpy, np.atleast_2d(np.ascontiguousarray(values.T, float)))
    return pa.table(columns, schema=schema)
