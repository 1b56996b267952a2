"""Run SPLATT and cmfrec on 2 threads, and parse their output."""

import json
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.benchmarks.commands import CommandResult, run_command

MAX_RMSE_DIFFERENCE = 0.2  # The tolerance on the training RMSE, since the programs' initial factors differ.


@dataclass(frozen=True)
class EpochMeasurement:
    """A program's epoch time, with the entry count, rank and training RMSE that identify the problem."""

    entry_count: int
    rank: int
    training_rmse: float
    epoch_seconds: float

    def assert_same_problem(self, other):
        """Assert that `other` has the same entry count and rank, and a similar training RMSE."""
        assert (self.entry_count, self.rank) == (other.entry_count, other.rank), (self, other)
        assert abs(self.training_rmse - other.training_rmse) < MAX_RMSE_DIFFERENCE, (self, other)


@dataclass(frozen=True)
class SplattResult:
    measurement: EpochMeasurement
    command_result: CommandResult
    min_test_rmse: float  # The minimum test RMSE over all epochs.


def run_splatt(binary, train_path, test_path, algorithm, rank, epoch_count, lambda_):
    options = f"-a {algorithm} -r {rank} -i {epoch_count} -t 2 --reg={lambda_} --seed=1 --tol=-1 --nowrite".split()
    result = run_command([binary, "complete", *options, train_path, test_path], measure_memory=True)
    epoch_rows = re.findall(r"^epoch:.*RMSE-tr: (\S+) +RMSE-vl: (\S+) +time: ([\d.]+)s", result.stdout, re.MULTILINE)
    assert len(epoch_rows) == epoch_count + 1, f"expected {epoch_count + 1} 'epoch:' lines, got:\n{result.stdout}"
    training_rmses, test_rmses, elapsed_seconds = np.array(epoch_rows, float).T
    measurement = EpochMeasurement(
        entry_count=int(re.search(r"NNZ=(\d+)", result.stdout)[1]),
        rank=int(re.search(r"NFACTORS=(\d+)", result.stdout)[1]),
        training_rmse=training_rmses[-1],
        epoch_seconds=statistics.median(np.diff(elapsed_seconds)),
    )
    return SplattResult(measurement, result, test_rmses.min())


def run_cmfrec(interpreter, train_path, rank, epoch_count, lambda_):
    script_path = Path(__file__).with_name("cmfrec_epochs.py")
    result = run_command([interpreter, script_path, train_path, rank, lambda_, epoch_count])
    return EpochMeasurement(**json.loads(result.stdout))
