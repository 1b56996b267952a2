"""Save the progress of a conversion, so that a later run can resume it on any number of processes.

A tensor's entries are always a list of shards in input order: the first shard of every process, then the second, and
so on. Each step replaces shards by new shards with the same entries, so the list can be saved between steps.
"""

import contextlib
import itertools
import json
import shutil
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from mpifact.common import log
from mpifact.errors import InputError, JobInterruptedError
from mpifact.parallel import signals
from mpifact.parallel.communicator import Communicator
from mpifact.storage.shared_writer import flush_file, replace_atomically
from mpifact.storage.spool import SPILL_FILE_PREFIX, SpilledArray, SpillFile, Spool, SpooledArray

_DIRECTORY_PREFIX = "conversion-"
_MANIFEST_NAME = "progress.json"
# The key of the state whose metadata is saved, but whose changes do not count as progress.
SETTINGS_STATE_KEY = "settings"
SAVE_INTERVAL_SECONDS = 300.0
MIN_SECONDS_TO_RETAIN = 10.0  # The write time in seconds above which a store is retained until its fit finishes.


@dataclass
class Shard:
    """A batch of records that one process holds."""

    records: SpooledArray
    # Each mode's serialized vocabulary, which the records index. None once the indices are global rows.
    ids: list[SpooledArray] | None = None


@dataclass
class ConversionState:
    """The state of one tensor's conversion."""

    shards: list[Shard] = field(default_factory=list)  # This process's shards. All processes have the same shard count.
    counts: Counter[str] = field(default_factory=Counter)  # This process's input counters, additive over processes.
    ids: list[SpooledArray] = field(default_factory=list)  # Each mode's distinct ids, once the input has been read.
    metadata: dict[str, Any] = field(default_factory=dict)  # The metadata, which is identical on all processes.


class ConversionProgress:
    """The conversion states of a job's tensors, saved in `directory`.

    `input_key` identifies the input and its options. If it is None, nothing is saved.
    """

    def __init__(self, directory: Path, comm: Communicator, input_key: str | None = None) -> None:
        self.directory = directory
        self.states = defaultdict[str, ConversionState](ConversionState)
        self._comm = comm
        self._input_key = input_key
        self._saved_files: set[SpillFile] = set()
        self._saved_fingerprint = self._compute_fingerprint()
        self._start_time = time.monotonic()
        self._next_save_time = self._start_time + SAVE_INTERVAL_SECONDS

    @classmethod
    @contextlib.contextmanager
    def resume_or_create(
        cls, work_directory: Path, input_key: str | None, comm: Communicator
    ) -> Iterator[ConversionProgress]:
        """Yield the progress that a previous run saved in `work_directory` for `input_key`, or else new progress."""
        directory, manifest = comm.run_on_root(lambda: _find_or_create_directory(work_directory, input_key))
        progress = cls(directory, comm, input_key)
        if manifest:
            progress._restore_states(manifest)
            log.info(f"resuming the conversion from {directory}")
        try:
            yield progress
        except InputError:
            if comm.is_root:
                (directory / _MANIFEST_NAME).unlink(missing_ok=True)
            raise
        is_slow = time.monotonic() > progress._start_time + MIN_SECONDS_TO_RETAIN
        if input_key and comm.allreduce_scalar(bool(progress._saved_fingerprint) or is_slow):
            progress._save_states()

    @classmethod
    def create_temporary(cls, work_directory: Path, comm: Communicator) -> ConversionProgress:
        """Return a progress object that is never saved, for a store that is derived from another store."""
        return cls(comm.run_on_root(lambda: _create_directory(work_directory)), comm)

    def save_if_due(self, before_save: Callable[[], None] = lambda: None) -> None:
        """Save the states if the save interval has elapsed or any process has a stop signal, then handle the signal.

        This is collective. `before_save` must leave the states consistent.
        """
        if not self._input_key:
            self._comm.stop_if_signalled()
            return
        local_flags = np.array([len(signals.arrival_times), time.monotonic() >= self._next_save_time], float)
        is_signalled, is_due = self._comm.allreduce_sum(local_flags)
        if (is_signalled or is_due) and self._compute_fingerprint() != self._saved_fingerprint:
            before_save()
            self._save_states()
        if is_signalled and signals.has_saved_progress:
            raise JobInterruptedError(
                f"stopped by a signal, with the conversion saved in {self.directory}; continue with --resume"
            )
        if is_signalled:
            self._comm.stop_if_grace_expired()

    def _compute_fingerprint(self) -> dict[str, Any]:
        """Return a value that changes with every step that a resumed run would not repeat. This is collective."""
        fingerprint = {}
        for name, state in self.states.items():
            if name != SETTINGS_STATE_KEY:
                local_counts = np.array([state.counts.total(), sum(bool(shard.ids) for shard in state.shards)])
                fingerprint[name] = (self._comm.allreduce_sum(local_counts).tolist(), dict(state.metadata))
        return fingerprint

    def _save_states(self) -> None:
        """Spill all arrays to disk, and then write the manifest that refers to them. This is collective."""
        comm = self._comm
        serializer = _StateSerializer(self.directory, comm)
        states = {name: serializer.serialize_state(state) for name, state in self.states.items()}
        with comm.propagate_errors():
            for file in serializer.files:
                file.flush()
        file_names = set[str]().union(*comm.allgather({file.path.name for file in serializer.files}))
        manifest = {"source": self._input_key, "stages": states, "files": sorted(file_names)}
        comm.run_on_root(lambda: _write_manifest(self.directory, manifest))
        for file in self._saved_files | serializer.files:
            file.is_saved = file.path.name in file_names
        fingerprint = self._compute_fingerprint()
        if fingerprint != self._saved_fingerprint:
            signals.has_saved_progress = True
        self._saved_files = serializer.files
        self._saved_fingerprint = fingerprint
        self._next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS

    def _restore_states(self, manifest: dict[str, Any]) -> None:
        deserializer = _StateDeserializer(self.directory, self._comm)
        for name, saved_state in manifest["stages"].items():
            self.states[name] = deserializer.deserialize_state(saved_state)
        self._saved_files = set(deserializer.files.values())
        self._saved_fingerprint = self._compute_fingerprint()


