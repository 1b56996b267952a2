"""Round trips of entries through each input format, and handling of corrupt files."""

import bz2
import csv
import gzip
import io
import lzma
import re
import struct
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import mpifact
from tests.helpers import convert_to_store, list_entries, write_file

VALUES = st.floats(-1e9, 1e9).filter(bool)
INTEGER_IDS = st.one_of(st.integers(0, 9), st.integers(0, 2**59))
TEXT_IDS = st.one_of(
    st.sampled_from(["NA", "nan", "null", "007", "7", "é", "a b", 'say "hi"', "1,5", "a;b", "=1+1", "#tag", "1e3"]),
    st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=6),
)


def create_entries_strategy(ids, orders=(2, 5)):
    return st.integers(*orders).flatmap(
        lambda order: st.lists(st.tuples(*[ids] * order, VALUES), min_size=1, max_size=20)
    )


def convert_ids_to_text(entries):
    return sorted((*map(str, cell), value) for *cell, value in entries)


def format_entries(entries, separator, end="\n"):
    return "".join(separator.join(map(str, entry)) + end for entry in entries).encode()


def create_zip(data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("inside/t.csv", data)
    return buffer.getvalue()


def format_shape(entries):
    return " ".join(str(max(column) + 1) for column in list(zip(*entries, strict=True))[:-1])


def create_parquet(entries):
    frame = pd.DataFrame(entries, columns=[*"abcde"[: len(entries[0]) - 1], "value"], index=[5] * len(entries))
    return frame.to_parquet(row_group_size=3)


WRITERS = {
    "t.csv": lambda entries: format_entries(entries, ","),
    "t.tsv": lambda entries: format_entries(entries, "\t", "\r\n"),
    "t.dat": lambda entries: format_entries(entries, "::"),
    "t.txt": lambda entries: b"% a comment\n" + format_entries(entries, " \t ", " \n\n"),
    "semicolons.csv": lambda entries: b"\xef\xbb\xbf" + format_entries(entries, ";").replace(b".", b","),
    "t.tns": lambda entries: b"# a comment\n" + format_entries(entries, "  "),
    "sized.tns": lambda entries: (
        f"{len(entries[0]) - 1}\n{format_shape(entries)}\n".encode() + format_entries(entries, " ")
    ),
    "t.sptensor": lambda entries: (
        f"sptensor\n{len(entries[0]) - 1}\n{format_shape(entries)}\n{len(entries)}\n".encode()
        + format_entries(entries, " ")
    ),
    "t.tns.gz": lambda entries: gzip.compress(format_entries(entries, " ")),
    "t.csv.bz2": lambda entries: bz2.compress(format_entries(entries, ",")),
    "t.csv.xz": lambda entries: lzma.compress(format_entries(entries, ",", "\r")),
    "t.csv.zst": lambda entries: pa.compress(format_entries(entries, ","), "zstd", asbytes=True),
    "t.zip": lambda entries: create_zip(format_entries(entries, ",")),
    "t.parquet": create_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
@given(data=st.data())
def test_integer_ids_round_trip(name, data, tmp_path):
    """A declared shape allocates every row, so the formats that declare one get small ids."""
    entries = data.draw(
        create_entries_strategy(st.integers(0, 999) if name in ("sized.tns", "t.sptensor") else INTEGER_IDS)
    )
    store = convert_to_store(write_file(tmp_path / name, WRITERS[name](entries)), tmp_path, missing="none")
    assert sorted(list_entries(store)) == sorted(entries)


@pytest.mark.parametrize("form", [",", ";", "\t", "parquet", "frame", "pairs"])
@given(entries=create_entries_strategy(TEXT_IDS))
def test_text_ids_round_trip(form, entries, tmp_path):
    names = [*"abcde"[: len(entries[0]) - 1], "value"]
    if form == "parquet":
        data = write_file(tmp_path / "t.parquet", create_parquet(entries))
    elif form == "frame":
        data = pd.DataFrame(entries, columns=names)
    elif form == "pairs":
        data = [entry[:-1] for entry in entries], [entry[-1] for entry in entries]
    else:
        text = io.StringIO()
        csv.writer(text, delimiter=form).writerows([names, *entries])
        data = write_file(
            tmp_path / "t.csv", format_entries([names, *entries], form) if form == "\t" else text.getvalue().encode()
        )
    options = {"rank": 1, "lambda_": 0.1, "model": "parafac", "iterations": 1, "missing": "none", "force": True}
    try:
        model = mpifact.sals(data, output=tmp_path / "out", **options)
    except mpifact.InputError as error:  # A column in which many ids resemble numbers or nulls is ambiguous.
        assert "wide=True" in str(error) and "long=True" in str(error)
        model = mpifact.sals(data, output=tmp_path / "out", long=True, **options)
    assert convert_ids_to_text(
        list_entries(mpifact.convert(tmp_path / "out/tensor.h5", tmp_path / "t.h5", force=True))
    ) == convert_ids_to_text(entries)
    with (tmp_path / "out/factor_matrices/1").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == [str(label) for label in model.labels[0]]


@pytest.mark.mpi
@pytest.mark.parametrize("form", ["array", "masked", "npy", "npz"])
def test_dense_array_zero_is_observed_and_nan_is_missing(form, shared_directory, comm):
    array = np.array([[[0.0, np.nan], [2.0, 3.0]]])
    if form in ("npy", "npz"):
        comm.run_on_root(lambda: (np.save if form == "npy" else np.savez)(shared_directory / "t", array))
    data = {"array": array, "masked": np.ma.masked_equal(np.nan_to_num(array, nan=9), 9)}.get(
        form, shared_directory / f"t.{form}"
    )
    assert sorted(list_entries(convert_to_store(data, shared_directory))) == [(0, 0, 0, 0), (0, 1, 0, 2), (0, 1, 1, 3)]
    assert sorted(list_entries(convert_to_store(data, shared_directory, boolean=True))) == [
        (0, 0, 1, -1),
        (0, 1, 0, 1),
        (0, 1, 1, 1),
    ]


@pytest.mark.parametrize("form", ["memory", "npz", "mtx", "symmetric"])
@given(seed=st.integers(0, 99))
def test_sparse_matrices_round_trip(form, seed, tmp_path):
    asymmetric = scipy.sparse.random_array((9, 9), density=0.3, rng=seed)
    data = matrix = (asymmetric + asymmetric.T).tocoo()
    if form == "npz":
        data = tmp_path / "t.npz"
        scipy.sparse.save_npz(data, matrix.tocsr())
    elif form != "memory":
        data = tmp_path / "t.mtx"
        scipy.io.mmwrite(data, matrix, symmetry="general" if form == "mtx" else form)
    first_id = int(form in ("mtx", "symmetric"))
    expected = zip(matrix.row + first_id, matrix.col + first_id, matrix.data, strict=True)
    assert sorted(list_entries(convert_to_store(data, tmp_path))) == sorted(expected)


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "t.parquet"])
@given(entries=create_entries_strategy(st.integers(0, 99)), corruption=st.data())
def test_corrupt_file_is_read_or_raises_input_error(name, entries, corruption, tmp_path):
    data = WRITERS[name](entries)
    offset = corruption.draw(st.integers(0, len(data)))
    deleted_count = corruption.draw(st.sampled_from([0, 1, 3, len(data)]))
    inserted_bytes = corruption.draw(
        st.one_of(st.binary(max_size=3), st.sampled_from([b'"', b"\n", b",", b" ", b"#", b"-", b"\r"]))
    )
    path = write_file(tmp_path / name, data[:offset] + inserted_bytes + data[offset + deleted_count :])
    try:
        assert convert_to_store(path, tmp_path).entries <= len(entries) + 4
    except mpifact.InputError as error:
        assert str(error).startswith(str(path))


