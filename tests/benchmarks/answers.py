"""Compare end-to-end run times with Bayesian peers, a previous release, Arrow's CSV parser and a serial run."""

import json
import math
import statistics
import sys
import time
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import mpifact
from mpifact.completion.posterior import Posterior
from mpifact.completion.sampled_fit import SampledFit
from mpifact.completion.selection import candidates
from mpifact.parallel.communicator import Communicator
from tests.benchmarks.commands import preload_libraries, run_command, run_fit, run_mpifact, run_worker
from tests.benchmarks.comparison import ComparisonTable
from tests.benchmarks.tensors import get_ratings_paths, get_ratings_store


class PeerChain(NamedTuple):
    """A peer's Gibbs chain, with a rank and a sweep count chosen for that peer and data set."""

    peer: str
    dataset: str
    rank: int
    sweep_count: int


PEER_CHAINS = [
    PeerChain("smurff", "flights", 16, 200),
    PeerChain("smurff", "covid19", 32, 200),
    PeerChain("smurff", "movielens", 16, 200),
    PeerChain("smurff", "birmingham-40", 64, 300),
    PeerChain("smurff", "hangzhou-40", 64, 300),
    PeerChain("myfm", "flights", 10, 200),
    PeerChain("myfm", "movielens", 10, 200),
]
# For each case: the graph name, the `dbtf` option, and the target speed-up over the previous release.
GRAPH_CASES = [("codex-m", "--rank=30", 4), ("umls", "--core=8,8,8", 5)]
ARROW_PARSE_SCRIPT = """import sys
from pyarrow import csv
csv.read_csv(sys.argv[1], csv.ReadOptions(autogenerate_column_names=True), csv.ParseOptions(delimiter=" "))"""


def run_benchmark(context):
    table = ComparisonTable(context)
    if context.data_directory:
        compare_with_peer_chains(context, table)
    table.measure_row("`convert`, `ratings3`", 0.5, "Arrow's parser", partial(measure_conversion, context))
    if context.peer_paths["release"]:
        compare_with_release(context, table)
    compare_with_one_process(context, table)
    table.plot_ratios()


def compare_with_peer_chains(context, table):
    """Add rows for each of `PEER_CHAINS` whose peer and data set are available.

    Both programs' run times exclude imports. The peer's time also excludes reading the files and selecting the rank.
    """

    def get_dataset_paths(dataset):
        return [context.data_directory / f"{dataset}.{split}.tns" for split in ("train", "test")]

    @cache
    def run_peer(chain):
        script_path = Path(__file__).with_name("chains.py")
        arguments = [chain.peer, *get_dataset_paths(chain.dataset), chain.rank, chain.sweep_count]
        result = run_command([context.peer_paths[chain.peer], script_path, *arguments])
        return json.loads(result.stdout.splitlines()[-1])

    @cache
    def run_traced_fit(dataset, **options):
        trace, _ = run_worker(__name__, *get_dataset_paths(dataset), json.dumps(options))
        return trace

    def measure_time_to_peer_rmse(trace_key, chain):
        peer_result = run_peer(chain)
        trace = run_traced_fit(chain.dataset)
        _, final_rmse = trace["iterations"][-1]
        print(f"  test RMSE on {chain.dataset}: mpifact {final_rmse:.4g}, {chain.peer} {peer_result['rmse']:.4g}")
        qualifying_times = [seconds for seconds, rmse in trace[trace_key] if rmse <= peer_result["rmse"]]
        return min(qualifying_times, default=math.inf), peer_result["seconds"]

    def measure_sweep(chain):
        trace = run_traced_fit(chain.dataset, rank=chain.rank, iterations=8)
        return trace["sweep_seconds"], run_peer(chain)["seconds"] / chain.sweep_count

    for chain in PEER_CHAINS:
        train_path, _ = get_dataset_paths(chain.dataset)
        if not (context.peer_paths[chain.peer] and train_path.exists()):
            continue
        measurements = {
            f"A trial reaches its error, `{chain.dataset}`": partial(measure_time_to_peer_rmse, "models", chain),
            f"The model reaches its error, `{chain.dataset}`": partial(measure_time_to_peer_rmse, "iterations", chain),
        }
        if chain.peer == "smurff":
            measurements[f"Sweep, `{chain.dataset}`, rank {chain.rank}"] = partial(measure_sweep, chain)
        for name, measure_pair in measurements.items():
            table.measure_row(name, 3, chain.peer, measure_pair, repeat_count=1)


