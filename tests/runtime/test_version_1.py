"""Runs that release 0.2.0 (format version 1) started can be resumed. That release had no event data.

For each run type, runs.zip has the input, the final model, and three checkpoints: after the second step, halfway,
and before the last step. Ids such as u9 and u10 had different row indices in that release.
"""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import mpifact
from mpifact.errors import InputError, JobInterruptedError
from mpifact.io.conversion import ConversionTarget, convert_tensor
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.migrations.readers import Version1Rules
from tests.helpers import ROOT, create_planted_values, send_signal_every

FIXTURES = ROOT / "tests/storage/versions/1"
RUNS = json.loads(zipfile.Path(FIXTURES / "runs.zip", "runs.json").read_text())
RUNS_WITHOUT_SEARCH = ("paper", "published-sals", "published-cdtf", "untuned")
parametrize_position = pytest.mark.parametrize(
    "position", ["early", pytest.param("middle", marks=pytest.mark.mpi), "late"]
)


@pytest.fixture(autouse=True)
def _working_directory(shared_directory, monkeypatch):
    monkeypatch.chdir(shared_directory)


def extract_archive(archive_name, comm, checkpoint_name=None):
    """Extract `archive_name` into the working directory, and make `checkpoint_name` the checkpoint of run/."""

    def extract_files():
        shutil.unpack_archive(FIXTURES / archive_name)
        if checkpoint_name:
            Path("run/.mpifact").mkdir(parents=True)
            shutil.copy(checkpoint_name, "run/.mpifact/checkpoint.h5")

    comm.run_on_root(extract_files)


def resume_run(name, **option_overrides):
    command, data, options = RUNS[name]
    return getattr(mpifact, command)(data, output="run", resume=True, **options | option_overrides)


def assert_models_equal(actual, expected):
    assert [list(labels) for labels in actual.labels] == [list(labels) for labels in expected.labels]
    for actual_array, expected_array in zip(actual.to_cp(), expected.to_cp(), strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-8)
    for name, value in expected.summary.items():
        if "rmse" in name or name in ("error", "iterations"):
            assert actual.summary[name] == pytest.approx(value)


@parametrize_position
@pytest.mark.parametrize("name", RUNS_WITHOUT_SEARCH)
def test_run_without_search_resumes_exactly(name, position, comm):
    extract_archive("runs.zip", comm, f"{name}/{position}.h5")
    model = resume_run(name)
    expected = mpifact.load(name)
    assert_models_equal(model, expected)
    if position == "late":  # Equal elapsed times show that the iterations were not repeated.
        assert model.history[:-1] == [pytest.approx(step, abs=1e-12) for step in expected.history[:-1]]


@pytest.mark.accuracy
@parametrize_position
@pytest.mark.parametrize("name", [name for name in RUNS if name not in RUNS_WITHOUT_SEARCH])
def test_search_resumes_from_best_snapshot_with_similar_error(name, position, comm):
    extract_archive("runs.zip", comm, f"{name}/{position}.h5")
    model = resume_run(name)
    metric = "error" if "error" in model.summary else "held_out_rmse"
    expected_error = mpifact.load(name).summary[metric]
    assert model.summary[metric] <= 1.03 * expected_error
    if position == "late":
        assert all(step[metric] < 1.5 * expected_error for step in model.preparation[:1])


@pytest.mark.accuracy
@parametrize_position
def test_default_fit_resumes_with_old_default_rank(position, comm, monkeypatch):
    """defaults.zip has the checkpoints and the model of a 0.2.0 default fit, and its input, `observed`."""
    observed, complete = create_planted_values((10, 9, 8), 2, 0.8, 0.2, seed=0)
    test_entries = [(f"u{i}", j, k, complete[i, j, k]) for i, j, k in np.argwhere(np.isnan(observed)).tolist()]
    extract_archive("defaults.zip", comm, f"{position}.h5")
    with monkeypatch.context() as patch, pytest.raises(JobInterruptedError):
        send_signal_every(3, patch, comm)
        mpifact.sals("values.csv", output="run", resume=True)
    for _ in range(2):
        model = mpifact.sals("values.csv", output="run", resume=True)
        assert model.rank == 10
        assert model.score(test_entries).rmse <= 1.03 * mpifact.load("model.h5").score(test_entries).rmse


@pytest.mark.mpi
@pytest.mark.parametrize("name", ["published-sals", "published-cdtf"])
def test_migrated_run_resumes_after_second_interruption(name, comm, monkeypatch):
    extract_archive("runs.zip", comm, f"{name}/early.h5")
    with monkeypatch.context() as patch, pytest.raises(JobInterruptedError):
        send_signal_every(2, patch, comm)
        resume_run(name)
    for _ in range(2):  # Resume from the new checkpoint, and then from the finished result.
        assert_models_equal(resume_run(name), mpifact.load(name))


def test_resume_rejects_different_settings(comm):
    extract_archive("runs.zip", comm, "tuning/middle.h5")
    with pytest.raises(InputError, match="seed=0, not 1"):
        resume_run("tuning", seed=1)


@pytest.mark.parametrize(
    ("fit", "filename", "options"),
    [
        (mpifact.dbtf, "clicks.csv", {"modes": "user,item,day"}),
        (mpifact.sals, "typed.parquet", {}),
        (mpifact.sals, "toolbox.txt", {"shape": (7, 6, 5)}),
    ],
)
def test_finished_result_reads_input_by_old_rules(fit, filename, options, comm):
    """results.zip has input files that release 0.2.0 parsed differently, and that release's result for each file."""
    extract_archive("results.zip", comm)
    model = fit(filename, rank=2, output=Path(filename).stem, resume=True, **options)
    score = model.score(filename)
    assert model.summary["version"] == "0.2.0"
    if fit is mpifact.dbtf:
        assert score.error == model.summary["error"]
    else:
        assert score.rmse == pytest.approx(model.history[-1]["training_rmse"])


def test_finished_result_rejects_input_with_additional_id(comm):
    extract_archive("results.zip", comm)
    lines = Path("clicks.csv").read_text().splitlines()
    Path("clicks.csv").write_text("\n".join([*lines, f"9{lines[-1]}"]))
    with pytest.raises(InputError, match="other data"):
        mpifact.dbtf("clicks.csv", rank=2, modes="user,item,day", output="clicks", resume=True)


def test_dates_are_sorted_bytewise(shared_directory, comm):
    dates = ["1/1/2024", "1/8/2024", "2/5/2024", "2/12/2024", "3/4/2024"]
    table = {"week": dates, "site": ["a"] * len(dates), "value": [1.5] * len(dates)}
    target = ConversionTarget(shared_directory, rules=Version1Rules([]))
    store = convert_tensor(table, target, ReadOptions(), InputSpec("values"), comm)
    assert store.ids[0].to_pylist() == sorted(dates)
