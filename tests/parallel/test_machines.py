"""Multi-machine behaviour, simulated by assigning different machine ids to local processes."""

import mmap

import numpy as np
import psutil
import pytest
from mpi4py import MPI

import mpifact
from mpifact.common import ceil_div
from mpifact.errors import InputError
from mpifact.parallel import memory
from mpifact.parallel.communicator import Communicator
from mpifact.parallel.job import abort_on_partial_failure
from mpifact.parallel.memory import MemoryFootprint, get_memory_per_process
from mpifact.parallel.shared_table import SharedTable
from mpifact.storage import shared_writer
from tests.helpers import compute_cp_tensor, create_planted_values, simulate_machines, write_file

pytestmark = [pytest.mark.mpi, pytest.mark.three_processes, pytest.mark.openmpi]
LAYOUTS = {
    "separate": lambda process: process,
    "cyclic": lambda process: process % 2,
    "block": lambda process: process - process % 2,
}
VALUES = create_planted_values((3, 14, 15), 2, 0.6, 0.2, seed=0)[0]
VALUES[:, 5] = np.nan
FIXED_PENALTY_OPTIONS = {
    "init": "random",
    "model": "bias",
    "lambda_": 1,
    "lambda_bias": 1,
    "iterations": 4,
    "tolerance": 0,
}
FITS = {
    "sampled": (mpifact.sals, {"rank": 3, "subset": 2, "iterations": 2}),
    "pooled": (mpifact.sals, {"rank": 3, "subset": 2, "lambda_": 1, "pooling": 0.9, "iterations": 3}),
    "coupled cdtf": (mpifact.cdtf, {"rank": 3, "coupled": VALUES[:, 0], **FIXED_PENALTY_OPTIONS}),
}


@pytest.fixture(scope="module", params=FITS)
def serial_fit(request):
    """Return the function and options of one of `FITS`, and its model from one process."""
    fit, options = FITS[request.param]
    return fit, options, fit(VALUES, test=VALUES, comm=MPI.COMM_SELF, **options)


# On fewer than 3 processes, "cyclic" equals "separate", and "block" is a single machine.
@pytest.mark.parametrize(
    "layout",
    ["separate", *(pytest.param(name, marks=pytest.mark.mpi(min_size=3)) for name in ("cyclic", "block"))],
)
def test_fit_is_independent_of_machine_layout(serial_fit, layout, shared_directory, monkeypatch):
    fit, options, serial_model = serial_fit
    simulate_machines(monkeypatch, LAYOUTS[layout])
    model = fit(VALUES, test=VALUES, output=shared_directory, checkpoint_interval=0.05, **options)
    np.testing.assert_allclose(
        compute_cp_tensor(mpifact.load(shared_directory).factors), compute_cp_tensor(serial_model.factors), atol=1e-6
    )
    assert model.summary["test_rmse"] == pytest.approx(serial_model.summary["test_rmse"])
    np.testing.assert_array_equal(
        np.loadtxt(shared_directory / "factor_matrices/3", delimiter=",")[:, 1:], model.factors[2]
    )


@pytest.mark.parametrize("has_mixed_widths", [False, True])
def test_processes_with_equal_row_width_share_table(has_mixed_widths, comm):
    width = 8 if has_mixed_widths and comm.index % 2 else 4
    local_rows = slice(2 * comm.index, 2 * comm.index + 2)
    with abort_on_partial_failure(comm):
        table = SharedTable(np.float64, width, comm)
        table.allocate_rows(2 * comm.size, width, 6 * comm.size)
        table.rows[local_rows] = comm.index + 1
        table.publish_rows([range(0, 2 * comm.size + 1, 2)], 3)
        rows = table.rows.copy()
    owners = np.repeat(np.arange(comm.size), 2)
    np.testing.assert_array_equal(rows[:, 2], owners + 1)
    np.testing.assert_array_equal(rows[:, 3] > 0, (owners % 2 == comm.index % 2) | (not has_mixed_widths))


def test_large_table_maps_same_memory_on_all_processes(comm):
    row_count = 600_001
    with abort_on_partial_failure(comm):
        table = SharedTable(np.float32, 16, comm)
        table.allocate_rows(row_count, 16, 0)
        table.rows[comm.index :: comm.size] = comm.index + 1
        table.fence()
        assert table.rows.ctypes.data % 64 == 0
        assert (table.rows == (np.arange(row_count) % comm.size + 1)[:, None]).all()


