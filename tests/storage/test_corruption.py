"""A corrupted file either is rejected or produces the same results as the intact file."""

import itertools
import shutil
import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI

import mpifact
from mpifact import InputError
from mpifact.errors import JobInterruptedError
from mpifact.storage import checksums
from tests.helpers import ROOT, create_planted_values, run_cli, send_signal_every

FIT_OPTIONS = {"rank": 2, "init": "random", "model": "bias", "lambda_": 1, "lambda_bias": 1, "iterations": 3}
VALUES = create_planted_values((30, 40, 50), 2, 0.5, 0.1, seed=0)[0]


def write_zeros(path, start, stop):
    data = bytearray(path.read_bytes())
    data[start:stop] = bytes(len(data[start:stop]))
    path.write_bytes(data)


@given(size=st.integers(1, 3 * checksums.BLOCK_BYTES), data=st.data())
def test_accumulated_checksums_match_crc32_for_any_write_order(size, data):
    content = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    bounds = sorted({0, size, *data.draw(st.lists(st.integers(0, size), max_size=5))})
    accumulator = checksums.ChecksumAccumulator(size)
    for start, stop in data.draw(st.permutations(list(itertools.pairwise(bounds)))):
        accumulator.add(start, content[start:stop])
    blocks = [content[offset : offset + checksums.BLOCK_BYTES] for offset in range(0, size, checksums.BLOCK_BYTES)]
    assert accumulator.checksums.tolist() == list(map(zlib.crc32, blocks))


@pytest.mark.mpi
@pytest.mark.parametrize("fit", [mpifact.sals, mpifact.dbtf])
def test_store_with_zeroed_tail_is_rejected(fit, shared_directory, comm):
    path = mpifact.convert(VALUES if fit is mpifact.sals else VALUES > 0, shared_directory / "t.h5").path
    comm.allreduce_scalar(0)  # A barrier: every process has opened the intact store.
    comm.run_on_root(lambda: write_zeros(path, 3 * path.stat().st_size // 4, None))
    with pytest.raises(InputError, match="corrupt"):
        fit(path)


def test_corrupted_version_1_store_is_rejected(tmp_path):
    with h5py.File(shutil.copy(ROOT / "tests/storage/versions/1/store.h5", tmp_path), "r+") as file:
        file["unfoldings/2/values"][-1] = 0
    with pytest.raises(InputError, match="fails its checksum"):
        mpifact.sals(tmp_path / "store.h5")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tensor.h5", "model.h5"])
def test_bit_flip_is_rejected_or_leaves_outputs_unchanged(name, tmp_path):
    def compute_outputs():
        model = mpifact.load(tmp_path)
        return str(mpifact.explain(model)), model.top(1, 1).to_csv(), model.top(2, 1).to_csv()

    mpifact.sals(([("a", "x"), ("a", "y"), ("b", "x")], [1, 2, 3]), output=tmp_path, **FIT_OPTIONS)
    original = (tmp_path / name).read_bytes()
    expected = compute_outputs()
    rejection_count = 0
    for offset in np.random.default_rng(0).choice(np.flatnonzero(list(original)), 150):
        (tmp_path / name).write_bytes(original[:offset] + bytes([original[offset] ^ 4]) + original[offset + 1 :])
        try:
            assert compute_outputs() == expected
        except InputError:
            rejection_count += 1
    assert rejection_count > 100


def test_output_files_have_no_global_heap(tmp_path):
    """HDF5 does not checksum a global heap, and can enter an infinite loop on a corrupted heap."""
    mpifact.sals(VALUES, output=tmp_path, **FIT_OPTIONS)
    assert [b"GCOL" in file.read_bytes() for file in tmp_path.glob("*.h5")] == [False, False]


def test_large_model_is_verified_on_row_access(tmp_path):
    mpifact.sals(([(0, 0), (99_999, 0)], [1, 2]), shape=(100_000, 1), output=tmp_path, text=False, **FIT_OPTIONS)
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        file["factors/1"][-1] = 7
    model = mpifact.load(tmp_path)
    assert np.isfinite(model.predict([(0, 0)])).all()
    for access_last_row in (lambda: model.predict([(99_999, 0)]), lambda: model.factors):
        with pytest.raises(InputError, match="factors/1 fails its checksum"):
            access_last_row()


@pytest.mark.mpi
def test_corrupted_checkpoint_is_rejected(shared_directory, comm, monkeypatch):
    def corrupt_checkpoint():
        with h5py.File(shared_directory / ".mpifact/checkpoint.h5", "r+") as file:
            names = []
            file.visititems(lambda name, item: names.append(name) if getattr(item, "ndim", 0) == 2 else None)
            file[names[-1]][-1] = 0

    send_signal_every(3, monkeypatch, comm)
    with pytest.raises(JobInterruptedError):
        mpifact.sals(VALUES, output=shared_directory, **FIT_OPTIONS)
    MPI.COMM_WORLD.Barrier()
    comm.run_on_root(corrupt_checkpoint)
    with pytest.raises(InputError, match="corrupt"):
        mpifact.sals(VALUES, output=shared_directory, resume=True, **FIT_OPTIONS)


@pytest.mark.slow
def test_corrupted_cached_kernels_are_recompiled(tmp_path):
    mpifact.sals(np.eye(2), rank=1, output=tmp_path / "model")
    arguments = "top", tmp_path / "model", "--mode=1", "--seen"
    first = run_cli(*arguments, MPIFACT_CACHE=str(tmp_path / "cache"))
    for path in (tmp_path / "cache").iterdir():
        write_zeros(path, 4096, 8192)
    second = run_cli(*arguments, MPIFACT_CACHE=str(tmp_path / "cache"))
    assert second.stdout == first.stdout
    assert "compiling" in second.stderr
    third = run_cli(*arguments, MPIFACT_CACHE=str(tmp_path / "cache"))
    assert "compiling" not in third.stderr