class _StateSerializer:
    """Spills the arrays of conversion states to `directory`, and describes the states as JSON data."""

    def __init__(self, directory: Path, comm: Communicator) -> None:
        self.files: set[SpillFile] = set()  # The spill files that this process's descriptors refer to.
        self._spool = Spool(directory, memory_budget=0)
        self._comm = comm

    def serialize_state(self, state: ConversionState) -> dict[str, Any]:
        """Return the manifest entry for `state`, which is complete only on process 0. This is collective."""
        comm = self._comm
        with comm.propagate_errors():
            local_shards = [self._serialize_shard(shard) for shard in state.shards]
            ids = self._serialize_arrays(state.ids) if comm.is_root else []
        ordered_shards = list(itertools.chain.from_iterable(zip(*comm.gather(local_shards), strict=True)))
        counts = sum(comm.gather(state.counts), Counter[str]())
        return {"pieces": ordered_shards, "counts": counts, "ids": ids, "notes": state.metadata}

    def _serialize_shard(self, shard: Shard) -> list[Any]:
        shard.records = self._spool.spill_array(shard.records)
        return [self._describe_array(shard.records), shard.ids and self._serialize_arrays(shard.ids)]

    def _serialize_arrays(self, arrays: list[SpooledArray]) -> list[Any]:
        """Return the descriptors of `arrays`. The list is updated in place, since several shards may share it."""
        spilled_arrays = [self._spool.spill_array(array) for array in arrays]
        arrays[:] = spilled_arrays
        return [self._describe_array(array) for array in spilled_arrays]

    def _describe_array(self, array: SpilledArray) -> list[Any]:
        self.files.add(array.file)
        return [array.file.path.name, array.offset, _serialize_dtype(array.dtype), len(array), array.checksum]


