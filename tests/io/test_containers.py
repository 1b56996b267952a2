"""Reading other libraries' file formats and objects, and text files that resemble those formats' signatures."""

import resource
import subprocess
import sys
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse
from pyarrow import parquet

from mpifact import InputError
from tests.helpers import convert_to_cells, convert_to_labels, convert_to_store, write_file

pytestmark = pytest.mark.usefixtures("cli_messages")
FRAME = pd.DataFrame({"user": list("abcd"), "item": list("xyxy"), "value": [1.5, 2.5, 3.5, 4.5]})
COO = {"coords": [[0, 1], [2, 0], [1, 3]], "data": [1.5, 2.5], "shape": (2, 3, 5), "fill_value": 0.0}
GCXS = {"data": [2.5, 1.5], "indices": [8, 1], "indptr": [0, 1, 1, 2], "compressed_axes": [1]}
SPTENSOR = {"subs": [[1.0, 3, 2], [2, 1, 4]], "vals": [[1.5], [2.5]], "size": [2, 3, 5]}


@pytest.mark.parametrize("arrays", [COO, COO | {"format": "coo"}, GCXS | {"shape": (2, 3, 5), "fill_value": np.nan}])
def test_pydata_sparse_archive_is_read(arrays, tmp_path):
    path = tmp_path / "t.npz"
    np.savez(path, **arrays)
    assert convert_to_cells(path, tmp_path) == {(0, 2, 1, 1.5), (1, 0, 3, 2.5)}
    assert convert_to_store(path, tmp_path).shape == (2, 3, 5)


def test_nonzero_fill_value_is_rejected(tmp_path):
    path = tmp_path / "t.npz"
    np.savez(path, **COO | {"fill_value": 1.0})
    with pytest.raises(InputError, match="pydata/sparse array with fill_value=1"):
        convert_to_store(path, tmp_path)


def test_npz_values_with_custom_name_require_value_option(tmp_path):
    path = tmp_path / "t.npz"
    np.savez(path, coords=[[0, 1], [2, 0], [1, 1]], ratings=[1.5, 2.5, 3.5])
    with pytest.raises(InputError, match=r"ratings.*--value"):
        convert_to_store(path, tmp_path)
    assert convert_to_cells(path, tmp_path, value="ratings") == {(0, 1, 1.5), (2, 0, 2.5), (1, 1, 3.5)}


@pytest.mark.parametrize("variables", [SPTENSOR, {"X": SPTENSOR}], ids=["arrays", "struct"])
def test_matlab_subs_and_vals_are_one_tensor(variables, tmp_path):
    path = tmp_path / "t.mat"
    scipy.io.savemat(path, variables)
    assert convert_to_cells(path, tmp_path) == {(1, 3, 2, 1.5), (2, 1, 4, 2.5)}
    assert convert_to_store(path, tmp_path).shape == (2, 3, 5)


@pytest.mark.parametrize(
    ("name", "marker"),
    [("Delta Lake", "_delta_log/0.json"), ("Hudi", ".hoodie/table"), ("Iceberg", "metadata/v1.metadata.json")],
)
def test_versioned_table_error_names_format(name, marker, tmp_path):
    root = tmp_path / "lake" / "table"
    (root / marker).parent.mkdir(parents=True)
    (root / marker).write_text("{}")
    (root / "data").mkdir()
    FRAME.to_parquet(root / "data" / "0.parquet")
    for path in (root, root.parent, root / "data"):
        with pytest.raises(InputError, match=name):
            convert_to_store(path, tmp_path)


@pytest.mark.parametrize(
    "table",
    [
        pa.table(FRAME.set_axis(pd.RangeIndex(10, 14, name="key"))).slice(1, 2),
        pa.table(FRAME.set_axis(pd.Index(list("pqrs"), name="key"))).drop_columns(["key"]),
    ],
    ids=["dropped rows", "dropped index"],
)
def test_stale_pandas_metadata_matches_read_parquet(table, tmp_path):
    path = tmp_path / "t.parquet"
    parquet.write_table(table, path)
    assert convert_to_cells(path, tmp_path) == set(pd.read_parquet(path).itertuples(index=False))


