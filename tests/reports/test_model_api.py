"""Prediction, scoring, explanation and export of fitted models, compared with dense reconstructions."""

import csv
import itertools
import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import pyttb
from mpi4py import MPI

import mpifact
from mpifact.reports import boolean_lists
from mpifact.reports.cells import to_text_rows
from tests.helpers import compute_cp_tensor, create_planted_blocks, create_planted_values, run_cli

UNSAFE_LABELS = ["<script>alert(1)</script>", "$x$", "$\\frac{", "=1+1", "@a", '"q",r', "\x1b[31m", "日本"]


@pytest.fixture(scope="module")
def completion_fit():
    tensor = create_planted_values((7, 8, 9), 2, 0.6, 0.1, seed=0)[0] + 3
    return tensor, mpifact.sals(tensor, rank=2, model="bias", iterations=5, comm=MPI.COMM_SELF)


@pytest.fixture(scope="module")
def boolean_fit():
    tensor, _ = create_planted_blocks((11, 12, 13), 4, 0.4, 0.15, seed=0)
    return tensor, mpifact.dbtf(tensor, rank=4, effort=0.1, comm=MPI.COMM_SELF)


def compute_dense_estimates(model):
    return compute_cp_tensor(model.factors) + model.mean + sum(np.ix_(*model.biases))


def test_predictions_are_equal_for_all_query_types(completion_fit):
    _, model = completion_fit
    cells = np.array([[6, 7, 8], [0, 1, 2], [6, 7, 8], [99, 0, -1]])
    original_cells = cells.copy()
    actual = model.predict(cells)
    assert actual[:3] == pytest.approx(compute_dense_estimates(model)[tuple(cells[:3].T)])
    assert actual[3] == pytest.approx(3, abs=1)
    for query in (cells.tolist(), cells.astype(str), cells.astype(float), pd.DataFrame(cells, columns=list("abc"))):
        assert model.predict(query) == pytest.approx(actual)
    np.testing.assert_array_equal(cells, original_cells)


@pytest.mark.mpi
def test_completion_score_matches_dense_errors(completion_fit, comm):
    tensor, model = completion_fit
    score = model.score(tensor, comm=comm.mpi_comm)
    errors = tensor - compute_dense_estimates(model)
    assert (score.rmse, score.mae) == pytest.approx((np.sqrt(np.nanmean(errors**2)), np.nanmean(np.abs(errors))))


@pytest.mark.mpi
def test_boolean_score_matches_dense_counts(boolean_fit, comm):
    tensor, model = boolean_fit
    test_tensor = np.pad(np.roll(tensor, 1, 0), 1, "edge")[1:, 1:, 1:]
    covered = np.pad(compute_cp_tensor(model.factors) > 0, (0, 1))
    covered &= test_tensor | ~np.pad(tensor, (0, 1))  # A nonzero training cell is not a false positive.
    score = model.score(test_tensor, comm=comm.mpi_comm)
    true_positives = (test_tensor & covered).sum()
    assert score.error == (test_tensor != covered).sum()
    assert score.precision == true_positives / covered.sum()
    assert score.recall == true_positives / test_tensor.sum()


@pytest.mark.parametrize("mode", [0, 1, 2])
@pytest.mark.parametrize("seen", [False, True])
def test_top_matches_sorted_dense_estimates(mode, seen, completion_fit):
    tensor, model = completion_fit
    scores = np.moveaxis(compute_dense_estimates(model), mode, -1)
    observed = np.moveaxis(~np.isnan(tensor), mode, -1)
    context_columns = [name for index, name in enumerate(model._fitted.column_names) if index != mode]
    top_items = model.top(mode + 1, 3, seen=seen)
    for context in map(tuple, np.argwhere(observed.any(axis=-1))):
        expected = [item for item in np.argsort(-scores[context]) if seen or not observed[context][item]][:3]
        rows = top_items[(top_items[context_columns] == list(context)).all(axis=1)]
        assert list(rows[model._fitted.column_names[mode]]) == expected
        assert list(rows["score"]) == pytest.approx(scores[context][expected])
    assert list(model.top(mode + 1, 3, context=context, seen=seen)[model._fitted.column_names[mode]]) == expected


