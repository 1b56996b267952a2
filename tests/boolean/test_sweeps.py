import numpy as np
import pytest

from mpifact.boolean.coverage import Cover
from mpifact.boolean.factors import Factors, to_bitset
from mpifact.boolean.partition import load_partition
from mpifact.boolean.sweeps import run_sweep, run_to_convergence
from tests.boolean import naive
from tests.helpers import compute_cp_tensor, convert_to_store

MIN_PACKED_SIZES = {"sparse": 2**30, "packed": 1, "mixed": 4}  # `min_packed_size` for each fiber layout.
parametrize_layout = pytest.mark.parametrize("layout", MIN_PACKED_SIZES)


def create_problem(shape, rank, seed):
    """Return a noisy tensor, and initial factors that are a perturbation of its planted factors."""
    rng = np.random.default_rng(seed)
    planted = [rng.random((length, rank)) < (0.6 / rank) ** (1 / len(shape)) for length in shape]
    tensor = (compute_cp_tensor(planted) > 0) ^ (rng.random(shape) < 0.1)
    return tensor, [factor ^ (rng.random(factor.shape) < 0.1) for factor in planted]


def create_cover(tensor, initial_factors, directory, comm, layout, cache_rank=None, one_weight=1.0):
    store = convert_to_store(tensor, directory)
    rank = initial_factors[0].shape[1]
    factors = Factors(tensor.shape, rank, cache_rank)
    for mode, factor in enumerate(initial_factors):
        factors.set_columns(mode, range(rank), factor.T)
    partitions = [load_partition(store, mode, comm, MIN_PACKED_SIZES[layout]) for mode in range(tensor.ndim)]
    if layout != "mixed":
        assert not any(len(partition.rows if layout == "packed" else partition.bits) for partition in partitions)
    cover = Cover(factors, partitions, store.entries, one_weight, comm)
    cover.set_components(range(rank))
    return cover


def assert_cover_matches(cover, tensor, expected_factors):
    for mode, factor in enumerate(expected_factors):
        np.testing.assert_array_equal(cover.factors.get_columns(mode, range(factor.shape[1])).T, factor)
    assert cover.error == naive.count_errors(tensor, expected_factors)


@parametrize_layout
@pytest.mark.parametrize("cache_rank", [1, 3, 15, pytest.param(None, marks=pytest.mark.mpi)])
@pytest.mark.parametrize(
    ("shape", "rank"),
    [
        ((7, 8, 9), 4),
        ((70, 130), 9),
        ((2, 67, 9), 5),
        ((5, 6, 4, 7), 6),
        ((3, 4, 3, 2, 5), 3),
        pytest.param((17, 16, 15), 70, marks=pytest.mark.slow),
    ],
)
def test_sweep_matches_reference(shape, rank, cache_rank, layout, shared_directory, comm):
    tensor, factors = create_problem(shape, rank, seed=rank + (cache_rank or 0))
    cover = create_cover(tensor, factors, shared_directory, comm, layout, cache_rank)
    assert_cover_matches(cover, tensor, factors)
    for _ in range(2):
        run_sweep(cover)
        naive.run_sweep(tensor, factors)
        assert_cover_matches(cover, tensor, factors)
    assert cover.error < tensor.sum()


@pytest.mark.mpi
@pytest.mark.openmpi
@pytest.mark.three_processes
@parametrize_layout
def test_sweep_handles_split_fibers_and_byte_counter_overflow(layout, shared_directory, comm, monkeypatch):
    monkeypatch.setattr("mpifact.boolean.partition.ENTRIES_PER_ROUND", 101)
    rng = np.random.default_rng(0)
    tensor = rng.random((5, 40, 45)) < np.array([0.9, 0.52, 0.5, 0.48, 0.1])[:, None, None]
    factors = [rng.random((length, 2)) < 0.95 for length in tensor.shape]
    cover = create_cover(tensor, factors, shared_directory, comm, layout)
    run_sweep(cover)
    naive.run_sweep(tensor, factors)
    assert_cover_matches(cover, tensor, factors)


@pytest.mark.mpi
@pytest.mark.parametrize("shape", [(200, 150), (150, 4, 130), (3, 140, 4, 5)])
def test_sweep_handles_overlapping_blocks_over_64_rows(shape, shared_directory, comm):
    rng = np.random.default_rng(0)
    tensor = rng.random(shape) < 0.5
    factors = [rng.random((length, 5)) < 0.7 for length in shape]
    cover = create_cover(tensor, factors, shared_directory, comm, "mixed")
    assert_cover_matches(cover, tensor, factors)
    run_sweep(cover)
    naive.run_sweep(tensor, factors)
    assert_cover_matches(cover, tensor, factors)


