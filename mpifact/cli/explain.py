"""The `mpifact explain` command."""

import mpifact
from mpifact.api.results import create_report
from mpifact.cli import console, options, output
from mpifact.models.labels import Labels
from mpifact.parallel.communicator import Communicator
from mpifact.reports.explanation import DEFAULT_LIMIT

USAGE = f"""Describe a model's components by their labels, and the entries that fit it worst.

Usage:
  mpifact explain <result> [--labels=MODE:FILE]... [options]

Explaining:
  --limit=N            The maximum number of labels per mode of a component, and of entries
                       per table (default: {DEFAULT_LIMIT}).
  --cell=IDS           Show only the components that contribute to this cell. Give its ids as a CSV line.
  --list=CELLS         For a Boolean model, print a complete list as CSV: anomalies (every one with its surprise
                       in bits, highest first), uncovered (ones that no block covers) or false (zeros
                       inside blocks).
  --by=MODE            Rank this mode's ids as anomalies. A line has an id, its number of ones, the number that
                       no block covers, and its score.
  --tensor=FILE        The training data, if it has moved; or new events, to list as anomalies.
{options.LABELS_HELP}
"""


def run_command(arguments: list[str]) -> None:
    keywords = options.parse_arguments(USAGE, arguments)
    Communicator.from_mpi(None).run_on_root(lambda: _print_explanation(**keywords))


def _print_explanation(
    result: str,
    limit: str = str(DEFAULT_LIMIT),
    cell: str | None = None,
    tensor: str | None = None,
    labels: Labels = None,
    **list_options: str,
) -> None:
    """Print the explanation of the model at `result` or, if `list_options` has `list` or `by`, a CSV list."""
    model = mpifact.load(result)
    max_count = options.parse_count(limit, "--limit")
    if not list_options:
        cell_ids = options.parse_ids(cell)
        explanation = mpifact.explain(model, cell=cell_ids, limit=max_count, tensor=tensor, labels=labels)
        console.print_result(str(explanation).rstrip())
        return
    comm = Communicator.create_serial()
    report = create_report(model, labels)
    with report.model.open_tensor(tensor, comm) as training_tensor:
        list_name = list_options.get("list", "anomalies")
        batches = report.create_cell_list(list_name, list_options.get("by"), training_tensor)[1]
        output.print_batches(batches, comm)
