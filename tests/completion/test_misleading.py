"""Data on which a fit could converge and report a low error, but produce wrong estimates."""

import json

import numpy as np
import pandas as pd
import pytest

import mpifact
from tests.helpers import ROOT, compute_cp_tensor, create_planted_values, run_cli

TRAIN = ROOT / "data/delays.train.csv"
TEST = ROOT / "data/delays.test.csv"


def compute_rmse(estimates, expected):
    return np.sqrt(np.mean((estimates - expected) ** 2))


def create_occupancy_tensor(site_std):
    """Return a site x day x hour tensor, and a mask that marks 40% of the (site, day) fibers as missing.

    Each (site, day) has a lognormal scale with sigma `site_std`. If `site_std` < 0.1, each day also has a shared scale.
    """
    rng = np.random.default_rng(0)
    site_levels = rng.uniform(50, 100, (16, 1, 1)) * rng.lognormal(0, site_std, (16, 50, 1))
    shared_levels = rng.lognormal(0, 0.45 if site_std < 0.1 else 0.0, (50, 1))
    hourly_profile = 0.2 + np.sin(np.linspace(0, np.pi, 12))
    complete = site_levels * shared_levels * hourly_profile + rng.standard_normal((16, 50, 12))
    return complete, np.broadcast_to(rng.random((16, 50, 1)) < 0.4, complete.shape)


@pytest.mark.accuracy
@pytest.mark.parametrize("site_std", [0.05, 0.2])
@pytest.mark.parametrize("rank", [20, None])
def test_reported_error_and_std_are_calibrated_for_missing_fibers(rank, site_std):
    complete, is_missing = create_occupancy_tensor(site_std)
    model = mpifact.sals(np.where(is_missing, np.nan, complete), rank=rank, test=np.where(is_missing, complete, np.nan))
    estimates, stds = model.predict(np.argwhere(is_missing), return_std=True)
    error = compute_rmse(estimates, complete[is_missing])
    summary = model.summary
    assert summary["held_out_rmse"] == summary["held_out_rmse_by_gap"]["whole gaps along mode 3"]
    assert 0.7 < summary["held_out_rmse"] / error < 1.5
    assert error < summary["bias_only_test_rmse"] * (1.001 if site_std > 0.1 else 0.5)
    assert estimates.min() >= 0
    assert np.mean(np.abs(estimates - complete[is_missing]) <= 1.645 * stds) >= 0.8


def test_contiguous_missing_runs_are_held_out_as_blocks():
    rng = np.random.default_rng(1)
    complete = rng.standard_normal((20, 3)) @ rng.standard_normal((3, 600)).cumsum(axis=1)
    is_missing = np.zeros(complete.shape, bool)
    for sensor, start in zip(rng.integers(20, size=90), rng.integers(600, size=90), strict=True):
        is_missing[sensor, start : start + 40] = True
    model = mpifact.sals(
        np.where(is_missing, np.nan, complete + rng.standard_normal(complete.shape)), rank=3, iterations=5
    )
    assert "runs of gaps along mode 2" in model.summary["held_out_rmse_by_gap"]


@pytest.mark.slow
@pytest.mark.mpi
def test_query_determines_validation_split(shared_directory):
    """If the queried ids are unseen, the validation error must equal the error of the mean row."""
    tensor, _ = create_planted_values((120, 8, 6), 2, 0.5, 0.1, seed=2)
    cells = np.argwhere(np.isnan(tensor))
    options = {"rank": 2, "iterations": 5, "output": shared_directory, "force": True}
    known_id_model = mpifact.sals(tensor, query=cells, **options)
    assert known_id_model.summary["held_out_rmse"] < 0.13
    unseen_id_model = mpifact.sals(tensor, query=cells + np.array([500, 0, 0]), **options)
    assert 0.6 < unseen_id_model.summary["held_out_rmse"] < 1.6


@pytest.mark.slow
@pytest.mark.mpi
def test_validation_data_controls_model_selection_and_is_not_fitted():
    tensor, complete = create_planted_values((20, 15, 10), 2, 0.4, 0.1, seed=3)
    validation = np.where(np.isnan(tensor), complete, np.nan)
    model = mpifact.sals(tensor, validation=validation, iterations=8)
    assert model.summary["held_out_rmse"] == pytest.approx(model.score(validation).rmse, rel=0.02)
    negated_model = mpifact.sals(tensor, validation=-validation, iterations=8)
    assert negated_model.rank == 0
    assert negated_model.score(-validation).rmse <= 1.001 * compute_rmse(
        np.nanmean(tensor), -complete[np.isnan(tensor)]
    )
    with pytest.raises(mpifact.InputError, match="requires at least 50 training entries, got 4"):
        mpifact.sals([[1, 2], [3, 4]], validation=[[1, 2], [3, 4]])


