"""Write results atomically: files are staged in a hidden directory, and published only when all are complete."""

import contextlib
import json
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from mpifact.errors import InputError, require
from mpifact.io.conversion import COUPLED_STORE_FILENAME, STORE_FILENAME
from mpifact.migrations.runs import remove_obsolete_files
from mpifact.parallel.communicator import Communicator
from mpifact.runtime import lease
from mpifact.runtime.inputs import InputPaths
from mpifact.runtime.settings import OutputOptions
from mpifact.storage import progress
from mpifact.storage.shared_writer import flush_file, replace_atomically

MODEL_FILENAME = "model.h5"
SUMMARY_FILENAME = "summary.json"
REPORT_FILENAME = "report.html"
ESTIMATES_FILENAME = "estimate.out"
_STORE_FILENAMES = {STORE_FILENAME, COUPLED_STORE_FILENAME}
# The top-level names that a result may have. No other file is ever replaced or removed, except a generated report.
_MANAGED_NAMES = {
    MODEL_FILENAME, SUMMARY_FILENAME, ESTIMATES_FILENAME, *_STORE_FILENAMES, "performance.out", "ranks.out",
    "factor_matrices", "biased_terms", "mu", "coupled_factor_matrices", "coupled_biased_terms", "coupled_mu", "tucker",
}  # fmt: skip
_STAGING_PREFIX = "draft"


