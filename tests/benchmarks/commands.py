"""Run commands in subprocesses, and measure their wall-clock time and peak memory."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import mpifact
from tests.helpers import MPIRUN, ROOT

_PEAK_MEMORY_WRAPPER = [sys.executable, "-S", Path(__file__).with_name("peak.py")]


@dataclass(frozen=True)
class CommandResult:
    seconds: float
    stdout: str
    peak_bytes: list[int]  # The peak memory of each process. Empty unless `measure_memory` was true.


@dataclass(frozen=True)
class FitResult(CommandResult):
    summary: dict
    history: list[dict]

    @property
    def iteration_seconds(self):
        """The median iteration time in seconds, excluding the first iteration, which also loads the kernels."""
        return statistics.median(np.diff([metrics["elapsed_time"] for metrics in self.history])) / 1000


def run_command(command, processes=1, measure_memory=False, cwd=ROOT, **environment):
    """Run `command`, under mpirun if `processes` > 1, assert that it succeeds, and return a `CommandResult`."""
    if measure_memory:
        command = [*_PEAK_MEMORY_WRAPPER, *command]
    if processes > 1:
        command = [*MPIRUN, "-n", processes, *command]
    arguments = list(map(str, command))
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment
    start_time = time.perf_counter()
    process = subprocess.run(arguments, capture_output=True, text=True, cwd=cwd, env=environment)
    seconds = time.perf_counter() - start_time
    assert process.returncode == 0, f"{' '.join(arguments)} exited with status {process.returncode}:\n{process.stderr}"
    peak_bytes = list(map(int, re.findall(r"peak bytes: (\d+)", process.stderr)))
    return CommandResult(seconds, process.stdout, peak_bytes)


def run_mpifact(*arguments, processes=2, **run_options):
    return run_command([sys.executable, "-m", "mpifact", *arguments], processes, **run_options)


def run_fit(context, *arguments, **run_options):
    """Run the fit command `arguments` with its output in `context.result_directory`, and return a `FitResult`."""
    result = run_mpifact(*arguments, "-o", context.result_directory, "--force", **run_options)
    model = mpifact.load(context.result_directory)
    return FitResult(result.seconds, result.stdout, result.peak_bytes, model.summary, model.history)


def run_worker(module_name, *arguments, processes=2, **run_options):
    """Run the module `module_name` as an MPI job. Return the JSON value that it prints, and the `CommandResult`."""
    result = run_command([sys.executable, "-m", module_name, *arguments], processes, **run_options)
    return json.loads(result.stdout), result


def build_published_options(rank, subset, epoch_count, lambda_=10):
    """Return the options that run exactly `epoch_count` epochs of the published algorithm, with no tuning."""
    return [
        f"--rank={rank}",
        f"--subset={subset}",
        f"--iterations={epoch_count}",
        f"--lambda={lambda_}",
        "--model=parafac",
        "--init=random",
        "--tolerance=0",
        "--no-text",
    ]


def measure_seconds(task):
    start_time = time.perf_counter()
    task()
    return time.perf_counter() - start_time


def preload_libraries():
    """Run a minimal fit, so that a later measurement in this process excludes mpifact's lazy imports."""
    mpifact.sals([[1, 2], [3, 4]], rank=1)
