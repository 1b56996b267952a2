"""Conversion sorts every unfolding and merges duplicates, with the same result on any number of processes."""

import h5py
import numpy as np
import pytest
from mpi4py import MPI

from mpifact.storage.records import sort_records, to_records
from mpifact.storage.store import get_sort_order
from tests.helpers import convert_to_store, list_entries, write_file

pytestmark = pytest.mark.mpi


def create_random_entries(shape, count, seed):
    """Return `count` tuples (ids..., value), whose Zipf-distributed ids include many duplicate cells."""
    rng = np.random.default_rng(seed)
    cells = np.stack([rng.zipf(1.3, count) % length for length in shape], axis=1).tolist()
    return [(*cell, value) for cell, value in zip(cells, rng.integers(1, 99, count).tolist(), strict=True)]


def write_entries_csv(entries, path):
    return write_file(path, "\n".join(",".join(map(str, entry)) for entry in entries))


@pytest.mark.parametrize("memory", [None, 1])
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((7, 300), marks=pytest.mark.slow),
        (7, 8, 9),
        pytest.param((70_000, 1, 300, 5), marks=pytest.mark.slow),
    ],
)
def test_unfoldings_are_sorted_with_duplicates_in_input_order(shape, memory, shared_directory):
    entries = create_random_entries(shape, 40_000, seed=1)
    columns = {"modes": range(1, len(shape) + 1), "value": len(shape) + 1}  # Keeps a constant column as a mode.
    store = convert_to_store(
        write_entries_csv(entries, shared_directory / "t.csv"), shared_directory, memory=memory, **columns
    )
    assert store.metadata["repeats"] == len(entries) - len({entry[:-1] for entry in entries})
    for unfolding in range(len(shape)):
        modes = get_sort_order(unfolding, len(shape))
        assert list_entries(store, unfolding) == sorted(entries, key=lambda entry: [entry[mode] for mode in modes])


@pytest.mark.three_processes
@pytest.mark.openmpi
@pytest.mark.parametrize(("policy", "merge"), [("mean", np.mean), ("sum", sum), ("last", lambda values: values[-1])])
def test_duplicate_policy_merges_values(policy, merge, shared_directory):
    entries = create_random_entries((7, 8, 9), 5000, seed=2)
    values_by_cell = {}
    for *cell, value in entries:
        values_by_cell.setdefault(tuple(cell), []).append(value)
    store = convert_to_store(
        write_entries_csv(entries, shared_directory / "t.csv"), shared_directory, duplicates=policy, memory=1
    )
    expected = {cell: merge(values) for cell, values in values_by_cell.items()}
    assert {entry[:-1]: entry[-1] for entry in list_entries(store)} == pytest.approx(expected)


@pytest.mark.three_processes
@pytest.mark.openmpi
def test_store_is_independent_of_process_count(shared_directory, comm):
    csv_path = write_entries_csv(create_random_entries((90, 80, 70), 20_000, seed=3), shared_directory / "t.csv")
    parallel_store = convert_to_store(csv_path, shared_directory, memory=1)
    serial_store = convert_to_store(csv_path, shared_directory, f"serial{comm.index}.h5", comm=MPI.COMM_SELF)
    assert parallel_store.path.read_bytes() == serial_store.path.read_bytes()
    with h5py.File(parallel_store.path, locking=False) as file:
        indices = file["unfoldings/1/indices/1"]
        assert (indices.dtype, indices.chunks) == (np.uint8, None)


def test_sort_supports_keys_longer_than_64_bits():
    shape = (2**31,) * 5
    rng = np.random.default_rng(4)
    columns = [rng.choice([0, 5, 2**31 - 1], 3000) for _ in shape]
    records = to_records(columns, np.arange(3000.0), shape)
    np.testing.assert_array_equal(sort_records(records, range(5), shape)["value"], np.lexsort(columns[::-1]))
