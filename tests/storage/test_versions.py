"""Files of every released format version load completely, and invalid files are rejected."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import mpifact
from mpifact.storage.store import Store
from tests.helpers import list_entries

VERSION_DIRECTORIES = sorted((Path(__file__).parent / "versions").iterdir())
ENTRIES = [("a", 1, 1.0), ("a", 2, 2.0), ("é", 1, 3.0), ("é", 2, 6.0)]


@pytest.mark.parametrize("version", VERSION_DIRECTORIES, ids=lambda path: path.name)
def test_released_stores_and_models_load(version):
    assert sorted(list_entries(Store(version / "store.h5"), 1)) == ENTRIES
    assert mpifact.sals(version / "store.h5", rank=1).summary["train_rmse"] < 1e-3
    completion_model = mpifact.load(version / "valued.h5")
    boolean_model = mpifact.load(version / "boolean.h5")
    cells = [entry[:-1] for entry in ENTRIES]
    assert completion_model.predict(cells) == pytest.approx([1, 2, 3, 6], abs=1e-3)
    assert list(boolean_model.predict(cells)) == [1, 1, 1, 1]
    assert [list(ids) for ids in completion_model.labels] == [["a", "é"], [1, 2]]


@pytest.mark.parametrize("version", VERSION_DIRECTORIES, ids=lambda path: path.name)
@pytest.mark.parametrize(("fit", "metric", "max_error"), [("dbtf", "error", 0), ("sals", "train_rmse", 1e-3)])
def test_released_checkpoints_resume(fit, metric, max_error, version, tmp_path, caplog):
    caplog.set_level("INFO")
    (tmp_path / ".mpifact").mkdir()
    shutil.copy(version / f"{fit}-checkpoint.h5", tmp_path / ".mpifact/checkpoint.h5")
    model = getattr(mpifact, fit)(version / "store.h5", rank=1, output=tmp_path, resume=True)
    assert model.summary[metric] <= max_error
    assert "resuming" in caplog.text


@pytest.mark.parametrize("version", VERSION_DIRECTORIES, ids=lambda path: path.name)
def test_released_checkpoints_resume_during_lambda_search(version, tmp_path):
    (tmp_path / ".mpifact").mkdir()
    shutil.copy(version / "tuned-checkpoint.h5", tmp_path / ".mpifact/checkpoint.h5")
    assert mpifact.sals(version / "tuned-store.h5", rank=2, output=tmp_path, resume=True).summary["train_rmse"] < 1e-3


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("version", 99, "newer mpifact"),
        ("format", "netCDF", "another program"),
        ("format", "mpifact model", "is an mpifact model"),
        ("unfoldings/1/indices/1", 200, "index is out of range"),
        ("unfoldings/2/offsets", 3, "offsets are out of order"),
        ("unfoldings/2/values", np.nan, "value is out of range"),
        ("ids/1/offsets", 99, "corrupt"),
    ],
)
def test_invalid_store_is_rejected(name, value, message, tmp_path):
    # Version 1 has no block checksums, which would fail before the validation under test.
    with h5py.File(shutil.copy(VERSION_DIRECTORIES[0] / "store.h5", tmp_path), "r+") as file:
        if name in file:
            file[name][-1] = value
        else:
            file.attrs[name] = value
    with pytest.raises(mpifact.InputError, match=message):
        mpifact.sals(tmp_path / "store.h5")


@pytest.mark.parametrize("name", ["store.h5", "valued.h5"])
def test_truncated_file_is_rejected(name, tmp_path):
    (tmp_path / name).write_bytes((VERSION_DIRECTORIES[-1] / name).read_bytes()[:-9])
    with pytest.raises(mpifact.InputError, match="truncated"):
        (mpifact.sals if name == "store.h5" else mpifact.load)(tmp_path / name)
