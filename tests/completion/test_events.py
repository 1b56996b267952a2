"""Fits with absent cells as low-weight zeros, compared with dense least squares, pyttb and planted preferences."""

import numpy as np
import pandas as pd
import pytest
import pyttb
from mpi4py import MPI

import mpifact
from mpifact.errors import InputError, JobInterruptedError
from tests.helpers import compute_cp_tensor, convert_to_store, create_planted_values, send_signal_every, write_file

PARAFAC_OPTIONS = {"model": "parafac", "tolerance": 0}


def create_planted_events(user_count=400, item_count=300, group_count=6, seed=0):
    """Return training and test events. Each user has about 25% of the items in their group, and 0.5% of the others."""
    rng = np.random.default_rng(seed)
    is_same_group = (np.arange(user_count) % group_count)[:, None] == np.arange(item_count) % group_count
    has_event = rng.random((user_count, item_count)) < 0.005 + 0.25 * is_same_group
    events = pd.DataFrame(np.argwhere(has_event), columns=["user", "item"])
    is_test = rng.random(len(events)) < 0.2
    return events[~is_test].reset_index(drop=True), events[is_test].reset_index(drop=True)


TRAIN, TEST = create_planted_events()


def run_dense_epoch(factors, targets, weights, penalty, subsets):
    """Return `factors` after one epoch of weighted ridge regression over all cells, one row at a time."""
    factors = [factor.copy() for factor in factors]
    for columns in subsets:
        for mode, factor in enumerate(factors):
            other_factors = factors[:mode] + factors[mode + 1 :]
            components = [[other[:, [k]] for other in other_factors] for k in range(factor.shape[1])]
            design = np.stack([compute_cp_tensor(component).ravel() for component in components], axis=1)
            for row, y, w in zip(factor, np.moveaxis(targets, mode, 0), np.moveaxis(weights, mode, 0), strict=True):
                row[columns] = 0
                weighted_design = design[:, columns] * w.reshape(-1, 1)
                residuals = y.ravel() - design @ row
                gram = weighted_design.T @ design[:, columns] + penalty * np.eye(len(columns))
                row[columns] = np.linalg.solve(gram, weighted_design.T @ residuals)
    return factors


@pytest.mark.mpi
@pytest.mark.parametrize("shape", [(9, 7), (2, 8, 7), (4, 3, 5, 4)])
@pytest.mark.parametrize("fit", [mpifact.sals, mpifact.cdtf])
def test_epoch_matches_dense_weighted_least_squares(fit, shape):
    counts = np.random.default_rng(0).poisson(0.6, shape)
    events = pd.DataFrame(np.repeat(np.argwhere(counts), counts[counts > 0], axis=0))
    options = {
        "implicit": True,
        "shape": shape,
        "rank": 3,
        "lambda_": 0.3,
        "absent_weight": 0.2,
        "long": True,
    } | PARAFAC_OPTIONS
    initial_model = fit(events, init="random", iterations=1, **options)
    model = fit(events, init=initial_model, iterations=1, **options)
    weights = np.where(counts, np.log2(1 + counts), 0.2)
    subsets = [[0], [1], [2]] if fit is mpifact.cdtf else [[0, 1, 2]]
    expected = compute_cp_tensor(run_dense_epoch(initial_model.factors, counts > 0, weights, 0.3, subsets))
    np.testing.assert_allclose(model.to_dense(), expected, atol=1e-9)
    error = np.sum(weights * ((counts > 0) - expected) ** 2)
    assert model.summary["train_rmse"] == pytest.approx(np.sqrt(error / np.count_nonzero(counts)))


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "rank"), [((8, 9, 7), 3), ((300, 9, 8), 14)])
def test_unit_absent_weight_without_penalty_matches_cp_als(shape, rank):
    tensor = create_planted_values(shape, 3, 0.5, 0.3, seed=0)[0]
    options = {"rank": rank, "lambda_": 0, "absent_weight": 1} | PARAFAC_OPTIONS
    initial_model = mpifact.sals(tensor, init="random", iterations=1, **options)
    model = mpifact.sals(tensor, init=initial_model, iterations=5, **options)
    sparse = pyttb.tensor(np.nan_to_num(tensor)).to_sptensor()
    expected, *_ = pyttb.cp_als(sparse, rank, init=initial_model.to_pyttb(), maxiters=5, stoptol=0, printitn=0)
    np.testing.assert_allclose(model.to_dense(), expected.full().data, atol=1e-7)


@pytest.mark.mpi
@pytest.mark.three_processes
@pytest.mark.parametrize("options", [{}, {"subset": 13}, {"model": "bias", "lambda_bias": 1}, {"single": True}])
def test_conjugate_gradients_reduce_error_independently_of_process_count(options):
    events = pd.concat([TRAIN, pd.DataFrame({"user": range(400), "item": 150})])  # Item 150 is a boundary row.
    options = {"rank": 26, "lambda_": 1, "absent_weight": 0.3, "iterations": 6, "tolerance": 0} | options
    model, serial_model = (mpifact.sals(events, comm=comm, **options) for comm in (None, MPI.COMM_SELF))
    np.testing.assert_allclose(model.to_dense(), serial_model.to_dense(), atol=1e-2 if "single" in options else 1e-6)
    counts = pd.crosstab(events["user"], events["item"]).to_numpy()
    error = np.sum(np.where(counts, np.log2(1 + counts), 0.3) * ((counts > 0) - model.to_dense()) ** 2)
    assert model.summary["train_rmse"] == pytest.approx(np.sqrt(error / np.count_nonzero(counts)), rel=1e-4)
    assert model.history[-1]["training_rmse"] < model.history[0]["training_rmse"]


