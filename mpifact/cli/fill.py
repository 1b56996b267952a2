"""The `mpifact fill` command."""

import contextlib
from pathlib import Path
from typing import Any

from mpifact.api.filling import open_new_records
from mpifact.api.results import open_result
from mpifact.cli import console, options
from mpifact.common import expand_path, format_count, log
from mpifact.errors import require
from mpifact.io.options import ReadOptions
from mpifact.models.csv_output import guard_formulas
from mpifact.models.dense import fill_pivot_table
from mpifact.models.filled_text import SEPARATORS, write_tables
from mpifact.models.filling import TableFiller
from mpifact.models.fitted_model import FittedModel
from mpifact.parallel.communicator import Communicator
from mpifact.runtime.output_directory import stage_output_file
from mpifact.storage import arrow

USAGE = f"""Write a table with its missing cells filled, and all other content unchanged.

The default is the training table. Each record of a new table is filled from its observed values.

Usage:
  mpifact fill <result> [<table>...] -o FILE [options]

Filling:
  -o FILE --output=FILE  The table to write, a file ending in .csv or .tsv.
  --std=FILE           Also write the error bars, in the same layout: each filled cell's standard deviation, and 0
                       in the cells that had a value.
  --pivot              Write every cell of the training tensor, with a column for each id of its last mode. This is
                       the default for an array, and for a long table that lists no missing value.
  --force              Overwrite the files if they exist.
{options.READ_OPTIONS_HELP}"""


def run_command(arguments: list[str]) -> None:
    keywords = options.parse_arguments(USAGE, arguments)
    paths = _get_output_paths(keywords)
    read_options = ReadOptions.from_keywords(keywords)
    if "table" in keywords:
        require("pivot" not in keywords, "--pivot cannot be combined with a table of new records")
    else:
        require(read_options == ReadOptions(), "the reading options require a <table> argument with new records")
    Communicator.from_mpi(None).run_on_root(lambda: _write_filled_tables(paths, read_options, **keywords))
    console.print_result(f"wrote {' and '.join(map(str, paths))}")


def _get_output_paths(keywords: dict[str, Any]) -> list[Path]:
    """Return the validated path of --output, followed by the path of --std if that option is set."""
    paths = {name: expand_path(keywords[name]) for name in ("output", "std") if name in keywords}
    for name, path in paths.items():
        require(path.suffix.lower() in SEPARATORS, f"--{name} must end in .csv or .tsv, got {path}")
    if "std" in paths:
        is_distinct = paths["std"].resolve() != paths["output"].resolve()
        require(is_distinct, f"--output and --std name the same file, {paths['output']}")
    return list(paths.values())


def _write_filled_tables(
    paths: list[Path],
    read_options: ReadOptions,
    result: str,
    table: list[str] | None = None,
    pivot: bool = False,
    force: bool = False,
    **_: Any,
) -> None:
    """Write the filled table to `paths[0]`, and its standard deviations to `paths[1]` if `paths` has two elements."""
    model = open_result(result)
    comm = Communicator.create_serial()
    with contextlib.ExitStack() as stack:
        staging_paths = [
            stack.enter_context(stage_output_file(path, force, model.get_protected_files(table), comm))
            for path in paths
        ]
        filler: TableFiller | None = None
        if table:
            filler = TableFiller(*open_new_records(model, table, read_options))
        elif not pivot:
            filler = TableFiller.open_training_table(model)
        if filler is None:
            _write_pivot_tables(model, staging_paths)
            return
        write_tables(filler, staging_paths)
        hint = "" if table or filler.schema.is_wide else "; --pivot also writes the cells that the table does not list"
        log.info(f"filled {format_count(filler.filled_count, 'cell')}{hint}")


def _write_pivot_tables(model: FittedModel, paths: list[Path]) -> None:
    for path, is_std in zip(paths, (False, True), strict=False):
        pivot_table = fill_pivot_table(model, is_std)
        table = pivot_table.reset_index(allow_duplicates=True)
        for column_index in range(pivot_table.index.nlevels):
            table.isetitem(column_index, _escape_formulas(table.iloc[:, column_index]))
        separator = SEPARATORS[path.suffix.lower()]
        table.to_csv(path, sep=separator, header=_escape_formulas(table.columns), index=False, encoding="utf-8-sig")


def _escape_formulas(labels: Any) -> list[str]:
    return guard_formulas(arrow.from_strings(map(str, labels))).to_pylist()
