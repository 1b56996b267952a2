"""The public functions that write a tensor store: `convert` and `generate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

from mpifact.api.keywords import PathLike, ReadKeywords, expand_keywords
from mpifact.api.parameters import insert_parameter_docs
from mpifact.common import expand_path, log
from mpifact.errors import require
from mpifact.io import conversion
from mpifact.io.conversion import ConversionTarget
from mpifact.io.formats.files import is_store
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.tensor_input import Data, get_input_paths
from mpifact.parallel import signals
from mpifact.parallel.communicator import Communicator
from mpifact.parallel.job import with_abort_guard
from mpifact.runtime.inputs import InputPaths
from mpifact.runtime.output_directory import check_output_file, lease_work_directory, stage_output_file
from mpifact.storage import synthetic
from mpifact.storage.progress import ConversionProgress
from mpifact.storage.shared_writer import replace_atomically
from mpifact.storage.store import Store
from mpifact.storage.synthetic import SyntheticSettings


@with_abort_guard(Communicator.from_mpi)
@expand_keywords(ReadOptions)
@insert_parameter_docs
def convert(
    data: Data,
    output: PathLike,
    *,
    boolean: bool = False,
    implicit: bool = False,
    force: bool = False,
    resume: bool = False,
    comm: Any = None,
    **keywords: Unpack[ReadKeywords],
) -> Store:
    """Convert data to a store, the HDF5 file that fits read without parsing.

    Parameters
    ----------
    {data}
    output : path
        The store to write, with the extension .h5.
    boolean : bool
        Read binary data, as `dbtf` does: a listed cell is a one, unless its value is 0.
    implicit : bool
        Read implicit feedback, as `sals` does: each row is an event, and the events in each cell are counted.
    force : bool
        Overwrite `output` if it exists.
    resume : bool
        Skip the conversion if a previous call with `resume=True` created the store from the same files. An interrupted
        conversion of files resumes regardless of this keyword.
    {reading}
    {comm}

    Returns
    -------
    Store
        Its attributes include `path`, `shape`, `names` and `entries`. Pass its path to a fit as `data`.

    Examples
    --------
    >>> mpifact.convert([("ann", "tea"), ("bob", "tea")], "likes.h5").shape
    (2, 1)
    """
    read_options = ReadOptions.from_keywords(dict(keywords))
    communicator = Communicator.from_mpi(comm)
    kind: Literal["ones", "either"] = "ones" if boolean or implicit else "either"
    input_spec = InputSpec(kind, keep_counts=implicit, keep_unknown=False if implicit else None)
    path = _resolve_store_path(output)
    source_hash = conversion.hash_conversion_inputs([data], read_options, communicator, input_spec) if resume else None
    if source_hash and communicator.run_on_root(lambda: _has_source_hash(path, source_hash)):
        log.info(f"{path} already holds this store")
        return Store(path)
    inputs = InputPaths(get_input_paths(data, communicator) or ())
    metadata = {"source": source_hash} if source_hash else {}
    communicator.run_on_root(lambda: check_output_file(path, force, inputs))
    with lease_work_directory(path, communicator) as work_directory, signals.catch_stop_signals():
        target = ConversionTarget(work_directory, is_resumable=True)
        store = conversion.convert_tensor(data, target, read_options, input_spec, communicator, **metadata)
        communicator.run_on_root(lambda: replace_atomically(store.path, path))
    return Store(path)


@with_abort_guard(Communicator.from_mpi)
@insert_parameter_docs
def generate(
    kind: Literal["random", "blocks", "tucker", "values"],
    output: PathLike,
    *,
    shape: Sequence[int] = SyntheticSettings.shape,
    density: float = SyntheticSettings.density,
    rank: int = SyntheticSettings.rank,
    factor_density: float | Sequence[float] = SyntheticSettings.factor_density,
    added: float = SyntheticSettings.added,
    deleted: float = SyntheticSettings.deleted,
    core: Sequence[int] | None = SyntheticSettings.core,
    core_density: float = SyntheticSettings.core_density,
    noise: float = SyntheticSettings.noise,
    seed: int = SyntheticSettings.seed,
    force: bool = False,
    memory: int | None = ReadOptions.memory,
    comm: Any = None,
) -> Store:
    """Generate a synthetic tensor with a known ground truth, and write it as a store.

    Parameters
    ----------
    kind : "random", "blocks", "tucker" or "values"
        Uniformly random ones; a planted Boolean CP model; a planted Boolean Tucker model; or a partially observed
        real-valued CP model.
    output : path
        The store to write, with the extension .h5.
    shape : sequence of int
        The length of each mode.
    density : float
        For "random" and "values", the fraction of the cells that are entries.
    rank : int
        For "blocks" and "values", the planted rank.
    factor_density : float or sequence of float
        The fraction of ones in a Boolean factor matrix: one value for all modes, or one for each.
    added : float
        Additive noise: the number of ones to add, as a fraction of the planted ones.
    deleted : float
        Destructive noise: the fraction of the planted ones to delete.
    core : sequence of int, optional
        For "tucker", the shape of the core tensor. The default is 4 in each mode.
    core_density : float
        The fraction of ones in the core tensor.
    noise : float
        For "values", the standard deviation of the noise, relative to 1 for the signal.
    seed : int
        The random seed.
    force : bool
        Overwrite `output` if it exists.
    memory : int, optional
        The memory limit, in megabytes per process. Data beyond it spills to disk.
    {comm}

    Returns
    -------
    Store
        See `convert`.

    Examples
    --------
    >>> mpifact.generate("blocks", "planted.h5", shape=(40, 30, 20), rank=3).shape
    (40, 30, 20)
    """
    settings = SyntheticSettings.from_keywords(dict(locals()))
    communicator = Communicator.from_mpi(comm)
    read_options = ReadOptions(memory=memory)
    path = _resolve_store_path(output)
    with stage_output_file(path, force, InputPaths(), communicator) as staging_path:
        progress = ConversionProgress(staging_path.parent, communicator)
        workspace = conversion.create_workspace(progress, read_options, communicator)
        synthetic.generate_store(settings, staging_path, workspace, communicator)
    return Store(path)


def _has_source_hash(path: Path, source_hash: str) -> bool:
    """Return whether `path` is a store that was converted from inputs with `source_hash`."""
    return is_store(path) and Store(path).metadata.get("source") == source_hash


def _resolve_store_path(output: PathLike) -> Path:
    path = expand_path(output)
    require(path.suffix.lower() in (".h5", ".hdf5"), f"--output must end in .h5 for a store, got {path}")
    return path
