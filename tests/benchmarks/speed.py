"""Compare mpifact's run time and memory on 2 processes with the peers on 2 threads, a serial run and fixed limits."""

import tempfile
from functools import partial
from typing import NamedTuple

from mpifact.common import format_bytes
from tests.benchmarks.commands import build_published_options, run_fit, run_mpifact
from tests.benchmarks.comparison import ComparisonTable
from tests.benchmarks.peers import EpochMeasurement, run_cmfrec, run_splatt
from tests.benchmarks.tensors import get_csv_path, get_ratings_paths, get_ratings_store, get_synthetic_store
from tests.helpers import ROOT, SEVEN_ENTRY_TENSOR

EPOCH_COUNT = 5
LAMBDA = 10
# For each of mpifact's algorithms: SPLATT's name for its counterpart, and the label in the table.
SPLATT_ALGORITHMS = {"SALS": ("als", "SPLATT ALS"), "CDTF": ("ccd", "SPLATT CCD++")}


class SplattCase(NamedTuple):
    algorithm: str
    tensor_name: str
    rank: int
    is_single: bool
    target_ratio: float


SPLATT_CASES = [
    *(
        SplattCase("SALS", tensor_name, rank, is_single, target_ratio)
        for rank, target_ratio in ((10, 8), (40, 5))
        for tensor_name in ("ratings3", "ratings4")
        for is_single in (False, True)
    ),
    *(
        SplattCase("CDTF", tensor_name, rank, is_single=False, target_ratio=5)
        for tensor_name in ("ratings3", "ratings4")
        for rank in (10, 40)
    ),
]


def run_benchmark(context):
    table = ComparisonTable(context)
    compare_with_peers(context, table)
    compare_with_one_process(context, table)
    compare_with_limits(context, table)
    table.plot_ratios()


def measure_mpifact_epoch(context, tensor_name, rank, subset, is_single=False):
    options = build_published_options(rank, subset, EPOCH_COUNT, LAMBDA)
    if is_single:
        options.append("--single")
    result = run_fit(context, "sals", get_ratings_store(context, tensor_name).path, *options)
    summary = result.summary
    return EpochMeasurement(summary["entries"], summary["rank"], summary["train_rmse"], result.iteration_seconds)


def run_splatt_epochs(context, binary, tensor_name, algorithm, rank):
    """Run SPLATT with a test file of one entry, so that its epoch times exclude evaluation. Return a `SplattResult`."""
    train_path, _ = get_ratings_paths(context, tensor_name)
    test_path = context.output_directory / "one-entry.tns"
    with train_path.open() as lines:
        test_path.write_text(next(lines))
    return run_splatt(binary, train_path, test_path, algorithm, rank, EPOCH_COUNT, LAMBDA)


def measure_epochs_against_splatt(context, binary, case):
    subset = case.rank if case.algorithm == "SALS" else 1
    splatt_algorithm, _ = SPLATT_ALGORITHMS[case.algorithm]
    measurement = measure_mpifact_epoch(context, case.tensor_name, case.rank, subset, case.is_single)
    peer_measurement = run_splatt_epochs(context, binary, case.tensor_name, splatt_algorithm, case.rank).measurement
    measurement.assert_same_problem(peer_measurement)
    return measurement.epoch_seconds, peer_measurement.epoch_seconds


def measure_epochs_against_cmfrec(context):
    measurement = measure_mpifact_epoch(context, "matrix", rank=10, subset=10)
    train_path, _ = get_ratings_paths(context, "matrix")
    peer_measurement = run_cmfrec(context.peer_paths["cmfrec"], train_path, 10, EPOCH_COUNT, LAMBDA)
    measurement.assert_same_problem(peer_measurement)
    return measurement.epoch_seconds, peer_measurement.epoch_seconds


def measure_fits_from_text(context, tensor_name, splatt_epoch_count):
    """Return the run times in seconds of mpifact and SPLATT at rank 10. Assert that mpifact's test RMSE is lower."""
    train_path, test_path = get_ratings_paths(context, tensor_name)
    result = run_fit(context, "sals", train_path, "--rank=10", f"--test={test_path}")
    peer_result = run_splatt(context.peer_paths["splatt"], train_path, test_path, "als", 10, splatt_epoch_count, LAMBDA)
    test_rmse = result.summary["test_rmse"]
    print(f"  test RMSE on {tensor_name}: mpifact {test_rmse:.4f}, SPLATT {peer_result.min_test_rmse:.4f}")
    assert test_rmse < peer_result.min_test_rmse
    return result.seconds, peer_result.command_result.seconds


