"""Fits with default options, and the initialization and component operations that they use."""

import numpy as np
import pytest
from mpi4py import MPI

import mpifact
from mpifact.completion import policy
from mpifact.completion.components import MIN_IMPORTANCE, balance_norms, compute_importances
from mpifact.completion.dataset import Tensor
from mpifact.completion.factor_state import FactorState
from mpifact.completion.initialization import GramOperator
from mpifact.completion.penalty import Penalty
from mpifact.completion.selection.split import ISOLATED, TRAINING
from mpifact.completion.settings import CompletionSettings
from mpifact.completion.validation import ValidationSet
from tests.helpers import ROOT, compute_cp_tensor, convert_to_store, create_planted_values, run_cli

parametrize_solvers = pytest.mark.parametrize("fit", [mpifact.sals, mpifact.cdtf])


@pytest.mark.accuracy
@parametrize_solvers
@pytest.mark.parametrize(
    ("shape", "density", "positive"), [((60, 40, 20), 0.1, False), ((60, 40, 20), 0.1, True), ((200, 90), 0.4, False)]
)
def test_planted_tensor_is_recovered_to_noise_level(fit, shape, density, positive):
    tensor, complete = create_planted_values(shape, 4, density, 0.1, seed=0, positive=positive)
    assert fit(tensor, rank=4, test=complete * np.where(np.isnan(tensor), 1, np.nan)).summary["test_rmse"] < 0.115


@pytest.mark.accuracy
@pytest.mark.parametrize(
    "options", [{"nonneg": True}, {"penalty": "l1"}, {"init": "random"}, {"single": True}], ids=str
)
def test_default_regularization_recovers_tensor_for_every_variant(options):
    tensor, complete = create_planted_values((40, 30, 20), 3, 0.2, 0.1, seed=1, positive=True)
    model = mpifact.cdtf(tensor, rank=3, test=complete, **options)
    assert model.summary["test_rmse"] < 0.115
    if "nonneg" in options:
        assert min(array.min() for array in model.factors + model.biases) >= 0


@pytest.mark.accuracy
def test_default_fit_outperforms_baselines_on_real_data():
    train = ROOT / "data/delays.train.csv"
    test = ROOT / "data/delays.test.csv"
    summary = mpifact.sals(train, test=test).summary
    delays = [np.loadtxt(path, delimiter=",", skiprows=1, usecols=3) for path in (train, test)]
    assert summary["mean_only_test_rmse"] == pytest.approx(np.sqrt(np.mean((delays[1] - delays[0].mean()) ** 2)))
    assert summary["test_rmse"] < 0.95 * summary["bias_only_test_rmse"] < 0.8 * summary["mean_only_test_rmse"]


def test_bias_model_is_selected_for_biased_data():
    rng = np.random.default_rng(2)
    tensor, complete = create_planted_values((40, 30, 20), 2, 0.2, 0.1, seed=2)
    biases = 3 + sum(np.ix_(*(rng.standard_normal(length) for length in complete.shape)))
    summary = mpifact.sals(tensor + biases, rank=2, test=complete + biases).summary
    assert summary["model"] == "bias"
    assert summary["test_rmse"] < 0.115


@pytest.mark.slow
@parametrize_solvers
@pytest.mark.parametrize("options", [{}, {"weighted": False}], ids=str)
def test_fit_is_scale_equivariant_and_independent_of_test_data(fit, options):
    tensor, complete = create_planted_values((20, 15, 10), 3, 0.4, 0.5, seed=3, positive=True)
    unscaled = fit(tensor, rank=3, test=-complete, **options)
    scaled = fit(1000 * tensor, rank=3, **options)
    cells = list(np.indices(complete.shape).reshape(3, -1))
    np.testing.assert_allclose(
        scaled._fitted.estimate_cells(cells), 1000 * unscaled._fitted.estimate_cells(cells), rtol=1e-6, atol=1e-3
    )
    if options:
        assert scaled.summary["lambda"] == pytest.approx(unscaled.summary["lambda"] * 1000 ** (2 - 2 / 3))