class OutputDirectory:
    """The directory of a result. summary.json is its manifest and is published last, so it marks a complete result."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.work_directory = path / ".mpifact"
        self.checkpoint_path = self.work_directory / "checkpoint.h5"
        self._summary_path = path / SUMMARY_FILENAME
        # The directory of a complete result that is being published.
        self._committed_directory = self.work_directory / "ready"
        self._old_summary_path = self.work_directory / "replaced.json"  # The manifest of the result being replaced.

    @contextlib.contextmanager
    def acquire_lease(self, options: OutputOptions, inputs: InputPaths, comm: Communicator) -> Iterator[None]:
        """Exclude other jobs for the duration of the block, and create an empty, uniquely named `staging_directory`."""
        with contextlib.ExitStack() as cleanup:
            self.staging_directory = comm.run_on_root(lambda: self._prepare_for_writing(options, inputs, cleanup))
            yield
            comm.run_on_root(cleanup.close)  # Collective, so that no process continues before the cleanup is done.

    def _prepare_for_writing(self, options: OutputOptions, inputs: InputPaths, cleanup: contextlib.ExitStack) -> Path:
        """Acquire the lease, recover from any killed job, and return a new staging directory."""
        for name in {*_MANAGED_NAMES, *_read_manifest(self._summary_path)} - _STORE_FILENAMES:
            inputs.check_output_path(self.path / name)
        if not self.path.exists():
            cleanup.callback(_remove_if_empty, self.path)
        cleanup.enter_context(_hold_work_directory(self.work_directory, self.path, create_parents=True))
        self._publish_committed_files()
        self._check_existing_files(options, inputs)
        progress.remove_conversions(self.work_directory, even_if_saved=options.force and not options.resume)
        for stale_directory in self.work_directory.glob(f"{_STAGING_PREFIX}*"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        remove_obsolete_files(self.work_directory)
        staging_directory = self.work_directory / f"{_STAGING_PREFIX}-{uuid.uuid4().hex}"
        staging_directory.mkdir()
        cleanup.callback(shutil.rmtree, staging_directory, ignore_errors=True)
        return staging_directory

    def _check_existing_files(self, options: OutputOptions, inputs: InputPaths) -> None:
        """Raise InputError if writing would replace an unmanaged file or, without --force or --resume, a saved run."""
        manifest = _read_manifest(self._summary_path)
        if not (options.force or options.resume):
            require(not manifest, f"{self.path} already contains a result; pass --force to replace it")
            require(
                not self.checkpoint_path.exists(),
                f"{self.path} contains an unfinished run; pass --resume to continue it, or --force to restart it",
            )
        for name in _MANAGED_NAMES - {Path(name).parts[0] for name in manifest}:
            path = self.path / name
            is_input = name in _STORE_FILENAMES and path in inputs
            require(
                is_input or not os.path.lexists(path),
                f"{path} exists and is not part of an mpifact result; move it, or choose another --output",
            )

    @property
    def is_finished(self) -> bool:
        return bool(self.files)

    @property
    def files(self) -> list[Path]:
        """The files of the published result, if a result exists."""
        return [self.path / name for name in _read_manifest(self._summary_path)]

    def owns_store(self, store_path: Path) -> bool:
        """Return whether this run converted the store at `store_path`, which then becomes part of its result."""
        return store_path.parent.parent == self.work_directory

    def publish_result(self, summary: dict[str, object], inputs: InputPaths, durable: bool = True) -> None:
        """Replace any old result with the staged files and `summary`. Old files that are among `inputs` are retained.

        If `durable` is true, the files are flushed to disk first.
        """
        report_path = self.path / REPORT_FILENAME
        if self.is_finished and report_path.is_file() and b": mpifact report</title>" in report_path.read_bytes():
            report_path.unlink()
        retained_names = [name for name in _read_manifest(self._summary_path) if self.path / name in inputs]
        self._commit_staged_files(summary, retained_names, durable)

    def amend_result(self) -> None:
        """Add the staged files to the published result."""
        summary = json.loads(self._summary_path.read_text())
        self._commit_staged_files(summary, _read_manifest(self._summary_path), durable=True)

    def _commit_staged_files(self, summary: dict[str, object], retained_names: Iterable[str], durable: bool) -> None:
        """Write `summary` with a manifest of the staged files and `retained_names`, and then publish the files."""
        files = sorted(path for path in self.staging_directory.rglob("*") if not path.is_dir() or path.is_symlink())
        names = [str(path.relative_to(self.staging_directory)) for path in files]
        names += [name for name in retained_names if name not in (*names, SUMMARY_FILENAME)]
        summary_path = self.staging_directory / SUMMARY_FILENAME
        summary_path.write_text(json.dumps(summary | {"files": [*names, SUMMARY_FILENAME]}, indent=2) + "\n")
        if durable:
            for path in [*files, summary_path]:
                flush_file(path)
        self.staging_directory.rename(self._committed_directory)
        self._publish_committed_files()

    def _publish_committed_files(self) -> None:
        """Move any committed result into `path`. This is idempotent: the next job completes an interrupted move."""
        names = _read_manifest(self._committed_directory / SUMMARY_FILENAME)
        if names:
            self.checkpoint_path.unlink(missing_ok=True)
            if self._summary_path.exists():
                self._summary_path.replace(self._old_summary_path)
            for name in set(_read_manifest(self._old_summary_path)) - set(names):
                (self.path / name).unlink(missing_ok=True)
                _remove_if_empty((self.path / name).parent)
            for name in names:
                if os.path.lexists(self._committed_directory / name):
                    (self.path / name).parent.mkdir(exist_ok=True)
                    (self._committed_directory / name).replace(self.path / name)
        self._old_summary_path.unlink(missing_ok=True)
        shutil.rmtree(self._committed_directory, ignore_errors=True)


@contextlib.contextmanager
def _hold_work_directory(work_directory: Path, output_path: Path, create_parents: bool) -> Iterator[None]:
    """Create and lease `work_directory`, on one process. A saved conversion in it is retained if the block fails."""
    with contextlib.ExitStack() as cleanup:
        try:
            work_directory.mkdir(parents=create_parents, exist_ok=True)
            cleanup.callback(_remove_if_empty, work_directory)
            cleanup.enter_context(lease.acquire_lease(work_directory))
        except lease.LeaseHeldError:
            raise InputError(
                f"another job is writing to {output_path}; wait for it, or choose another --output"
            ) from None
        except OSError as error:
            raise InputError(f"cannot write to the directory {work_directory.parent}: {error.strerror}") from None
        cleanup.callback(progress.remove_conversions, work_directory, even_if_saved=False)
        yield
        progress.remove_conversions(work_directory, even_if_saved=True)


@contextlib.contextmanager
def lease_work_directory(output_path: Path, comm: Communicator) -> Iterator[Path]:
    """Yield a leased, hidden sibling directory of `output_path`, a file that may take several runs to write."""
    work_directory = output_path.with_name(f".mpifact-{output_path.name}")
    with contextlib.ExitStack() as cleanup:
        holder = _hold_work_directory(work_directory, output_path, create_parents=False)
        comm.run_on_root(lambda: cleanup.enter_context(holder))
        yield work_directory
        comm.run_on_root(cleanup.close)


@contextlib.contextmanager
def create_temporary_directory(
    comm: Communicator, parent: Path | None = None, keep_on_success: bool = False
) -> Iterator[Path]:
    """Yield a temporary directory in `parent`, which every process can access.

    The default `parent` is the system's temporary directory or, if the job spans machines, the working directory.
    With `keep_on_success`, the directory is removed only if the block fails.
    """
    if parent is None and any(comm.machines):
        parent = Path.cwd()

    def create_directory() -> Path:
        try:
            return Path(tempfile.mkdtemp(prefix=".mpifact-", dir=parent))
        except OSError as error:
            raise InputError(f"cannot write to the directory {parent}: {error.strerror}") from None

    directory = comm.run_on_root(create_directory)
    should_remove = True
    try:
        yield directory
        should_remove = not keep_on_success
    finally:
        if comm.is_root and should_remove:
            shutil.rmtree(directory, ignore_errors=True)


def register_cleanup(owner: object, directory: Path) -> None:
    """Remove `directory` when `owner` has been garbage-collected on every process that calls this function.

    A copy of `owner` in a forked process is ignored.
    """
    creator_pid = os.getpid()
    reference_path = directory / f"owner-{uuid.uuid4().hex}"

    def release_reference() -> None:
        if os.getpid() == creator_pid:
            reference_path.unlink(missing_ok=True)
            if not any(directory.glob("owner-*")):
                shutil.rmtree(directory, ignore_errors=True)

    reference_path.touch()
    weakref.finalize(owner, release_reference)


@contextlib.contextmanager
def stage_output_file(path: Path, force: bool, inputs: InputPaths, comm: Communicator) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, that file atomically replaces `path`."""
    comm.run_on_root(lambda: check_output_file(path, force, inputs))
    with create_temporary_directory(comm, parent=path.parent) as directory:
        yield directory / path.name
        comm.run_on_root(lambda: replace_atomically(directory / path.name, path))


def check_output_file(path: Path, force: bool, inputs: InputPaths) -> None:
    """Raise InputError if `path` is a directory or one of `inputs`, or if it exists and `force` is false."""
    require(not path.is_dir(), f"{path} is a directory; the output must be a file")
    inputs.check_output_path(path)
    require(force or not path.exists(), f"{path} exists; pass --force to replace it")


def _read_manifest(summary_path: Path) -> list[str]:
    """Return the relative paths of the managed files in `summary_path`, or [] if it is not an mpifact summary."""
    try:
        names = json.loads(summary_path.read_text())["files"]
        return [name for name in names if Path(name).parts[0] in _MANAGED_NAMES and ".." not in Path(name).parts]
    except FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError:
        return []


def _remove_if_empty(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()
