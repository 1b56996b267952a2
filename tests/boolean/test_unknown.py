"""Unknown cells, undirected pairs and constrained blocks, compared with brute force."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI

import mpifact
from mpifact.errors import InputError
from tests.helpers import compute_cp_tensor, convert_to_store, create_planted_blocks, write_file


def count_known_errors(factors, tensor):
    return int(np.sum(((compute_cp_tensor(factors) > 0) != (tensor > 0)) & ~np.isnan(tensor)))


def mask_random_cells(tensor, fraction, seed=0):
    """Return a copy of `tensor` with about `fraction` of its cells set to NaN."""
    return np.where(np.random.default_rng(seed).random(tensor.shape) < fraction, np.nan, tensor)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(9, 70), (5, 6, 7), (4, 3, 4, 5)])
@pytest.mark.parametrize("unknown_fraction", [0.1, 0.6])
@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.mpi), 1, 2, 3])
def test_factors_are_local_optimum_on_known_cells(shape, unknown_fraction, seed):
    tensor = mask_random_cells(create_planted_blocks(shape, 3, 0.5, 0.2, seed)[0], unknown_fraction, seed)
    tensor.flat[0] = 1
    model = mpifact.dbtf(tensor, rank=3, effort=0.05, tolerance=0, iterations=4)
    factors = [factor.copy() for factor in model.factors]
    assert model.summary["error"] == count_known_errors(factors, tensor) == model.score(tensor).error
    for factor in factors:
        for index in np.ndindex(factor.shape):
            factor[index] ^= 1
            assert count_known_errors(factors, tensor) >= model.summary["error"]
            factor[index] ^= 1


@pytest.mark.accuracy
@given(st.integers(0, 999))
def test_small_matrix_error_equals_brute_force_optimum(seed):
    matrix = mask_random_cells(np.random.default_rng(seed).random((8, 5)) < 0.5, 0.2, seed)
    columns = np.array(list(itertools.product((0, 1), repeat=5)))
    row_subsets = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    is_covered = row_subsets @ np.array(list(itertools.product(columns, repeat=2))) > 0
    is_error = (is_covered[:, :, None] != (matrix > 0)) & ~np.isnan(matrix)
    optimal_error = is_error.sum(axis=3).min(axis=1).sum(axis=1).min()
    assert mpifact.dbtf(matrix, rank=2, comm=MPI.COMM_SELF).summary["error"] == optimal_error


@pytest.mark.mpi
@pytest.mark.parametrize("options", [{"rank": 4}, {"rank": "auto"}, {"core": (4, 4, 4), "effort": 0.1}])
def test_blocks_are_recovered_with_60_percent_unknown_cells(options):
    expected = create_planted_blocks((30, 31, 32), 4, 0.3, 0, seed=1)[0]
    masked = mask_random_cells(expected, 0.6)
    model = mpifact.dbtf(masked, **options)
    serial_model = mpifact.dbtf(masked, comm=MPI.COMM_SELF, **options)
    np.testing.assert_array_equal(model.to_dense(), expected)
    np.testing.assert_array_equal(model.fill(), expected)
    assert all(map(np.array_equal, model.factors, serial_model.factors, strict=True))
    assert mpifact.explain(model, list="false").empty


@pytest.fixture(scope="module")
def matrix_fit():
    """Return a matrix with unknown cells, and its rank-3 model."""
    matrix = mask_random_cells(create_planted_blocks((30, 12), 3, 0.5, 0.2, seed=0)[0], 0.3)
    return matrix, mpifact.dbtf(matrix, rank=3, comm=MPI.COMM_SELF)


@pytest.mark.slow
@pytest.mark.parametrize(
    "input_format",
    [
        "wide",
        "long",
        pytest.param("unknown_list", marks=pytest.mark.mpi),
        "unknown_list_overrides_ones",
        "store",
        pytest.param("stores", marks=pytest.mark.mpi),
    ],
)
def test_unknown_cell_formats_give_equal_error(input_format, matrix_fit, shared_directory):
    matrix, expected = matrix_fit
    cells = pd.DataFrame(matrix).stack().rename_axis(["row", "column"]).rename("value").reset_index()
    options = {}
    if input_format.startswith("unknown_list"):
        options["unknown"] = cells.loc[cells["value"].isna(), ["row", "column"]]
    csv_path = shared_directory / "t.csv"
    create_input = {
        "wide": lambda: write_file(csv_path, pd.DataFrame(matrix).to_csv(header=False, index=False).encode()),
        "long": lambda: write_file(csv_path, cells.to_csv(index=False).encode()),
        "unknown_list": lambda: matrix > 0,
        "unknown_list_overrides_ones": lambda: matrix != 0,
        "store": lambda: convert_to_store(matrix, shared_directory, boolean=True).path,
        "stores": lambda: [convert_to_store(matrix, shared_directory, boolean=True).path] * 2,
    }[input_format]
    model = mpifact.dbtf(create_input(), rank=3, **options)
    assert model.summary["error"] == expected.summary["error"]
    assert model.summary["entries"] == np.nansum(matrix)


def test_data_without_known_zero_is_rejected():
    with pytest.raises(InputError, match="no zeros; if its blank cells are zeros, pass blank_is_zero=True"):
        mpifact.dbtf(np.array([[1, np.nan], [np.nan, 1]]))


def create_contacts(noise):
    """Return an edge list with each pair in a random order, and its symmetric adjacency tensor.

    The graph has a clique on the first 3 days and a biclique on all days. `noise` is the fraction of flipped cells.
    """
    rng = np.random.default_rng(0)
    adjacency = np.zeros((30, 30, 6), bool)
    adjacency[:10, :10, :3] = adjacency[10:18, 18:28] = True
    adjacency ^= rng.random(adjacency.shape) < noise
    adjacency &= np.triu(np.ones((30, 30), bool), 1)[:, :, None]
    cells = np.argwhere(adjacency)
    is_reversed = rng.random(len(cells)) < 0.5
    cells[is_reversed, :2] = cells[is_reversed, 1::-1]
    return pd.DataFrame(cells, columns=["a", "b", "day"]), adjacency | adjacency.transpose(1, 0, 2)


@pytest.mark.mpi
@pytest.mark.parametrize(("noise", "rank"), [(0, 2), (0.05, 2), (0.05, "auto")])
def test_undirected_block_covers_both_orders_and_counts_pair_once(noise, rank):
    edges, adjacency = create_contacts(noise)
    model = mpifact.dbtf(edges, rank=rank, undirected="a,b", shape=(30, 30, 6), effort=0.3)
    is_covered = model.to_dense() > 0
    is_off_diagonal = ~np.eye(30, dtype=bool)
    np.testing.assert_array_equal(is_covered[is_off_diagonal], create_contacts(0)[1][is_off_diagonal])
    assert model.rank == 2
    assert model.summary["entries"] == len(edges)
    assert model.summary["error"] == (is_covered != adjacency)[is_off_diagonal].sum() // 2 == model.score(edges).error
    false_negatives = mpifact.explain(model, list="uncovered")
    false_positives = mpifact.explain(model, list="false")
    assert len(false_negatives) + len(false_positives) == model.summary["error"]
    recommendations = model.top("b")
    assert len(recommendations) == 2 * len(false_positives)
    assert (recommendations["a"] != recommendations["b"]).all()


@pytest.mark.mpi
@pytest.mark.parametrize("shape", [(40, 30), (9, 10, 11)])
@pytest.mark.parametrize("unknown_fraction", [0, 0.2])
def test_exact_model_has_no_false_positives(shape, unknown_fraction):
    tensor = mask_random_cells(create_planted_blocks(shape, 5, 0.35, 0, seed=2)[0], unknown_fraction)
    low_rank_model = mpifact.dbtf(tensor, rank=2, exact=True)
    assert not (low_rank_model.to_dense()[tensor == 0]).any()
    assert low_rank_model.summary["precision"] == 1 > low_rank_model.summary["recall"]
    auto_rank_model = mpifact.dbtf(tensor, rank="auto", exact=True)
    assert count_known_errors(auto_rank_model.factors, tensor) == 0
    assert auto_rank_model.rank <= 5


@pytest.mark.accuracy
@given(st.integers(0, 999))
def test_exact_cover_of_small_matrix_has_minimum_rank(seed):
    matrix = np.random.default_rng(seed).random((6, 5)) < 0.6
    columns = np.array(list(itertools.product((False, True), repeat=5)))
    distinct_blocks = {np.outer(matrix[:, column].all(axis=1), column).tobytes() for column in columns}
    blocks = [np.frombuffer(block, bool) for block in distinct_blocks if any(block)]
    model = mpifact.dbtf(matrix, rank="auto", exact=True, comm=MPI.COMM_SELF)
    assert model.summary["error"] == 0
    for subset in itertools.combinations(blocks, model.rank - 1):
        assert np.any(subset, axis=0).sum() < matrix.sum()


@pytest.mark.parametrize("min_size", [3, (2, 1, 4)])
def test_min_size_excludes_single_fiber_blocks(min_size, caplog):
    tensor = np.zeros((40, 8, 60), bool)
    tensor[np.arange(6), np.arange(6)] = tensor[10:14, 5:8, :4] = True
    assert mpifact.dbtf(tensor, rank=5).factors[0].sum() == 5
    assert "5 of the 5 blocks are single fibers" in caplog.text
    model = mpifact.dbtf(tensor, rank=5, min_size=min_size)
    sizes = np.array([factor.sum(axis=0) for factor in model.factors]).T[: model.summary["useful_components"]]
    assert (sizes >= min_size).all()
    assert model.to_dense()[10:14, 5:8, :4].all()
    assert model.summary["error"] == count_known_errors(model.factors, tensor.astype(float))


@pytest.mark.mpi
def test_undirected_pair_is_known_if_either_order_is_known():
    cliques = np.kron(np.eye(2), np.ones((4, 4))) - np.eye(8)
    upper_triangle = np.where(np.triu(np.ones((8, 8)), 1), cliques, np.nan)
    upper_triangle[0, 1] = np.nan
    model = mpifact.dbtf(upper_triangle, undirected="1,2", rank=2)
    assert model.summary["entries"] == 11
    assert model.summary["error"] == model.score(upper_triangle).error == 0
    np.testing.assert_array_equal(model.fill(), cliques)


def test_undirected_anomaly_scores_ignore_reversed_edges_and_self_loops():
    edges, _ = create_contacts(0.05)
    model = mpifact.dbtf(edges, rank=2, undirected="a,b", effort=0.3)
    reversed_edges = edges.rename(columns={"a": "b", "b": "a"})[:50]
    events = pd.concat([edges, reversed_edges, pd.DataFrame([{"a": 3, "b": 3, "day": 0}])])
    for by in (None, "a"):
        expected = mpifact.explain(model, list="anomalies", by=by)
        pd.testing.assert_frame_equal(mpifact.explain(model, list="anomalies", by=by, tensor=events), expected)


def test_missing_store_cells_are_zeros_only_with_blank_is_zero(shared_directory):
    matrix = mask_random_cells(create_planted_blocks((30, 12), 3, 0.5, 0.2, seed=0)[0], 0.3)
    with pytest.raises(InputError, match="omits the missing values of the matrix"):
        mpifact.dbtf(convert_to_store(matrix, shared_directory).path)
    expected_error = mpifact.dbtf(matrix > 0, rank=3).summary["error"]
    for is_boolean in (False, True):
        store_path = convert_to_store(matrix, shared_directory, boolean=is_boolean).path
        assert mpifact.dbtf(store_path, rank=3, blank_is_zero=True).summary["error"] == expected_error
