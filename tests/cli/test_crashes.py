"""Signal and kill running jobs. MPIFACT_KILLS sets the number of kills per solver."""

import contextlib
import os
import shutil
import signal
import subprocess

import numpy as np
import psutil
import pytest

import mpifact
from tests.helpers import BIN_DIRECTORY, ROOT, build_cli_command, compute_cp_tensor, run_cli

TRAIN = ROOT / "data/delays.train.csv"
FIT_ARGUMENTS = {
    "dbtf": [ROOT / "data/departures.tsv", "--effort=0.3"],
    "sals": [TRAIN, "--rank=4", "--iterations=3"],
    "cdtf": [TRAIN, "--rank=4", "--iterations=60", "--model=bias", "--lambda=99", "--lambda-bias=3", "--init=random"],
}


def start_job(*arguments, log_prefix):
    """Start a 2-process job, wait for a log line with `log_prefix`, and return the launcher and its workers."""
    job = subprocess.Popen(
        build_cli_command(*arguments, "--verbose", processes=2),
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
    )
    assert any(line.startswith(log_prefix) for line in job.stderr)
    return job, [
        child
        for child in psutil.Process(job.pid).children(recursive=True)
        if str(BIN_DIRECTORY / "mpifact") in child.cmdline()[:2]
    ]


def kill_before_completion(arguments, output_directory, log_prefix, delay, process_index):
    """Kill one process `delay` seconds after `log_prefix`. Retry with a shorter `delay` if the job finishes first."""
    for attempt_delay in (delay, delay / 4, delay / 16, 0, 0):
        shutil.rmtree(output_directory, ignore_errors=True)
        job, processes = start_job(*arguments, output_directory, log_prefix=log_prefix)
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(attempt_delay)
        if len(processes) == 2:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes[process_index].kill()
        stderr = job.communicate(timeout=30)[1]
        if not (output_directory / "summary.json").exists():
            assert len(processes) == 2 and job.returncode != 0, stderr
            return
        assert mpifact.load(output_directory).rank  # A kill after publication leaves a valid result.
    pytest.fail(f"the job finished before every kill after {log_prefix!r}")


@pytest.mark.kill
@pytest.mark.parametrize("solver", FIT_ARGUMENTS)
def test_killed_job_leaves_valid_files_and_resumes(solver, tmp_path):
    fit_arguments = [solver, *FIT_ARGUMENTS[solver], "--checkpoint-interval=0.02", "--resume", "-o"]
    run_cli(*fit_arguments, tmp_path / "uninterrupted", processes=2)
    uninterrupted = mpifact.load(tmp_path / "uninterrupted")
    rng = np.random.default_rng(0)
    for kill_index in range(int(os.environ.get("MPIFACT_KILLS", 3))):
        output_directory = tmp_path / str(kill_index)
        is_during_write = kill_index % 3 == 2
        log_prefix = f"iteration {len(uninterrupted.history)}:" if is_during_write else "reading"
        delay = rng.random() * (0.02 if is_during_write else uninterrupted.summary["seconds"]["fitting"] + 0.3)
        kill_before_completion(fit_arguments, output_directory, log_prefix, delay, process_index=kill_index % 2)
        if (output_directory / "model.h5").exists():
            assert mpifact.load(output_directory).rank == uninterrupted.rank
        is_publishing = (output_directory / ".mpifact/ready").exists()
        has_checkpoint = (output_directory / ".mpifact/checkpoint.h5").exists()
        resumed = run_cli(*fit_arguments, output_directory, processes=1 + kill_index % 3)
        if not is_publishing:
            assert has_checkpoint or not is_during_write
            assert ("resuming from" in resumed.stderr) == has_checkpoint
        np.testing.assert_allclose(
            compute_cp_tensor(mpifact.load(output_directory).factors),
            compute_cp_tensor(uninterrupted.factors),
            atol=1e-5,
        )
        assert len((output_directory / "factor_matrices/1").read_text().splitlines()) == uninterrupted.shape[0]


@pytest.mark.kill
@pytest.mark.parametrize(
    "stop_signal", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT], ids=lambda stop_signal: stop_signal.name
)
def test_signal_to_one_process_saves_checkpoint_and_exits_75(stop_signal, tmp_path):
    fit_arguments = [
        "sals",
        TRAIN,
        "--model=parafac",
        "--lambda=9",
        "--init=random",
        "--iterations=999999",
        "--tolerance=0",
    ]
    job, processes = start_job(*fit_arguments, "-o", tmp_path, log_prefix="iteration 3")
    processes[-1].send_signal(stop_signal)
    assert job.communicate(timeout=30)[1].count("checkpoint saved") == 1
    assert job.returncode == 75
    assert (tmp_path / ".mpifact/checkpoint.h5").exists()


def test_mismatched_launcher_is_reported():
    process = run_cli("info", TRAIN, expected_status=2, SLURM_STEP_NUM_TASKS="4")
    assert "the launcher does not match the loaded MPI library" in process.stderr


@pytest.mark.slow
def test_fit_succeeds_with_unwritable_kernel_cache(tmp_path):
    (tmp_path / "file").touch()
    process = run_cli(
        "cdtf", *FIT_ARGUMENTS["cdtf"], "-o", tmp_path / "out", MPIFACT_CACHE=str(tmp_path / "file/cache")
    )
    assert "compiling" in process.stderr
