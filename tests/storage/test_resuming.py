"""Interrupted conversions resume from their saved progress."""

import gzip
import itertools
import signal

import numpy as np
import pytest
from mpi4py import MPI

import mpifact
from mpifact.errors import InputError, JobInterruptedError, NoProgressError
from mpifact.io.tensor_input import TensorInput
from mpifact.parallel import signals
from mpifact.storage import progress
from mpifact.storage.progress import ConversionProgress
from tests.helpers import compute_cp_tensor, write_file
from tests.storage.test_conversion import create_random_entries, write_entries_csv

pytestmark = pytest.mark.mpi
ENTRIES = [(f"u{user}", *rest) for user, *rest in create_random_entries((900, 80, 7), 20_000, seed=3)]
FIT_OPTIONS = {"init": "random", "model": "parafac", "lambda_": 1, "iterations": 2, "rank": 2, "memory": 1}
ORIGINAL_SAVE_IF_DUE = ConversionProgress.save_if_due


def schedule_signal(call_number, monkeypatch):
    """Send SIGUSR1 to the last process on call `call_number` of `ConversionProgress.save_if_due`, counted from 1."""
    counter = itertools.count(1)

    def signal_and_save(self, *arguments):
        if next(counter) == call_number and self._comm.index == self._comm.size - 1:
            signal.raise_signal(signal.SIGUSR1)
        ORIGINAL_SAVE_IF_DUE(self, *arguments)

    monkeypatch.setattr(ConversionProgress, "save_if_due", signal_and_save)


def run_interrupted_conversion(csv_path, shared_directory, monkeypatch, **options):
    schedule_signal(3, monkeypatch)
    with pytest.raises(JobInterruptedError, match="conversion saved"):
        mpifact.convert(csv_path, shared_directory / "t.h5", memory=1, **options)
    MPI.COMM_WORLD.Barrier()


