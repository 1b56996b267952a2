"""The DBTF paper's Figure 1 (time by size, density and rank) and Figure 8 (error by factor density, rank and noise)."""

import statistics

from tests.benchmarks.commands import run_fit
from tests.benchmarks.context import format_seconds
from tests.benchmarks.tensors import get_synthetic_store

# The values of the parameter that each panel varies. The other parameters have their default values.
FIGURE_1_PANELS = {
    "side": (64, 128, 256, 512, 1024, 2048),
    "density": (0.01, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3),
    "rank": (10, 20, 30, 40, 50, 60),
}
FIGURE_8_PANELS = {
    "factor_density": (0.1, 0.15, 0.2, 0.25, 0.3),
    "rank": (10, 20, 30, 40, 50, 60),
    "added": (0.1, 0.2, 0.3, 0.4),
    "deleted": (0.1, 0.2, 0.3, 0.4),
}
FIGURE_8_SEED_COUNT = 3


def run_benchmark(context):
    panels = []
    context.start_table("Figure 1", "Random, 10 sweeps", "Planted, default fit", "Error / planted error")
    for parameter in filter(context.is_selected, FIGURE_1_PANELS):
        panels.append(measure_time_panel(context, parameter))
    context.start_table("Figure 8", "Error", "Planted error")
    for parameter in filter(context.is_selected, FIGURE_8_PANELS):
        panels.append(measure_error_panel(context, parameter))
    context.plot_curves(panels)


def measure_time_panel(context, parameter):
    """Add a row for each value of `parameter` in Figure 1, and return the panel for `plot_curves`."""
    random_points = []
    planted_points = []
    for value in FIGURE_1_PANELS[parameter]:
        random_seconds, planted_seconds, error_ratio = measure_fit_times(context, **{parameter: value})
        context.add_row(
            f"{parameter} {value}",
            format_seconds(random_seconds),
            format_seconds(planted_seconds),
            f"{error_ratio:.3f}",
        )
        random_points.append((value, random_seconds))
        planted_points.append((value, planted_seconds))
    scale = "log" if parameter == "side" else "linear"
    properties = {"xlabel": parameter, "ylabel": "seconds", "xscale": scale, "yscale": scale}
    return properties, {"random, 10 sweeps": random_points, "planted, default fit": planted_points}


def measure_fit_times(context, side=256, density=0.01, rank=10):
    """Return the fit times in seconds of a random and a planted tensor, and the ratio fit error / planted error.

    The random tensor is fitted as in the paper. Its best factors are nearly empty, so a default fit of a planted tensor
    is also timed.
    """
    shape = (side,) * 3
    factor_density = round((density / rank) ** (1 / 3), 4)
    random_store = get_synthetic_store(context, "random", shape, density=density)
    planted_store = get_synthetic_store(context, "blocks", shape, rank=rank, factor_density=factor_density)
    published_options = ["--init=random", "--iterations=10", "--tolerance=0"]
    random_result = run_fit(context, "dbtf", random_store.path, *published_options, f"--rank={rank}")
    planted_result = run_fit(context, "dbtf", planted_store.path, f"--rank={rank}")
    error_ratio = planted_result.summary["error"] / planted_store.metadata["planted"]["error"]
    return random_result.seconds, planted_result.seconds, error_ratio


def measure_error_panel(context, parameter):
    """Add a row for each value of `parameter` in Figure 8, and return the panel for `plot_curves`."""
    fit_points = []
    planted_points = []
    for value in FIGURE_8_PANELS[parameter]:
        fit_error, planted_error = measure_mean_errors(context, {parameter: value})
        context.add_row(f"{parameter} {value}", f"{fit_error:,.0f}", f"{planted_error:,.0f}")
        fit_points.append((value, fit_error))
        planted_points.append((value, planted_error))
    properties = {"xlabel": parameter.replace("_", " "), "ylabel": "cells in error"}
    return properties, {"default fit": fit_points, "planted factors": planted_points}


def measure_mean_errors(context, settings):
    """Return the mean errors of the default fit and of the planted factors, on tensors generated with `settings`."""
    rank = settings.get("rank", 10)
    fit_errors = []
    planted_errors = []
    for seed in range(FIGURE_8_SEED_COUNT):
        store = get_synthetic_store(context, "blocks", (100,) * 3, seed=seed, **settings)
        fit_errors.append(run_fit(context, "dbtf", store.path, f"--rank={rank}").summary["error"])
        planted_errors.append(store.metadata["planted"]["error"])
    return statistics.mean(fit_errors), statistics.mean(planted_errors)
