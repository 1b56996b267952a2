"""Writing and reading HDF5 files."""

import h5py
import numpy as np
import psutil
import pytest

import mpifact
from mpifact.parallel.communicator import Communicator
from mpifact.storage import hdf5
from mpifact.storage.hdf5_reader import SavedFile, VerifiedArrays


def test_array_larger_than_memory_can_be_mapped(tmp_path):
    """Only the last row is written, so the file is sparse and takes almost no disk space."""
    last_row = np.arange(1000.0)[None]
    row_count = 2 * psutil.virtual_memory().total // last_row.nbytes
    arrays = {"a": hdf5.DistributedArray(last_row, row_count - 1, row_count)}
    hdf5.write_arrays(tmp_path / "a.h5", "model", {}, [], arrays, Communicator.create_serial())
    file = SavedFile(tmp_path / "a.h5", "model")
    mapped = VerifiedArrays({"a": file.map_dataset("a")}, file).get_verified("a", np.array([-1]))
    np.testing.assert_array_equal(mapped[-1:], last_row)


@pytest.mark.parametrize("max_copy_bytes", [1, 50, 2**23])
def test_transposed_array_round_trips_for_any_copy_size(max_copy_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5, "_MAX_COPY_BYTES", max_copy_bytes)
    array = np.arange(21.0).reshape(3, 7).T
    comm = Communicator.create_serial()
    arrays = {"a": hdf5.DistributedArray.from_replicated(array, comm)}
    hdf5.write_arrays(tmp_path / "a.h5", "model", {}, [], arrays, comm)
    np.testing.assert_array_equal(SavedFile(tmp_path / "a.h5", "model").read("a"), array)
    with h5py.File(tmp_path / "a.h5") as file:
        np.testing.assert_array_equal(file["a"][:], array)


def test_files_open_in_h5py_remain_readable(tmp_path):
    store = mpifact.convert(np.eye(3, dtype=bool), tmp_path / "a.h5")
    with h5py.File(store.path):
        mpifact.dbtf(store.path, rank=3).save(tmp_path / "result")
    with h5py.File(tmp_path / "result" / "model.h5"):
        np.testing.assert_array_equal(mpifact.load(tmp_path / "result").to_dense(), np.eye(3))
