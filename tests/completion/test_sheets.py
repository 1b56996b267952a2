"""Spreadsheets whose columns are in different units."""

import numpy as np
import pandas as pd
import pytest

import mpifact
from tests.helpers import run_cli, write_file

SCALES = pd.Series({"price": 8e4, "area": 150, "margin": 0.04, "staff": 8, "energy": 5e3, "=rent": 900})


def create_sheet(row_count, seed=0, scales=SCALES):
    """Return a rank-2 table with 15% of its cells missing, and the complete table. `scales` sets the column units."""
    rng = np.random.default_rng(seed)
    loadings = rng.standard_normal((2, 6))
    signal = rng.standard_normal((row_count, 2)) @ (loadings / np.linalg.norm(loadings, axis=0))
    values = (4 + signal + 0.15 * rng.standard_normal((row_count, 6))) * scales.to_numpy()
    complete = pd.DataFrame(values, pd.Index([f"shop {row}" for row in range(row_count)], name="shop"), scales.index)
    return complete.mask(rng.random(complete.shape) < 0.15), complete


def compute_standardized_errors(filled, observed, complete):
    """Return the errors of `filled` in the cells missing from `observed`, in column standard deviations."""
    return ((filled - complete) / complete.std()).to_numpy()[observed.isna()]


@pytest.mark.accuracy
@pytest.mark.parametrize("row_count", [5, 8, 10, 14])
def test_short_sheet_is_imputed_with_per_column_scales(row_count):
    errors = []
    for seed in range(3):
        observed, complete = create_sheet(row_count, seed)
        errors += [*compute_standardized_errors(mpifact.sals(observed).fill(), observed, complete)]
    assert np.sqrt(np.mean(np.square(errors))) < (1.3 if row_count < 10 else 0.9)


def test_moderate_scale_differences_are_standardized_in_fit_and_warm_start(caplog):
    observed, complete = create_sheet(40, scales=pd.Series([1, 2.2, 4.5, 9, 20, 40], list("abcdef")))
    model = mpifact.sals(observed)
    refitted = mpifact.sals(observed, init=model)
    assert "ignoring" not in caplog.text
    for fitted in (model, refitted):
        assert fitted.summary["standardised"] == "column"
        assert np.sqrt(np.mean(compute_standardized_errors(fitted.fill(), observed, complete) ** 2)) < 0.4


def test_small_noiseless_table_is_recovered_with_mixed_units(caplog):
    complete = np.outer([1, 2, 3, 5], [1e-3, 1, 1e4])
    assert mpifact.sals(np.where(np.eye(4, 3), np.nan, complete), rank=1).fill() == pytest.approx(complete, rel=1e-3)
    assert "validation skipped" in caplog.text


@pytest.fixture(scope="module")
def shop_fit(tmp_path_factory):
    """Return a model directory, the observed table and the complete table.

    The fitted file has a missing-value code in three columns, and one outlier in the column of smallest scale.
    """
    observed, complete = create_sheet(100)
    directory = tmp_path_factory.mktemp("shops")
    input_table = observed.copy()
    input_table.iloc[[3, 4, 5], [0, 1, 3]] = np.where(np.eye(3), -999, complete.iloc[[3, 4, 5], [0, 1, 3]])
    input_table.loc["shop 9", "margin"] = complete.loc["shop 9", "margin"] + 2.5 * SCALES["margin"]
    mpifact.sals(write_file(directory / "shops.csv", input_table.to_csv().encode()), output=directory / "model")
    return directory / "model", input_table.mask(input_table == -999), complete


def test_metrics_and_explanation_use_standardized_columns(shop_fit):
    model_directory, observed, complete = shop_fit
    model = mpifact.load(model_directory)
    actual_rmse = np.sqrt(np.mean(compute_standardized_errors(model.fill(), observed, complete) ** 2))
    assert 0.5 < model.summary["standardised_rmse"] / actual_rmse < 2
    explanation = mpifact.explain(model, limit=6)
    [residuals] = explanation.listings
    assert model.summary["entries"] == observed.count().sum()
    assert ["shop 9", "margin"] in [row[:2] for row in residuals.rows]
    [margin] = [label for label in explanation.components[0].modes[1][1] if label.startswith("margin")]
    assert abs(float(margin[8:-1])) > 0.05


