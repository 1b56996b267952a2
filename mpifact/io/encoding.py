"""Encode an input's ids as row indices."""

import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mpifact.common import Array
from mpifact.errors import require
from mpifact.io.source import Batch, SkipReason
from mpifact.io.tensor_input import TensorInput
from mpifact.parallel.communicator import Communicator
from mpifact.storage import arrow, ids, limits
from mpifact.storage.progress import Shard
from mpifact.storage.records import get_record_dtype, get_record_values, to_records
from mpifact.storage.spool import SpooledArray
from mpifact.storage.store import Chunk
from mpifact.storage.store_writer import EncodedTensor, Workspace

# The entry count per vocabulary id up to which batches are buffered, since each encoding step rehashes the vocabulary.
_MIN_ENTRIES_PER_VOCABULARY_ID = 6


class EncodedInput:
    """This process's shards of an input, with each id encoded as an index into a process-local vocabulary.

    The constructor reads the input once, resuming from the progress in `workspace`. It is collective.
    """

    def __init__(self, tensor_input: TensorInput, workspace: Workspace, comm: Communicator) -> None:
        self._input = tensor_input
        self._workspace = workspace
        self._comm = comm
        state_key = "marked data" if tensor_input.marks_unknown_cells else tensor_input.role
        self._state = workspace.progress.states[state_key]
        self._pending_batches: list[Batch | None] = []
        self._reset_vocabularies()
        if not self._state.metadata.get("is_read"):
            self._read_input()

    def _read_input(self) -> None:
        for batch in self._input.resume_batches(self._state.counts, self._input.batch_size):
            self._pending_batches.append(batch)
            with self._comm.propagate_errors():
                pending_count = sum(len(pending or ()) for pending in self._pending_batches)
                vocabulary_size = max(len(vocabulary.distinct_ids) for vocabulary in self._vocabularies)
                if pending_count >= _MIN_ENTRIES_PER_VOCABULARY_ID * vocabulary_size:
                    self._encode_pending_batches()
            self._workspace.progress.save_if_due(self._flush_vocabularies)
        self._flush_vocabularies()
        self._state.metadata["is_read"] = True

    def _reset_vocabularies(self) -> None:
        self._vocabularies = [ids.Vocabulary() for _ in self._input.first_source.names]
        # The serialized vocabularies, shared by all shards encoded with them. `_flush_vocabularies` fills the list.
        self._serialized_vocabularies: list[SpooledArray] = []

    def _flush_vocabularies(self) -> None:
        """Encode the pending batches, serialize the vocabularies for their shards, and create new vocabularies."""
        with self._comm.propagate_errors():
            self._encode_pending_batches()
            for vocabulary in self._vocabularies:
                self._serialized_vocabularies.append(self._workspace.spool.add(arrow.to_bytes(vocabulary.distinct_ids)))
        self._reset_vocabularies()

    def _encode_pending_batches(self) -> None:
        """Append a shard for each pending batch. A round without a batch gets an empty shard."""
        batches = [batch for batch in self._pending_batches if batch is not None]
        indices_by_mode = [
            vocabulary.encode_columns([batch.ids[mode] for batch in batches])
            for mode, vocabulary in enumerate(self._vocabularies)
        ]
        coordinates_by_batch = zip(*indices_by_mode, strict=True)
        shape = [len(vocabulary.distinct_ids) for vocabulary in self._vocabularies]
        for batch in self._pending_batches:
            if batch is None:
                records = np.empty(0, get_record_dtype(shape, self._input.has_values))
            else:
                records = to_records(next(coordinates_by_batch), batch.values, shape)
            self._state.shards.append(Shard(self._workspace.spool.add(records), self._serialized_vocabularies))
        self._pending_batches.clear()

    def collect_ids(self) -> list[pa.Array]:
        """Return the distinct ids of each mode, over all processes. This is collective."""
        if not self._state.ids:
            vocabularies = {id(shard.ids): shard.ids for shard in self._state.shards if shard.ids}.values()
            for mode in range(len(self._input.first_source.names)):
                with self._comm.propagate_errors():
                    id_arrays = (arrow.from_bytes(vocabulary[mode][:]) for vocabulary in vocabularies)
                    local_ids = functools.reduce(_merge_ids, id_arrays)
                self._state.ids.append(arrow.to_bytes(self._comm.allreduce_objects(local_ids, _merge_ids)))
        with self._comm.propagate_errors():
            return [arrow.from_bytes(serialized_ids[:]) for serialized_ids in self._state.ids]

    def count_entries(self) -> int:
        return int(self._comm.allreduce_scalar(self._state.counts["entries"]))

    def count_skipped(self, reason: SkipReason) -> int:
        return int(self._comm.allreduce_scalar(self._state.counts[reason.name]))

    def to_tensor(self, mode_ids: list[ids.Ids]) -> EncodedTensor:
        """Return the shards re-encoded as row indices into `mode_ids`, dropping entries with ids not in `mode_ids`."""
        shape = [len(row_ids) for row_ids in mode_ids]
        require(
            sum(shape) <= limits.MAX_ROWS,
            f"{self._input.name} has {sum(shape):,} ids, and the limit is {limits.MAX_ROWS:,}",
        )
        mapper = _RowMapper(mode_ids)
        self._workspace.spool.start_new_file()
        for shard in sorted(self._state.shards, key=lambda shard: id(shard.ids)):
            self._workspace.progress.save_if_due()
            with self._comm.propagate_errors():
                if shard.ids:
                    chunk = Chunk(*mapper.map_shard(shard))
                    if mapper.has_unseen_ids:
                        chunk = chunk.select(np.min(chunk.coordinates, axis=0) >= 0)
                    # Replacing the old array releases its memory budget before `add` allocates from it.
                    shard.records = to_records(chunk.coordinates, chunk.values, shape)
                    shard.ids = None
                    shard.records = self._workspace.spool.add(shard.records)
        return EncodedTensor(
            self._state, mode_ids, self._input.first_source.names, self._input.has_values, compute_metadata=lambda _: {}
        )

    def consume_shards(self, mode_ids: list[pa.Array]) -> Iterator[tuple[list[Array], Array | None]]:
        """Remove each shard, and yield its row indices into `mode_ids` and its values. Other ids map to ids.UNSEEN."""
        mapper = _RowMapper(mode_ids)
        while self._state.shards:
            yield mapper.map_shard(self._state.shards.pop(0))


