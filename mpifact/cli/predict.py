"""The `mpifact predict` command."""

from mpifact.api.queries import answer_query
from mpifact.cli import options, output
from mpifact.cli.model_loading import load_model
from mpifact.io.options import ReadOptions
from mpifact.parallel.communicator import Communicator

USAGE = f"""Estimate the cells that a query file lists. Each line of output has a cell's ids and then its estimate.

Usage:
  mpifact predict <result> <query>... [options]

Predicting:
  --std                Add a last column: the standard deviation of a new observation of the cell.
{options.FOLD_IN_HELP}
{output.OUTPUT_OPTIONS_HELP}
{options.READ_OPTIONS_HELP}"""


def run_command(arguments: list[str]) -> None:
    keywords = options.parse_arguments(USAGE, arguments)
    comm = Communicator.from_mpi(None)
    model = load_model(keywords, comm)
    query_paths = keywords.pop("query")
    target = output.OutputTarget.from_keywords(keywords, model.get_protected_files(query_paths))
    include_std = keywords.pop("std", False)
    header = [*model.column_names, "estimate"]
    if include_std:
        header.append("std")
    query = model.open_input(query_paths, "cells", ReadOptions.from_keywords(keywords), comm)
    predictions = answer_query(model, query, include_std)
    batches = (prediction and (prediction[0].ids, prediction[1]) for prediction in predictions)
    target.write_batches(batches, header, len(model.column_names), comm)
