"""A checkpoint resumes in a later release that changes a search or adds a setting."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import mpifact
from mpifact.boolean.dbtf import BooleanSolver
from mpifact.boolean.settings import BooleanSettings
from mpifact.boolean.state import BooleanState
from mpifact.completion import survey
from mpifact.completion.assembly import create_published_pipeline
from mpifact.completion.preprocessing import FitInputs
from mpifact.completion.run_state import RunState
from mpifact.completion.settings import CompletionSettings
from mpifact.errors import JobInterruptedError
from mpifact.io.evaluation_data import EvaluationData
from tests.completion.test_sheets import create_sheet
from tests.helpers import ROOT, convert_to_store, create_planted_blocks, create_planted_values, send_signal_every

DATA = {
    "dbtf": create_planted_blocks((14, 15, 16), 6, 0.3, 0.2, seed=0)[0],
    "sals": create_planted_values((9, 14, 15), 2, 0.6, 0.2, seed=0)[0],
}
ERROR_KEYS = {"dbtf": "error", "sals": "held_out_rmse"}
NEW_SETTING = "runtime/settings.py", "    seed: int = 0\n", "    seed: int = 0\n    novelty: float = 0.5\n"
CHANGES = {
    "a tuning constant": ("sals", "completion/policy.py", "error: float = 8.0", "error: float = 80.0"),
    "the order of stages": ("sals", "completion/assembly.py", "        NoiseSearch(runner),\n", ""),
    "a stage name": ("sals", "completion/stage.py", "return type(self).__name__", "return type(self).__name__.lower()"),
    "a setting of completion": ("sals", *NEW_SETTING),
    "a search constant": ("dbtf", "boolean/local_search.py", "_MAX_MOVES_FACTOR = 6", "_MAX_MOVES_FACTOR = 2"),
    "the order of moves": (
        "dbtf",
        "boolean/moves.py",
        "    add_and_prune,\n    replace_sparse_block,\n",
        "    replace_sparse_block,\n    add_and_prune,\n",
    ),
    "a Boolean setting": ("dbtf", *NEW_SETTING),
}


@pytest.fixture(scope="module")
def completed_fits():
    """A cache of each command's uninterrupted model and step count, which the cases of one test share."""
    return {}


@pytest.mark.production_budgets
@pytest.mark.slow
@pytest.mark.parametrize("phase", ["searching", "iterating"])
@pytest.mark.parametrize("change", CHANGES)
def test_checkpoint_resumes_after_source_change(change, phase, completed_fits, tmp_path, comm, monkeypatch, caplog):
    command, module, old_text, new_text = CHANGES[change]
    source_path = shutil.copytree(ROOT / "mpifact", tmp_path / "mpifact") / module
    assert old_text in source_path.read_text()
    source_path.write_text(source_path.read_text().replace(old_text, new_text))

    store_path = convert_to_store(DATA[command], tmp_path).path
    options = {"rank": 4, "iterations": 9, "tolerance": 0}
    if command not in completed_fits:
        caplog.set_level("DEBUG", "mpifact")
        model = getattr(mpifact, command)(store_path, **options)
        completed_fits[command] = model, count_logged_steps(caplog)
    expected_model, step_count = completed_fits[command]
    send_signal_every(step_count // 2 if phase == "searching" else step_count - 4, monkeypatch, comm)
    with pytest.raises(JobInterruptedError):
        getattr(mpifact, command)(store_path, output=tmp_path / "run", **options)

    arguments = [command, store_path, "-o", "run", "--resume", "-v"]
    arguments += [f"--{name}={value}" for name, value in options.items()]
    result = subprocess.run([sys.executable, "-m", "mpifact", *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "resuming" in result.stderr
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary[ERROR_KEYS[command]] <= 1.03 * expected_model.summary[ERROR_KEYS[command]]
    assert ("novelty" in summary["settings"]) == ("setting" in change)
    if phase == "iterating" or "setting" in change:
        np.testing.assert_allclose(mpifact.load(tmp_path / "run").to_dense(), expected_model.to_dense(), atol=1e-6)
        assert ("iteration 1:" in result.stderr) == (phase == "searching")


def count_logged_steps(caplog):
    return sum(hasattr(record, "phase") for record in caplog.records)


def test_boolean_model_arrays_restore_as_checkpoint(tmp_path, comm):
    store = convert_to_store(DATA["dbtf"], tmp_path)
    model = mpifact.dbtf(store.path, rank=4)
    solver = BooleanSolver(store, BooleanSettings(rank=4, effort=0), comm)
    solver.restore_state(BooleanState(), model._fitted.arrays)
    assert list(solver.run_preparation()) == []
    assert solver.cover.error == model.summary["error"]


def test_completion_model_arrays_restore_as_checkpoint(tmp_path, comm):
    store = convert_to_store(DATA["sals"], tmp_path)
    model = mpifact.sals(store.path, rank=2, model="bias")
    settings = CompletionSettings(rank=2, model="bias")
    pipeline = create_published_pipeline(FitInputs([store], 0, EvaluationData(), settings, comm))
    pipeline.restore_state(RunState(), model._fitted.arrays)
    list(pipeline.run_preparation())
    step = pipeline.run_iteration(lambda: None)
    assert step.metrics["training_rmse"] == pytest.approx(model.summary["train_rmse"], rel=0.02)


@pytest.mark.slow
def test_chain_saved_under_another_transform_restarts(tmp_path, comm, monkeypatch, caplog):
    table = create_sheet(30)[0]
    options = {"iterations": 9, "tolerance": 0, "rank": 2}
    caplog.set_level("DEBUG", "mpifact")
    expected_model = mpifact.sals(table, **options)
    with monkeypatch.context() as patch:
        patch.setattr(survey, "find_fields", lambda *_: None)
        caplog.clear()
        mpifact.sals(table, **options)
        send_signal_every(count_logged_steps(caplog) - 4, patch, comm)
        with pytest.raises(JobInterruptedError):
            mpifact.sals(table, output=tmp_path / "run", **options)
    resumed_model = mpifact.sals(table, output=tmp_path / "run", resume=True, **options)
    np.testing.assert_allclose(resumed_model.fill(), expected_model.fill())
