"""Run one fit: open its output directory, resume or run its solver, and publish its result."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

import mpifact
from mpifact.api.queries import answer_query
from mpifact.common import enable_verbose_logging, expand_path, log
from mpifact.io.conversion import ConversionTarget
from mpifact.io.evaluation_data import EvaluationData
from mpifact.io.options import ReadOptions
from mpifact.io.reader_rules import ReaderRules
from mpifact.io.tensor_input import Data, TensorInput, get_input_paths
from mpifact.migrations.runs import ID_CHECKSUM_KEY, READER_VERSION_KEY, read_identity, select_reader_rules
from mpifact.models import serialization
from mpifact.models.fitted_model import FittedModel
from mpifact.parallel import signals
from mpifact.parallel.communicator import Communicator
from mpifact.runtime import driver
from mpifact.runtime.checkpoints import Checkpointer, RunIdentity
from mpifact.runtime.inputs import InputPaths
from mpifact.runtime.output_directory import (
    ESTIMATES_FILENAME,
    MODEL_FILENAME,
    OutputDirectory,
    create_temporary_directory,
    register_cleanup,
)
from mpifact.runtime.settings import FitSettings, OutputOptions
from mpifact.runtime.solver import Solver
from mpifact.storage import hdf5, ids
from mpifact.storage.hdf5_reader import SavedFile
from mpifact.storage.store import Store


class FitRun:
    """One invocation of a fit command. Call `fit_model` inside `open_output`.

    Without --output, the result is in a temporary directory, which is removed when the model is garbage-collected.
    """

    def __init__(self, command: str, settings: FitSettings, keywords: dict[str, Any]) -> None:
        self.command = command
        self.settings = settings
        self.comm = Communicator.from_mpi(keywords["comm"])
        self.read_options = ReadOptions.from_keywords(keywords)
        self.output_options = OutputOptions.from_keywords(keywords)
        self._is_persistent = bool(self.output_options.output)
        self._start_time = time.perf_counter()

    @contextlib.contextmanager
    def open_output(self, *inputs: Data) -> Iterator[ConversionTarget]:
        """Lease the output directory, and yield the target for the result's stores. `inputs` are never overwritten."""
        comm = self.comm
        options = self.output_options
        self._input_paths = InputPaths(path for data in inputs for path in get_input_paths(data, comm) or ())
        with contextlib.ExitStack() as stack:
            path = options.output or stack.enter_context(create_temporary_directory(comm, keep_on_success=True))
            self._directory = OutputDirectory(expand_path(path))
            stack.enter_context(self._directory.acquire_lease(options, self._input_paths, comm))
            if self._is_persistent:
                stack.enter_context(signals.catch_stop_signals())
            stack.enter_context(enable_verbose_logging(options.verbose and comm.is_root))
            stack.enter_context(threadpool_limits(1))
            self._rules, self.saved_rank = comm.run_on_root(self._inspect_saved_run)
            yield ConversionTarget(self._directory.work_directory, self._is_persistent, self._rules)

    @property
    def staging_directory(self) -> Path:
        return self._directory.staging_directory

    def owns_store(self, store: Store) -> bool:
        """Return whether this run converted `store` from another input."""
        return self._directory.owns_store(store.path)

    def _find_saved_run(self) -> str | None:
        """Return the kind of file that --resume continues from: "checkpoint", "model" or None."""
        if not self.output_options.resume:
            return None
        if self._directory.checkpoint_path.exists():
            return "checkpoint"
        if self._directory.is_finished and not self.output_options.force:
            return "model"
        return None

    def _inspect_saved_run(self) -> tuple[ReaderRules, object]:
        """Return the reader rules and the --rank of the run to resume, or the current rules and None for a new run."""
        kind = self._find_saved_run()
        if kind is None:
            return ReaderRules(), None
        path = self._directory.checkpoint_path if kind == "checkpoint" else self._directory.path / MODEL_FILENAME
        file = SavedFile(path, kind)
        return select_reader_rules(file), read_identity(file).get("rank")

    def fit_model[M: FittedModel](
        self,
        model_type: type[M],
        solver: Solver,
        stores: Sequence[Store],
        evaluation_data: EvaluationData,
        query: TensorInput | None = None,
        evaluate_model: Callable[[M], dict[str, Any]] = lambda _: {},
    ) -> M:
        """Run `solver` on `stores`, publish the result with the estimates for `query`, and return the model.

        `evaluate_model` returns additional summary metrics, which need the finished model.
        """
        comm = self.comm
        options = self.output_options
        with comm.propagate_errors():
            mode_ids = [labels for store in stores for labels in store.ids]
        identity = self._create_identity(stores, mode_ids, evaluation_data)
        saved_kind = comm.run_on_root(self._find_saved_run)
        if saved_kind == "model":
            return self._reuse_result(model_type, identity, query)
        checkpointer = Checkpointer(self._directory, identity, mode_ids, options.checkpoint_interval, solver, comm)
        if saved_kind == "checkpoint":
            checkpointer.restore_solver()
        comm.run_on_root(lambda: self._check_store_destinations(stores))

        fit_start_time = time.perf_counter()
        checkpoint_callback = checkpointer.save_if_due if self._is_persistent else comm.stop_if_signalled
        driver.run_solver(solver, self.settings, options.verbose, checkpoint_callback)
        model = self._stage_model(model_type, solver, stores[0], mode_ids, identity, fit_start_time)
        model.summary |= evaluate_model(model)
        self._publish_model(model, stores, query)
        return model

    def _create_identity(
        self, stores: Sequence[Store], mode_ids: list[ids.Ids], evaluation_data: EvaluationData
    ) -> RunIdentity:
        data = {
            "data": [store.fingerprint for store in stores],
            "test data": evaluation_data.test and evaluation_data.test.checksum,
            "validation data": evaluation_data.validation and evaluation_data.validation.checksum,
            ID_CHECKSUM_KEY: ids.compute_checksum(mode_ids),
            READER_VERSION_KEY: self._rules.version,
        }
        return RunIdentity(data, self.settings)

    def _reuse_result[M: FittedModel](self, model_type: type[M], identity: RunIdentity, query: TensorInput | None) -> M:
        """Return the published model if its run identity is `identity`. Adds the estimates for `query` to the
        result."""
        path = self._directory.path
        with self.comm.propagate_errors():
            file = SavedFile(path / MODEL_FILENAME, "model")
            model = serialization.read_model(model_type, file)
            identity.check_saved_file(file, f"the result in {path}")
        log.info(f"{path} already contains this result")
        if query:
            self._stage_estimates(model, query)
            self.comm.run_on_root(self._directory.amend_result)
            log.info(f"wrote {path / ESTIMATES_FILENAME}")
        return model

    def _check_store_destinations(self, stores: Sequence[Store]) -> None:
        """Raise InputError if publishing one of `stores` would replace an input, such as the old result's store."""
        for store in filter(self.owns_store, stores):
            self._input_paths.check_output_path(self._directory.path / store.path.name)

    def _stage_model[M: FittedModel](
        self,
        model_type: type[M],
        solver: Solver,
        main_store: Store,
        mode_ids: list[ids.Ids],
        identity: RunIdentity,
        fit_start_time: float,
    ) -> M:
        """Write the solution of `solver` to the staging directory, and return the model that is read back from it."""
        solution = solver.build_solution()
        summary = {
            "command": self.command,
            "version": mpifact.__version__,
            "processes": self.comm.size,
            "shape": list(main_store.shape),
            "entries": main_store.entries,
            "iterations": len(solver.state.history),
            "converged": driver.has_converged(solver, self.settings),
            **solution.summary,
            "store": main_store.path.name if self.owns_store(main_store) else str(main_store.path.resolve()),
            "settings": self.settings.to_dict(),
            "reading": self.read_options.to_dict(),
            "read_as": main_store.metadata.get("origin", {}).get("how"),
            "seconds": {"reading": fit_start_time - self._start_time, "fitting": time.perf_counter() - fit_start_time},
        }
        metadata = {
            "family": model_type.family,
            "identity": identity.to_dict(),
            "names": main_store.names,
            "origin": main_store.metadata.get("origin"),
            "summary": summary,
            "preparation": solver.state.preparation,
            "history": solver.state.history,
            "ranks": solver.state.ranks,
            "choices": solution.hyperparameters,
        }
        model_path = self.staging_directory / MODEL_FILENAME
        hdf5.write_arrays(model_path, "model", metadata, mode_ids, solution.arrays, self.comm)
        with self.comm.propagate_errors():
            return serialization.read_new_model(
                model_type, model_path, mode_ids, self._directory.path, in_memory=not self._is_persistent
            )

    def _stage_estimates(self, model: FittedModel, query: TensorInput) -> None:
        estimates_path = self.staging_directory / ESTIMATES_FILENAME
        serialization.write_estimates(answer_query(model, query), estimates_path, self.comm)

    def _publish_model(self, model: FittedModel, stores: Sequence[Store], query: TensorInput | None) -> None:
        """Publish the staged `model` with its text files, the estimates for `query`, and the `stores` of this run."""
        if self._is_persistent:
            serialization.write_text_files(model, self.staging_directory, self.output_options.text, self.comm)
            if query:
                self._stage_estimates(model, query)
        else:
            model.is_temporary = True
            with self.comm.propagate_errors():
                register_cleanup(model, self._directory.path)
        model.summary["seconds"]["total"] = time.perf_counter() - self._start_time

        def publish_files() -> None:
            for store in filter(self.owns_store, stores):
                store.path.rename(self.staging_directory / store.path.name)
            self._directory.publish_result(model.summary, self._input_paths, durable=self._is_persistent)

        self.comm.run_on_root(publish_files)
        if self._is_persistent:
            log.info(f"wrote {self._directory.path}")
