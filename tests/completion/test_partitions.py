import numpy as np
import pytest

from mpifact.completion.dataset import Tensor
from mpifact.completion.distribution import create_modes
from mpifact.completion.partitions import load_partitions
from tests.helpers import convert_to_store

pytestmark = pytest.mark.mpi


@pytest.mark.three_processes
@pytest.mark.parametrize("shape", [(60, 50), (1, 40, 2), (3, 2, 90)])
def test_process_counts_entries_of_owned_rows_only(shape, shared_directory, comm):
    """One row of the last mode is empty, and the rows of the short modes are split between processes."""
    is_entry = np.random.default_rng(0).random(shape) < 0.7
    is_entry[..., 0] = False
    store = convert_to_store(np.where(is_entry, 1.0, np.nan), shared_directory)
    tensors = [Tensor(store, list(range(len(shape))), 0.0)]
    modes = create_modes(tensors, 8, comm)
    load_partitions(tensors, modes, np.float64, None, comm)
    for axis, mode in enumerate(modes):
        counts = np.moveaxis(is_entry, axis, 0).reshape(shape[axis], -1).sum(axis=1)
        np.testing.assert_array_equal(mode.entry_counts, [counts[mode.owned_rows]])
        np.testing.assert_array_equal(mode.unseen_table_rows - mode.table_offset, np.flatnonzero(np.r_[counts, 0] == 0))
        assert len(mode.partitions[0].offsets) <= len(counts[mode.owned_rows]) + 2
