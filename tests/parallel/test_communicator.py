import numpy as np
import pytest
from mpi4py import MPI

import mpifact
from mpifact.errors import InputError
from mpifact.parallel import communicator
from mpifact.storage.store import Store
from tests.helpers import convert_to_store, create_planted_blocks, create_planted_values, simulate_machines

pytestmark = [pytest.mark.mpi, pytest.mark.three_processes, pytest.mark.openmpi]


@pytest.mark.parametrize("max_elements", [5, 2**27])
def test_array_collectives_with_and_without_chunking(max_elements, comm, monkeypatch):
    monkeypatch.setattr(communicator, "MAX_ELEMENTS_PER_CALL", max_elements)
    array = np.arange(21.0).reshape(7, 3)
    np.testing.assert_array_equal(comm.allreduce_sum(array * (comm.index + 1)), array * sum(range(comm.size + 1)))
    np.testing.assert_array_equal(comm.broadcast(array * comm.is_root), array)
    bounds = np.array([0, *[5] * (comm.size - 1), 7])
    is_local_row = (bounds[comm.index] <= np.arange(7)) & (np.arange(7) < bounds[comm.index + 1])
    np.testing.assert_array_equal(comm.allgather_rows(array * is_local_row[:, None], bounds), array)


def test_allreduce_objects_merges_in_process_order(comm):
    assert comm.allreduce_objects([comm.index], list.__add__) == list(range(comm.size))


def test_error_on_one_process_propagates_to_all(comm):
    with pytest.raises(InputError, match="error on last process"), comm.propagate_errors():
        if comm.index == comm.size - 1:
            raise InputError("error on last process")


class RecordingComm(MPI.Intracomm):
    """A communicator that records in `calls` the array collectives on it and on its subcommunicators."""

    calls = ()

    def Split(self, *arguments):
        subcommunicator = RecordingComm(super().Split(*arguments))
        subcommunicator.calls = self.calls
        return subcommunicator

    def Bcast(self, array, source):
        self.calls += [("Bcast", array.shape)]
        super().Bcast(array, source)

    def Allreduce(self, send_buffer, array):
        self.calls += [("Allreduce", array.shape)]
        super().Allreduce(send_buffer, array)

    def Allgatherv(self, send_buffer, receive_spec):
        self.calls += [("Allgatherv", receive_spec[0].shape)]
        super().Allgatherv(send_buffer, receive_spec)


@pytest.fixture
def recording_comm():
    mpi_comm = RecordingComm(MPI.COMM_WORLD)
    mpi_comm.calls = []
    return mpi_comm


def test_dbtf_broadcasts_initial_factors_and_reduces_each_column(shared_directory, recording_comm):
    store = convert_to_store(create_planted_blocks((17, 18, 19), 4, 0.5, 0.1, seed=0)[0], shared_directory)
    mpifact.dbtf(store.path, rank=4, init="random", iterations=3, tolerance=0, comm=recording_comm)
    assert [name for name, _ in recording_comm.calls].count("Bcast") == 3
    assert recording_comm.calls.count(("Allreduce", (1, 19))) == 3 * 4


@pytest.mark.mpi(min_size=2)
def test_sals_sends_only_unpadded_active_columns_between_machines(shared_directory, recording_comm, monkeypatch):
    store = convert_to_store(create_planted_values((17, 18, 19), 2, 0.5, 0.1, seed=0)[0], shared_directory)
    options = {"rank": 40, "subset": 2, "init": "random", "model": "parafac", "lambda_": 1, "iterations": 1}
    mpifact.sals(store.path, comm=recording_comm, **options)
    assert "Allgatherv" not in dict(recording_comm.calls)
    simulate_machines(monkeypatch, lambda process: process)
    mpifact.sals(store.path, comm=recording_comm, **options)
    gathered_shapes = [shape for name, shape in recording_comm.calls if name == "Allgatherv"]
    assert len(gathered_shapes) >= 20 * 3
    assert max(np.prod(shape[1:]) for shape in gathered_shapes) == 2


@pytest.mark.parametrize("has_values", [False, True])
def test_each_process_reads_one_contiguous_range_per_unfolding(has_values, shared_directory, comm, monkeypatch):
    tensor = create_planted_values((17, 18, 19), 2, 0.5, 0.1, seed=0)[0]
    store = convert_to_store(tensor if has_values else tensor > 0, shared_directory)
    iterate_chunks = Store.iterate_chunks
    recorded_calls = set()

    def record_and_iterate(self, *arguments):
        recorded_calls.add(arguments)
        return iterate_chunks(self, *arguments)

    monkeypatch.setattr(Store, "iterate_chunks", record_and_iterate)
    # Every process reads a tensor in full if it has at most `MAX_REPLICATED_ENTRIES` entries.
    monkeypatch.setattr("mpifact.boolean.dbtf.MAX_REPLICATED_ENTRIES", store.entries - 1)
    fit = mpifact.sals if has_values else mpifact.dbtf
    fit(store.path, rank=2)
    scan_ranges = set()
    if has_values:  # Completion also scans the values, with the entries divided evenly among the processes.
        scan_ranges.add(tuple(store.entries * index // comm.size for index in (comm.index, comm.index + 1)))
    for unfolding in range(3):
        read_ranges = {arguments[1:3] for arguments in recorded_calls if arguments[0] == unfolding}
        [(start, stop)] = read_ranges - scan_ranges or read_ranges
        assert comm.compute_offset_and_total(stop - start) == (start, store.entries)
        assert stop - start == pytest.approx(store.entries / comm.size, rel=0.1)
