"""The `mpifact score` command."""

import dataclasses

import mpifact
from mpifact.api.models import DEFAULT_COUNT
from mpifact.cli import console, options
from mpifact.models.ranking_score import RankingScore
from mpifact.parallel.communicator import Communicator
from mpifact.runtime.driver import format_metric_name, format_metrics

USAGE = f"""Measure a model's accuracy on test data.

The metrics are RMSE and MAE for a model of values; error, precision and recall for a Boolean model; and
the ranking metrics of --mode for a model of events.

Usage:
  mpifact score <result> <data>... [options]

Ranking:
  --mode=MODE          Rank the ids of this mode, and print recall, NDCG, MRR and hits, each with that of
                       the popularity baseline (default: for a model of events, the mode of its items).
  -n N --count=N       The length of the lists that are evaluated (default: {DEFAULT_COUNT}).
  --tensor=FILE        The training data, if it has moved. Its entries are excluded from the lists.
{options.READ_OPTIONS_HELP}"""


def run_command(arguments: list[str]) -> None:
    keywords = options.parse_arguments(USAGE, arguments)
    model = mpifact.load(keywords.pop("result"))
    count = options.parse_count(keywords.pop("count", str(DEFAULT_COUNT)), "--count")
    score = model.score(keywords.pop("data"), count=count, comm=Communicator.from_mpi(None).mpi_comm, **keywords)
    if isinstance(score, RankingScore):
        _print_ranking_score(score, count)
    else:
        console.print_result(format_metrics(dataclasses.asdict(score)))


def _print_ranking_score(score: RankingScore, count: int) -> None:
    """Print each metric of `score` with the popularity baseline's value. `count` is the list length."""
    for name, baseline_value in vars(score.popularity).items():
        label = format_metric_name(name)
        if name != "mrr":
            label += f" at {count}"
        console.print_result(f"{label} {getattr(score, name):.4g} (popularity {baseline_value:.4g})")