def measure_conversion(context):
    """Return the time to convert `ratings3` to a store, and Arrow's time to parse the same file, in seconds."""
    train_path, _ = get_ratings_paths(context, "ratings3")
    store_path = context.output_directory / "converted.h5"
    store_path.unlink(missing_ok=True)
    parse_result = run_command([sys.executable, "-c", ARROW_PARSE_SCRIPT, train_path], OMP_NUM_THREADS="2")
    return run_mpifact("convert", train_path, "-o", store_path).seconds, parse_result.seconds


def compare_with_release(context, table):
    def measure_pair(metric, arguments, seed_options):
        arguments = [*arguments, next(seed_options)]
        result = run_fit(context, *arguments)
        release_directory = context.output_directory / "release-result"
        release_result = run_mpifact(*arguments, "-o", release_directory, "--force", cwd=context.peer_paths["release"])
        release_summary = json.loads((release_directory / "summary.json").read_text())
        print(f"  {metric}: mpifact {result.summary[metric]:.6g}, release {release_summary[metric]:.6g}")
        return result.seconds, release_result.seconds

    def measure_row(name, target_ratio, metric, arguments):
        seed_options = iter(context.seed_options)
        table.measure_row(name, target_ratio, "release", partial(measure_pair, metric, arguments, seed_options))

    train_path, test_path = get_ratings_paths(context, "ratings3")
    for rank, target_ratio in (("10", 1.5), ("auto", 3)):
        arguments = ["sals", train_path, f"--rank={rank}", f"--test={test_path}"]
        measure_row(f"Text to model, `ratings3`, rank {rank}", target_ratio, "test_rmse", arguments)
    for name, option, target_ratio in GRAPH_CASES:
        for graph_path in context.list_data_files(f"{name}.tsv*"):
            measure_row(f"`dbtf {option}`, `{name}`", target_ratio, "error", ["dbtf", graph_path, option])


def compare_with_one_process(context, table):
    def measure_pair(*arguments):
        return [run_fit(context, *arguments, processes=process_count).seconds for process_count in (2, 1)]

    def measure_sals_pair():
        return measure_pair("sals", get_ratings_store(context, "ratings3").path)

    table.measure_row("Two processes: `sals`, `ratings3`'s store", 1.7, "one process", measure_sals_pair)
    for name, option, _ in GRAPH_CASES:
        for graph_path in context.list_data_files(f"{name}.tsv*"):
            measure_dbtf_pair = partial(measure_pair, "dbtf", graph_path, option)
            table.measure_row(f"Two processes: `dbtf {option}`, `{name}`", 1.7, "one process", measure_dbtf_pair)


def trace_fit(train_path, test_path, options):
    """Run `sals` with the keywords `options`, and return a dictionary that records its progress.

    "iterations" has the (elapsed seconds, test RMSE) of each iteration of the final fit. "models" has this pair per
    trial that was the best so far, followed by those iterations. "sweep_seconds" is the median time of a Gibbs sweep.
    """
    best_trials = []
    iterations = []
    sweep_seconds = []
    update_best_candidate = candidates.update_best_candidate
    run_iteration = SampledFit.run_iteration
    draw_window = Posterior.draw_window
    fit_start_time = time.perf_counter()

    def record_candidate(fit_context, *arguments):
        is_best = update_best_candidate(fit_context, *arguments)
        if is_best:
            test_set = fit_context.test_set
            fit_context.state.compute_estimates(test_set)
            best_trials.append((time.perf_counter() - fit_start_time, test_set.compute_rmse(fit_context.comm)))
        return is_best

    def record_iteration(final_fit, *arguments):
        step = run_iteration(final_fit, *arguments)
        iterations.append((time.perf_counter() - fit_start_time, step.metrics["test_rmse"]))
        return step

    def record_window(posterior, first_sweep, sweep_count):
        start_time = time.perf_counter()
        window = draw_window(posterior, first_sweep, sweep_count)
        sweep_seconds.append((time.perf_counter() - start_time) / sweep_count)
        return window

    with (
        mock.patch.object(candidates, "update_best_candidate", record_candidate),
        mock.patch.object(SampledFit, "run_iteration", record_iteration),
        mock.patch.object(Posterior, "draw_window", record_window),
    ):
        mpifact.sals(train_path, test=test_path, **options)
    return {
        "models": best_trials + iterations,
        "iterations": iterations,
        "sweep_seconds": statistics.median(sweep_seconds),
    }


def main():
    train_path, test_path, options_json = sys.argv[1:]
    preload_libraries()
    trace = trace_fit(train_path, test_path, json.loads(options_json))
    if Communicator.from_mpi(None).is_root:
        print(json.dumps(trace))


if __name__ == "__main__":
    main()
