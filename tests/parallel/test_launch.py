"""Launcher detection and job termination, tested with subprocesses."""

import logging
import os
import pty
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import mpifact
from mpifact.jit.compiler import compile_kernel
from mpifact.parallel import signals
from mpifact.parallel.launch import LaunchInfo
from tests.helpers import BIN_DIRECTORY, MPIRUN, ROOT, run_cli

TRAIN = ROOT / "data/delays.train.csv"
MISSING_MPI_ENVIRONMENT = {"MPI4PY_LIBMPI": "/absent/libmpi.so"}


def run_python(code, processes=1, **environment):
    launcher = [*MPIRUN, "-n", str(processes)] if processes > 1 else []
    command = [*launcher, sys.executable, "-c", f"import mpifact\n{code}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=100)


@pytest.mark.slow
def test_single_process_runs_without_mpi_library(tmp_path):
    assert "Usage" in run_cli("sals", "--help", **MISSING_MPI_ENVIRONMENT).stdout
    run_cli("sals", TRAIN, "--rank=2", "--iterations=1", "-o", tmp_path, **MISSING_MPI_ENVIRONMENT)
    result = run_python(f"print(mpifact.load({str(tmp_path)!r}).to_dense().shape)", **MISSING_MPI_ENVIRONMENT)
    assert result.stdout == f"{mpifact.load(tmp_path).shape}\n"


def test_multiple_processes_report_missing_mpi_library_once():
    assert run_cli("--help", processes=2, **MISSING_MPI_ENVIRONMENT).stdout.count("Usage") == 1
    result = run_cli("info", TRAIN, processes=2, expected_status=2, **MISSING_MPI_ENVIRONMENT)
    assert result.stderr.count("requires an MPI library") == 1


def test_python_api_rejects_mismatched_launcher():
    result = run_python("mpifact.dbtf([(1, 2)])", SLURM_STEP_NUM_TASKS="4")
    assert "4 processes, but MPI_COMM_WORLD has size 1" in result.stderr


@pytest.mark.slow
def test_unexpected_exception_on_one_process_aborts_job():
    result = run_python(
        "from mpi4py import MPI\n"
        "from mpifact.completion.optimizers import sals\n"
        "if MPI.COMM_WORLD.rank: sals.update_mode = None\n"
        f"mpifact.sals({str(TRAIN)!r})",
        processes=2,
    )
    assert result.returncode == 1
    assert "'NoneType' object is not callable" in result.stderr


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, LaunchInfo(0, 1)),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "3", "PMIX_RANK": "3"}, LaunchInfo(3, 8)),
        ({"SLURM_STEP_NUM_TASKS": "1", "OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6"}, LaunchInfo(5, 6)),
        ({"PALS_RANKID": "2"}, LaunchInfo(2, None)),
    ],
)
def test_launch_info_is_read_from_environment(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    assert LaunchInfo.from_environment() == expected


@pytest.mark.slow
def test_interactive_slurm_commands_run_serially(tmp_path):
    step_environment = {
        "SLURM_STEP_NUM_TASKS": "4",
        "SLURM_PTY_PORT": "1",
        "PMI_RANK": "0",
        "PMI_SIZE": "4",
        "PMI_FD": "99",
    }
    info_command = f"{BIN_DIRECTORY}/mpifact info {TRAIN} >> {tmp_path}/stdout.txt"
    controller_fd, terminal_fd = pty.openpty()
    script = f"export SLURM_TASK_PID=$$; {info_command}; {info_command}; :"
    shell_command = ["setsid", "--wait", "--ctty", "bash", "--norc", "-ic", script]
    subprocess.run(
        shell_command,
        stdin=terminal_fd,
        stdout=terminal_fd,
        stderr=terminal_fd,
        env=os.environ | step_environment,
        timeout=100,
    )
    os.close(controller_fd)
    os.close(terminal_fd)
    assert (tmp_path / "stdout.txt").read_text().count("entries  6,106") == 2


@compile_kernel
def spin_until_set(flags):
    """Busy-wait for up to 10**10 iterations, and return whether another thread set one of `flags`."""
    iteration = 0
    while iteration < 10**10 and not flags[iteration % len(flags)]:
        iteration += 1
    return iteration < 10**10


def test_signal_is_logged_while_kernel_runs(monkeypatch):
    flags = np.zeros(8, np.int64)
    spin_until_set(flags + 1)  # Compile the kernel before the timer starts.
    monkeypatch.setattr(logging.getLogger("mpifact"), "warning", lambda _: flags.fill(1))
    with signals.catch_stop_signals():
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        assert spin_until_set(flags)
