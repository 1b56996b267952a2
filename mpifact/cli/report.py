"""The `mpifact report` command."""

from pathlib import Path

import mpifact
from mpifact.cli import console, options
from mpifact.common import expand_path
from mpifact.parallel.communicator import Communicator
from mpifact.runtime.output_directory import REPORT_FILENAME

USAGE = f"""Write one self-contained HTML page about a model.

Usage:
  mpifact report <result> [--labels=MODE:FILE]... [options]

Reporting:
  -o FILE --output=FILE  The page to write (default: report.html in the result directory).
  --force              Overwrite that file if it exists.
  --tensor=FILE        The training data, if it has moved since the fit.
{options.LABELS_HELP}
"""


def run_command(arguments: list[str]) -> None:
    keywords = options.parse_arguments(USAGE, arguments)
    result_path = expand_path(keywords.pop("result"))
    model = mpifact.load(result_path)
    result_directory = result_path if result_path.is_dir() else result_path.parent
    report_path = Path(keywords.pop("output", result_directory / REPORT_FILENAME))
    Communicator.from_mpi(None).run_on_root(lambda: mpifact.report(model, report_path, **keywords))
    console.print_result(f"wrote {report_path}")
