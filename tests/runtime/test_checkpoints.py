"""Checkpoints, and the protection of files in the output directory."""

import errno

import numpy as np
import pytest
from mpi4py import MPI

import mpifact
from mpifact.errors import InputError, JobError, JobInterruptedError, NoProgressError
from mpifact.parallel import signals
from mpifact.runtime.inputs import InputPaths
from mpifact.runtime.output_directory import OutputDirectory
from mpifact.runtime.settings import OutputOptions
from mpifact.storage import shared_writer
from mpifact.storage.hdf5_reader import SavedFile
from tests.helpers import compute_cp_tensor, create_planted_blocks, create_planted_values, send_signal_every, write_file

pytestmark = pytest.mark.mpi
ONES = create_planted_blocks((14, 15, 16), 6, 0.3, 0.2, seed=0)[0]
VALUES = create_planted_values((3, 14, 15), 2, 0.6, 0.2, seed=0)[0]
PUBLISHED_OPTIONS = {"init": "random", "model": "bias", "lambda_": 1, "lambda_bias": 1, "iterations": 9, "tolerance": 0}
FITS = {
    "search": (mpifact.dbtf, ONES, {"rank": 4, "effort": 0.2, "starts": 2}),
    "paper": (mpifact.dbtf, ONES, {"rank": 4, "init": "random", "starts": 5, "iterations": 4, "tolerance": 0}),
    "boolean rank": (mpifact.dbtf, ONES, {"rank": "auto", "effort": 0.1}),
    "tucker": (mpifact.dbtf, ONES, {"core": (2, 2, 3), "effort": 0.05}),
    "tuning": (mpifact.sals, VALUES, {"rank": 2, "iterations": 4, "test": VALUES}),
    "completion rank": (
        mpifact.sals,
        VALUES,
        {"rank": "auto", "iterations": 2, "subset": 2, "model": "parafac", "pooling": 0},
    ),
    "momentum": (mpifact.sals, VALUES, {"rank": 5, "subset": 2, "lambda_": 1, "iterations": 9, "test": VALUES}),
    "coupled cdtf": (mpifact.cdtf, VALUES, {"rank": 3, "coupled": VALUES[:, 0], **PUBLISHED_OPTIONS}),
}
SLOW_FITS = ("boolean rank", "tucker", "tuning", "completion rank", "momentum")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW_FITS else name for name in FITS]
)
def test_repeatedly_interrupted_run_matches_uninterrupted_run(name, shared_directory, comm, monkeypatch):
    fit, data, options = FITS[name]
    uninterrupted = fit(data, comm=MPI.COMM_SELF, **options)
    resumed = None
    interruption_count = 0
    send_signal_every(max(2, len(uninterrupted.preparation) // 3), monkeypatch, comm)
    while resumed is None:
        try:
            resumed = fit(data, output=shared_directory, resume=True, **options)
        except JobInterruptedError:
            interruption_count += 1
            assert not (shared_directory / "summary.json").exists()
    assert interruption_count > 1
    np.testing.assert_allclose(compute_cp_tensor(resumed.factors), compute_cp_tensor(uninterrupted.factors), atol=1e-6)
    assert len(resumed.history) == len(uninterrupted.history)
    assert len(resumed.preparation) == len(uninterrupted.preparation)
    assert comm.run_on_root(lambda: not (shared_directory / ".mpifact").exists())


@pytest.mark.three_processes
@pytest.mark.openmpi
def test_checkpoint_is_saved_between_subsets_of_epoch(shared_directory, comm, monkeypatch):
    options = PUBLISHED_OPTIONS | {"rank": 6, "subset": 2, "iterations": 1, "test": VALUES}
    uninterrupted = mpifact.sals(VALUES, **options)
    send_signal_every(1, monkeypatch, comm)
    for subset_count in (0, 1, 2):
        with pytest.raises(JobInterruptedError):
            mpifact.sals(VALUES, output=shared_directory, resume=True, **options)
        state = comm.run_on_root(
            lambda: SavedFile(shared_directory / ".mpifact/checkpoint.h5", "checkpoint").metadata["state"]
        )
        assert state["history"] == []
        assert state["epoch"]["completed_subset_count"] == subset_count
    monkeypatch.undo()
    resumed = mpifact.sals(VALUES, output=shared_directory, resume=True, **options)
    for metric in ("train_rmse", "test_rmse"):
        assert resumed.summary[metric] == pytest.approx(uninterrupted.summary[metric], rel=1e-9)


def test_step_without_checkpoint_aborts_after_grace_period(shared_directory, monkeypatch):
    monkeypatch.setattr(signals, "GRACE_PERIOD_SECONDS", 0)
    monkeypatch.setattr(signals, "arrival_times", [0.0])
    monkeypatch.setattr("mpifact.storage.progress.ConversionProgress.save_if_due", lambda *_: None)
    with pytest.raises(NoProgressError):
        mpifact.sals(VALUES, output=shared_directory)


def test_resume_rejects_different_data_or_settings(shared_directory, comm, monkeypatch):
    send_signal_every(3, monkeypatch, comm)
    with pytest.raises(JobInterruptedError):
        mpifact.sals(VALUES, output=shared_directory, **PUBLISHED_OPTIONS)
    monkeypatch.undo()
    for data, options, expected_message in [
        (VALUES, {}, "contains an unfinished run"),
        (VALUES + 1, {"resume": True}, "other data"),
        (VALUES, {"resume": True, "test": VALUES}, "other test data"),
        (VALUES, {"resume": True, "seed": 1}, "seed=0, not 1"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            mpifact.sals(data, output=shared_directory, **PUBLISHED_OPTIONS | options)
    histories = [
        mpifact.sals(VALUES, output=shared_directory, resume=True, **PUBLISHED_OPTIONS).history for _ in range(2)
    ]
    assert histories[0] == histories[1]
    with pytest.raises(InputError, match="the result in"):
        mpifact.sals(VALUES, output=shared_directory, resume=True, **PUBLISHED_OPTIONS | {"rank": 2})


@pytest.mark.three_processes
@pytest.mark.openmpi
def test_full_disk_preserves_previous_checkpoint(shared_directory, comm, monkeypatch):
    write_bytes = shared_writer.write_bytes
    allowed_writes = iter(range(3))

    def write_until_disk_full(path, offset, data):
        if path.name == "checkpoint-2.h5" and next(allowed_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        write_bytes(path, offset, data)

    monkeypatch.setattr(shared_writer, "write_bytes", write_until_disk_full)
    with pytest.raises(JobError, match="No space left"):
        mpifact.sals(VALUES, output=shared_directory, checkpoint_interval=0, **PUBLISHED_OPTIONS)
    monkeypatch.undo()
    assert (shared_directory / ".mpifact/checkpoint.h5").exists()
    resumed = mpifact.sals(VALUES, output=shared_directory, resume=True, **PUBLISHED_OPTIONS)
    np.testing.assert_allclose(resumed.factors[1], mpifact.sals(VALUES, **PUBLISHED_OPTIONS).factors[1], atol=1e-9)


def test_force_replaces_only_managed_files_after_success(shared_directory, comm):
    mpifact.sals(VALUES, output=shared_directory, **PUBLISHED_OPTIONS)
    unmanaged_file = write_file(shared_directory / "factor_matrices/notes", "unmanaged")
    with pytest.raises(InputError, match="force=True"):
        mpifact.dbtf(ONES, output=shared_directory)
    with pytest.raises(InputError, match="no such file"):
        mpifact.dbtf(shared_directory / "absent.csv", output=shared_directory, force=True)
    assert mpifact.load(shared_directory).biases
    mpifact.sals(
        shared_directory / "tensor.h5",
        output=shared_directory,
        force=True,
        **PUBLISHED_OPTIONS | {"model": "parafac", "lambda_bias": None},
    )
    assert unmanaged_file.read_text() == "unmanaged\n"
    assert (shared_directory / "tensor.h5").exists()
    assert not (shared_directory / "biased_terms").exists()


@pytest.mark.parametrize("file_name", ["summary.json", "model.h5", "tensor.h5", "factor_matrices"])
def test_force_does_not_overwrite_unmanaged_file(file_name, shared_directory):
    unmanaged_file = write_file(shared_directory / file_name, "{}")
    with pytest.raises(InputError, match=f"{file_name} exists and is not part of an mpifact result"):
        mpifact.dbtf(ONES, output=shared_directory, force=True)
    assert unmanaged_file.read_text() == "{}\n"
    assert list(shared_directory.iterdir()) == [unmanaged_file]


@pytest.mark.openmpi
def test_second_job_cannot_use_leased_directory(shared_directory, comm):
    with (
        OutputDirectory(shared_directory).acquire_lease(OutputOptions(), InputPaths(), comm),
        pytest.raises(InputError, match="another job"),
    ):
        mpifact.dbtf(ONES, output=shared_directory, force=True)


def test_resuming_finished_fit_writes_estimates_for_new_query(shared_directory):
    model = mpifact.sals(VALUES, output=shared_directory, query=[(0, 0, 0)], **PUBLISHED_OPTIONS)
    files = sorted(shared_directory.rglob("*"))
    store_inode = (shared_directory / "tensor.h5").stat().st_ino
    mpifact.sals(VALUES, output=shared_directory, resume=True, query=[(1, 2, 3), (2, 1, 0)], **PUBLISHED_OPTIONS)
    expected = np.c_[[(1, 2, 3), (2, 1, 0)], model.predict([(1, 2, 3), (2, 1, 0)])]
    np.testing.assert_allclose(np.loadtxt(shared_directory / "estimate.out", delimiter=","), expected)
    assert sorted(shared_directory.rglob("*")) == files
    assert (shared_directory / "tensor.h5").stat().st_ino == store_inode