@pytest.mark.accuracy
def test_single_outlier_is_excluded_and_reported(caplog):
    train = pd.read_csv(TRAIN)
    clean_rmse = mpifact.sals(train, rank=10, test=TEST).summary["test_rmse"]
    train.iloc[601, -1] = 9999
    model = mpifact.sals(train, rank=10, test=TEST)
    assert model.summary["test_rmse"] < 1.03 * clean_rmse
    assert "excluded 1 outlier" in caplog.text
    assert [row[:-1] for row in mpifact.explain(model).listings[0].rows] == [
        list(map(str, [*train.iloc[601, :-1], 9999]))
    ]


@pytest.mark.accuracy
@pytest.mark.parametrize("magnitude", [8, 500])
def test_fit_is_robust_to_corrupted_values(magnitude):
    tensor, complete = create_planted_values((40, 30, 20), 3, 0.3, 0.1, seed=4)
    rng = np.random.default_rng(4)
    corrupted = tensor + (rng.random(tensor.shape) < 0.01) * magnitude * rng.choice([-1, 1], tensor.shape)
    assert mpifact.sals(corrupted, rank=3, test=complete).summary["test_rmse"] < 0.115


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_heavy_tailed_values_are_not_outliers(seed):
    rng = np.random.default_rng(seed)
    complete = compute_cp_tensor([rng.lognormal(0, 0.7, (length, 1)) for length in (40, 30, 20)])
    summary = mpifact.sals(np.where(rng.random(complete.shape) < 0.3, complete, np.nan), rank=1, test=complete).summary
    assert summary["outliers"] == 0
    assert summary["test_rmse"] < 0.02 * complete.std()


def create_matrix(shape, seed, noise=0.1):
    """Return a rank-2 matrix with 20% of its cells missing, the complete matrix, and the mask of missing cells."""
    tensor, complete = create_planted_values(shape, 2, 0.8, noise, seed)
    return tensor, complete, np.isnan(tensor)


@pytest.mark.parametrize(
    ("cells", "values", "outlier_count"),
    [(np.s_[3, :2], [5000, -7000], 2), (np.s_[:2, 4], 5000, 2), (np.s_[::3, ::4], 9999, 0)],
)
def test_inconsistent_outliers_and_missing_codes_are_excluded(cells, values, outlier_count):
    tensor, complete, is_missing = create_matrix((40, 20), seed=12)
    tensor[cells] = values
    model = mpifact.sals(tensor)
    assert (model.summary["outliers"], model.summary["range"]) == (outlier_count, [None, None])
    assert model.summary["entries"] == np.sum(tensor < 9999)
    assert compute_rmse(model.to_dense()[is_missing], complete[is_missing]) < 0.15


@pytest.mark.parametrize("count", [2, 4, 30])
def test_consistently_large_values_of_one_id_are_not_outliers(count):
    rng = np.random.default_rng(13)
    complete = np.outer(np.r_[9000, rng.uniform(5, 20, 39)], rng.uniform(1, 2, 30)) * rng.lognormal(0, 0.05, (40, 30))
    tensor = np.where(rng.random(complete.shape) < 0.8, complete, np.nan)
    tensor[0] = np.where(np.arange(30) < count, complete[0], np.nan)
    model = mpifact.sals(tensor)
    assert model.summary["outliers"] == 0
    assert np.abs(model.to_dense() / complete - 1).mean(axis=1).max() < 0.35


@pytest.mark.slow
@pytest.mark.parametrize("entry_count", [0, 1, 9, 20])
@pytest.mark.parametrize("units", [1, [1, 10, 1e4, 1e-3, 100, 1]], ids=["uniform", "mixed"])
def test_sparse_column_does_not_degrade_other_columns(entry_count, units):
    tensor, complete, is_missing = create_matrix((150, 6), seed=14)
    tensor[entry_count:, 3] = np.nan
    is_missing[:, 3] = False
    estimates = mpifact.sals((tensor + 8) * units).to_dense() / units - 8
    assert compute_rmse(estimates[is_missing], complete[is_missing]) < 0.4


@pytest.mark.slow
def test_selected_rank_does_not_exceed_matrix_dimensions():
    models = [mpifact.sals(create_matrix((12, 8), seed)[0]) for seed in range(6)]
    assert all(1 <= model.rank <= 8 for model in models)
    assert mpifact.sals(np.full((10, 10), 7.0)).rank == 0