@pytest.mark.mpi
@pytest.mark.slow
def test_default_fit_recovers_planted_preferences_and_logs_event_detection(caplog):
    caplog.set_level("INFO", "mpifact")
    model = mpifact.sals(TRAIN, test=TEST)
    assert "each row is an event" in caplog.text
    score = model.score(TEST)
    summary = model.summary
    assert summary["ranked_mode"] == "item"
    assert summary["test_ndcg"] == pytest.approx(score.ndcg)
    assert score.ndcg > 4 * score.popularity.ndcg
    assert summary["held_out_ndcg"] > 3 * summary["popularity_ndcg"]
    recommendations = model.top("item", 5)
    assert np.mean(recommendations["user"] % 6 == recommendations["item"] % 6) > 0.95
    assert recommendations.merge(TRAIN).empty


@pytest.mark.parametrize("input_format", ["ones", "counts", "text", "timestamps", "store", "counted store"])
def test_event_input_formats_give_identical_models(input_format, shared_directory):
    events = pd.concat([TRAIN, TRAIN[:500]]) if input_format != "store" else TRAIN
    options = {"rank": 4, "lambda_": 1, "absent_weight": 0.3, "iterations": 2}
    source = {
        "ones": lambda: events.assign(rating=1),
        "counts": lambda: events.value_counts().rename("count").reset_index(),
        "text": lambda: write_file(
            shared_directory / "log.txt", events.to_csv(sep=" ", header=False, index=False).encode()
        ),
        "timestamps": lambda: events.assign(timestamp=1_700_000_000 + np.arange(len(events))),
        "store": lambda: convert_to_store(events, shared_directory).path,
        "counted store": lambda: convert_to_store(events, shared_directory, implicit=True).path,
    }[input_format]()
    model = mpifact.sals(source, implicit=True if input_format == "counts" else None, **options)
    np.testing.assert_allclose(model.to_dense(), mpifact.sals(events, implicit=True, **options).to_dense(), atol=1e-9)


def test_ambiguous_last_column_raises_input_error(shared_directory):
    triples = np.random.default_rng(0).integers((60, 3, 60), size=(900, 3))
    path = write_file(shared_directory / "t.txt", "\n".join(" ".join(map(str, row)) for row in triples))
    with pytest.raises(InputError, match="may be ids or values; pass implicit=True"):
        mpifact.sals(path)
    assert mpifact.sals(path, implicit=True, rank=2).shape == (60, 3, 60)
    assert mpifact.sals(path, value=3, rank=2, iterations=1).shape == (60, 3)


@pytest.mark.mpi
def test_coupled_tags_rank_items_without_events():
    tags = pd.DataFrame({"item": range(306), "genre": [f"g{item % 6}" for item in range(306)]})
    model = mpifact.sals(TRAIN, coupled=tags, coupled_mode="item", rank=6)
    top_new_items = model.to_dense()[:, 300:].argmax(axis=1)
    assert np.mean(top_new_items == model.labels[0] % 6) > 0.9


@pytest.mark.mpi
@pytest.mark.slow
def test_repeatedly_resumed_search_matches_uninterrupted_search(shared_directory, comm, monkeypatch):
    uninterrupted = mpifact.sals(TRAIN, comm=MPI.COMM_SELF)
    resumed = None
    send_signal_every(4, monkeypatch, comm)
    while resumed is None:
        try:
            resumed = mpifact.sals(TRAIN, output=shared_directory, resume=True)
        except JobInterruptedError:
            continue
    np.testing.assert_allclose(resumed.to_dense(), uninterrupted.to_dense(), atol=1e-6)


def test_timestamp_column_is_ignored_or_reported_as_ambiguous(shared_directory):
    seconds = 1_700_000_000 + 61 * np.arange(len(TRAIN))
    options = {"rank": 2, "lambda_": 1, "absent_weight": 0.3}
    assert mpifact.sals(TRAIN.assign(at=pd.to_datetime(seconds, unit="s")), iterations=1, **options).shape == (400, 300)
    content = TRAIN.assign(at=seconds).to_csv(header=False, index=False).encode()
    headerless_path = write_file(shared_directory / "log.csv", content)
    assert mpifact.sals(headerless_path, implicit=True, iterations=1, **options).shape == (400, 300)
    with pytest.raises(InputError, match="column 3 may be times or values"):
        mpifact.sals(headerless_path)


def test_factors_remain_finite_when_all_components_are_zero():
    unique_events = TRAIN[:1000].assign(row=np.arange(1000)).to_numpy()
    model = mpifact.sals((unique_events, None), rank=4)
    assert all(np.isfinite(factor).all() for factor in model.factors)
    assert model.summary["held_out_ndcg"] < 0.1
