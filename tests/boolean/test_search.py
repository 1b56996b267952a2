import itertools

import h5py
import numpy as np
import pytest
from mpi4py import MPI

import mpifact
from tests.boolean import naive
from tests.helpers import compute_cp_tensor, create_planted_blocks


def compute_optimal_error(tensor, rank):
    """Return the minimum error over all unions of `rank` blocks, by brute force."""
    mode_columns = [list(itertools.product((0, 1), repeat=length)) for length in tensor.shape]
    cell_bits = 2 ** np.arange(tensor.size)
    blocks = np.unique(
        [
            int(compute_cp_tensor([np.c_[list(column)] for column in columns]).ravel() @ cell_bits)
            for columns in itertools.product(*mode_columns)
        ]
    )
    unions = blocks
    for _ in range(rank - 1):
        unions = np.unique(unions[:, None] | blocks)
    return np.bitwise_count(unions ^ (tensor.ravel() @ cell_bits)).min()


@pytest.mark.accuracy
@pytest.mark.parametrize(
    ("shape", "rank"), [((3, 3, 3), 1), ((3, 3, 3), 2), ((4, 5), 2), ((2, 2, 2, 3), 2), ((2, 3, 3), 3)]
)
def test_small_tensor_error_equals_brute_force_optimum(shape, rank):
    for seed in range(8):
        tensor = np.random.default_rng(seed).random(shape) < 0.5
        assert mpifact.dbtf(tensor, rank=rank).summary["error"] == compute_optimal_error(tensor, rank)


def test_components_are_sorted_by_gain_and_empty_components_are_reported(caplog):
    tensor = np.zeros((20, 20, 20), bool)
    tensor[:3, :3, :3] = tensor[5:12, 5:12, 5:12] = tensor[15:, 15:, 15:] = True
    model = mpifact.dbtf(tensor, rank=5)
    assert list(model.factors[0].sum(axis=0)) == [7, 5, 3, 0, 0]
    assert "only 3 of the 5 components are useful" in caplog.text


def test_search_error_is_nonincreasing():
    tensor, _ = create_planted_blocks((25, 25, 25), 20, 0.3, 0.2, seed=0)
    model = mpifact.dbtf(tensor, rank=6)
    errors = [step["error"] for step in model.preparation + model.history]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < mpifact.dbtf(tensor, rank=6, effort=0).summary["error"]


def test_sparse_block_is_replaced_by_dense_blocks():
    tensor = np.zeros((40, 40, 40), bool)
    for i, j, k in [(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0), (0, 0, 1)]:
        tensor[8 * i : 8 * i + 8, 8 * j : 8 * j + 8, 8 * k : 8 * k + 8] = True
    assert mpifact.dbtf(tensor, rank=4).summary["error"] == 0


@pytest.mark.mpi
def test_auto_rank_selects_planted_rank(shared_directory):
    tensor = np.zeros((10, 10, 10), bool)
    tensor[:5, :5, :5] = tensor[5:, 5:, 5:] = True
    summary = mpifact.dbtf(tensor, rank="auto").summary
    assert summary["rank"] == 2
    assert summary["error"] == 0

    tensor, _ = create_planted_blocks((50, 50, 50), 6, 0.15, 0.1, seed=1)
    assert mpifact.dbtf(tensor, rank="auto", output=shared_directory).rank == 6
    rank_scores = np.loadtxt(shared_directory / "ranks.out", delimiter=",", skiprows=1)
    assert rank_scores[rank_scores[:, 1].argmin(), 0] == 6 < rank_scores[-1, 0]


@pytest.mark.parametrize("density", [0.01, 0.3, 0.7])
def test_auto_rank_is_zero_for_uniform_noise(density, tmp_path, caplog):
    model = mpifact.dbtf(np.random.default_rng(2).random((40, 40, 40)) < density, rank="auto", output=tmp_path)
    assert model.rank == 0
    assert model.summary["recall"] == 0
    assert "no structure" in caplog.text
    assert (tmp_path / "factor_matrices/1").read_text().split() == [str(row) for row in range(40)]


def test_one_weight_recovers_block_with_density_below_half():
    tensor = np.zeros((60, 60, 60), bool)
    tensor[:20, :20, :20] = np.random.default_rng(3).random((20, 20, 20)) < 0.25
    model = mpifact.dbtf(tensor, rank=1, one_weight=8)
    assert [factor.sum() for factor in model.factors] == [20, 20, 20]
    assert model.summary["error"] == naive.count_errors(tensor, model.factors)
    assert model.summary["precision"] == tensor.sum() / 8000
    assert model.summary["recall"] == 1


