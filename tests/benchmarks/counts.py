"""Work, memory and messages per process in one iteration. Nothing is timed, so the cores may be oversubscribed."""

import json
import sys
from collections import Counter
from functools import partial
from typing import ClassVar

import numpy as np
from mpi4py import MPI

from mpifact.common import format_bytes
from mpifact.completion.distribution import estimate_row_cost
from mpifact.parallel.communicator import Communicator
from tests.benchmarks.commands import run_worker
from tests.benchmarks.solvers import compute_sweep_bytes, create_dbtf_solver, create_sals_solver
from tests.benchmarks.tensors import get_ratings_store, get_synthetic_store

PROCESS_COUNTS = (1, 2, 4, 8, 16)
PROJECTED_PROCESS_COUNTS = (16, 128, 1024)
# The table heading of each memory metric.
MEMORY_HEADINGS = {
    "entry_bytes": "Entries",
    "owned_row_bytes": "Owned rows",
    "replicated_bytes": "Replicated per process",
    "shared_bytes": "Shared per machine",
    "peak_bytes": "Peak",
}
# By measured case name: the name of the larger case to extrapolate to, and the scale factor of each metric.
PROJECTIONS = {
    "DBTF, 1024-cube": (
        "8192-cube, rank 10",
        {"entry_bytes": 8**3, "owned_row_bytes": 0, "replicated_bytes": 8, "message_count": 1, "message_bytes": 8},
    ),
}


def create_cases(context):
    """Return, by row name, a function that returns the store, followed by the worker's command-line arguments."""
    get_ratings = partial(get_ratings_store, context)
    get_blocks = partial(get_synthetic_store, context, "blocks")
    get_five_way = partial(get_synthetic_store, context, "values", (20_000,) * 5, density=6.25e-17)
    return {
        "SALS, `ratings3`": (partial(get_ratings, "ratings3"), "sals", 10, 10),
        "CDTF, a mode of 3": (partial(get_ratings, "short-mode"), "sals", 10, 1),
        "5-way, rank 100, subset 10": (get_five_way, "sals", 100, 10),
        "5-way, rank 200, subset 10": (get_five_way, "sals", 200, 10),
        "5-way, rank 100, subset 20": (get_five_way, "sals", 100, 20),
        "DBTF, 1024-cube": (partial(get_blocks, (1024,) * 3), "dbtf", 10),
        "DBTF, a mode of 3": (partial(get_blocks, (20_000, 4000, 3), factor_density=(0.1, 0.1, 0.5)), "dbtf", 10),
        "DBTF, skewed": (partial(get_ratings, "short-mode", "--boolean", "--modes=1,2,3"), "dbtf", 10),
    }


def run_benchmark(context):
    panels = []
    metrics_by_case = {}  # The metrics of each case at the highest process count.
    context.start_table(
        "Case", "Processes", "Mean work", "Imbalance", *MEMORY_HEADINGS.values(), "Messages", "Message size"
    )
    for name, (get_store, *arguments) in create_cases(context).items():
        if not context.is_selected(name):
            continue
        curves = {heading: [] for heading in MEMORY_HEADINGS.values()}
        for process_count in PROCESS_COUNTS:
            metrics = measure_case(get_store().path, arguments, process_count)
            context.add_row(
                name,
                process_count,
                f"{metrics['mean_work']:,.0f}",
                f"{metrics['imbalance']:+.1%}",
                *(format_bytes(metrics[key]) for key in MEMORY_HEADINGS),
                f"{metrics['message_count']:,}",
                format_bytes(metrics["message_bytes"]),
            )
            for key, heading in MEMORY_HEADINGS.items():
                curves[heading].append((process_count, metrics[key] / 1e6))
        metrics_by_case[name] = metrics
        panels.append(({"title": name.replace("`", ""), "xlabel": "processes", "ylabel": "MB"}, curves))
    context.plot_curves(panels)
    report_projections(context, metrics_by_case)


def measure_case(store_path, arguments, process_count):
    """Return the mean work and the load imbalance, and the maximum of each other metric over the processes."""
    process_metrics, result = run_worker(__name__, store_path, *arguments, processes=process_count, measure_memory=True)
    work = np.array([metrics.pop("work") for metrics in process_metrics])  # Shape: (processes, updates).
    max_metrics = {key: max(metrics[key] for metrics in process_metrics) for key in process_metrics[0]}
    # The processes synchronize after each update, so the slowest process determines that update's duration.
    imbalance = work.max(axis=0).sum() / work.mean(axis=0).sum() - 1
    return max_metrics | {"peak_bytes": max(result.peak_bytes), "mean_work": work.mean(), "imbalance": imbalance}


