"""Benchmark the largest tensors of the DBTF and CDTF/SALS papers, on 2 processes."""

from types import SimpleNamespace

from mpifact.common import format_bytes
from mpifact.completion.footprint import PUBLISHED_PROFILE, estimate_footprint
from mpifact.completion.settings import CompletionSettings
from tests.benchmarks.commands import build_published_options, run_fit
from tests.benchmarks.comparison import ComparisonTable
from tests.benchmarks.context import format_seconds
from tests.benchmarks.tensors import get_synthetic_store

# At rank 10, these factor densities reproduce the nonzero counts in Table III of the DBTF paper.
BOOLEAN_TENSORS = {
    "4096-cube": {"shape": (4096,) * 3},
    "Facebook stand-in": {"shape": (64_000, 64_000, 870), "factor_density": (0.00123, 0.00123, 0.03)},
    "DBLP stand-in": {"shape": (418_000, 3500, 50), "factor_density": (0.00124, 0.005, 0.3)},
    "CAIDA-DDoS-S stand-in": {"shape": (9000, 9000, 4000), "factor_density": 0.0191},
    "CAIDA-DDoS-L stand-in": {"shape": (9000, 9000, 393_000), "factor_density": 0.01},
    "NELL-S stand-in": {"shape": (15_000, 15_000, 29_000), "factor_density": 0.0105},
    "NELL-L stand-in": {"shape": (112_000, 112_000, 213_000), "factor_density": 0.000868},
}
FIVE_WAY_TENSOR = {"shape": (10**6,) * 5, "density": 5e-23}
FIVE_WAY_ROW_NAME = "5-way SALS, rank 100, subset 10"
SPEEDUP_ROW_NAME = "Two processes: 4096-cube"

# The cluster size and network bandwidth that the projection assumes.
MACHINE_COUNT = 16
CORES_PER_MACHINE = 64
NETWORK_BYTES_PER_SECOND = 100e9 / 8  # The inbound bandwidth of each machine.


def run_benchmark(context):
    seconds_by_name = {}
    context.start_table("Tensor", "Shape", "Ones", "Error", "Planted error", "Time", "Peak memory")
    for name in filter(context.is_selected, BOOLEAN_TENSORS):
        seconds_by_name[name] = report_boolean_fit(context, name).seconds
    if context.is_selected(SPEEDUP_ROW_NAME):
        report_speedup(context)
    if context.is_selected(FIVE_WAY_ROW_NAME):
        result = report_five_way_fit(context)
        seconds_by_name[FIVE_WAY_ROW_NAME] = result.seconds
        report_projection(context, result.iteration_seconds)
    context.plot_bars(seconds_by_name, "seconds", scale="log")


def report_boolean_fit(context, name):
    """Fit `BOOLEAN_TENSORS[name]`, add its row, and return the `FitResult`."""
    store = get_synthetic_store(context, "blocks", **BOOLEAN_TENSORS[name])
    result = run_fit(context, "dbtf", store.path, measure_memory=True)
    context.add_row(
        name,
        " x ".join(f"{length:,}" for length in store.shape),
        f"{store.entries:,}",
        f"{result.summary['error']:,}",
        f"{store.metadata['planted']['error']:,}",
        format_seconds(result.seconds),
        format_bytes(sum(result.peak_bytes)),
    )
    return result


def report_speedup(context):
    store = get_synthetic_store(context, "blocks", **BOOLEAN_TENSORS["4096-cube"])

    def measure_pair():
        return [run_fit(context, "dbtf", store.path, processes=process_count).seconds for process_count in (2, 1)]

    ComparisonTable(context).measure_row(SPEEDUP_ROW_NAME, 1.8, "one process", measure_pair)


def report_five_way_fit(context):
    """Fit `FIVE_WAY_TENSOR`, write its table, and return the `FitResult`."""
    store = get_synthetic_store(context, "values", **FIVE_WAY_TENSOR)
    options = build_published_options(rank=100, subset=10, epoch_count=3, lambda_=0.01)
    result = run_fit(context, "sals", store.path, *options, measure_memory=True)
    context.start_table("Work", "Entries", "Training RMSE", "Iteration time", "Time", "Peak memory")
    context.add_row(
        FIVE_WAY_ROW_NAME,
        f"{store.entries:,}",
        ", ".join(f"{metrics['training_rmse']:.3g}" for metrics in result.history),
        format_seconds(result.iteration_seconds),
        format_seconds(result.seconds),
        format_bytes(sum(result.peak_bytes)),
    )
    return result


def report_projection(context, iteration_seconds):
    """Extrapolate from `iteration_seconds`, measured on 2 cores, to the largest case in the CDTF/SALS paper.

    That case has 20 times the entries of `FIVE_WAY_TENSOR`, 10 times its rows and 10 times its rank.
    """
    core_count = MACHINE_COUNT * CORES_PER_MACHINE
    store = SimpleNamespace(entries=10**9, order=5, shape=(10**7,) * 5)
    settings = CompletionSettings(rank=1000, subset=10, model="parafac", lambda_=0.01, init="random")
    footprint = estimate_footprint([store], settings, PUBLISHED_PROFILE)
    bytes_per_core = footprint.compute_bytes_per_process(core_count) + footprint.shared_bytes / CORES_PER_MACHINE
    compute_seconds = 20 * 10 * iteration_seconds * 2 / core_count
    # A machine receives each factor row that it does not own twice in an iteration.
    received_bytes = 2 * sum(store.shape) * settings.rank * 8 * (1 - 1 / MACHINE_COUNT)
    context.start_table("Projection", "Memory per core", "Received per machine", "Compute time", "Network time")
    context.add_row(
        f"1B entries, 5 modes of 10M, rank 1,000, on {MACHINE_COUNT} x {CORES_PER_MACHINE} cores",
        format_bytes(bytes_per_core),
        format_bytes(received_bytes),
        format_seconds(compute_seconds),
        format_seconds(received_bytes / NETWORK_BYTES_PER_SECOND),
    )
