"""The base class of the fitted models of both families."""

import contextlib
import dataclasses
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from mpifact.common import Array, format_bytes
from mpifact.errors import InputError, require
from mpifact.io import conversion
from mpifact.io.conversion import STORE_FILENAME
from mpifact.io.evaluation_data import warn_unseen_ids
from mpifact.io.formats.files import is_store
from mpifact.io.options import InputSpec, Origin, ReadOptions, ReferenceSchema
from mpifact.io.source import Batch
from mpifact.io.tensor_input import Data, TensorInput, get_input_paths
from mpifact.migrations.readers import create_version_1_origin
from mpifact.models.tensor_view import TensorView
from mpifact.parallel.communicator import Communicator
from mpifact.parallel.memory import get_memory_per_process
from mpifact.runtime.inputs import InputPaths
from mpifact.runtime.output_directory import (
    MODEL_FILENAME,
    OutputDirectory,
    create_temporary_directory,
    register_cleanup,
)
from mpifact.runtime.solver import History
from mpifact.storage import arrow, ids
from mpifact.storage.hdf5_reader import VerifiedArrays, check_integrity
from mpifact.storage.ids import Ids
from mpifact.storage.progress import ConversionProgress
from mpifact.storage.store import Store
from mpifact.storage.unknown_cells import write_masked_store

CELLS_PER_BATCH = 2**19
# Maps the rows of a batch of cells in each mode to one number, or one row of numbers, for each cell.
Estimator = Callable[[Sequence[Array]], Array]


