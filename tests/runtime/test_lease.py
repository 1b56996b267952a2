"""Leases on output directories."""

import os
import subprocess
import sys
import threading
import time

import pytest

import mpifact
from mpifact.runtime import lease

ONES = [("ann", "tea"), ("bob", "tea")]


@pytest.fixture(autouse=True)
def _short_timeouts(monkeypatch):
    monkeypatch.setattr(lease, "_HEARTBEAT_INTERVAL", 0.2)
    monkeypatch.setattr(lease, "_HEARTBEAT_TIMEOUT", 1.0)


def test_lease_needs_no_file_locks(tmp_path, monkeypatch):
    for function_name in ("flock", "lockf", "fcntl"):
        monkeypatch.delattr(f"fcntl.{function_name}")
    assert mpifact.dbtf(ONES, output=tmp_path, rank=1).summary["error"] == 0


def test_running_remote_job_keeps_lease(tmp_path, monkeypatch):
    (tmp_path / ".mpifact").mkdir()
    monkeypatch.setattr(lease, "_get_host_id", iter(["remote", "local", "local"]).__next__)
    with lease.acquire_lease(tmp_path / ".mpifact"), pytest.raises(mpifact.InputError, match="another job"):
        mpifact.dbtf(ONES, output=tmp_path)


@pytest.mark.parametrize("age", [0, 3600, -3600])
def test_lease_of_killed_remote_job_expires(age, tmp_path):
    stale_lease = tmp_path / ".mpifact/claim-remote-0-1-abc"
    stale_lease.parent.mkdir()
    stale_lease.touch()
    os.utime(stale_lease, (time.time() - age,) * 2)
    mpifact.dbtf(ONES, output=tmp_path, resume=True)
    assert not stale_lease.parent.exists()


def test_suspended_job_keeps_lease_until_killed(tmp_path):
    code = (
        "import os, pathlib, signal\n"
        "from mpifact.runtime.lease import acquire_lease\n"
        "with acquire_lease(pathlib.Path()): os.kill(os.getpid(), signal.SIGSTOP)"
    )
    job = subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, start_new_session=True)
    os.waitpid(job.pid, os.WUNTRACED)
    with pytest.raises(lease.LeaseHeldError), lease.acquire_lease(tmp_path):
        pass
    job.kill()
    job.wait()
    with lease.acquire_lease(tmp_path):
        assert len(list(tmp_path.iterdir())) == 1


def test_at_most_one_concurrent_job_acquires_lease(tmp_path):
    start_barrier = threading.Barrier(6)
    end_barrier = threading.Barrier(6)
    acquisitions = []

    def try_acquire_lease():
        start_barrier.wait()
        try:
            with lease.acquire_lease(tmp_path):
                acquisitions.append(True)
                end_barrier.wait()
        except lease.LeaseHeldError:
            end_barrier.wait()

    threads = [threading.Thread(target=try_acquire_lease) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(acquisitions) <= 1
