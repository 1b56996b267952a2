"""Strong scaling: the same workload on 1, 2, 4, ... processes, up to this machine's core count."""

import os
from functools import partial

from tests.benchmarks.commands import build_published_options, run_fit, run_mpifact
from tests.benchmarks.context import format_seconds
from tests.benchmarks.tensors import get_ratings_paths, get_ratings_store, get_synthetic_store


def measure_epoch(context, process_count, rank, subset, epoch_count):
    store = get_ratings_store(context, "ratings3")
    options = build_published_options(rank, subset, epoch_count)
    return run_fit(context, "sals", store.path, *options, processes=process_count).iteration_seconds


def measure_default_sals(context, process_count):
    return run_fit(context, "sals", get_ratings_store(context, "ratings3").path, processes=process_count).seconds


def measure_conversion(context, process_count):
    train_path, _ = get_ratings_paths(context, "ratings3")
    store_path = context.output_directory / "converted.h5"
    return run_mpifact("convert", train_path, "-o", store_path, "--force", processes=process_count).seconds


def run_dbtf(context, process_count, *options):
    store = get_synthetic_store(context, "blocks", (2048,) * 3)
    return run_fit(context, "dbtf", store.path, *options, processes=process_count)


def measure_dbtf_sweep(context, process_count):
    return run_dbtf(context, process_count, "--effort=0", "--iterations=8", "--tolerance=0").iteration_seconds


def measure_default_dbtf(context, process_count):
    return run_dbtf(context, process_count).seconds


# The workload functions. Each takes the context and a process count, and returns a time in seconds.
WORKLOADS = {
    "SALS epoch, rank 10": partial(measure_epoch, rank=10, subset=10, epoch_count=8),
    "SALS epoch, rank 40": partial(measure_epoch, rank=40, subset=40, epoch_count=4),
    "CDTF epoch, rank 10": partial(measure_epoch, rank=10, subset=1, epoch_count=8),
    "`sals`, default fit": measure_default_sals,
    "`convert`": measure_conversion,
    "DBTF sweep": measure_dbtf_sweep,
    "`dbtf`, default fit": measure_default_dbtf,
}


def run_benchmark(context):
    core_count = len(os.sched_getaffinity(0))
    process_counts = [2**exponent for exponent in range(core_count.bit_length())]
    run_mpifact("compile", processes=1)
    panels = []
    context.start_table("Processes", *process_counts)
    for name in filter(context.is_selected, WORKLOADS):
        durations = [WORKLOADS[name](context, process_count) for process_count in process_counts]
        speedups = [durations[0] / seconds for seconds in durations]
        context.add_row(name, format_seconds(durations[0]), *(f"{speedup:.1f}x" for speedup in speedups[1:]))
        curves = {
            "mpifact": list(zip(process_counts, speedups, strict=True)),
            "ideal": [(process_count, process_count) for process_count in process_counts],
        }
        panels.append(({"xlabel": "processes", "ylabel": "speed-up", "title": name.replace("`", "")}, curves))
    context.plot_curves(panels)