class _RowMapper:
    """Maps vocabulary indices to rows of `mode_ids`. Consecutive shards with one vocabulary share a lookup table."""

    def __init__(self, mode_ids: list[ids.Ids]) -> None:
        self._mode_ids = mode_ids
        self._vocabularies: list[SpooledArray] | None = None
        self._row_tables: list[Array] = []  # For each mode, the row of each id in its vocabulary.
        self.has_unseen_ids = False  # Whether the last shard's vocabulary has an id that is not in `mode_ids`.

    def map_shard(self, shard: Shard) -> tuple[list[Array], Array | None]:
        """Return the row indices in each mode, and the values, of the records in `shard`."""
        if shard.ids is not self._vocabularies:
            self._vocabularies = shard.ids
            self._row_tables = [
                ids.find_rows(row_ids, arrow.from_bytes(vocabulary[:]))
                for row_ids, vocabulary in zip(self._mode_ids, shard.ids or (), strict=True)
            ]
            self.has_unseen_ids = any((table == ids.UNSEEN).any() for table in self._row_tables)
        records = shard.records[:]
        coordinates = [table.take(records[str(mode)]) for mode, table in enumerate(self._row_tables)]
        return coordinates, get_record_values(records)


def _merge_ids(*id_arrays: pa.Array) -> pa.Array:
    return ids.compute_union(id_arrays)