def create_member_archive(name):
    """Return a zip archive of the format that the extension of `name` indicates."""
    buffer = io.BytesIO()
    if name == "t.npz":
        np.savez(buffer, tensor=np.eye(2))
    elif name == "t.xlsx":
        pd.DataFrame({"user": ["a"], "item": ["x"], "value": [1.5]}).to_excel(buffer, index=False)
    else:
        return create_zip(b"a,x,1.5\n")
    return buffer.getvalue()


CENTRAL_HEADER = b"PK\x01\x02"
LOCAL_HEADER = b"PK\x03\x04"
UTF8_NAME_FLAG = struct.pack("<H", 0x800)
# For each corruption: the signature of a zip header, and the bytes to write at offsets from it.
ZIP_CORRUPTIONS = {
    "unknown version": (CENTRAL_HEADER, {6: b"\xf5"}),
    "encrypted": (CENTRAL_HEADER, {8: b"\x01"}),
    "unknown compression": (CENTRAL_HEADER, {10: b"\x63"}),
    "wrong compression": (CENTRAL_HEADER, {10: b"\x5d"}),
    "invalid central name": (CENTRAL_HEADER, {8: UTF8_NAME_FLAG, 46: b"\xff"}),
    "invalid local name": (LOCAL_HEADER, {6: UTF8_NAME_FLAG, 30: b"\xff"}),
}


@pytest.mark.parametrize("name", ["t.zip", "t.npz", "t.xlsx"])
@pytest.mark.parametrize("corruption", ZIP_CORRUPTIONS)
def test_corrupt_zip_header_raises_input_error(corruption, name, tmp_path):
    data = bytearray(create_member_archive(name))
    signature, patches = ZIP_CORRUPTIONS[corruption]
    for header in list(re.finditer(signature, bytes(data))):
        for offset, patch in patches.items():
            start = header.start() + offset
            data[start : start + len(patch)] = patch
    path = write_file(tmp_path / name, bytes(data))
    with pytest.raises(mpifact.InputError, match=f"^{re.escape(str(path))}"):
        convert_to_store(path, tmp_path)


@pytest.mark.mpi
@pytest.mark.three_processes
def test_files_and_directories_are_concatenated(shared_directory, comm):
    comm.run_on_root((shared_directory / "parts").mkdir)
    write_file(shared_directory / "parts/_SUCCESS", b"")
    write_file(shared_directory / "parts/0.csv", "1,1,1.5")
    write_file(shared_directory / "parts/1.csv.gz", gzip.compress(b"2,x,2.5\n"))
    matrix = write_file(shared_directory / "m.mtx", "%%MatrixMarket matrix coordinate real general / 3 3 1 / 3 1 3.5")
    existing_store = convert_to_store(
        write_file(shared_directory / "more.tns", "4 1 4.5"), shared_directory, "existing_store.h5"
    )
    store = convert_to_store([shared_directory / "parts", matrix, existing_store.path], shared_directory)
    assert sorted(list_entries(store)) == [(1, "1", 1.5), (2, "x", 2.5), (3, "1", 3.5), (4, "1", 4.5)]


def test_data_array_model_scores_zero_value_as_absent(shared_directory):
    array = xr.DataArray(np.array([[1, 1], [0, 0]]), {"user": ["ann", "bob"], "item": ["jam", "tea"]})
    long_table = write_file(
        shared_directory / "t.csv", "user,item,value / ann,jam,1 / ann,tea,1 / bob,jam,0 / bob,tea,0"
    )
    assert mpifact.dbtf(array, rank=1).score(long_table).error == 0