def test_factors_are_stationary_for_reported_penalty():
    """The first factor solves the normal equations for the penalty in the summary, in the data's units."""
    tensor = 50 * create_planted_values((20, 15, 10), 2, 0.5, 0.5, seed=4)[0]
    model = mpifact.sals(tensor, rank=2, model="parafac", weighted=False, tolerance=1e-12)
    a, b, c = model.factors
    summary = model.summary
    data_gradient = np.einsum("ijk,jr,kr->ir", np.nan_to_num(tensor - compute_cp_tensor(model.factors)), b, c)
    np.testing.assert_allclose(data_gradient, summary["lambda"] * (a - summary["pooling"] * a.mean(axis=0)), atol=1e-2)


@pytest.mark.accuracy
@pytest.mark.parametrize("rank", [3, 11])
def test_auto_rank_recovers_planted_rank(rank, tmp_path):
    model = mpifact.sals(create_planted_values((40, 30, 20), rank, 0.4, 0.1, seed=5)[0], rank="auto", output=tmp_path)
    rmse_by_rank = dict(np.loadtxt(tmp_path / "ranks.out", delimiter=",", skiprows=1))
    assert model.rank == rank
    assert rmse_by_rank[rank - 1] > 1.5 * rmse_by_rank[rank]


@pytest.mark.accuracy
def test_coupling_reduces_error_of_sparse_rows():
    rng = np.random.default_rng(6)
    a, b, c, d = (rng.standard_normal((length, 4)) for length in (300, 20, 10, 30))
    complete = compute_cp_tensor([a, b, c]) + 0.2 * rng.standard_normal((300, 20, 10))
    side_matrix = compute_cp_tensor([a, d]) + 0.2 * rng.standard_normal((300, 30))
    is_observed = rng.random(complete.shape) < np.where(np.arange(300) < 200, 0.01, 0.3)[:, None, None]
    tensor = np.where(is_observed, complete, np.nan)
    uncoupled_rmse = mpifact.sals(tensor, rank=4, test=complete).summary["test_rmse"]
    coupled_rmse = mpifact.sals(tensor, rank=4, test=complete, coupled=side_matrix).summary["test_rmse"]
    assert coupled_rmse < 0.25 < uncoupled_rmse / 3


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    "subset", [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow), 3]
)
def test_default_fit_is_independent_of_process_count(subset):
    tensor, _ = create_planted_values((3, 25, 20), 2, 0.6, 0.3, seed=7)
    parallel_model, serial_model = (
        mpifact.sals(tensor, rank=3, subset=subset, iterations=6, comm=comm) for comm in (MPI.COMM_WORLD, MPI.COMM_SELF)
    )
    np.testing.assert_allclose(
        compute_cp_tensor(parallel_model.factors), compute_cp_tensor(serial_model.factors), atol=1e-6
    )


def create_factor_state(tensor, shared_directory, comm):
    store = convert_to_store(tensor, shared_directory)
    state = FactorState([Tensor(store, list(range(tensor.ndim)), 0.0)], 2, CompletionSettings(), 16, comm)
    state.load_entries()
    return state


@pytest.mark.mpi
@pytest.mark.three_processes
@pytest.mark.parametrize("shape", [(2, 30), (7, 8, 9), (1, 2, 1, 40)])
def test_gram_operator_matches_dense_product(shape, shared_directory, comm):
    tensor, _ = create_planted_values(shape, 2, 0.8, 0.1, seed=8)
    state = create_factor_state(tensor, shared_directory, comm)
    for mode, length in enumerate(shape):
        gram = GramOperator(state, mode, 1.5)
        basis = np.random.default_rng(mode).random((length, 3))
        clipped = np.nan_to_num(np.moveaxis(tensor, mode, 0).reshape(length, -1)).clip(-1.5, 1.5)
        unfolding = gram.row_scales[:, None] * clipped
        dense = unfolding @ unfolding.T
        np.testing.assert_allclose(gram.multiply_basis(basis), (dense - np.diag(np.diag(dense))) @ basis, atol=1e-10)


def test_balance_norms_preserves_tensor_and_equalizes_norms(shared_directory, comm):
    state = create_factor_state(np.ones((7, 8, 9)), shared_directory, comm)
    rng = np.random.default_rng(9)
    for scale, columns in zip((0.01, 1, 300), state.factors.local_columns, strict=True):
        columns.T[:, :2] = scale * rng.standard_normal((columns.shape[1], 2))
    expected_tensor = compute_cp_tensor([columns.T for columns in state.factors.local_columns])
    balance_norms(state, Penalty(1.0))
    np.testing.assert_allclose(
        compute_cp_tensor([columns.T for columns in state.factors.local_columns]), expected_tensor
    )
    norms = [np.linalg.norm(columns[:2], axis=1) for columns in state.factors.local_columns]
    np.testing.assert_allclose(norms, [norms[0]] * 3)