@pytest.mark.accuracy
def test_pure_noise_selects_usable_rank_zero_model(tmp_path):
    rng = np.random.default_rng(5)
    train, test = ((rng.integers(500, size=(count, 3)), rng.integers(1, 6, count) * 1.0) for count in (2000, 20_000))
    model = mpifact.sals(train, test=test, output=tmp_path / "noise")
    assert model.summary["test_rmse"] < 1.005 * model.summary["mean_only_test_rmse"]
    assert model.rank == 0
    assert mpifact.load(tmp_path / "noise").score(test).rmse == pytest.approx(model.summary["test_rmse"])
    assert len(model.top(1, 3, context=(1, 1))) == 3
    assert "Largest residuals" in str(mpifact.explain(model))
    mpifact.report(model, tmp_path / "noise.html")
    for name in ("noise.npz", "noise.csv", "noise.ktensor"):
        mpifact.export(model, tmp_path / name)


def create_person_table(seed):
    """Return a complete rank-1 table whose columns have different units, and a copy with 15% of cells missing."""
    rng = np.random.default_rng(seed)
    factor = rng.standard_normal((300, 1))
    column_names = ["income", "age", "schooling", "score"]
    values = [50_000, 45, 13, 0.5] + (factor + 0.2 * rng.standard_normal((300, 4))) * [15_000, 12, 3, 0.1]
    complete = pd.DataFrame(values, [f"p{number}" for number in range(300)], column_names).rename_axis("person")
    return complete, complete.mask(rng.random(complete.shape) < 0.15)


@pytest.mark.slow
@pytest.mark.parametrize("options", [pytest.param({}, marks=pytest.mark.mpi), {"single": True}, {"rank": 1}], ids=str)
def test_mixed_unit_columns_match_manual_standardization(options):
    complete, table = create_person_table(6)
    standardized = (table - table.mean()) / table.std()
    manually_filled = mpifact.sals(standardized, **options).fill() * table.std() + table.mean()
    model = mpifact.sals(table, **options)
    errors = [
        np.sqrt(((filled - complete) ** 2).sum() / table.isna().sum()) for filled in (model.fill(), manually_filled)
    ]
    assert (errors[0] < 1.05 * errors[1]).all()
    assert errors[0]["age"] < 3.5
    _, stds = model.predict([("p1", "age"), ("p1", "income")], return_std=True)
    assert list(stds) == pytest.approx([3, 3500], rel=0.5)
    assert model.score(table).rmse == pytest.approx(model.summary["train_rmse"], rel=1e-4)


@pytest.mark.slow
def test_coupled_table_supports_mixed_unit_columns():
    complete, side_table = create_person_table(7)
    rng = np.random.default_rng(7)
    ratings = (complete[["age"]].to_numpy() - 45) / 12 * rng.standard_normal(40) + 0.2 * rng.standard_normal((300, 40))
    ratings = pd.DataFrame(ratings, complete.index, [f"item {number}" for number in range(40)])
    training = ratings.mask(rng.random(ratings.shape) > np.where(np.arange(300) < 150, 0.005, 0.5)[:, None])
    uncoupled = mpifact.sals(training, rank=2, test=ratings)
    coupled = mpifact.sals(training, rank=2, test=ratings, coupled=side_table)
    assert coupled.summary["test_rmse"] < 0.6 * uncoupled.summary["test_rmse"]
    estimates = (
        coupled.coupled_factors[0] @ coupled.coupled_factors[1].T + coupled._fitted.get_mode_arrays("coupled_biases")[1]
    )
    assert compute_rmse(estimates[:, 0], complete["age"].loc[coupled.labels[0]]) < 4


def create_ratings():
    """Return a matrix of integer ratings from 1 to 5, with 60% of its cells missing."""
    tensor, _ = create_planted_values((60, 50), 2, 0.4, 0.2, seed=8)
    return (3 + 1.5 * tensor).round().clip(1, 5)


def test_estimates_are_clipped_to_inferred_range():
    model = mpifact.sals(create_ratings(), rank=2)
    assert (model.to_dense().min(), model.to_dense().max(), model.summary["range"]) == (1, 5, [1, 5])
    assert model.top(2, 3, context=0, seen=True)["score"].max() <= 5
    np.testing.assert_allclose(compute_cp_tensor(model.to_cp()).clip(1, 5), model.to_dense())
    assert compute_cp_tensor(model.to_cp()).max() > 5.2
    assert mpifact.sals([[1, 2], [3, np.nan]], rank=1).predict([(1, 1)]) == pytest.approx([6], abs=0.01)


