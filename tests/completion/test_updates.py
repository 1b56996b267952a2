"""With --model, --lambda and --init=random, a fit equals a dense implementation of the published algorithm."""

from unittest import mock

import numpy as np
import pytest

import mpifact
from mpifact.completion.assembly import create_published_pipeline
from mpifact.completion.pipeline import Pipeline
from mpifact.completion.preprocessing import FitInputs
from mpifact.completion.settings import CompletionSettings
from mpifact.io.evaluation_data import EvaluationData
from mpifact.storage.randomness import create_rng, draw_uniform
from tests.completion.naive import NaiveSolver
from tests.helpers import convert_to_store, create_planted_values

ITERATIONS = 3


def create_initial_factors(lengths, rank, first):
    columns = [
        [draw_uniform(0, f"start {mode} {k}", [np.arange(n)]) for k in range(rank)] for mode, n in enumerate(lengths)
    ]
    return [np.array(factor).T * (mode != first) for mode, factor in enumerate(columns)]


def list_subsets(rank, size, iteration):
    order = list(range(rank))
    if size > 1:
        create_rng(0, "subsets", iteration).shuffle(order)
    return [order[first : first + size] for first in range(0, rank, size)]


def assert_matches_reference(
    tensor,
    complete_tensor,
    rank,
    size,
    tolerance=1e-8,
    inner=1,
    coupled=None,
    coupled_mode=1,
    coupled_weight=1.0,
    **options,
):
    tensors, modes, lengths = [tensor], [list(range(tensor.ndim))], list(tensor.shape)
    if coupled is not None:
        tensors.append(coupled)
        modes.append([coupled_mode - 1, *range(tensor.ndim, tensor.ndim + coupled.ndim - 1)])
        lengths += coupled.shape[1:]
    reference_options = {
        "l1" if name == "penalty" else name: value for name, value in options.items() if name != "single"
    }
    reference = NaiveSolver(
        tensors,
        modes,
        create_initial_factors(lengths, rank, coupled_mode - 1),
        weights=(1, coupled_weight)[: len(tensors)],
        **reference_options,
    )
    with mock.patch.object(
        Pipeline, "run_iteration", autospec=True, side_effect=Pipeline.run_iteration
    ) as run_iteration:
        model = mpifact.sals(
            tensor,
            test=complete_tensor,
            rank=rank,
            subset=size,
            inner=inner,
            init="random",
            iterations=ITERATIONS,
            tolerance=0,
            model="bias" if "lambda_bias" in options else "parafac",
            coupled=coupled,
            coupled_mode=coupled_mode,
            coupled_weight=coupled_weight,
            **options,
        )
    solver_losses = run_iteration.call_args.args[0].state.losses
    assert len(model.history) == ITERATIONS
    for iteration, metrics in enumerate(model.history):
        reference.run_epoch(list_subsets(rank, size, iteration), inner)
        assert solver_losses[iteration] == pytest.approx(reference.compute_loss(), rel=tolerance)
        assert metrics["training_rmse"] == pytest.approx(reference.compute_rmse(), rel=tolerance)
        assert metrics["test_rmse"] == pytest.approx(
            np.sqrt(np.mean((complete_tensor - reference.compute_estimates(0)) ** 2)), rel=tolerance
        )
    actual_arrays = [*model.factors, *model.coupled_factors[1:], *model.biases]
    expected_arrays = reference.factors + (reference.biases[0] if model.biases else [])
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, atol=10 * tolerance)
    assert np.abs(model.factors[0]).max() > 0.01
    assert (np.diff(reference.losses) <= 1e-9).all()
    assert (np.diff(solver_losses) < 0).all()
    if coupled is not None:
        assert model.summary["coupled_train_rmse"] == pytest.approx(reference.compute_rmse(1), rel=tolerance)