def measure_peak_memory(context):
    """Return the peak memory in bytes of mpifact, summed over its processes, and of SPLATT."""
    result = run_fit(context, "sals", get_ratings_store(context, "ratings3").path, "--rank=10", measure_memory=True)
    peer_result = run_splatt_epochs(context, context.peer_paths["splatt"], "ratings3", "als", 10)
    return sum(result.peak_bytes), sum(peer_result.command_result.peak_bytes)


def compare_with_peers(context, table):
    for case in SPLATT_CASES:
        binary = context.peer_paths["splatt-single" if case.is_single else "splatt"]
        if not binary:
            continue
        name = f"{case.algorithm} epoch, `{case.tensor_name}`, rank {case.rank}"
        if case.is_single:
            name += ", single"
        _, peer_name = SPLATT_ALGORITHMS[case.algorithm]
        measure_pair = partial(measure_epochs_against_splatt, context, binary, case)
        table.measure_row(name, case.target_ratio, peer_name, measure_pair)
    if context.peer_paths["cmfrec"]:
        table.measure_row("SALS epoch, `matrix`, rank 10", 3, "cmfrec", partial(measure_epochs_against_cmfrec, context))
    if context.peer_paths["splatt"]:
        for tensor_name, epoch_count in (("ratings3", 60), ("ratings3-positive", 80)):
            name = f"Text to default model, `{tensor_name}`"
            measure_pair = partial(measure_fits_from_text, context, tensor_name, epoch_count)
            table.measure_row(name, 2, f"SPLATT, {epoch_count} epochs,", measure_pair, repeat_count=1)
        name = "Peak memory, `ratings3`, default fit"
        measure_pair = partial(measure_peak_memory, context)
        table.measure_row(name, 1, "SPLATT ALS", measure_pair, repeat_count=1, format_value=format_bytes)


def compare_with_one_process(context, table):
    def measure_epoch(subset, process_count):
        store = get_ratings_store(context, "ratings3")
        options = build_published_options(rank=10, subset=subset, epoch_count=15)
        return run_fit(context, "sals", store.path, *options, processes=process_count).iteration_seconds

    def measure_boolean_fit(process_count):
        store = get_synthetic_store(context, "blocks", (2048,) * 3)
        seconds_by_phase = run_fit(context, "dbtf", store.path, processes=process_count).summary["seconds"]
        return seconds_by_phase["reading"] + seconds_by_phase["fitting"]

    def measure_row(name, measure):
        table.measure_row(f"Two processes: {name}", 1.8, "one process", lambda: (measure(2), measure(1)))

    measure_row("SALS epoch, `ratings3`", partial(measure_epoch, 10))
    measure_row("CDTF epoch, `ratings3`", partial(measure_epoch, 1))
    measure_row("reading and fitting a 2048-cube", measure_boolean_fit)


def compare_with_limits(context, table):
    get_blocks_store = partial(get_synthetic_store, context, "blocks", (512,) * 3)
    tiny_path = context.output_directory / "tiny.tns"
    tiny_path.write_text(SEVEN_ENTRY_TENSOR.replace(" / ", "\n") + "\n")

    def measure_sweep():
        options = ["--effort=0", "--iterations=50", "--tolerance=0"]
        return run_fit(context, "dbtf", get_blocks_store().path, *options).iteration_seconds

    def measure_boolean_fit_from_text():
        store = get_blocks_store()
        result = run_fit(context, "dbtf", get_csv_path(store))
        assert result.summary["error"] <= store.metadata["planted"]["error"]
        return result.seconds

    def measure_tiny_fit(command):
        return run_fit(context, command, tiny_path).seconds

    def measure_cold_cache_fit(command, data_path):
        with tempfile.TemporaryDirectory() as cache_directory:
            return run_fit(context, command, data_path, MPIFACT_CACHE=cache_directory).seconds

    def measure_row(name, limit_seconds, measure, repeat_count=None):
        table.measure_row(name, 1, "limit", lambda: (measure(), limit_seconds), repeat_count)

    run_mpifact("compile", processes=1)
    measure_row("DBTF sweep, `blocks512`", 0.005, measure_sweep)
    measure_row("Text to default blocks, `blocks512`", 3, measure_boolean_fit_from_text)
    for command, file_name in (("dbtf", "departures.tsv"), ("sals", "delays.train.csv"), ("cdtf", "delays.train.csv")):
        measure_row(f"`{command}` on 7 entries", 1, partial(measure_tiny_fit, command))
        measure_first_fit = partial(measure_cold_cache_fit, command, ROOT / "data" / file_name)
        measure_row(f"First `{command}`, compiling", 20, measure_first_fit, repeat_count=1)
