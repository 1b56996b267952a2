"""The `mpifact sals` and `mpifact cdtf` commands."""

from typing import Any

import mpifact
from mpifact.cli import console, options
from mpifact.common import log
from mpifact.completion.settings import DEFAULT_POOLING, DEFAULT_SUBSET_SIZE, CompletionSettings
from mpifact.runtime.driver import format_metrics
from mpifact.runtime.settings import FitSettings

_DEFAULTS = CompletionSettings()
_ALGORITHM_NAMES = {"sals": "subset alternating least squares", "cdtf": "coordinate descent"}
_COMMAND_SPECIFIC_HELP = {
    "sals": f"""\
  --subset=C           The number of factor columns that are solved jointly. A smaller subset uses less memory
                       (default: the rank, split evenly if it is above {DEFAULT_SUBSET_SIZE}).""",
    "cdtf": """\
  --penalty=NORM       l2, or l1 for sparse factors (default: l2).
  --nonneg             Constrain factors and biases to be non-negative.""",
}


def format_usage(command: str) -> str:
    return f"""Estimate missing values or learn to recommend, by {_ALGORITHM_NAMES[command]}.

Usage:
  mpifact {command} <tensor>... -o DIR [options]
{options.format_fit_help(_DEFAULTS, f"auto, or {FitSettings.rank} with a penalty")}
Completion:
  --test=FILE          Test entries, on which the error is reported. They do not influence the fit.
  --query=FILE         Cells to estimate, into estimate.out in the result directory. The held-out validation
                       entries are then sampled to resemble these cells.
  --validation=FILE    Entries for selecting the rank and hyperparameters, instead of held-out training entries.
  --range=LOW,HIGH     Clip estimates to these bounds. Either bound may be empty, and none disables clipping
                       (default: inferred from the values, such as 1,5 for ratings).
  --model=MODEL        parafac for CP without biases, or bias to add a mean and a bias for each id (default: automatic).
  --init=START         The initialization: spectral, from eigenvectors; random, as in the published algorithm;
                       or the result directory of a model, for a warm start (default: {_DEFAULTS.init}).
  --coupled=FILE       A second tensor to fit jointly. Its first mode shares a factor with the main tensor.
  --coupled-mode=MODE  The main tensor's shared mode, by name or by number from 1 (default: {_DEFAULTS.coupled_mode}).
  --coupled-shape=LENGTHS  The length of each mode of the coupled tensor, in the format of --shape.
  --coupled-weight=W   Multiplies the coupled tensor's squared errors (default: {_DEFAULTS.coupled_weight}).
  --inner=T            Sweeps over the modes for each subset of columns (default: {_DEFAULTS.inner}).
  --single             Use 32-bit arithmetic, which is faster and uses less memory.
{_COMMAND_SPECIFIC_HELP[command]}

Events, such as clicks or links:
  --implicit           Treat each row as an event, and each absent cell as a zero of low weight. Every column
                       holds ids, except one that is named like a count or by --value. This is the default
                       if the data has no values, or if all are 1.
  --no-implicit        Fit the values, even if all are 1.
  --absent-weight=W    The weight of an absent cell's zero, where a listed cell has weight 1; above 0 and up to 1
                       (default: automatic for events; for other data, absent cells are ignored).

A fixed penalty, instead of learned priors:
  --lambda=L           The regularization strength for the factors (default: automatic).
  --lambda-bias=L      The regularization strength for the biases (default: automatic).
  --weighted           Multiply each row's lambda by its number of entries.
  --unweighted         Use the same lambda for every row.
  --pooling=P          Shrink rows towards P times their mode's mean row, instead of towards 0
                       (default: {DEFAULT_POOLING} if lambda is automatic, and 0 with --lambda).
{options.READ_OPTIONS_HELP}"""


def run_command(arguments: list[str]) -> None:
    command = arguments[0]
    keywords = options.parse_arguments(format_usage(command), arguments)
    summary = getattr(mpifact, command)(keywords.pop("tensor"), **keywords).summary
    if "absent_weight" in summary:
        _print_ranking_metrics(summary)
    else:
        _log_clipping_range(summary)
        _print_held_out_breakdown(summary)
        _print_error_metrics(summary)


def _print_ranking_metrics(summary: dict[str, Any]) -> None:
    """Print the hyperparameters of an event model, its NDCG, and the popularity baseline's NDCG."""
    metrics = [format_metrics({name: summary[name] for name in ("rank", "lambda", "absent_weight", "test_rmse")})]
    for split_name, model_key, baseline_key in (
        ("held-out", "held_out_ndcg", "popularity_ndcg"),
        ("test", "test_ndcg", "test_popularity_ndcg"),
    ):
        if model_key in summary:
            metrics.append(
                f"{split_name} NDCG at 10 along {summary['ranked_mode']} {summary[model_key]:.4g} "
                f"(popularity {summary[baseline_key]:.4g})"
            )
    console.print_result(", ".join(metrics))


def _log_clipping_range(summary: dict[str, Any]) -> None:
    low, high = summary.get("range") or (None, None)
    if low is None and high is None:
        if summary["lambda"] is None:
            log.info("estimates may exceed the observed range; use --range to clip them")
        return
    if high is None:
        bounds = f">= {low:g}"
    elif low is None:
        bounds = f"<= {high:g}"
    else:
        bounds = f"[{low:g}, {high:g}]"
    log.info(f"estimates are clipped to {bounds}; --range=none disables clipping")


def _print_held_out_breakdown(summary: dict[str, Any]) -> None:
    """Print the held-out RMSE per missingness pattern and in standardised units, if `summary` has them."""
    if rmse_by_pattern := summary.get("held_out_rmse_by_gap"):
        errors = ", ".join(f"{rmse:.6g} in {pattern}" for pattern, rmse in rmse_by_pattern.items())
        console.print_result(f"held-out RMSE {errors}")
    standardised_rmse = summary.get("standardised_rmse")
    if standardised_rmse is not None:
        console.print_result(
            f"held-out RMSE {standardised_rmse:.3g} of each {summary['standardised']}'s standard deviation; "
            "the other metrics are dominated by the largest scales"
        )


def _print_error_metrics(summary: dict[str, Any]) -> None:
    """Print the hyperparameters and RMSEs, with the baselines' RMSEs on the test set, or else on the training set."""
    names = ["rank", "model"]
    if summary["lambda"] is not None:
        names += ["lambda", "lambda_bias", "pooling", "coupled_weight"]
    names += ["train_rmse", "held_out_rmse", "test_rmse"]
    metrics = {name: format_metrics({name: summary[name]}) for name in names if summary.get(name) is not None}
    split = "train" if summary["test_rmse"] is None else "test"
    baselines = format_metrics({f"{name}_only": summary[f"{name}_only_{split}_rmse"] for name in ("mean", "bias")})
    metrics[f"{split}_rmse"] += f" ({baselines})"
    console.print_result(", ".join(metrics.values()))