def test_top_does_not_pad_short_lists():
    model = mpifact.sals(pd.DataFrame({"user": list("aab"), "item": list("xyx"), "rating": [1, 2, 3]}), rank=1)
    assert model.top("item", 5).to_numpy().tolist() == [["b", "y", pytest.approx(6, abs=0.01)]]


def test_boolean_recommendations_and_error_lists_match_dense_model(boolean_fit, comm):
    tensor, model = boolean_fit
    covered = compute_cp_tensor(model.factors) > 0
    with model._fitted.open_tensor(None, comm) as training:
        for iterate_cells, expected in [
            (boolean_lists.iterate_uncovered_ones, tensor & ~covered),
            (boolean_lists.iterate_covered_zeros, covered & ~tensor),
        ]:
            batches = iterate_cells(model._fitted, training)
            actual = [list(map(int, cell)) for cells in batches for cell in to_text_rows(cells)]
            assert sorted(actual) == np.argwhere(expected).tolist()
    recommendations = model.top(3, 99)
    assert (
        sorted(recommendations[model._fitted.column_names].to_numpy().tolist())
        == np.argwhere(covered & ~tensor & tensor.any(2)[..., None]).tolist()
    )
    assert recommendations["score"].between(0.5, 1).all()
    blocks = [compute_cp_tensor([factor[:, [column]] for factor in model.factors]) > 0 for column in range(4)]
    text = str(mpifact.explain(model))
    assert (
        f"{(blocks[0] & tensor).sum()} ones, {(blocks[0] & tensor & ~np.any(blocks[1:], 0)).sum()} in no other" in text
    )
    assert f"Zeros inside blocks: {(covered & ~tensor).sum()}" in text
    cell = np.argwhere(blocks[0] & blocks[1] | blocks[2])[0]
    assert [component.title for component in mpifact.explain(model, cell=cell).components] == [
        f"Block {column + 1}" for column in range(4) if blocks[column][tuple(cell)]
    ]


def test_largest_residual_is_listed_first(completion_fit):
    tensor, model = completion_fit
    largest_residual_cell = np.unravel_index(
        np.nanargmax(np.abs(tensor - compute_dense_estimates(model))), tensor.shape
    )
    assert mpifact.explain(model).listings[0].rows[0][:3] == list(map(str, largest_residual_cell))


@pytest.mark.slow
def test_exports_reproduce_predictions_in_other_libraries(completion_fit, tmp_path):
    tensor, model = completion_fit
    model.save(tmp_path / "saved")
    for name in ("m.npz", "m.ktensor", "m.npy"):
        run_cli("export", tmp_path / "saved", "-o", tmp_path / name)
    archive = np.load(tmp_path / "m.npz")
    assert model.to_tensorly().rank == 2 + 3 + 1
    for actual in (
        model.to_tensorly().to_tensor(),
        model.to_pyttb().full().data,
        pyttb.import_data(str(tmp_path / "m.ktensor")).full().data,
        compute_cp_tensor([archive[f"factor_{mode}"] for mode in (1, 2, 3)]),
        mpifact.load(tmp_path / "saved").to_dense(),
    ):
        np.testing.assert_allclose(actual, compute_dense_estimates(model))
    np.testing.assert_allclose(
        np.load(tmp_path / "m.npy"), np.where(np.isnan(tensor), compute_dense_estimates(model), tensor)
    )
    np.testing.assert_array_equal(model.to_frames()["mode 2"]["bias"], model.biases[1])
    sparse = pyttb.sptensor(np.argwhere(~np.isnan(tensor)), tensor[~np.isnan(tensor)][:, None], tensor.shape)
    assert model.score(sparse) == model.score(tensor)


@pytest.mark.slow
def test_command_output_is_independent_of_process_count(completion_fit, tmp_path):
    completion_fit[1].save(tmp_path)
    for arguments in (["top", tmp_path, "--mode=2"], ["predict", tmp_path, tmp_path / "tensor.h5"]):
        run_cli(*arguments, "-o", tmp_path / "lines", "--force", processes=3)
        assert run_cli(*arguments).stdout == (tmp_path / "lines").read_text() != ""


