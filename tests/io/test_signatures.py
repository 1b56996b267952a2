"""Format detection from a file's signature and extension."""

import gzip
import io
import pickle
import sqlite3
import tarfile

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

from mpifact import InputError
from tests.helpers import convert_to_cells, convert_to_store, write_file

FRAME = pd.DataFrame({"u": [1, 1, 2], "i": [1, 2, 2], "value": [1.5, 2.5, 3.5]})
MATRIX = np.array([[1.5, 2.5], [0, 3.5]])
EXPECTED_CELLS = set(FRAME.itertuples(index=False))
WRITERS = {
    "parquet": FRAME.to_parquet,
    "xlsx": lambda file: FRAME.to_excel(file, index=False),
    "gzip": lambda file: file.write(gzip.compress(FRAME.to_csv().encode())),
    "zip": lambda file: FRAME.to_csv(file, compression={"method": "zip", "archive_name": "t.csv"}),
    "npz": lambda file: np.savez(file, coords=FRAME[["u", "i"]].to_numpy(), values=FRAME["value"].to_numpy()),
    "mat": lambda file: scipy.io.savemat(file, {"rate": 3.0, "note": "x", "tensor": MATRIX}),
    "sparse mat": lambda file: scipy.io.savemat(file, {"tensor": scipy.sparse.csc_array(MATRIX)}),
    "mtx": lambda file: scipy.io.mmwrite(file, scipy.sparse.coo_array(MATRIX)),
}


@pytest.mark.parametrize("name", [pytest.param("download", marks=pytest.mark.mpi), "t.csv"])
@pytest.mark.parametrize("file_format", WRITERS)
def test_signature_overrides_extension(file_format, name, shared_directory):
    file = io.BytesIO()
    WRITERS[file_format](file)
    assert (
        convert_to_cells(write_file(shared_directory / name, file.getvalue()), shared_directory, missing=0)
        == EXPECTED_CELLS
    )


def test_renamed_store_and_uncompressed_gz_file_are_read(tmp_path):
    store = convert_to_store(write_file(tmp_path / "t.csv.gz", FRAME.to_csv().encode()), tmp_path).path
    assert convert_to_cells(store.rename(tmp_path / "t.bin"), tmp_path) == EXPECTED_CELLS


def test_value_option_selects_array(tmp_path):
    path = tmp_path / "t.mat"
    scipy.io.savemat(path, {"speed": MATRIX, "volume": 2 * MATRIX})
    with pytest.raises(InputError, match="speed, volume; name one with"):
        convert_to_store(path, tmp_path)
    assert convert_to_cells(path, tmp_path, value="speed", missing=0) == EXPECTED_CELLS


def write_tar(path):
    with tarfile.open(path, "w:gz") as archive:
        archive.add(write_file(path.with_name("t.csv"), "a,x,1"))


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["x"] = MATRIX


UNSUPPORTED_FORMAT_WRITERS = {
    "JSON": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "HTML": lambda path: write_file(path, "<html> / <table>"),
    "pickle": lambda path: path.write_bytes(pickle.dumps(FRAME)),
    "Feather": FRAME.to_feather,
    "SQLite": lambda path: FRAME.to_sql("t", sqlite3.connect(path)),
    "Stata": lambda path: FRAME.to_stata(path, version=118),
    "ARFF": lambda path: write_file(path, "% a note / @RELATION t / @data / 1,2,3"),
    "LIBSVM": lambda path: write_file(path, "1 3:0.5 7:1 / -1 2:0.25 3:1"),
    "MATLAB 7.3": lambda path: path.write_bytes(b"MATLAB 7.3 MAT-file".ljust(600)),
    "Excel": lambda path: path.write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"),
    "tar": write_tar,
    "another program's HDF5": write_hdf5,
}


@pytest.mark.parametrize("name", UNSUPPORTED_FORMAT_WRITERS)
def test_unsupported_format_error_names_format(name, tmp_path):
    UNSUPPORTED_FORMAT_WRITERS[name](tmp_path / "data")
    with pytest.raises(InputError, match=f"{name}.*; (save|load|unpack)"):
        convert_to_store(tmp_path / "data", tmp_path)