@pytest.mark.accuracy
def test_planted_tucker_model_is_recovered(tmp_path):
    store = mpifact.generate(
        "tucker", tmp_path / "t.h5", shape=(60, 60, 60), core=(3, 4, 3), factor_density=0.2, seed=1
    )
    model = mpifact.dbtf(store.path, core=(3, 4, 3), output=tmp_path / "out")
    assert model.summary["error"] <= 1.05 * store.metadata["planted"]["error"]
    core = np.zeros((3, 4, 3))
    core[tuple(np.loadtxt(tmp_path / "out/tucker/core", int, delimiter=",").T - 1)] = 1
    factors = [np.loadtxt(tmp_path / f"out/tucker/{mode}", delimiter=",")[:, 1:] for mode in (1, 2, 3)]
    tucker_tensor = np.einsum("pqr,ip,jq,kr->ijk", core, *factors)
    np.testing.assert_array_equal(tucker_tensor > 0, compute_cp_tensor(model.factors) > 0)


@pytest.mark.mpi
@pytest.mark.three_processes
def test_tucker_model_is_independent_of_process_count():
    tensor, _ = create_planted_blocks((12, 13, 14), 6, 0.35, 0.2, seed=4)
    parallel = mpifact.dbtf(tensor, core=(2, 3, 2), effort=0.05, comm=MPI.COMM_WORLD)
    serial = mpifact.dbtf(tensor, core=(2, 3, 2), effort=0.05, comm=MPI.COMM_SELF)
    assert np.array_equal(parallel.core, serial.core)
    assert all(map(np.array_equal, parallel.tucker_factors, serial.tucker_factors, strict=True))
    assert parallel.summary["error"] == naive.count_errors(tensor, parallel.factors) < tensor.sum()


def read_dense_tensor(store):
    tensor = np.full(store.shape, np.nan if store.has_values else 0.0)
    for chunk in store.iterate_chunks(0, 0, store.entries):
        tensor[tuple(chunk.coordinates)] = chunk.values_or_ones
    return tensor


def read_planted_tensor(store):
    with h5py.File(store.path, locking=False) as file:
        return compute_cp_tensor([file[f"planted/factors/{mode + 1}"][:] for mode in range(store.order)])


@pytest.mark.mpi
@pytest.mark.parametrize("kind", ["blocks", "tucker", "random", "values"])
def test_generated_store_records_planted_model(kind, shared_directory, comm, monkeypatch):
    monkeypatch.setattr("mpifact.storage.synthetic._SHARD_SIZE", 1000)
    options = {"shape": (40, 41, 42), "rank": 70, "density": 0.2, "factor_density": 0.15, "added": 0.3, "memory": 1}
    store = mpifact.generate(kind, shared_directory / "t.h5", **options)
    serial_store = mpifact.generate(kind, shared_directory / f"{comm.index}.h5", comm=MPI.COMM_SELF, **options)
    assert store.path.read_bytes() == serial_store.path.read_bytes()
    tensor = read_dense_tensor(store)
    planted = read_planted_tensor(store)
    error = store.metadata["planted"]["error"]
    if kind == "values":
        assert np.sqrt(np.nanmean((tensor - planted) ** 2)) == pytest.approx(error) == pytest.approx(0.1, rel=0.03)
    else:
        assert ((tensor > 0) != (planted > 0)).sum() == error
    if kind in ("random", "values"):
        assert store.entries == pytest.approx(0.2 * tensor.size, rel=0.03)
    else:
        assert tensor[planted > 0].mean() == pytest.approx(0.9, abs=0.02)
        assert tensor[planted == 0].sum() == pytest.approx(0.3 * (planted > 0).sum(), rel=0.05)


def test_generate_accepts_factor_density_per_mode(shared_directory):
    store = mpifact.generate("blocks", shared_directory / "t.h5", shape=(900, 400), factor_density="0.02,0.3")
    with h5py.File(store.path) as file:
        assert [file[f"planted/factors/{mode}"][:].mean() for mode in (1, 2)] == pytest.approx([0.02, 0.3], rel=0.15)
    with pytest.raises(mpifact.InputError, match="one per mode"):
        mpifact.generate("blocks", shared_directory / "u.h5", factor_density=(0.1, 0.1))
