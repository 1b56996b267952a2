"""Runs that release 0.3.0 (format version 2) started can be resumed.

runs.zip has inputs that release 0.3.0 parsed differently, each with a mid-run checkpoint and the result.
phases.zip has, for each fit type, the input, the final model, and the second, middle and second-to-last
checkpoints. In both archives, runs.json has the command, the input and the options of each run.
"""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mpifact
from mpifact.errors import InputError, JobInterruptedError
from tests.helpers import ROOT, send_signal_every

FIXTURES = ROOT / "tests/storage/versions/2"
READER_RUNS = json.loads(zipfile.Path(FIXTURES / "runs.zip", "runs.json").read_text())
PHASE_RUNS = json.loads(zipfile.Path(FIXTURES / "phases.zip", "runs.json").read_text())
parametrize_position = pytest.mark.parametrize(
    "position", ["early", pytest.param("middle", marks=pytest.mark.mpi), "late"]
)


@pytest.fixture(autouse=True)
def _extracted_archives(shared_directory, comm, monkeypatch, caplog):
    comm.run_on_root(lambda: shutil.unpack_archive(FIXTURES / "runs.zip", shared_directory))
    comm.run_on_root(lambda: shutil.unpack_archive(FIXTURES / "phases.zip", shared_directory))
    monkeypatch.chdir(shared_directory)
    caplog.set_level("INFO")


def install_checkpoint(checkpoint_name, comm):
    """Make `checkpoint_name` the checkpoint of run/."""

    def copy_checkpoint():
        Path("run/.mpifact").mkdir(parents=True)
        shutil.copy(checkpoint_name, "run/.mpifact/checkpoint.h5")

    comm.run_on_root(copy_checkpoint)


def resume_run(name, output="run"):
    command, data, options = (READER_RUNS | PHASE_RUNS)[name]
    return getattr(mpifact, command)(data, output=output, resume=True, **options)


def assert_labels_equal(actual, expected):
    assert [list(labels) for labels in actual.labels] == [list(labels) for labels in expected.labels]


def assert_models_equal(actual, expected):
    assert_labels_equal(actual, expected)
    np.testing.assert_allclose(actual.to_dense(), expected.to_dense(), atol=1e-8)


@parametrize_position
@pytest.mark.parametrize("name", ["paper", "published-sals"])
def test_run_without_search_resumes_exactly(name, position, comm, caplog):
    install_checkpoint(f"{name}/{position}.h5", comm)
    model = resume_run(name)
    expected = mpifact.load(name)
    assert "resuming from" in caplog.text
    assert_models_equal(model, expected)
    if position == "late":  # Equal elapsed times show that the iterations were not repeated.
        assert model.history[:-1] == expected.history[:-1]


@pytest.mark.accuracy
@parametrize_position
@pytest.mark.parametrize(
    ("name", "metric"), [("search", "error"), ("penalized", "held_out_rmse"), ("default", "held_out_rmse")]
)
def test_search_resumes_with_similar_error(name, metric, position, comm, caplog):
    install_checkpoint(f"{name}/{position}.h5", comm)
    model = resume_run(name)
    expected = mpifact.load(name)
    assert "resuming from" in caplog.text
    assert_labels_equal(model, expected)
    assert model.summary[metric] <= 1.03 * expected.summary[metric]


@pytest.mark.accuracy
@parametrize_position
def test_event_fit_resumes_with_similar_ndcg(position, comm, caplog):
    install_checkpoint(f"events/{position}.h5", comm)
    model = resume_run("events")
    expected = mpifact.load("events")
    assert "resuming from" in caplog.text
    assert_labels_equal(model, expected)
    assert model.summary["held_out_ndcg"] >= 0.97 * expected.summary["held_out_ndcg"]


@pytest.mark.mpi
@pytest.mark.parametrize("name", [name for name in READER_RUNS if name != "codes"])
def test_checkpoint_resumes_with_saved_ids(name, comm, caplog):
    install_checkpoint(f"{name}/checkpoint.h5", comm)
    model = resume_run(name)
    assert "resuming from" in caplog.text
    assert_models_equal(model, mpifact.load(name))


@pytest.mark.parametrize("name", ["totals", "dates"])
def test_migrated_run_resumes_after_second_interruption(name, comm, monkeypatch):
    install_checkpoint(f"{name}/checkpoint.h5", comm)
    with monkeypatch.context() as patch, pytest.raises(JobInterruptedError):
        send_signal_every(1, patch, comm)
        resume_run(name)
    for _ in range(2):  # Resume from the new checkpoint, and then from the finished result.
        assert_models_equal(resume_run(name), mpifact.load(name))


@pytest.mark.parametrize("name", READER_RUNS)
def test_finished_result_is_reused_and_fills_table(name):
    model = resume_run(name, output=name)
    assert model.summary["version"] == "0.3.0"
    assert model.summary["seconds"] == mpifact.load(name).summary["seconds"]
    assert model.fill().notna().all(axis=None)


def test_resume_rejects_renamed_id(comm):
    table_path = Path("totals.csv")
    table_path.write_text(table_path.read_text().replace("s1,", "s100,"))
    install_checkpoint("totals/checkpoint.h5", comm)
    with pytest.raises(InputError, match="other data"):
        resume_run("totals")


def test_missing_value_codes_in_old_run_or_store_are_not_fitted(comm):
    is_code = pd.read_csv("codes.csv", index_col=0) == -999
    install_checkpoint("codes/checkpoint.h5", comm)
    for model in (resume_run("codes"), mpifact.sals("codes/tensor.h5", rank=1, iterations=3)):
        assert model.summary["outliers"] == is_code.sum(axis=None)
        assert model.summary["train_rmse"] < 1
        assert model.fill().min(axis=None) > 20