def fit_model_with_unsafe_labels(family):
    cells = list(itertools.product(UNSAFE_LABELS, UNSAFE_LABELS[:3]))
    return mpifact.dbtf(cells, rank="auto") if family == "dbtf" else mpifact.sals((cells, np.arange(24.0)), rank=2)


def test_labels_are_escaped_for_spreadsheets_and_terminals(tmp_path):
    model = fit_model_with_unsafe_labels("sals")
    mpifact.export(model, tmp_path / "m.csv")
    with (tmp_path / "m.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {row[1] for row in csv.reader(file)} == {"id", "'=1+1", "'@a", *UNSAFE_LABELS} - {"=1+1", "@a"}
    assert "\x1b" not in str(mpifact.explain(model))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("family", ["dbtf", "sals"])
def test_report_loads_offline_without_browser_errors(family, tmp_path):
    """The page's Content-Security-Policy forbids all fetches and scripts, and the browser logs any violation."""
    mpifact.report(fit_model_with_unsafe_labels(family), tmp_path / "r.html")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += ["--disable-quic", "--disable-sync", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path}/profile", "--enable-logging=stderr"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "r.html").as_uri()]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "CONSOLE" not in process.stderr
    assert "default-src 'none'" in process.stdout
    assert process.stdout.count("<img") == 3
    assert "&lt;script&gt;alert(1)" in process.stdout
    assert "<script" not in process.stdout


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([(1, 1, 1), (None, 2, 2)], "an id is missing in 1 row"),
        ([(1, 1, 1), (None, None, None)], "an id is missing in 1 row"),
        (pd.DataFrame([[1] * 5], columns=list("abcde")), "5 id columns"),
        (pd.DataFrame([[1] * 3], columns=["2", "x", "y"]), "column 2 is at position 1, expected 2"),
        ([], "cells is empty"),
    ],
)
def test_predict_rejects_malformed_query(cells, message, completion_fit):
    with pytest.raises(mpifact.InputError, match=message):
        completion_fit[1].predict(cells)


def test_score_does_not_read_entry_list_as_dense_matrix():
    with pytest.raises(mpifact.InputError, match="rows of ids with an optional value"):
        mpifact.sals(np.ones((2, 2)), rank=1).score(np.tile([0, 1, 2.5], (20, 1)))


@pytest.mark.parametrize(("unit", "label"), [("hour", "2024-03-01T01"), ("hourofday", 1), ("week", "2024-W09")])
def test_binned_id_resolves_from_timestamp_or_bin_label(unit, label):
    log = pd.DataFrame({"host": list("aba"), "when": ["2024-03-01 01:15", "2024-03-01 01:40", "2024-04-01 09:00"]})
    model = mpifact.dbtf(log, modes=f"host,when:{unit}", rank=2)
    for time in (pd.Timestamp("2024-03-01 01:59"), label):
        assert list(model.predict([("b", time)])) == [1]
        assert mpifact.explain(model, cell=["b", time]).components
        assert sorted(model.top("host", context={"when": time}, seen=True)["host"]) == ["a", "b"]


@pytest.mark.parametrize(("rank", "single"), [(1, False), (17, True), (70, False)])
def test_estimates_match_cp_reconstruction_for_any_rank(rank, single, completion_fit):
    model = mpifact.cdtf(
        completion_fit[0], rank=rank, single=single, model="parafac", lambda_=0.01, init="random", iterations=2
    )
    np.testing.assert_allclose(model.to_dense(), compute_cp_tensor(model.factors), rtol=1e-4, atol=1e-4)


def test_modified_training_store_is_rejected(tmp_path):
    model = mpifact.sals(mpifact.convert(np.ones((2, 2)), tmp_path / "t.h5").path, rank=1)
    mpifact.convert(np.eye(2), tmp_path / "t.h5", force=True)
    with pytest.raises(mpifact.InputError, match="pass `tensor`"):
        model.top(1)
