"""Save and restore checkpoints. A checkpoint is one atomically replaced file with a solver's state and arrays."""

import dataclasses
import json
import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpifact.common import log
from mpifact.errors import JobError, JobInterruptedError, require
from mpifact.migrations.checkpoints import migrate_checkpoint
from mpifact.migrations.runs import ID_CHECKSUM_KEY, read_identity
from mpifact.parallel import signals
from mpifact.parallel.communicator import Communicator
from mpifact.runtime.output_directory import OutputDirectory
from mpifact.runtime.serialization import deserialize, serialize
from mpifact.runtime.settings import DEFAULT_CHECKPOINT_INTERVAL
from mpifact.runtime.solver import Solver
from mpifact.settings import Settings, to_option_name
from mpifact.storage import hdf5
from mpifact.storage.hdf5_reader import SavedFile
from mpifact.storage.ids import Ids
from mpifact.storage.shared_writer import replace_atomically

# The minimum ratio of the default checkpoint interval to the save duration. It limits the save overhead to 1%.
_MIN_INTERVAL_PER_SAVE_TIME = 100


@dataclasses.dataclass(frozen=True)
class RunIdentity:
    """The input checksums and the settings of a run, which must be unchanged for the run to be resumed."""

    data: dict[str, Any]
    settings: Settings

    def to_dict(self) -> dict[str, Any]:
        """Return `data` and `settings` as they are after a round trip through JSON."""
        return json.loads(json.dumps(self.data | self.settings.to_dict()))

    def check_saved_file(self, file: SavedFile, description: str) -> None:
        """Raise InputError if `file`, which `description` names, has a different identity.

        A setting that `file` lacks had its default value. An id checksum that it lacks is not compared.
        """
        defaults = RunIdentity({ID_CHECKSUM_KEY: self.data[ID_CHECKSUM_KEY]}, type(self.settings)())
        saved_identity = defaults.to_dict() | read_identity(file)
        for name, value in self.to_dict().items():
            saved_value = saved_identity.get(name)
            difference = f"other {name}" if name in self.data else f"{to_option_name(name)}={saved_value}, not {value}"
            require(
                saved_value == value,
                f"{description} was created with {difference}; choose another --output, or pass --force without "
                "--resume",
            )


class Checkpointer:
    """Saves `solver` to `output_directory` every `interval` seconds (None for the default), and on a stop signal."""

    def __init__(
        self,
        output_directory: OutputDirectory,
        identity: RunIdentity,
        mode_ids: Sequence[Ids],
        interval: float | None,
        solver: Solver,
        comm: Communicator,
    ) -> None:
        self._path = output_directory.checkpoint_path
        self._staging_directory = output_directory.staging_directory
        self._identity = identity
        self._mode_ids = mode_ids
        self._interval = interval
        self._solver = solver
        self._comm = comm
        self._save_count = 0
        self._schedule_save(previous_duration=0.0)

    def restore_solver(self) -> None:
        """Restore the solver from the checkpoint. Raises InputError if the file is corrupt or belongs to another
        run."""
        with self._comm.propagate_errors():
            file = SavedFile(self._path, "checkpoint")
            file.verify_partition(self._comm.index, self._comm.size)
            self._identity.check_saved_file(file, f"the checkpoint {self._path}")
            arrays = {name: file.map_dataset(name) for name in file.array_names}
            with file.report_corruption():
                value_scales = getattr(self._solver.state, "value_scales", None)
                serialized_state, arrays = migrate_checkpoint(file.version, file.metadata, arrays, value_scales)
            state = deserialize(serialized_state)
        metadata_checksums = self._comm.allgather(zlib.crc32(json.dumps(file.metadata).encode()))
        if len(set(metadata_checksums)) > 1:
            raise JobError(f"the checksum of {self._path} differs between processes; retry in 60 seconds")
        self._solver.restore_state(state, arrays)
        log.info(f"resuming from {self._path}")

    def save_if_due(self) -> None:
        """Save a checkpoint if the interval has elapsed. If any process got a stop signal, save and then raise."""
        local_flags = np.array([len(signals.arrival_times), time.monotonic() >= self._next_save_time], float)
        is_stopping, is_due = self._comm.allreduce_sum(local_flags)
        if is_stopping or is_due:
            self._save_checkpoint()
        if is_stopping:
            raise JobInterruptedError("stopped by a signal, with a checkpoint saved; continue with --resume")

    def _save_checkpoint(self) -> None:
        start_time = time.monotonic()
        staging_path = self._staging_directory / f"checkpoint-{self._save_count}.h5"
        self._save_count += 1
        arrays = self._solver.get_arrays()
        metadata = {"identity": self._identity.to_dict(), "state": serialize(self._solver.state)}
        hdf5.write_arrays(staging_path, "checkpoint", metadata, self._mode_ids, arrays, self._comm)
        self._comm.run_on_root(lambda: replace_atomically(staging_path, self._path))
        signals.has_saved_progress = True
        self._schedule_save(previous_duration=time.monotonic() - start_time)

    def _schedule_save(self, previous_duration: float) -> None:
        """Set the time of the next save. `previous_duration` is the duration of the last save in seconds."""
        interval = self._interval
        if interval is None:
            interval = max(DEFAULT_CHECKPOINT_INTERVAL, _MIN_INTERVAL_PER_SAVE_TIME * previous_duration)
        self._next_save_time = time.monotonic() + interval