@pytest.mark.slow
def test_fill_command_writes_values_and_std(shop_fit, tmp_path):
    model_directory, input_table, complete = shop_fit
    run_cli("fill", model_directory, "-o", tmp_path / "f.csv", f"--std={tmp_path}/s.csv", processes=2)
    filled, stds = (pd.read_csv(tmp_path / name, index_col=0) for name in ("f.csv", "s.csv"))
    assert list(filled) == list(stds) == [*SCALES.index[:-1], "'=rent"]
    assert list(filled.index) == list(input_table.index)
    is_missing = input_table.isna().to_numpy()
    filled = filled.to_numpy()
    stds = stds.to_numpy()
    assert filled[~is_missing] == pytest.approx(input_table.to_numpy()[~is_missing], rel=1e-12)
    assert not stds[~is_missing].any()
    assert np.mean(np.abs(filled - complete.to_numpy())[is_missing] < 1.645 * stds[is_missing]) > 0.75
    assert "exists" in run_cli("fill", model_directory, "-o", tmp_path / "f.csv", expected_status=2).stderr
    result = run_cli("top", model_directory, "--mode=1", "-o", tmp_path / "t.xlsx", expected_status=2)
    assert "does not support .xlsx" in result.stderr


def test_fill_std_preserves_dataframe_layout():
    observed = create_sheet(30)[0].iloc[::-1]
    model = mpifact.sals(observed)
    filled, stds = model.fill(return_std=True)
    cells = observed.stack().loc[lambda cells: cells.isna()].index
    estimates, expected_stds = model.predict(list(cells), return_std=True)
    assert stds.index.equals(observed.index)
    assert not stds.to_numpy()[observed.notna()].any()
    assert filled.stack()[cells].tolist() == pytest.approx(estimates)
    assert stds.stack()[cells].tolist() == pytest.approx(expected_stds)


def create_seasonal_table():
    """Return a site x month table whose month labels are not chronological when sorted as strings."""
    rng = np.random.default_rng(0)
    months = pd.date_range("2023", periods=24, freq="MS").strftime("%b %Y")
    values = 50 + 20 * np.sin(np.arange(24) * np.pi / 6) + rng.normal(0, 2, (15, 1)) + rng.normal(0, 0.3, (15, 24))
    return pd.DataFrame(values, pd.Index([f"s{row}" for row in range(15)], name="site"), months)


@pytest.mark.accuracy
def test_empty_month_is_interpolated_from_adjacent_months():
    complete = create_seasonal_table()
    filled = mpifact.sals(complete.assign(**{"May 2023": np.nan})).fill()
    assert np.abs(filled - complete)["May 2023"].max() < 4  # Imputing the mean over months gives an error of 17.


def test_empty_column_with_unknown_scale_has_large_std_and_is_not_imputed():
    observed, complete = create_sheet(60)
    model = mpifact.sals(observed.assign(area=np.nan))
    estimates, expected_stds = model.predict([(shop, "area") for shop in observed.index], return_std=True)
    assert (np.abs(estimates - complete["area"]) < 3 * expected_stds).all()
    assert model.fill()["area"].isna().all()


def test_skewed_rows_are_not_standardized_and_log_transform_is_suggested(caplog):
    rng = np.random.default_rng(0)
    complete = np.exp(8 + rng.normal(0, 1.6, (100, 1)) + rng.normal(0, 0.3, (100, 6)))
    model = mpifact.sals(np.where(rng.random(complete.shape) < 0.12, np.nan, complete))
    assert not model.summary["standardised"]
    assert model.fill().max() < 2 * complete.max()
    assert "fit their logarithms" in caplog.text


def test_top_warns_for_mean_only_model(caplog):
    rng = np.random.default_rng(0)
    purchases = pd.DataFrame({"customer": rng.integers(60, size=900), "product": rng.integers(40, size=900)})
    model = mpifact.sals(purchases.assign(quantity=2), implicit=False)
    assert model.top("product")["score"].to_numpy() == pytest.approx(2)
    assert "order is arbitrary" in caplog.text