def create_input(kind, shared_directory):
    """Write an input of `kind` in `shared_directory`, and return it with the options for `convert`."""
    if kind == "array":
        rows = np.random.default_rng(0).normal(size=(900, 12)).round(2)
        return write_entries_csv(rows.tolist(), shared_directory / "t.csv"), {"wide": True}
    if kind == "parts":
        compressed = gzip.compress(write_entries_csv(ENTRIES[9000:], shared_directory / "b.csv").read_bytes(), mtime=0)
        paths = [
            write_entries_csv(ENTRIES[:9000], shared_directory / "a.csv"),
            write_file(shared_directory / "b.csv.gz", compressed),
        ]
        return paths, {"duplicates": "last"}
    return write_entries_csv(ENTRIES, shared_directory / "t.csv"), {}


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("csv", marks=pytest.mark.three_processes),
        pytest.param("parts", marks=pytest.mark.slow),
        pytest.param("array", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(("call_number", "interval"), [(1, 300), pytest.param(4, 0, marks=pytest.mark.slow)])
def test_repeatedly_interrupted_conversion_gives_identical_store_on_any_process_count(
    kind, call_number, interval, shared_directory, comm, monkeypatch
):
    data, options = create_input(kind, shared_directory)
    expected = mpifact.convert(data, shared_directory / "expected.h5", **options).path.read_bytes()
    monkeypatch.setattr(progress, "SAVE_INTERVAL_SECONDS", interval)
    for attempt in range(999):
        subcomm = MPI.COMM_WORLD.Split(0 if comm.index <= attempt % comm.size else MPI.UNDEFINED)
        schedule_signal(call_number, monkeypatch)
        is_done = False
        if subcomm:
            try:
                mpifact.convert(data, shared_directory / "t.h5", memory=1 + attempt % 2, comm=subcomm, **options)
                is_done = True
            except JobInterruptedError as error:
                assert error.exit_status == 75
            subcomm.Free()
        if comm.allreduce_scalar(is_done):
            break
    assert attempt >= 3
    assert (shared_directory / "t.h5").read_bytes() == expected
    assert not list(shared_directory.glob(".*"))


def test_run_without_progress_exits_with_status_76(shared_directory, monkeypatch):
    csv_path = write_entries_csv(ENTRIES, shared_directory / "t.csv")
    monkeypatch.setattr(signals, "GRACE_PERIOD_SECONDS", 0)
    with pytest.raises(NoProgressError, match="raise the time limit or process count") as exception_info:
        for _ in range(999):
            schedule_signal(1, monkeypatch)
            try:
                mpifact.convert(csv_path, shared_directory / "t.h5", memory=1)
            except JobInterruptedError as error:
                if error.exit_status != 75:
                    raise
    assert exception_info.value.exit_status == 76


def test_changed_input_or_options_ignore_saved_progress(shared_directory, monkeypatch):
    csv_path = write_entries_csv(ENTRIES, shared_directory / "t.csv")
    run_interrupted_conversion(csv_path, shared_directory, monkeypatch)
    with pytest.raises(InputError, match="no such file"):
        mpifact.convert(shared_directory / "mistyped.csv", shared_directory / "t.h5")
    assert list(shared_directory.glob(".mpifact-t.h5/*/progress.json"))
    assert not mpifact.convert(csv_path, shared_directory / "t.h5", value="none", memory=1).has_values
    run_interrupted_conversion(csv_path, shared_directory, monkeypatch, force=True)
    write_entries_csv([("x", *entry[1:]) for entry in ENTRIES], csv_path)
    # The first column is now constant, so it is not a mode.
    assert mpifact.convert(csv_path, shared_directory / "t.h5", force=True).shape == (80, 7)


@pytest.mark.parametrize("name", ["progress.json", "spill-*"])
def test_corrupted_progress_is_not_used(name, shared_directory, comm, monkeypatch):
    csv_path = write_entries_csv(ENTRIES, shared_directory / "t.csv")
    run_interrupted_conversion(csv_path, shared_directory, monkeypatch)
    for path in comm.run_on_root(lambda: list(shared_directory.glob(f".mpifact-t.h5/*/{name}"))):
        write_file(path, comm.run_on_root(path.read_bytes).replace(b"1", b"2"))
    if name != "progress.json":
        with pytest.raises(InputError, match="is corrupt; run the job again"):
            mpifact.convert(csv_path, shared_directory / "t.h5")
    stores = [
        mpifact.convert(csv_path, shared_directory / output).path.read_bytes() for output in ("t.h5", "expected.h5")
    ]
    assert stores[0] == stores[1]


def test_resume_accepts_finished_store_only_for_unchanged_input(shared_directory):
    csv_path = write_entries_csv(ENTRIES[:99], shared_directory / "t.csv")
    inodes = [mpifact.convert(csv_path, shared_directory / "t.h5", resume=True).path.stat().st_ino for _ in range(2)]
    assert inodes[0] == inodes[1]
    with pytest.raises(InputError, match="exists"):
        mpifact.convert(write_entries_csv(ENTRIES[:98], csv_path), shared_directory / "t.h5", resume=True)


@pytest.mark.slow
def test_resumed_fit_does_not_reread_input(shared_directory, comm, monkeypatch):
    csv_path = write_entries_csv(ENTRIES, shared_directory / "t.csv")
    tags = write_entries_csv([entry[::2] + entry[3:] for entry in ENTRIES], shared_directory / "tags.csv")
    expected = mpifact.sals(csv_path, coupled=tags, **FIT_OPTIONS)
    read_batch = TensorInput._read_batch
    batch_sizes = []

    def read_and_count(*arguments):
        batch = read_batch(*arguments)
        batch_sizes.append(len(batch))
        return batch

    monkeypatch.setattr(TensorInput, "_read_batch", read_and_count)
    model = None
    interruption_count = 0
    while model is None:
        schedule_signal(5, monkeypatch)
        try:
            model = mpifact.sals(csv_path, coupled=tags, output=shared_directory / "out", resume=True, **FIT_OPTIONS)
        except JobInterruptedError:
            interruption_count += 1
    assert interruption_count > 3
    assert comm.allreduce_scalar(sum(batch_sizes)) == 2 * len(ENTRIES)
    np.testing.assert_allclose(compute_cp_tensor(model.factors), compute_cp_tensor(expected.factors), atol=1e-8)
    assert [path.name for path in sorted(shared_directory.glob("out/*.h5"))] == ["coupled.h5", "model.h5", "tensor.h5"]
    assert not (shared_directory / "out/.mpifact").exists()
