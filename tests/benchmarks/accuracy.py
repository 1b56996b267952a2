"""Benchmark the default completion of real tensors: test error, held-out error and interval coverage."""

from dataclasses import dataclass

import numpy as np

import mpifact
from tests.benchmarks.commands import run_fit
from tests.benchmarks.context import format_seconds

INTERVAL_Z_SCORE = 1.645  # The half-width of a normal 90% interval, in standard deviations.


@dataclass(frozen=True)
class FitMetrics:
    test_rmse: float
    held_out_rmse: float
    coverage: float  # The fraction of test entries within `INTERVAL_Z_SCORE` standard deviations of their estimates.
    rank: int
    seconds: float


def run_benchmark(context):
    context.require_data_directory()
    context.start_table(
        "Files", "Test RMSE", "By seed", "Forecast", "Coverage", "Rank", "Time", "Max time", "RMSE at rank 10"
    )
    for train_path in context.list_data_files("*.train.tns"):
        name = train_path.name.removesuffix(".train.tns")
        if context.is_selected(name):
            report_dataset(context, name, train_path, train_path.with_name(f"{name}.test.tns"))


def report_dataset(context, name, train_path, test_path):
    """Add the row `name`, with the median metrics over the seeds, for the default fit and for a rank-10 fit."""
    fits = [evaluate_fit(context, train_path, test_path, seed) for seed in context.seed_options]
    rank_10_fits = [evaluate_fit(context, train_path, test_path, seed, "--rank=10") for seed in context.seed_options]
    context.add_row(
        name,
        f"{np.median([fit.test_rmse for fit in fits]):.4g}",
        ", ".join(f"{fit.test_rmse:.4g}" for fit in fits),
        f"{np.median([fit.held_out_rmse for fit in fits]):.4g}",
        f"{np.median([fit.coverage for fit in fits]):.1%}",
        f"{np.median([fit.rank for fit in fits]):.0f}",
        format_seconds(np.median([fit.seconds for fit in fits])),
        format_seconds(max(fit.seconds for fit in fits)),
        f"{np.median([fit.test_rmse for fit in rank_10_fits]):.4g}",
    )


def evaluate_fit(context, train_path, test_path, *options):
    """Run `sals` on `train_path` with `options`, and return its `FitMetrics` on `test_path`."""
    result = run_fit(context, "sals", train_path, *options)
    model = mpifact.load(context.result_directory)
    test_entries = np.loadtxt(test_path)
    estimates, deviations = model.predict(test_entries[:, :-1].astype(int), return_std=True)
    errors = estimates - test_entries[:, -1]
    return FitMetrics(
        test_rmse=np.sqrt(np.mean(errors**2)),
        held_out_rmse=result.summary["held_out_rmse"],
        coverage=np.mean(np.abs(errors) <= INTERVAL_Z_SCORE * deviations),
        rank=result.summary["rank"],
        seconds=result.seconds,
    )
