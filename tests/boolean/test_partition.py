import numpy as np
import pytest

from mpifact.boolean.partition import load_partition
from tests.helpers import convert_to_store

pytestmark = pytest.mark.mpi


@pytest.mark.three_processes
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("chunk_size", [997, 2**18])
def test_block_fibers_are_balanced_across_processes(chunk_size, is_packed, shared_directory, comm, monkeypatch):
    """The block has every sixth fiber of 60 slices, which unbalances range and unrotated round-robin partitioning."""
    monkeypatch.setattr("mpifact.boolean.partition.ENTRIES_PER_ROUND", chunk_size)
    store = convert_to_store(np.ones((2, 120, 120), bool), shared_directory)
    partition = load_partition(store, 0, comm, min_packed_size=1 if is_packed else 3)
    fibers = partition.packed if is_packed else partition.sparse
    slowest_rows = np.repeat(fibers.run_rows, np.diff(fibers.run_offsets).astype(int)) - 2
    middle_rows = fibers.middle_rows[:, 0] - 122
    assert np.sum((slowest_rows < 60) & (middle_rows % 6 == 0)) == pytest.approx(60 * 20 / comm.size, rel=0.1)
    all_fibers = np.concatenate(comm.allgather(120 * slowest_rows + middle_rows))
    np.testing.assert_array_equal(np.unique(all_fibers), np.arange(120 * 120))