def report_projections(context, metrics_by_case):
    context.start_table("Projection", "Processes", "Entries", "Owned rows", "Replicated", "Messages", "Message size")
    for case_name in sorted(PROJECTIONS.keys() & metrics_by_case.keys()):
        name, growth_factors = PROJECTIONS[case_name]
        metrics = {key: factor * metrics_by_case[case_name][key] for key, factor in growth_factors.items()}
        for process_count in PROJECTED_PROCESS_COUNTS:
            partition_scale = PROCESS_COUNTS[-1] / process_count
            context.add_row(
                name,
                process_count,
                format_bytes(metrics["entry_bytes"] * partition_scale),
                format_bytes(metrics["owned_row_bytes"] * partition_scale),
                format_bytes(metrics["replicated_bytes"]),
                f"{metrics['message_count']:,.0f}",
                format_bytes(metrics["message_bytes"]),
            )


class CountingIntracomm(MPI.Intracomm):
    """Counts the collective calls, and the bytes of their buffers, on a communicator and on its subcommunicators."""

    totals: ClassVar[Counter] = Counter()

    def Split(self, *arguments):
        return CountingIntracomm(super().Split(*arguments))

    def __getattribute__(self, name):
        attribute = super().__getattribute__(name)
        if not name.lower().startswith(("all", "bcast")):
            return attribute

        def count_and_call(*arguments):
            CountingIntracomm.totals.update(message_count=1, message_bytes=sum(map(get_buffer_bytes, arguments)))
            return attribute(*arguments)

        return count_and_call


def get_buffer_bytes(argument):
    """Return the size of the array in an mpi4py `argument`, either an array or [array, ...], or 0 if it has none."""
    buffer = argument[0] if isinstance(argument, list) and argument else argument
    return buffer.nbytes if isinstance(buffer, np.ndarray) else 0


def sum_array_bytes(*instances):
    """Return the total size of the arrays that are attributes of `instances`."""
    return sum(
        value.nbytes for instance in instances for value in vars(instance).values() if isinstance(value, np.ndarray)
    )


def compute_completion_metrics(factor_state):
    """Return this process's memory metrics, and its work per mode: the entry count plus a per-row cost."""
    factors = factor_state.factors
    partitions = [partition for mode in factor_state.modes for partition in mode.partitions]
    row_cost = estimate_row_cost(factors.rank)
    return {
        "work": [
            len(partition.residuals) + row_cost * columns.shape[1]
            for partition, columns in zip(partitions, factors.local_columns, strict=True)
        ],
        "entry_bytes": sum_array_bytes(*partitions),
        "owned_row_bytes": sum(columns.nbytes for columns in factors.local_columns)
        + sum_array_bytes(*factor_state.modes),
        "replicated_bytes": sum(ids.nbytes for ids in factor_state.tensors[0].store.ids),
        "shared_bytes": factors.table.nbytes,
    }


def compute_boolean_metrics(cover):
    """Return this process's memory metrics, and its work per column update: the bytes of nonzero entries read."""
    factors = cover.factors
    replicated_bytes = sum_array_bytes(cover, factors)
    for mode in cover.modes:
        cache_tables, _, _ = factors.get_cache_tables(mode, 0)
        replicated_bytes += cache_tables.nbytes + factors.columns[mode].nbytes
    entry_bytes = sum(sum_array_bytes(partition, partition.packed, partition.sparse) for partition in cover.partitions)
    return {
        "work": compute_sweep_bytes(cover).ravel().tolist(),
        "entry_bytes": entry_bytes,
        "owned_row_bytes": 0,
        "replicated_bytes": replicated_bytes,
        "shared_bytes": 0,
    }


def count_messages(solver, comm):
    """Run one iteration of `solver`, and return the number and the total size of its collective calls."""
    CountingIntracomm.totals.clear()
    solver.run_iteration(lambda: comm.allreduce_scalar(0))  # A production checkpoint callback makes one collective.
    return {key: CountingIntracomm.totals[key] for key in ("message_count", "message_bytes")}


def main():
    """Print each process's metrics as JSON. The arguments are `STORE sals RANK SUBSET` or `STORE dbtf RANK`."""
    store_path, algorithm, *solver_arguments = sys.argv[1:]
    comm = Communicator(CountingIntracomm(MPI.COMM_WORLD))
    comm.machines = list(range(comm.size))  # Simulate one machine per process, so that no row is in shared memory.
    if algorithm == "sals":
        solver = create_sals_solver(store_path, *map(int, solver_arguments), comm)
        metrics = count_messages(solver, comm) | compute_completion_metrics(solver.context.state)
    else:
        solver = create_dbtf_solver(store_path, *map(int, solver_arguments), comm)
        metrics = count_messages(solver, comm) | compute_boolean_metrics(solver.cover)
    process_metrics = comm.gather(metrics)
    if comm.is_root:
        print(json.dumps(process_metrics))


if __name__ == "__main__":
    main()
