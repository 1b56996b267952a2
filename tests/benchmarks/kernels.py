"""The throughput of the main kernels, as a fraction of the peak of the same two cores in the same job."""

import cProfile
import json
import pstats
import sys

import numpy as np

from mpifact.jit.compiler import compile_kernel
from mpifact.jit.vectors import REGISTER_BYTES, load, store
from mpifact.parallel.communicator import Communicator
from tests.benchmarks.commands import measure_seconds, run_worker
from tests.benchmarks.solvers import compute_sweep_bytes, create_dbtf_solver, create_sals_solver
from tests.benchmarks.tensors import get_ratings_store, get_synthetic_store

PROFILED_ITERATION_COUNT = 4
PEAK_REPEAT_COUNT = 5
LANE_COUNT = 2 * REGISTER_BYTES // 8  # Two registers of float64.
BYTES_PER_ENTRY_VISIT = 2 * 4 + 2 * 8  # Two indices are read, and a residual is read and written.


def run_benchmark(context):
    ratings_path = get_ratings_store(context, "ratings3").path
    blocks_path = get_synthetic_store(context, "blocks", (2048,) * 3).path
    # Unless this variable is set, numba does not report kernel calls to cProfile.
    (peak_rates, kernel_rates), _ = run_worker(__name__, ratings_path, blocks_path, NUMBA_ENABLE_SYS_MONITORING="1")
    percentages = {}
    context.start_table("Kernel", "Rate", "Peak", "Fraction of peak")
    for name, rate, unit in kernel_rates:
        peak_rate = peak_rates[unit]
        percentages[name] = 100 * rate / peak_rate
        context.add_row(name, f"{rate / 1e9:.1f} G{unit}/s", f"{peak_rate / 1e9:.0f}", f"{rate / peak_rate:.0%}")
    context.plot_bars(percentages, "% of the peak")


@compile_kernel
def run_multiply_adds(values, repeat_count):
    """Run `repeat_count` fused multiply-adds on each of ten independent registers, which saturates the FMA units."""
    x = load(values, 0, LANE_COUNT)
    a, b, c, d, e = x, x + x, x * x, x - x, x / x
    for _ in range(repeat_count):
        a, b, c, d, e = a * x + x, b * x + x, c * x + x, d * x + x, e * x + x
    store(values, 0, a + b + c + d + e)


def measure_peak_rates(comm):
    """Return the peak rates of multiply-adds in registers and of in-place addition, by unit, summed over `comm`."""

    def measure_max_rate(task, work):
        return max(comm.allreduce_scalar(work / measure_seconds(task)) for _ in range(PEAK_REPEAT_COUNT))

    repeat_count = 10**7
    flop_count = 10 * repeat_count * LANE_COUNT
    array = np.ones(2**26)
    return {
        "flop": measure_max_rate(lambda: run_multiply_adds(np.full(LANE_COUNT, 0.5), repeat_count), flop_count),
        "B": measure_max_rate(lambda: np.add(array, 1, array), 2 * array.nbytes),
    }


def profile_kernels(solver, comm, *kernel_names):
    """Return the seconds that an iteration of `solver` spends in each of `kernel_names`, averaged over `comm`."""
    with cProfile.Profile() as profile:
        for _ in range(PROFILED_ITERATION_COUNT):
            solver.run_iteration(lambda: None)
    local_seconds = dict.fromkeys(kernel_names, 0.0)
    for (_, _, function_name), (_, _, self_seconds, _, _) in pstats.Stats(profile).stats.items():
        if function_name in local_seconds:  # A kernel may have several specialisations with the same name.
            local_seconds[function_name] += self_seconds

    mean_seconds = []
    for name in kernel_names:
        total_seconds = comm.allreduce_scalar(local_seconds[name])
        assert total_seconds > 0, f"the profile has no calls to a kernel named {name!r}"
        mean_seconds.append(total_seconds / comm.size / PROFILED_ITERATION_COUNT)
    return mean_seconds


def measure_completion_rates(store_path, comm):
    """Yield the name, the rate and the unit of each completion kernel, on the 3-way tensor at `store_path`."""
    for rank in (10, 40):
        solver = create_sals_solver(store_path, rank, rank, comm)
        equation_seconds, solve_seconds = profile_kernels(solver, comm, "add_equations", "solve_rows")
        visit_count = 3 * solver.context.state.entry_counts[0]  # An epoch visits each entry once for each mode.
        row_count = sum(mode.length for mode in solver.context.state.modes)
        flops_per_visit = (rank + 1) * (rank + 2) + rank
        flops_per_solve = rank**3 / 3 + 2 * rank**2
        yield f"SALS equations, rank {rank}", visit_count * flops_per_visit / equation_seconds, "flop"
        yield f"SALS solves, rank {rank}", row_count * flops_per_solve / solve_seconds, "flop"

    streamed_bytes = visit_count * BYTES_PER_ENTRY_VISIT
    [seconds] = profile_kernels(create_sals_solver(store_path, 10, 1, comm), comm, "add_column_equations")
    yield "CDTF column", 10 * streamed_bytes / seconds, "B"  # One pass for each column.
    [seconds] = profile_kernels(create_sals_solver(store_path, 20, 10, comm), comm, "add_estimates")
    yield "Residual update, subset 10", 4 * streamed_bytes / seconds, "B"  # Two passes for each of the two subsets.


def measure_dbtf_rate(store_path, comm):
    """Return the name, the rate and the unit of the kernel that counts ones, on the tensor at `store_path`."""
    solver = create_dbtf_solver(store_path, 10, comm)
    sweep_bytes = comm.allreduce_scalar(compute_sweep_bytes(solver.cover).sum())
    [seconds] = profile_kernels(solver, comm, "count_ones")
    return "DBTF ones", sweep_bytes / seconds, "B"


def main():
    ratings_path, blocks_path = sys.argv[1:]
    comm = Communicator.from_mpi(None)
    peak_rates = measure_peak_rates(comm)
    kernel_rates = [*measure_completion_rates(ratings_path, comm), measure_dbtf_rate(blocks_path, comm)]
    if comm.is_root:
        print(json.dumps([peak_rates, kernel_rates]))


if __name__ == "__main__":
    main()
