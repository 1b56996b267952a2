"""The outputs of a default fit: imputed data, normalized components, standard deviations and log messages."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mpifact
from mpifact.completion import policy
from tests.helpers import ROOT, create_planted_values, run_cli

TENSOR, COMPLETE_TENSOR = create_planted_values((12, 10, 6), 2, 0.7, 0.01, seed=0)
MATRIX, COMPLETE_MATRIX = create_planted_values((24, 15), 2, 0.75, 0.01, seed=1)
DAYS = pd.date_range("2026-01-01", periods=24)[::-1]
NAMES = [f"s{number}" for number in range(15, 0, -1)]


def create_data_array(values):
    return xr.DataArray(values, {"z": NAMES[:12], "day": DAYS[:10], "level": [5.5, 1, 2, 9, 4, 0]}, attrs={"unit": "m"})


TABLE_BUILDERS = {
    "pivot": lambda matrix, _: pd.DataFrame(matrix, DAYS.rename("day"), pd.Index(NAMES, name="sensor")),
    "no labels": lambda matrix, _: pd.DataFrame(matrix, columns=NAMES),
    "label column": lambda matrix, _: pd.DataFrame(matrix, columns=NAMES).assign(day=DAYS)[["day", *NAMES]],
    "two index levels": lambda _, tensor: create_data_array(tensor).to_series().unstack(),
    "series": lambda _, tensor: create_data_array(tensor).to_series(),
    "long table": lambda _, tensor: create_data_array(tensor).to_series().rename("value").reset_index(),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", TABLE_BUILDERS)
def test_fill_preserves_table_layout(layout):
    table = TABLE_BUILDERS[layout](MATRIX, TENSOR)
    expected = TABLE_BUILDERS[layout](COMPLETE_MATRIX, COMPLETE_TENSOR)
    original = table.copy()
    model = mpifact.sals(table, rank=2, iterations=10)
    filled = pickle.loads(pickle.dumps(model)).fill()
    assert_equal = pd.testing.assert_series_equal if table.ndim == 1 else pd.testing.assert_frame_equal
    assert_equal(filled, expected, atol=0.1)
    assert_equal(filled.mask(table.isna()), table, check_exact=True)
    assert_equal(table, original)


def test_fill_preserves_array_type_and_observed_values():
    filled = mpifact.sals(np.nan_to_num(TENSOR, nan=-9), missing=-9, rank=2, iterations=10).fill()
    np.testing.assert_allclose(filled, COMPLETE_TENSOR, atol=0.1)
    np.testing.assert_array_equal(filled[~np.isnan(TENSOR)], TENSOR[~np.isnan(TENSOR)])
    filled = mpifact.sals(create_data_array(TENSOR), rank=2, iterations=10).fill()
    xr.testing.assert_allclose(filled, create_data_array(COMPLETE_TENSOR), atol=0.1)
    assert filled.attrs == {"unit": "m"}


def test_fill_returns_labeled_table_for_file_input(tmp_path):
    table = TABLE_BUILDERS["pivot"](MATRIX, None).T.rename(columns=lambda day: f"day {day.day}")
    table.to_csv(tmp_path / "wide.csv")
    mpifact.sals(tmp_path / "wide.csv", rank=2, iterations=10, output=tmp_path / "result")
    filled = mpifact.load(tmp_path / "result").fill()
    np.testing.assert_allclose(filled.loc[table.index, table.columns], COMPLETE_MATRIX.T, atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [pytest.param((30, 20, 10), marks=pytest.mark.mpi), (60, 40)])
def test_components_are_pruned_sorted_and_sign_normalized(shape):
    tensor, _ = create_planted_values(shape, 3, 0.5, 0.02, seed=2)
    first, second = (mpifact.sals(tensor, seed=seed, iterations=10) for seed in (0, 1))
    weights = np.prod([np.sqrt(np.mean(factor**2, axis=0)) for factor in first.factors], axis=0)
    assert first.rank == 3
    assert list(weights) == sorted(weights, reverse=True)
    assert all((factor.sum(axis=0) >= 0).all() for factor in first.factors[1:])
    if len(shape) > 2:  # In a matrix, components and biases are not separately identifiable.
        for first_factor, second_factor in zip(first.factors, second.factors, strict=True):
            np.testing.assert_allclose(first_factor, second_factor, atol=0.02)


def test_reaching_max_auto_rank_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(policy, "DEFAULT_POLICY", replace(policy.DEFAULT_POLICY, max_auto_rank=4))
    model = mpifact.sals(create_planted_values((30, 20, 10), 12, 0.5, 0.1, seed=3)[0], iterations=5)
    assert (model.rank, model.summary["rank_capped"]) == (8, True)
    assert "still decreasing at rank 8" in caplog.text


def test_explicit_lambda_uses_default_rank_without_pooling_or_sampling():
    summary = mpifact.sals(TENSOR, lambda_=0.5, iterations=5).summary
    assert (summary["rank"], summary["lambda"], summary["pooling"], "noise" in summary) == (10, 0.5, 0, False)


@pytest.mark.slow
def test_cli_fit_logs_concisely_and_predict_writes_std(tmp_path):
    train = ROOT / "data/delays.train.csv"
    test = ROOT / "data/delays.test.csv"
    arguments = "sals", train, "--rank=4", "--iterations=12", "--tolerance=0", "--force", "-o", tmp_path / "result"
    quiet = run_cli(*arguments)
    verbose = run_cli(*arguments, "--verbose")
    assert len([line for line in (quiet.stderr + quiet.stdout).splitlines() if "compiling" not in line]) <= 10
    assert (quiet.stderr.count("iteration "), verbose.stderr.count("iteration ")) == (1, 12)
    assert "may exceed the observed range" in quiet.stderr
    expected = np.transpose(mpifact.load(tmp_path / "result").predict(test, return_std=True))
    for name, read_table in [("a.csv", pd.read_csv), ("a.parquet", pd.read_parquet)]:
        run_cli("predict", tmp_path / "result", test, "--std", "-o", tmp_path / name, processes=2)
        np.testing.assert_allclose(read_table(tmp_path / name)[["estimate", "std"]], expected)


def test_verbose_keyword_logs_iterations_to_stderr(capsys, monkeypatch):
    monkeypatch.setattr(mpifact.common.log, "propagate", False)
    mpifact.sals([[1, 2], [3, np.nan]], rank=1, verbose=True)
    assert "iteration 1:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fit", "cause"), [(mpifact.sals, "held out no entries"), (mpifact.dbtf, "require a completion model")]
)
def test_return_std_raises_for_uncalibrated_model(fit, cause):
    with pytest.raises(mpifact.InputError, match=cause):
        fit(np.eye(2), rank=1).predict([(0, 0)], return_std=True)
