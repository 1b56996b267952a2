"""Read test, validation and query cells, and map their ids to the rows of the training tensor."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpifact.common import Array, format_count, log
from mpifact.io.encoding import EncodedInput
from mpifact.io.formats.store_reader import get_origin
from mpifact.io.options import InputSpec, ReadOptions, ReferenceSchema
from mpifact.io.tensor_input import Data, TensorInput
from mpifact.parallel.communicator import Communicator
from mpifact.storage.ids import count_unseen, find_column_rows
from mpifact.storage.randomness import hash_coordinates
from mpifact.storage.store import Chunk, Store, compute_entry_checksum
from mpifact.storage.store_writer import Workspace

_QUERY_SAMPLE_SIZE = 10_000


@dataclass(frozen=True)
class TestEntries:
    """This process's entries of a test or validation set. An id that is not in the training data has the row UNSEEN."""

    entries: Chunk
    checksum: int  # The checksum of the entries of all processes.


@dataclass(frozen=True)
class EvaluationData:
    """The optional inputs of a fit other than its training data."""

    test: TestEntries | None = None
    validation: TestEntries | None = None
    query: list[Array] | None = None  # A sample of the query's cells. The row index of an unseen id is the mode length.


def _open_input(
    data: Data, kind: Any, store: Store, read_options: ReadOptions, workspace: Workspace, comm: Communicator, role: str
) -> TensorInput:
    """Open `data` with the schema of `store`. `read_options` are the training data's options."""
    with comm.propagate_errors():
        reference = ReferenceSchema(store.names, store.ids, get_origin(store), read_options.header)
    missing = (*(reference.origin.missing or ()), *(read_options.missing or ()))
    format_options = replace(read_options.get_format_options(), missing=missing)
    return TensorInput(data, format_options, InputSpec(kind, reference), comm, role, workspace.batch_size)


def open_query(
    data: Data, store: Store, read_options: ReadOptions, workspace: Workspace, comm: Communicator
) -> tuple[TensorInput, list[Array]]:
    """Return the opened query `data`, and the coordinates in `store` of a sample of its cells.

    The entire query is read here, so that an invalid line raises an error before the fit and not after it.
    """
    query = _open_input(data, "cells", store, read_options, workspace, comm, "the query")
    sample = np.empty((0, store.order), np.int64)
    for batch in filter(None, query.iterate_batches(workspace.batch_size)):
        coordinates = [
            find_column_rows(mode_ids, column) % (len(mode_ids) + 1)
            for mode_ids, column in zip(store.ids, batch.ids, strict=False)
        ]
        sample = _merge_samples(sample, np.stack(coordinates, axis=1))
    return query, list(comm.allreduce_objects(sample, _merge_samples).T)


def _merge_samples(*samples: Array) -> Array:
    """Return the _QUERY_SAMPLE_SIZE rows of `samples` that have the smallest hashes, in order of hash."""
    cells = np.concatenate(samples)
    hashes = hash_coordinates(0, cells.T)
    if len(hashes) > _QUERY_SAMPLE_SIZE:
        indices = np.argpartition(hashes, _QUERY_SAMPLE_SIZE)[:_QUERY_SAMPLE_SIZE]
    else:
        indices = np.arange(len(hashes))
    return cells[indices[np.argsort(hashes[indices])]]


def read_test_entries(
    data: Data,
    store: Store,
    read_options: ReadOptions,
    workspace: Workspace,
    comm: Communicator,
    role: str,
    kind: Any = "values",
) -> TestEntries:
    """Return this process's entries of `data`, as rows of `store`. `role` names in-memory data in messages."""
    tensor_input = _open_input(data, kind, store, read_options, workspace, comm, role)
    shards = EncodedInput(tensor_input, workspace, comm).consume_shards(store.ids)
    entries = Chunk.concatenate([Chunk(list(coordinates), values) for coordinates, values in shards], store.order)
    warn_unseen_ids(count_unseen(entries.coordinates), len(entries), tensor_input.name, comm)
    checksum = sum(comm.allgather(compute_entry_checksum(entries.coordinates, entries.values))) % 2**64
    return TestEntries(entries, checksum)


def warn_unseen_ids(unseen_count: int, entry_count: int, name: str, comm: Communicator) -> None:
    """Sum the counts over the processes, and log a warning if any entry of the input `name` has an unseen id."""
    unseen_count, entry_count = comm.allreduce_sum(np.array([unseen_count, entry_count])).tolist()
    if unseen_count:
        verb = "has" if unseen_count == 1 else "have"
        entries = format_count(entry_count, "entry")
        log.warning(f"{unseen_count:,} of {entries} of {name} {verb} an id unseen in training")
