import faulthandler
import sys

import pytest
from hypothesis import HealthCheck, settings
from mpi4py import MPI

from mpifact.parallel.communicator import Communicator

TEST_TIMEOUT_SECONDS = 600

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=3)
settings.load_profile("seeded")


@pytest.fixture
def comm():
    return Communicator.from_mpi(None)


@pytest.fixture
def shared_directory(tmp_path):
    """Yield a temporary directory that is the same on all processes."""
    yield MPI.COMM_WORLD.bcast(tmp_path)
    MPI.COMM_WORLD.Barrier()


@pytest.fixture(autouse=True)
def _enforce_test_timeout():
    faulthandler.dump_traceback_later(TEST_TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def pytest_runtest_logreport(report):
    """Abort the MPI job if a test fails, because the other processes would deadlock in a collective."""
    if report.failed and MPI.COMM_WORLD.size > 1:
        print(f"\n{report.nodeid} failed on process {MPI.COMM_WORLD.rank}\n{report.longrepr}", flush=True)
        MPI.COMM_WORLD.Abort(1)


@pytest.fixture
def cli_messages(monkeypatch):
    """Keep command-line option names in messages, instead of translating them to Python keywords."""
    monkeypatch.setattr("mpifact.errors.use_cli_option_names", True)
