"""Fold-in of new ids, and warm starts from a previous model."""

import pickle

import numpy as np
import pandas as pd
import pytest

import mpifact
from mpifact.errors import InputError
from tests.completion.test_events import TEST, TRAIN
from tests.helpers import create_planted_values, run_cli


def create_ratings():
    """Return training and test ratings, with user ids whose sort order differs from their order of appearance."""
    tensor, complete = create_planted_values((300, 40), 3, 0.4, 0.3, seed=0)
    table = pd.DataFrame([(f"u{(7 * i) % 300}", j, complete[i, j] + 3) for i, j in np.ndindex(complete.shape)])
    table.columns = "user", "item", "rating"
    return table[~np.isnan(tensor).ravel()], table[np.isnan(tensor).ravel()]


RATINGS, TEST_RATINGS = create_ratings()
IS_NEW = RATINGS["user"].str.endswith("3")
PENALTY_OPTIONS = {"rank": 3, "model": "bias", "lambda_": 2, "lambda_bias": 1, "iterations": 400, "tolerance": 0}


@pytest.fixture(scope="module")
def ratings_model():
    return mpifact.sals(RATINGS, rank=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "options"),
    [
        (mpifact.sals, PENALTY_OPTIONS | {"weighted": True, "lambda_": 0.1}),
        (mpifact.cdtf, PENALTY_OPTIONS | {"penalty": "l1"}),
        (mpifact.sals, {"rank": 3, "lambda_": 2, "absent_weight": 0.2, "iterations": 400, "tolerance": 0}),
    ],
)
@pytest.mark.parametrize("implicit", [False, True])
def test_fold_in_of_duplicate_user_reproduces_original_estimates(fit, options, implicit):
    data = TRAIN if implicit else RATINGS
    model = fit(data, **options | ({"absent_weight": 0.3} if implicit else {}))
    user = data["user"].iloc[0]
    extended = model.fold_in(data[data["user"] == user].assign(user="copy"))
    estimates = extended.predict([(user_id, item) for user_id in (user, "copy") for item in range(40)]).reshape(2, -1)
    np.testing.assert_allclose(estimates[1], estimates[0], atol=2e-2)
    np.testing.assert_allclose(estimates[0], model.predict([(user, item) for item in range(40)]))
    assert len(model.labels[0]) == len(extended.labels[0]) - 1


def test_fold_in_error_is_close_to_full_fit_error(ratings_model):
    new_user_test = TEST_RATINGS[TEST_RATINGS["user"].str.endswith("3")]
    extended = mpifact.sals(RATINGS[~IS_NEW], rank=3).fold_in(RATINGS[IS_NEW])
    assert extended.score(new_user_test).rmse < 1.03 * ratings_model.score(new_user_test).rmse
    assert np.isfinite(extended.predict(new_user_test, return_std=True)).all()


@pytest.mark.slow
def test_folded_in_user_gets_relevant_unseen_recommendations(tmp_path):
    new_user_events = pd.DataFrame({"user": "new", "item": [2, 8, 14, 20, 26]})
    new_user_events.to_csv(tmp_path / "new.csv", index=False)
    extended = mpifact.sals(TRAIN, rank=6, output=tmp_path / "first").fold_in(new_user_events)
    original_bytes = (tmp_path / "first/model.h5").read_bytes()
    extended.save(tmp_path / "extended")
    recommendations = extended.top("item", 20, context="new")
    assert (recommendations["item"] % 6 == 2).all()
    assert recommendations.merge(new_user_events).empty
    for model in (mpifact.load(tmp_path / "extended"), pickle.loads(pickle.dumps(extended))):
        assert list(model.top("item", 20).query("user == 'new'")["item"]) == list(recommendations["item"])
    fold_in_option = f"--fold-in={tmp_path}/new.csv"
    result = run_cli("top", tmp_path / "first", "--mode=item", "--context=new", "-n", 20, fold_in_option)
    assert [int(line.split(",")[1]) for line in result.stdout.splitlines()] == list(recommendations["item"])
    assert (tmp_path / "first/model.h5").read_bytes() == original_bytes


@pytest.mark.mpi
@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"weighted": False, "rank": 3}])
def test_warm_start_reuses_hyperparameters_and_matches_cold_start(options, shared_directory):
    # The updated data has new users, lacks one item, and has its columns in a different order.
    updated_ratings = RATINGS[RATINGS["item"] != 7][["item", "user", "rating"]]
    previous_model = mpifact.sals(RATINGS[~IS_NEW], output=shared_directory, **options)
    warm_model = mpifact.sals(updated_ratings, init=shared_directory)
    cold_model = mpifact.sals(updated_ratings, **options)
    assert warm_model.rank == previous_model.rank
    assert warm_model.summary["lambda"] == previous_model.summary["lambda"]
    assert warm_model.shape == cold_model.shape
    assert "choosing" not in [step["phase"] for step in warm_model.preparation]
    assert warm_model.score(TEST_RATINGS).rmse < 1.02 * cold_model.score(TEST_RATINGS).rmse
    assert (
        mpifact.sals(updated_ratings, init=warm_model).score(TEST_RATINGS).rmse
        < 1.02 * cold_model.score(TEST_RATINGS).rmse
    )
    with pytest.raises(InputError, match="is an input"):
        mpifact.sals(updated_ratings, init=shared_directory, output=shared_directory, force=True)


@pytest.mark.mpi
def test_warm_start_on_events_fits_new_users():
    previous_model = mpifact.sals(TRAIN[TRAIN["user"] >= 50], rank=6)
    warm_model = mpifact.sals(TRAIN, init=previous_model)
    new_user_test = TEST[TEST["user"] < 50]
    assert warm_model.summary["absent_weight"] == previous_model.summary["absent_weight"]
    assert warm_model.score(new_user_test).ndcg > 3 * previous_model.score(new_user_test).ndcg


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"rating": lambda table: table["rating"] * 20}, "has a median absolute error of"),
        ({"item": lambda table: table["item"] + 30}, "expected at least 50%"),
    ],
)
def test_incompatible_data_falls_back_to_cold_start(change, reason, ratings_model, caplog):
    model = mpifact.sals(RATINGS.assign(**change), init=ratings_model, rank=3)
    assert reason in caplog.text
    assert model.summary["settings"]["init"] == "spectral"
