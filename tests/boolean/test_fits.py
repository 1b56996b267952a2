import itertools

import numpy as np
import pytest
from mpi4py import MPI

import mpifact
from tests.boolean import naive
from tests.helpers import create_planted_blocks, write_file

# The 15 cells of two 2 x 2 x 2 cubes that share one cell.
OVERLAPPING_CUBES = sorted({*itertools.product((0, 1), repeat=3), *itertools.product((1, 2), repeat=3)})


@pytest.mark.parametrize(("rank", "expected_error"), [(1, 7), (2, 0), (5, 0)])
def test_overlapping_cubes_reach_optimal_error(rank, expected_error):
    model = mpifact.dbtf(OVERLAPPING_CUBES, rank=rank)
    assert model.summary["error"] == expected_error
    assert model.rank == rank


def test_explicit_zero_is_not_counted_as_one(shared_directory):
    lines = [f"{i} {j} {k} 1" for i, j, k in OVERLAPPING_CUBES] + ["0 2 0 0"]
    summary = mpifact.dbtf(write_file(shared_directory / "b.tns", " / ".join(lines)), rank=2).summary
    assert summary["entries"] == 15
    assert summary["error"] == 0


@pytest.mark.accuracy
@pytest.mark.parametrize(("shape", "density"), [((150, 120), 0.15), ((40, 41, 42), 0.2), ((15, 14, 16, 13), 0.3)])
def test_planted_blocks_are_recovered(shape, density):
    tensor, planted_error = create_planted_blocks(shape, 5, density, 0.1, seed=3)
    model = mpifact.dbtf(tensor, rank=5)
    assert model.summary["error"] == naive.count_errors(tensor, model.factors) <= 1.005 * planted_error


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    "options", [{}, {"init": "random", "starts": 4}, pytest.param({"rank": 70, "effort": 0.05}, marks=pytest.mark.slow)]
)
def test_factors_are_independent_of_process_count(options):
    tensor, _ = create_planted_blocks((17, 18, 19), 8, 0.35, 0.25, seed=4)
    parallel = mpifact.dbtf(tensor, comm=MPI.COMM_WORLD, **options)
    serial = mpifact.dbtf(tensor, comm=MPI.COMM_SELF, **options)
    assert all(map(np.array_equal, parallel.factors, serial.factors, strict=True))
    errors = [record["error"] for record in parallel.history]
    assert errors == sorted(errors, reverse=True)
    assert parallel.summary["error"] == naive.count_errors(tensor, parallel.factors) < tensor.sum()


def test_first_iteration_error_decreases_with_start_count():
    tensor, _ = create_planted_blocks((20, 20, 20), 4, 0.5, 0.1, seed=5)
    errors = [
        mpifact.dbtf(tensor, rank=4, init="random", starts=start_count, iterations=1).history[0]["error"]
        for start_count in (1, 3, 20)
    ]
    assert errors[0] >= errors[1] >= errors[2] < errors[0]


@pytest.mark.mpi
@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "unknown_fraction"),
    [({"rank": 8}, 0), ({"core": (3, 3, 3)}, 0), ({"rank": 3, "undirected": "1,2"}, 0), ({}, 0.2)],
)
def test_replicated_and_distributed_tensors_give_equal_factors(options, unknown_fraction, monkeypatch):
    tensor, _ = create_planted_blocks((18, 18, 19), 8, 0.35, 0.25, seed=4)
    tensor = np.where(np.random.default_rng(0).random(tensor.shape) < unknown_fraction, np.nan, tensor)
    replicated = mpifact.dbtf(tensor, effort=0.3, **options)
    monkeypatch.setattr("mpifact.boolean.dbtf.MAX_REPLICATED_ENTRIES", 0)
    monkeypatch.setattr("mpifact.boolean.decision_cache.MAX_CACHE_ENTRIES", 40)  # Forces frequent evictions.
    distributed = mpifact.dbtf(tensor, effort=0.3, **options)
    assert all(map(np.array_equal, replicated.factors, distributed.factors, strict=True))


def test_excess_rank_gives_zero_error():
    tensor, _ = create_planted_blocks((12, 13, 14), 4, 0.4, 0.2, seed=1)
    model = mpifact.dbtf(tensor, rank=250)
    assert model.rank == 250
    assert naive.count_errors(tensor, model.factors) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"one_weight": -1}, "`one_weight` must be > 0, got -1"),
        ({"cache_rank": 21}, "`cache_rank` must be <= 20, got 21"),
        ({"core": (2, 0, 2)}, "`core` must be >= 1 in every mode, got 2,0,2"),
        ({"core": (2, 2)}, "`core` has 2 lengths, but the tensor has 3 modes"),
        ({"min_size": (1, 0, 1)}, "`min_size` must be >= 1 in every mode, got 1,0,1"),
        ({"min_size": 4}, "`min_size` must be <= 3, the length of mode 1, got 4"),
        ({"undirected": "1,2,3"}, "`undirected` requires two modes.* got 1,2,3"),
        ({"rank": "auto", "starts": 3}, "requires starts=1, got 3"),
        ({"exact": True, "init": "random"}, 'requires init="fibers", got random'),
        ({"exact": True, "one_weight": 2}, "cannot be combined with one_weight=2"),
    ],
)
def test_invalid_setting_error_names_option_and_value(options, message):
    with pytest.raises(mpifact.InputError, match=message):
        mpifact.dbtf(OVERLAPPING_CUBES, **options)