@parametrize_layout
@pytest.mark.parametrize("rank", [150, pytest.param(1050, marks=pytest.mark.slow)])
def test_update_handles_multiword_masks(rank, layout, shared_directory, comm):
    tensor, factors = create_problem((7, 8, 9), rank, seed=1)
    cover = create_cover(tensor, factors, shared_directory, comm, layout)
    for component in (0, 63, 64, rank - 1):
        cover.update_column(component % 3, 1 << component)
        naive.update_columns(tensor, factors, component % 3, [component])
    assert_cover_matches(cover, tensor, factors)


@pytest.mark.mpi
@pytest.mark.three_processes
@parametrize_layout
def test_sweep_handles_empty_partitions(layout, shared_directory, comm):
    tensor = np.zeros((2, 3, 2), bool)
    tensor[1, 2, 0] = True
    factors = [np.ones((2, 1), bool), np.array([[0], [0], [1]], bool), np.array([[1], [0]], bool)]
    cover = create_cover(tensor, factors, shared_directory, comm, layout)
    run_sweep(cover)
    assert cover.error == 0


@parametrize_layout
@pytest.mark.parametrize("one_weight", [0.5, 3.0])
def test_weighted_sweep_matches_reference(one_weight, layout, shared_directory, comm):
    tensor, factors = create_problem((9, 8, 7), 5, seed=1)
    cover = create_cover(tensor, factors, shared_directory, comm, layout, one_weight=one_weight)
    run_sweep(cover)
    naive.run_sweep(tensor, factors, one_weight)
    assert_cover_matches(cover, tensor, factors)
    assert cover.cost == naive.compute_row_costs(tensor, factors, 0, one_weight).sum()


@pytest.mark.mpi
@parametrize_layout
@pytest.mark.parametrize("shape", [(9, 8, 7), (6, 5, 7, 4)])
def test_shared_column_update_matches_reference(shape, layout, shared_directory, comm):
    for mode in range(len(shape)):
        tensor, factors = create_problem(shape, 6, seed=mode)
        factors[mode][:, [3, 4]] = factors[mode][:, [1]]
        cover = create_cover(tensor, factors, shared_directory, comm, layout)
        cover.update_column(mode, to_bitset([1, 3, 4]))
        naive.update_columns(tensor, factors, mode, [1, 3, 4])
        assert_cover_matches(cover, tensor, factors)


def test_converged_factors_are_fixed_point_of_sweep(shared_directory, comm):
    tensor, factors = create_problem((12, 11, 10), 8, seed=2)
    cover = create_cover(tensor, factors, shared_directory, comm, "sparse")
    gains = run_to_convergence(cover)
    converged = [cover.factors.get_columns(mode, cover.components).T for mode in cover.modes]
    for index, gain in enumerate(gains.values()):
        assert gain == naive.count_errors(tensor, [np.delete(factor, index, 1) for factor in converged]) - cover.error
    after_sweep = [factor.copy() for factor in converged]
    naive.run_sweep(tensor, after_sweep)
    assert all(map(np.array_equal, after_sweep, converged, strict=True))


@pytest.mark.mpi
@pytest.mark.parametrize("seed", range(4))
def test_cached_decision_equals_recomputed_decision(seed, shared_directory, comm):
    tensor, factors = create_problem((9, 70, 8), 12, seed)
    rng = np.random.default_rng(seed)
    regions = [1 << component for component in range(12)]
    cached = create_cover(tensor, factors, shared_directory, comm, "mixed")
    uncached = create_cover(tensor, factors, shared_directory, comm, "mixed")
    for _ in range(60):
        mode = int(rng.integers(3))
        component = int(rng.integers(12))
        active_set = int(rng.integers(2**12))
        column = cached.factors.get_columns(mode, [component]) ^ (rng.random((1, tensor.shape[mode])) < 0.05)
        query_mode = int(rng.integers(3))
        only_members = rng.random() < 0.3
        one_weight = float(rng.choice([1, 1, 1, 2]))
        should_change_active_set = rng.random() >= 0.7
        for cover in (cached, uncached):
            cover.factors.set_columns(mode, [component], column)
            cover.one_weight = one_weight
            if should_change_active_set:
                cover.active_set = active_set
        uncached.clear_decision_caches()
        actual = cached.evaluate_regions(query_mode, regions, only_members=only_members)
        expected = uncached.evaluate_regions(query_mode, regions, only_members=only_members)
        np.testing.assert_array_equal(actual.current_counts, expected.current_counts)
        if not only_members:
            np.testing.assert_array_equal(actual.updated_counts, expected.updated_counts)
            np.testing.assert_array_equal(actual.changed_row_counts, expected.changed_row_counts)