class FittedModel(ABC):
    """The implementation of a fitted model. `api/models.py` wraps it, and documents the public attributes."""

    family: str  # The type tag in a saved model's metadata.
    min_score = -np.inf  # The exclusive lower bound on the score of a listed item.
    demotes_rare_items = False  # Whether items with few entries rank last, since their high scores may be noise.
    empty_list_hint = ""  # The suffix of the warning about a context with no candidate items.
    is_temporary = False  # Whether `directory` is deleted when the model is garbage-collected.

    def __init__(self, metadata: dict[str, Any], mode_ids: list[Ids], arrays: VerifiedArrays, directory: Path) -> None:
        self.metadata = metadata
        self.ids = mode_ids
        self.arrays = arrays
        self.directory = directory
        self.path = directory / MODEL_FILENAME
        self.cache: dict[Any, Any] = {}  # Memoized objects derived from the model. The cache is not pickled.
        self.custom_labels: dict[int, pa.Array] = {}  # The display label of each row, for the modes that have labels.
        self.source_paths: list[Path] = []  # Label and fold-in files, which no output may overwrite.
        self.names: list[str] = metadata["names"]
        self.summary: dict[str, Any] = metadata["summary"]
        self.history: History = metadata["history"]
        self.preparation: History = metadata["preparation"]
        self.shape = tuple(map(len, mode_ids[: len(self.names)]))
        shapes = [arrays.unverified[name].shape for name in self._list_mode_array_names("factors")]
        self.rank: int = shapes[0][1]
        check_integrity(shapes == [(length, self.rank) for length in self.shape], "its factors do not match its ids")
        self.mean = float(arrays["mean"][0]) if "mean" in arrays.unverified else 0.0
        # The two endpoint modes of an undirected graph, or an empty list.
        self.undirected_modes: list[int] = self.summary.get("undirected", [])
        self._validate_arrays()

    def _validate_arrays(self) -> None:  # noqa: B027
        """Check the shapes and dtypes of the arrays that are specific to the family."""

    def __getstate__(self) -> tuple[dict[str, Any], bytes | None]:
        """Return the attributes and the bytes of any temporary store, which is deleted with the original model."""
        has_temporary_store = self.is_temporary and self.summary["store"] == STORE_FILENAME
        store_bytes = (self.directory / STORE_FILENAME).read_bytes() if has_temporary_store else None
        return vars(self) | {"cache": {}}, store_bytes

    def __copy__(self) -> Self:
        shallow_copy = object.__new__(type(self))
        vars(shallow_copy).update(vars(self))
        return shallow_copy

    def __setstate__(self, state: tuple[dict[str, Any], bytes | None]) -> None:
        attributes, store_bytes = state
        vars(self).update(attributes)
        if store_bytes is not None:
            self.directory = Path(tempfile.mkdtemp(prefix=".mpifact-"))
            register_cleanup(self, self.directory)
            (self.directory / STORE_FILENAME).write_bytes(store_bytes)

    @cached_property
    def factors(self) -> list[Array]:
        return self.get_mode_arrays("factors")

    @cached_property
    def biases(self) -> list[Array]:
        return self.get_mode_arrays("biases")

    @cached_property
    def labels(self) -> list[Array]:
        return [ids.to_numpy(mode_ids) for mode_ids in self.ids[: len(self.names)]]

    def to_display_labels(self, mode: int, mode_ids: pa.Array) -> pa.Array:
        """Return `mode_ids` with each id replaced by its custom label in `mode`, if it has one."""
        if mode not in self.custom_labels:
            return mode_ids
        rows = ids.find_rows(self.ids[mode], mode_ids)
        labels = pa.concat_arrays([self.custom_labels[mode], mode_ids.cast(arrow.TEXT)])
        return labels.take(arrow.from_numpy(np.where(rows < 0, self.shape[mode] + np.arange(len(rows)), rows)))

    @property
    def display_labels(self) -> list[pa.Array]:
        """For each mode, its custom labels, or its ids if the mode has no custom labels."""
        return [self.custom_labels.get(mode, mode_ids) for mode, mode_ids in enumerate(self.ids)]

    @property
    @abstractmethod
    def input_spec(self) -> InputSpec:
        """The specification for reading data of the same kind as the training data."""

    @cached_property
    def column_names(self) -> list[str]:
        """A unique output column name for each mode: the mode name, or "mode N" for a numeric or duplicate name."""
        is_usable = [not name.isdecimal() and self.names.count(name) == 1 for name in self.names]
        return [name if is_usable[mode] else f"mode {mode + 1}" for mode, name in enumerate(self.names)]

    @abstractmethod
    def compute_score(self, data: Data, read_options: ReadOptions, comm: Communicator) -> Any:
        """Return the family's accuracy metrics on the tensor `data`."""

    def to_cp(self) -> list[Array]:
        return [self.get_cp_rows(mode, np.arange(length)) for mode, length in enumerate(self.shape)]

    def to_dense(self, estimate: Estimator | None = None) -> Array:
        """Return the result of `estimate` (by default `estimate_cells`) for every cell, in the model's shape."""
        size = math.prod(self.shape)
        estimate = estimate or self.estimate_cells
        require(
            8 * size < get_memory_per_process(Communicator.create_serial()) / 2,
            f"a dense array of all cells requires {format_bytes(8 * size)}; use predict",
        )
        batches = (np.arange(start, min(start + CELLS_PER_BATCH, size)) for start in range(0, size, CELLS_PER_BATCH))
        return np.concatenate([estimate(np.unravel_index(batch, self.shape)) for batch in batches]).reshape(self.shape)

    @abstractmethod
    def estimate_cells(self, rows: Sequence[Array]) -> Array:
        """Return the model's value at the cells with `rows` in each mode. The row -1 is an unseen id."""

    def create_std_estimator(self) -> Estimator:
        """Return a function that computes each cell's estimate and predictive standard deviation."""
        raise InputError("standard deviations require a completion model")

    @abstractmethod
    def get_cp_rows(self, mode: int, rows: Array) -> Array:
        """Return `rows` of the factor of `mode` in `to_cp`. The row -1 is an unseen id."""

    def open_input(self, data: Data, kind: Any, read_options: ReadOptions, comm: Communicator) -> TensorInput:
        """Return a reader of `data` that matches its columns to the training schema. `kind` is an `InputSpec.kind`."""
        input_spec = InputSpec(kind, self.reference_schema)
        return TensorInput(data, self.apply_training_options(read_options), input_spec, comm)

    def iterate_estimates(
        self, cells: TensorInput, comm: Communicator, estimate: Estimator | None = None
    ) -> Iterator[tuple[Batch, Array] | None]:
        """Yield, for each round, this process's batch of `cells` and its estimates, or None if it has no batch."""
        cell_count = 0
        unseen_count = 0
        for batch in cells.iterate_batches(CELLS_PER_BATCH):
            if not batch:
                yield None
                continue
            rows = [ids.find_column_rows(*pair) for pair in zip(self.ids, batch.ids, strict=False)]
            cell_count += len(batch)
            unseen_count += ids.count_unseen(rows)
            yield batch, (estimate or self.estimate_cells)(rows)
        warn_unseen_ids(unseen_count, cell_count, cells.name, comm)

    @contextlib.contextmanager
    def open_tensor(
        self,
        tensor: Data,
        comm: Communicator,
        read_options: ReadOptions | None = None,
        input_spec: InputSpec | None = None,
    ) -> Iterator[TensorView]:
        """Yield a view of `tensor`, converted to a temporary store if necessary, or of the training data if None."""
        if comm.run_on_root(lambda: tensor is None):
            yield self._open_verified_training_tensor(comm)
            return
        read_options = self._resolve_read_options(tensor, read_options or ReadOptions(), comm)
        with create_temporary_directory(comm) as directory:
            target = conversion.ConversionTarget(directory)
            store = conversion.open_or_convert(tensor, target, read_options, input_spec or self.input_spec, comm)
            require(
                store.order == len(self.shape), f"the tensor has {store.order} modes, and the model {len(self.shape)}"
            )
            if self.undirected_modes:
                workspace = conversion.create_workspace(ConversionProgress(directory, comm), read_options, comm)
                path = directory / STORE_FILENAME
                store = write_masked_store(store, None, self.undirected_modes, path, workspace, comm)
            yield TensorView(store, self.ids[: len(self.shape)], self._has_training_fingerprint(store))
            comm.allreduce_scalar(0)  # A barrier: every process finishes reading before the directory is deleted.

    def _open_verified_training_tensor(self, comm: Communicator) -> TensorView:
        with comm.propagate_errors():
            training = self.get_training_tensor()
        if "is_store_verified" not in self.cache:
            training.store.verify_version_1(comm)
            self.cache["is_store_verified"] = True
        return training

    def _resolve_read_options(self, tensor: Data, read_options: ReadOptions, comm: Communicator) -> ReadOptions:
        """Return the read options for converting `tensor` consistently with the training data."""
        paths = get_input_paths(tensor, comm)
        read_options = ReadOptions() if paths and is_store(paths[0]) else self.apply_training_options(read_options)
        same_ids = tuple(str(mode + 1) for mode in self.undirected_modes) or read_options.same_ids
        return dataclasses.replace(read_options, same_ids=same_ids)

    def _has_training_fingerprint(self, store: Store) -> bool:
        return store.fingerprint == self.metadata["identity"]["data"][0]

    def get_protected_files(self, data: Data = None) -> InputPaths:
        """Return the paths that no output may overwrite: the result, its store, `source_paths` and `data` files."""
        store_path = self.directory / self.summary["store"]
        result_paths = OutputDirectory(self.directory).files
        data_paths = get_input_paths(data, Communicator.create_serial()) or ()
        return InputPaths([self.path, store_path, *result_paths, *self.source_paths, *data_paths])

    def find_training_tensor(self) -> TensorView | None:
        """Return the training tensor, or None if its store is missing or has changed."""
        with contextlib.suppress(InputError):
            return self.get_training_tensor()
        return None

    def get_training_tensor(self) -> TensorView:
        """Return the training tensor, which is cached until its file changes. Raise InputError if it is unavailable."""
        path = self.directory / self.summary["store"]
        error_message = f"the training data is no longer at {path}; pass --tensor"
        require(path.exists(), error_message)
        status = path.stat()
        file_version = (status.st_ino, status.st_mtime_ns)
        cached_version, training = self.cache.get("training", (None, None))
        if cached_version != file_version:
            store = Store(path)
            has_matching_ids = "folded" in self.arrays.unverified or store.ids == self.ids[: store.order]
            require(self._has_training_fingerprint(store) and has_matching_ids, error_message)
            training = TensorView(store, self.ids[: len(self.shape)], is_training_data=True)
            self.cache["training"] = (file_version, training)
        return training

    def create_ranking_row_getter(self, item_mode: int) -> Callable[[int, Array], Array]:
        """Return a function like `get_cp_rows`, for a CP model whose value is monotonic in a cell's score."""
        return self.get_cp_rows

    def to_score(self, value: Array) -> Array:
        """Return the score for `value`, a value of the CP model of `create_ranking_row_getter`."""
        return value

    @cached_property
    def reference_schema(self) -> ReferenceSchema:
        saved_origin = self.metadata.get("origin")
        origin = Origin(**saved_origin) if saved_origin else create_version_1_origin(self.summary["reading"])
        origin = dataclasses.replace(origin, missing=(*(origin.missing or ()), *self.summary.get("missing_codes", ())))
        return ReferenceSchema(self.names, self.ids[: len(self.names)], origin)

    def apply_training_options(self, read_options: ReadOptions) -> ReadOptions:
        """Return `read_options` with the training options that define what a cell means, such as missing values.

        File format options, such as the separator and the encoding, are not inherited.
        """
        origin = self.reference_schema.origin
        training_options = self.summary["reading"]
        inherits_blank_is_zero = training_options.get("blank_is_zero", False) and origin.form == "wide"
        return dataclasses.replace(
            read_options,
            shape=None,
            date_format=read_options.date_format or training_options["date_format"],
            missing=tuple(dict.fromkeys([*(origin.missing or ()), *(read_options.missing or ())])),
            strip_flags=read_options.strip_flags or training_options.get("strip_flags", False),
            blank_is_zero=read_options.blank_is_zero or inherits_blank_is_zero,
        )

    def get_mode_arrays(self, prefix: str) -> list[Array]:
        """Return the arrays named `prefix`/1, `prefix`/2 and so on, in mode order."""
        return [self.arrays[name] for name in self._list_mode_array_names(prefix)]

    def _list_mode_array_names(self, prefix: str) -> list[str]:
        mode_count = sum(name.startswith(f"{prefix}/") and name.rpartition("/")[2].isdecimal() for name in self.arrays)
        return [f"{prefix}/{mode + 1}" for mode in range(mode_count)]
