"""The `mpifact convert` command."""

import mpifact
from mpifact.cli import console, options

USAGE = f"""Convert data to a store, the HDF5 file that fits read without parsing.

Usage:
  mpifact convert <tensor>... -o FILE [options]

Converting:
  -o FILE --output=FILE  The store, a file ending in .h5.
  --boolean            Read as dbtf does: a listed cell is a one, unless its value is 0.
  --implicit           Read as sals --implicit does: each row is an event, and a cell's repeats are counted.
  --force              Overwrite the store if it exists.
  --resume             Do nothing if a previous run with this option created the store from the same files.
                       An interrupted conversion resumes with or without this option.
{options.READ_OPTIONS_HELP}"""


def run_command(arguments: list[str]) -> None:
    keywords = options.parse_arguments(USAGE, arguments)
    store = mpifact.convert(keywords.pop("tensor"), **keywords)
    console.print_result(f"{store.path}: {store}")