@pytest.mark.mpi
@pytest.mark.openmpi
@pytest.mark.three_processes
@pytest.mark.parametrize(
    ("shape", "rank", "size", "inner"),
    [
        ((7, 8, 9), 4, 1, 1),
        ((7, 8, 9), 4, 1, 3),
        ((7, 8, 9), 4, 4, 1),
        ((7, 8, 9), 5, 2, 2),
        ((31, 150), 3, 1, 1),
        ((31, 150), 3, 3, 1),
        ((1, 2, 200), 4, 2, 1),
        ((2, 1, 200), 4, 1, 1),
        ((5, 4, 6, 3), 3, 1, 1),
        ((4, 3, 5, 3, 4), 4, 2, 1),
        ((21, 20, 19), 17, 17, 1),
    ],
)
def test_parafac_matches_reference(shape, rank, size, inner):
    tensor, complete_tensor = create_planted_values(shape, 3, 1 if min(shape) == 1 else 0.6, 0.1, seed=rank)
    assert_matches_reference(tensor, complete_tensor, rank, size, inner=inner, lambda_=0.3)


@pytest.mark.mpi
@pytest.mark.parametrize("size", [1, 2, 4])
def test_single_precision_matches_reference(size):
    assert_matches_reference(
        *create_planted_values((7, 8, 9), 3, 0.6, 0.1, seed=0), 4, size, tolerance=1e-3, lambda_=0.3, single=True
    )


COMMON_OPTIONS = [
    {"weighted": True, "lambda_": 0.01},
    {"lambda_": 0.3, "lambda_bias": 2.0},
    {"lambda_": 0.01, "lambda_bias": 0.1, "weighted": True},
    {"lambda_": 0.5, "pooling": 0.9},
    {"lambda_": 0.02, "pooling": 0.5, "weighted": True, "lambda_bias": 0.1},
]
CDTF_OPTIONS = [
    {"lambda_": 0.5, "penalty": "l1"},
    {"lambda_": 0.01, "penalty": "l1", "weighted": True, "nonneg": True},
    {"lambda_": 0.3, "nonneg": True},
    {"lambda_": 0.3, "nonneg": True, "lambda_bias": 1.0},
    {"lambda_": 0.3, "penalty": "l1", "lambda_bias": 1.0},
]
parametrize_variants = pytest.mark.parametrize(
    ("size", "options"),
    [(size, options) for size in (1, 2, 4) for options in COMMON_OPTIONS + CDTF_OPTIONS * (size == 1)],
    ids=str,
)


@parametrize_variants
def test_model_and_penalty_variants_match_reference(size, options):
    assert_matches_reference(*create_planted_values((7, 8, 9), 3, 0.6, 0.1, seed=1, positive=True), 4, size, **options)


@pytest.mark.slow
@parametrize_variants
@pytest.mark.parametrize(
    ("mode", "shape", "weight"),
    [pytest.param(1, (7, 5), 1.0, marks=pytest.mark.mpi), (3, (9, 4, 3, 2), 0.4)],
)
def test_coupled_variants_match_reference(size, options, mode, shape, weight):
    coupled, _ = create_planted_values(shape, 3, 0.9, 0.1, seed=3, positive=True)
    tensor, complete_tensor = create_planted_values((7, 8, 9), 3, 0.6, 0.1, seed=2, positive=True)
    assert_matches_reference(
        tensor, complete_tensor, 4, size, inner=2, coupled=coupled, coupled_mode=mode, coupled_weight=weight, **options
    )


@pytest.mark.mpi(min_size=2)
@pytest.mark.three_processes
@pytest.mark.parametrize("size", [1, 2])
def test_coupling_on_last_mode_matches_reference_when_partitioned(size):
    coupled, _ = create_planted_values((9, 4, 3, 2), 3, 0.9, 0.1, seed=3, positive=True)
    tensor, complete_tensor = create_planted_values((7, 8, 9), 3, 0.6, 0.1, seed=2, positive=True)
    assert_matches_reference(
        tensor, complete_tensor, 4, size, coupled=coupled, coupled_mode=3, coupled_weight=0.4, **COMMON_OPTIONS[-1]
    )


@parametrize_variants
def test_loss_never_increases(size, options, shared_directory, comm):
    store = convert_to_store(create_planted_values((7, 8, 9), 3, 0.6, 0.1, seed=4, positive=True)[0], shared_directory)
    model = "bias" if "lambda_bias" in options else "parafac"
    settings = CompletionSettings(rank=4, subset=size, init="random", model=model, **options)
    solver = create_published_pipeline(FitInputs([store], 0, EvaluationData(), settings, comm))
    list(solver.run_preparation())
    assert (np.diff([solver.run_iteration(lambda: None).loss for _ in range(30)]) <= 1e-9).all()