@pytest.fixture
def no_shared_memory(monkeypatch):
    usage = memory.shutil.disk_usage("/")._replace(free=10**6)
    monkeypatch.setattr(memory.shutil, "disk_usage", lambda _: usage)


@pytest.mark.mpi(min_size=2)
def test_fit_runs_without_shared_memory(no_shared_memory, caplog):
    model = mpifact.sals(VALUES, rank=3, subset=2, **FIXED_PENALTY_OPTIONS)
    assert caplog.text.count("/dev/shm has insufficient space") == 1
    serial_model = mpifact.sals(VALUES, rank=3, subset=2, comm=MPI.COMM_SELF, **FIXED_PENALTY_OPTIONS)
    np.testing.assert_allclose(compute_cp_tensor(model.factors), compute_cp_tensor(serial_model.factors), atol=1e-9)


@pytest.mark.mpi(min_size=2)
def test_memory_check_counts_shared_table_once(comm, monkeypatch, request):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(220 * comm.size))
    footprint = MemoryFootprint(0, 0, shared_bytes=20 * 10**6 * comm.size)
    footprint.check_memory_limit("lower the subset", comm)
    request.getfixturevalue("no_shared_memory")
    with pytest.raises(InputError, match=r"enlarge /dev/shm to hold .* of shared memory, or lower the subset"):
        footprint.check_memory_limit("lower the subset", comm)


@pytest.mark.parametrize(
    ("memberships", "files", "variables", "expected_megabytes"),
    [
        ("0::/job/step", {"job/memory.max": 600 << 20, "job/step/memory.max": "max"}, {}, 600),
        ("3:cpu:/\n4:memory:/job/step", {"memory/job/step/memory.limit_in_bytes": 300 << 20}, {}, 300),
        ("4:memory:/not/mounted/here", {"memory/memory.limit_in_bytes": 900 << 20}, {}, 900),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "12"}, 1200),
        ("0::/", {"memory.max": "max"}, {}, psutil.virtual_memory().total / 2**20),
    ],
)
def test_machine_memory_limit_is_divided_among_processes(
    memberships, files, variables, expected_megabytes, comm, shared_directory, monkeypatch
):
    for name, limit in files.items():
        (shared_directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_file(shared_directory / name, str(limit))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_PATH", write_file(shared_directory / "memberships", memberships))
    monkeypatch.setattr(memory, "_CGROUP_ROOT", shared_directory)
    assert get_memory_per_process(comm) == expected_megabytes * 2**20 // comm.size


def test_each_page_is_written_from_one_machine(shared_directory, comm, monkeypatch):
    write_bytes = shared_writer.write_bytes
    written_pages = set()
    page_size = mmap.PAGESIZE

    def record_and_write(path, offset, data):
        written_pages.update(range(offset // page_size, (offset + len(data) - 1) // page_size + 1))
        write_bytes(path, offset, data)

    monkeypatch.setattr(shared_writer, "write_bytes", record_and_write)
    simulate_machines(monkeypatch, LAYOUTS["separate"])

    for rng in map(np.random.default_rng, range(25)):
        lengths = rng.choice(
            [0, page_size, 2 * page_size, *rng.integers(3 * page_size, size=5)], rng.integers(9)
        ).tolist()
        path = write_file(shared_directory / "file", b"")
        data = np.random.default_rng(0).integers(1, 256, sum(lengths), np.uint8)
        bounds = np.cumsum([0, *lengths])
        written_pages.clear()
        writer = shared_writer.SharedWriter(path, comm)
        with writer.write_collectively():
            for index in range(comm.index, len(lengths), comm.size):
                writer.write(int(bounds[index]), data[bounds[index] : bounds[index + 1]])
        writer.flush_remote_writes()
        assert path.read_bytes() == data.tobytes()
        all_written_pages = [page for process_pages in comm.allgather(written_pages) for page in process_pages]
        assert sorted(all_written_pages) == list(range(ceil_div(len(data), page_size)))


def test_serial_communicator_runs_collectives_without_mpi():
    comm = Communicator.create_serial()
    assert comm.allreduce_objects([1], list.__add__) == [1]
    assert comm.gather(1) == [1]