def test_uuid_and_json_columns_are_ids(tmp_path):
    keys = [uuid.UUID(int=1), uuid.UUID(int=2)]
    users = pa.array([keys[0].bytes, keys[1].bytes, None], pa.uuid())
    table = pa.table({"user": users, "tag": pa.array(['{"a": 1}', "[]", "[]"], pa.json_()), "value": [1.5, 2.5, 3.5]})
    path = tmp_path / "t.parquet"
    parquet.write_table(table, path)
    for data in (path, table):
        assert convert_to_cells(data, tmp_path) == {(str(keys[0]), '{"a": 1}', 1.5), (str(keys[1]), "[]", 2.5)}


def test_polars_int128_columns_are_read(tmp_path):
    polars = pytest.importorskip("polars")
    schema = {"user": polars.Int128, "item": polars.String, "value": polars.Int128}
    frame = polars.DataFrame({"user": [1, 2**100], "item": ["x", "y"], "value": [3, 4]}, schema)
    assert convert_to_cells(frame, tmp_path) == {("1", "x", 3), (str(2**100), "y", 4)}


@pytest.mark.parametrize("sparse_format", ["dok", "lil", "dia", "bsr", "csc"])
def test_every_scipy_format_is_read(sparse_format, tmp_path):
    array = scipy.sparse.coo_array([[1.5, 0], [3.5, 2.5]]).asformat(sparse_format)
    assert convert_to_cells(array, tmp_path) == {(0, 0, 1.5), (1, 0, 3.5), (1, 1, 2.5)}


@pytest.mark.parametrize(("duplicates", "expected"), [("mean", 2), ("last", 3), ("sum", 4), ("keep", 4)])
def test_coo_duplicates_follow_duplicates_option(duplicates, expected, tmp_path):
    array = scipy.sparse.coo_array(([1.0, 3.0, 5.0], ([0, 0, 1], [0, 0, 1])))
    assert convert_to_cells(array, tmp_path, duplicates=duplicates) == {(0, 0, expected), (1, 1, 5)}


def test_implicit_option_preserves_array_counts(tmp_path):
    counts = [[50, 0, 1], [0, 2, 7]]
    for data in (counts, np.array(counts), scipy.sparse.csr_array(counts)):
        assert convert_to_cells(data, tmp_path, implicit=True) == {(0, 0, 50), (0, 2, 1), (1, 1, 2), (1, 2, 7)}


@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
def test_declared_shape_beyond_address_space_limit_is_rejected(symmetry, tmp_path):
    lines = f"%%MatrixMarket matrix coordinate real {symmetry} / 100000000 100000000 2 / 1 1 1.5 / 2 2 2.5"
    process = subprocess.run(
        [sys.executable, "-m", "mpifact", "info", write_file(tmp_path / "t.mtx", lines)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9, 6 * 10**9)),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 2 and "exceed the memory" in process.stderr


@pytest.mark.parametrize(
    "label",
    ["FEA1", "SQLite format 3", "MATLAB 5.0 MAT-file", "$FL2@", "<html>", "[0-10)", "[1]", "@base line", "graph [a]"],
)
def test_text_with_signature_like_prefix_is_read(label, tmp_path):
    path = write_file(tmp_path / "t.csv", f"{label},item,value / a,x,1.5 / b,y,2.5")
    assert convert_to_labels(path, tmp_path) == [["a", "b"], ["x", "y"]]


def test_convert_reads_fractions_at_end_of_tuples_as_values(tmp_path):
    entries = [("a", 1, 0.5), ("a", 2, 3.0), ("b", 1, 1.25)]
    store = convert_to_store(entries, tmp_path)
    assert (store.shape, store.has_values) == ((2, 2), True)