@pytest.mark.accuracy
def test_error_on_pure_noise_does_not_exceed_bias_baseline(monkeypatch):
    monkeypatch.setattr(policy, "DEFAULT_POLICY", policy.SearchPolicy(large_entry_count=0))
    rng = np.random.default_rng(10)
    complete = rng.standard_normal((300, 100, 20))
    summary = mpifact.sals(np.where(rng.random(complete.shape) < 0.05, complete, np.nan), test=complete[:30]).summary
    assert summary["test_rmse"] < 1.005 * summary["bias_only_test_rmse"]


@pytest.mark.mpi
def test_linearly_dependent_components_have_low_importance(shared_directory, comm):
    rng = np.random.default_rng(11)
    factors = [rng.standard_normal((length, 7)) for length in (40, 41, 42)]
    for factor in factors:
        factor[:, 2] = factor[:, 0] - factor[:, 1]
    factors[0][:, 4] = factors[0][:, 3]  # Components that share a column in only one mode are not degenerate.
    tensor = compute_cp_tensor(factors) + 0.1 * rng.standard_normal((40, 41, 42))
    state = FactorState(
        [Tensor(convert_to_store(tensor, shared_directory), [0, 1, 2], 0.0)], 7, CompletionSettings(), 16, comm
    )
    validation_entries = state.load_entries(lambda chunk: np.where(sum(chunk.coordinates) % 10, TRAINING, ISOLATED))
    validation_set = ValidationSet(validation_entries, state.tensors[0], state.modes)
    for mode, columns, factor in zip(state.modes, state.factors.local_columns, factors, strict=True):
        columns[:7] = factor[mode.owned_rows].T
    assert list(compute_importances(state, validation_set) > MIN_IMPORTANCE) == [False] * 3 + [True] * 4


@pytest.mark.accuracy
def test_large_tensor_search_recovers_from_degenerate_components(tmp_path, monkeypatch):
    """With this seed, ALS first converges to 3 components for a planted rank of 2, with an RMSE of twice the noise."""
    monkeypatch.setattr(policy, "DEFAULT_POLICY", policy.SearchPolicy(large_entry_count=0))
    run_cli(
        "generate", "values", "-o", tmp_path / "a.h5", "--shape=130,100,80", "--density=0.3", "--rank=17", "--seed=1"
    )
    assert mpifact.sals(tmp_path / "a.h5", rank=17, seed=13).summary["held_out_rmse"] < 0.105


@pytest.mark.parametrize("is_events", [False, True])
def test_rank_limit_matches_lower_rank_error_without_validation_set(is_events):
    complete = np.random.default_rng(0).standard_normal((6, 7))
    data = np.argwhere(complete > 0) if is_events else complete
    options = {"implicit": True, "long": True} if is_events else {}
    low_rank_rmse, high_rank_rmse = (
        mpifact.sals(data, rank=rank, **options).summary["train_rmse"] for rank in (8, 129)
    )
    assert high_rank_rmse < 1.05 * low_rank_rmse + 1e-6


@pytest.mark.parametrize("is_events", [False, True])
def test_excessive_rank_is_treated_as_upper_bound(is_events):
    rng = np.random.default_rng(0)
    complete = compute_cp_tensor([rng.standard_normal((length, 2)) for length in (30, 20)])
    observed = np.where(rng.random(complete.shape) < 0.3, np.nan, complete + 0.05 * rng.standard_normal(complete.shape))
    data = np.argwhere(complete > 0.5) if is_events else observed
    options = {"implicit": True, "long": True} if is_events else {}
    model = mpifact.sals(data, rank=4096, **options)
    useful_count = model.summary["useful_components"]
    refitted = mpifact.sals(data, init=model, **options)
    for fitted in (model, refitted):
        assert [factor.shape[1] for factor in fitted.factors] == [4096, 4096]
        assert 0 < useful_count <= 20
        assert not any(factor[:, useful_count:].any() for factor in fitted.factors)
    if is_events:
        assert np.corrcoef(model.predict(data), refitted.predict(data))[0, 1] > 0.9
    else:
        assert max(np.std(fitted.to_dense() - complete) for fitted in (model, refitted)) < 0.05