class _StateDeserializer:
    """Rebuilds conversion states from a manifest, distributing their shards round-robin over the processes."""

    def __init__(self, directory: Path, comm: Communicator) -> None:
        self.files: dict[str, SpillFile] = {}  # The spill files that this process's arrays refer to, by name.
        self._directory = directory
        self._comm = comm

    def deserialize_state(self, saved_state: dict[str, Any]) -> ConversionState:
        counts = Counter[str](saved_state["counts"] if self._comm.is_root else ())
        shards = self._deserialize_shards(saved_state["pieces"])
        return ConversionState(shards, counts, self._deserialize_arrays(saved_state["ids"]), saved_state["notes"])

    def _deserialize_shards(self, saved_shards: list[Any]) -> list[Shard]:
        """Return this process's subset of `saved_shards`, padded with an empty shard if other processes have more."""
        comm = self._comm
        shards = []
        vocabularies: dict[str, list[SpooledArray]] = {}  # Shards that shared a vocabulary share one list again.
        for saved_records, saved_ids in saved_shards[comm.index :: comm.size]:
            ids = saved_ids and vocabularies.setdefault(str(saved_ids), self._deserialize_arrays(saved_ids))
            shards.append(Shard(self._deserialize_array(saved_records), ids))
        if len(shards) * comm.size < len(saved_shards):
            (_, _, dtype, _, _), saved_ids = saved_shards[-1]
            ids = saved_ids and self._deserialize_arrays(saved_ids)
            shards.append(Shard(np.empty(0, np.dtype(dtype, align=True)), ids))
        return shards

    def _deserialize_arrays(self, descriptors: list[Any]) -> list[SpooledArray]:
        return [self._deserialize_array(descriptor) for descriptor in descriptors]

    def _deserialize_array(self, descriptor: list[Any]) -> SpooledArray:
        file_name, offset, dtype, length, checksum = descriptor
        if file_name not in self.files:
            self.files[file_name] = SpillFile(self._directory / file_name, is_saved=True)
        return SpilledArray(self.files[file_name], offset, np.dtype(dtype, align=True), length, checksum)


def _serialize_dtype(dtype: np.dtype[Any]) -> Any:
    """Return JSON data that `np.dtype` converts back to `dtype`."""
    if not dtype.names:
        return dtype.str
    return {"names": dtype.names, "formats": [dtype[name].str for name in dtype.names]}


def _write_manifest(directory: Path, manifest: dict[str, Any]) -> None:
    """Flush the stores in `directory`, add them to the files of `manifest`, and write it atomically with a CRC-32."""
    store_paths = list(directory.glob("*.h5"))
    for store_path in store_paths:
        flush_file(store_path)
    text = json.dumps(manifest | {"files": manifest["files"] + [path.name for path in store_paths]})
    staging_path = directory / f"{_MANIFEST_NAME}.new"
    staging_path.write_text(json.dumps([crc32(text.encode()), text]))
    replace_atomically(staging_path, directory / _MANIFEST_NAME)


def _read_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the manifest in `directory`, or None if it is absent, is corrupt or refers to a missing file."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        checksum, text = json.loads((directory / _MANIFEST_NAME).read_text())
        manifest = json.loads(text)
        if checksum == crc32(text.encode()) and all((directory / name).exists() for name in manifest["files"]):
            return manifest
    return None


def _find_or_create_directory(work_directory: Path, input_key: str | None) -> tuple[Path, dict[str, Any] | None]:
    """Return the directory and the manifest that were saved for `input_key`, or else a new directory and None.

    Directories without a valid manifest are removed. The directories of other inputs are retained, so that a mistyped
    command does not discard their progress.
    """
    for directory in work_directory.glob(f"{_DIRECTORY_PREFIX}*"):
        manifest = _read_manifest(directory)
        if not manifest:
            shutil.rmtree(directory, ignore_errors=True)
        elif manifest["source"] == input_key:
            spill_file_names = {path.name for path in directory.glob(f"{SPILL_FILE_PREFIX}*")}
            for orphan_name in spill_file_names - set(manifest["files"]):
                (directory / orphan_name).unlink()
            return directory, manifest
    return _create_directory(work_directory), None


def _create_directory(work_directory: Path) -> Path:
    directory = work_directory / f"{_DIRECTORY_PREFIX}{uuid.uuid4().hex}"
    directory.mkdir()
    return directory


def remove_conversions(work_directory: Path, even_if_saved: bool) -> None:
    """Remove the conversion directories in `work_directory`. A manifest prevents removal unless `even_if_saved`."""
    for directory in work_directory.glob(f"{_DIRECTORY_PREFIX}*"):
        if even_if_saved or not (directory / _MANIFEST_NAME).exists():
            shutil.rmtree(directory, ignore_errors=True)
