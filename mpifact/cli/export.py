"""The `mpifact export` command."""

import mpifact
from mpifact.cli import console, options
from mpifact.parallel.communicator import Communicator

USAGE = """Write a model in another program's format.

Usage:
  mpifact export <result> -o FILE [options]

Exporting:
  -o FILE --output=FILE  The extension selects the format: .npz (CP factors and labels), .ktensor (Tensor
                       Toolbox), .csv (a labelled table for spreadsheets) or .npy (the completed array).
  --force              Overwrite the file if it exists.
"""


def run_command(arguments: list[str]) -> None:
    keywords = options.parse_arguments(USAGE, arguments)
    model = mpifact.load(keywords.pop("result"))
    paths = Communicator.from_mpi(None).run_on_root(lambda: mpifact.export(model, **keywords))
    console.print_result(f"wrote {' and '.join(map(str, paths))}")