@pytest.mark.parametrize(
    ("options", "bounds"),
    [
        ({"range": "none"}, [None, None]),
        ({"range": "2,"}, [2, None]),
        ({"range": (-np.inf, 4)}, [None, 4]),
        ({"lambda_": 1}, [None, None]),
        ({"lambda_": 1, "range": "2,4", "init": "random", "model": "parafac"}, [2, 4]),
    ],
    ids=str,
)
def test_range_option_sets_estimate_bounds(options, bounds):
    model = mpifact.sals(create_ratings(), rank=2, test=create_ratings(), iterations=5, **options)
    low, high = model.to_dense().min(), model.to_dense().max()
    assert model.summary["range"] == bounds == [low if low >= 1 else None, high if high <= 5 else None]
    assert model.summary["test_rmse"] == pytest.approx(model.score(create_ratings()).rmse)


@pytest.mark.parametrize("value_range", ["5,1", "1", "1,2,3", "low,high", (1, np.nan)], ids=str)
def test_invalid_range_is_rejected(value_range):
    with pytest.raises(mpifact.InputError, match="range"):
        mpifact.sals(create_ratings(), range=value_range)


@pytest.mark.slow
@pytest.mark.parametrize("noise_std", [0, 0.3])
@pytest.mark.parametrize("seed", range(4))
def test_repeated_cell_is_estimated_by_mean_of_repeats(seed, noise_std, tmp_path):
    cells = np.tile(np.argwhere(np.ones((2, 2))), (15, 1))
    means = np.array([1, 2, 3, 6.1])
    values = np.tile(means, 15) + noise_std * np.random.default_rng(0).standard_normal(60)
    model = mpifact.sals((cells, values), seed=seed, output=tmp_path)
    np.testing.assert_allclose(model.to_dense().ravel(), means, atol=0.1)
    json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)


def test_exact_duplicate_entries_are_reproduced():
    cells = np.tile(np.argwhere(np.ones((2, 2))), (15, 1))
    means = np.array([5, 1, 2, 6.1])
    np.testing.assert_allclose(mpifact.sals((cells, np.tile(means, 15))).to_dense().ravel(), means, atol=1e-3)


@pytest.mark.slow
def test_printed_settings_reproduce_coupled_fit(tmp_path):
    tensor, complete = create_planted_values((30, 20, 10), 2, 0.2, 0.3, seed=9)
    np.save(tmp_path / "main.npy", 7 * tensor)
    np.save(tmp_path / "side.npy", 40 * complete[:, :, 0])
    arguments = "sals", "main.npy", "--coupled=side.npy", "--rank=2", "--tolerance=1e-11", "--iterations=3000", "-o"
    summary_line = run_cli(*arguments, "tuned", "--unweighted", cwd=tmp_path).stdout.partition(", train")[0]
    settings = [text.rpartition(" ") for text in summary_line.split(", ")[1:]]
    printed_options = [f"--{name.replace(' ', '-')}={value}" for name, _, value in settings]
    assert any(option.startswith("--coupled-weight") for option in printed_options)
    run_cli(*arguments, "repeated", *printed_options, cwd=tmp_path)
    tuned, repeated = (mpifact.load(tmp_path / name).to_dense() for name in ("tuned", "repeated"))
    np.testing.assert_allclose(repeated, tuned, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "shift"), [(1e50, 0), (1e-50, 0), (1, 1e9)])
def test_single_precision_matches_double_for_extreme_scales(scale, shift):
    tensor, complete = (scale * array + shift for array in create_planted_values((30, 20, 10), 2, 0.3, 0.1, seed=10))
    single_rmse = mpifact.sals(tensor, rank=2, single=True).score(complete).rmse / scale
    double_rmse = mpifact.sals(tensor, rank=2, single=False).score(complete).rmse / scale
    assert single_rmse == pytest.approx(double_rmse, rel=0.005)
    assert single_rmse < 0.11


@pytest.mark.accuracy
def test_empty_time_bins_are_interpolated():
    rng = np.random.default_rng(11)
    signal = rng.standard_normal((12, 2)) @ np.sin(np.outer([0.11, 0.05], np.arange(200)))
    complete = signal + 0.05 * rng.standard_normal((12, 200))
    is_missing = np.broadcast_to(rng.random(200) < 0.25, complete.shape)
    model = mpifact.sals(np.where(is_missing, np.nan, complete), iterations=10)
    assert compute_rmse(model.fill()[is_missing], complete[is_missing]) < 0.15 * complete.std()
