"""Reading and writing the files of a result directory."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mpifact.common import Array
from mpifact.io.conversion import STORE_FILENAME
from mpifact.io.source import Batch
from mpifact.models.csv_output import format_csv_lines, write_in_order, write_table
from mpifact.models.fitted_model import FittedModel
from mpifact.parallel.communicator import Communicator
from mpifact.runtime.inputs import InputPaths
from mpifact.runtime.output_directory import MODEL_FILENAME, OutputDirectory
from mpifact.runtime.settings import OutputOptions
from mpifact.runtime.solver import History
from mpifact.storage import hdf5
from mpifact.storage.hdf5_reader import SavedFile, VerifiedArrays
from mpifact.storage.ids import Ids

# Maps the name prefix of each per-id array to the subdirectory of its text files.
_TEXT_DIRECTORIES = {
    "factors": "factor_matrices",
    "biases": "biased_terms",
    "coupled_factors": "coupled_factor_matrices",
    "coupled_biases": "coupled_biased_terms",
    "tucker": "tucker",
}
_METRIC_FORMATS = {"elapsed_time": ".3f", "bits": ".1f"}


def read_model[M: FittedModel](model_class: type[M], file: SavedFile) -> M:
    """Return the model in `file`, with memory-mapped arrays that are verified on first use."""
    with file.report_corruption():
        arrays = VerifiedArrays({name: file.map_dataset(name) for name in file.array_names}, file)
        model = model_class(file.metadata, file.read_ids(), arrays, file.path.parent.absolute())
    model.path = file.path.absolute()
    return model


def read_new_model[M: FittedModel](
    model_class: type[M], path: Path, ids: list[Ids], directory: Path, in_memory: bool
) -> M:
    """Return the model that this job just wrote to `path`, unverified. `directory` is its final result directory."""
    file = SavedFile(path, "model")
    arrays = {name: file.read(name) if in_memory else file.map_dataset(name) for name in file.array_names}
    return model_class(file.metadata, ids, VerifiedArrays(arrays), directory.absolute())


def write_text_files(model: FittedModel, directory: Path, with_factors: bool, comm: Communicator) -> None:
    """Write the means, core and metrics of `model` to `directory`, and also its factors if `with_factors`."""
    if with_factors:
        _write_factors(model, directory, comm)

    def write_small_files() -> None:
        _write_means_and_core(model, directory)
        _write_metrics(model.history, directory / "performance.out")
        _write_metrics(model.metadata["ranks"], directory / "ranks.out")

    comm.run_on_root(write_small_files)


def _write_factors(model: FittedModel, directory: Path, comm: Communicator) -> None:
    for prefix, subdirectory in _TEXT_DIRECTORIES.items():
        mode_ids = model.ids[len(model.shape) :] if prefix.startswith("coupled") else model.ids
        for mode, array in enumerate(model.get_mode_arrays(prefix)):
            write_table(directory / subdirectory / str(mode + 1), mode_ids[mode], array, comm)


def _write_means_and_core(model: FittedModel, directory: Path) -> None:
    for array_name, filename in (("mean", "mu"), ("coupled_mean", "coupled_mu")):
        if array_name in model.arrays:
            (directory / filename).write_text(f"{model.arrays[array_name][0]}\n")
    if "tucker/core" in model.arrays:
        (directory / "tucker").mkdir(exist_ok=True)
        np.savetxt(directory / "tucker/core", np.argwhere(model.arrays["tucker/core"]) + 1, "%d", ",")


def _write_metrics(history: History, path: Path) -> None:
    """Write `history` to `path` as CSV with a header, unless it is empty."""
    if not history:
        return
    header = list(history[0])
    rows = [[_format_metric(name, value) for name, value in step.items()] for step in history]
    path.write_text("".join(",".join(row) + "\n" for row in [header, *rows]))


def _format_metric(name: str, value: float | None) -> str:
    return "" if value is None else format(value, _METRIC_FORMATS.get(name, ""))


def write_estimates(rounds: Iterable[tuple[Batch, Array] | None], path: Path, comm: Communicator) -> None:
    """Write the results of `FittedModel.iterate_estimates` to `path` as CSV, in query order."""
    write_in_order(path, (result and format_csv_lines(result[0].ids, result[1]) for result in rounds), comm)


def save_model(model: FittedModel, path: Path, force: bool, with_factors: bool) -> None:
    """Write `model` to the result directory `path`, with a copy of its store if the fit created one."""
    comm = Communicator.create_serial()
    output_directory = OutputDirectory(path)
    store_path = model.directory / model.summary["store"]
    is_store_external = model.summary["store"] != STORE_FILENAME
    inputs = InputPaths([store_path] if is_store_external else [])
    with output_directory.acquire_lease(OutputOptions(force=force), inputs, comm):
        staging_directory = output_directory.staging_directory
        arrays = hdf5.DistributedArray.wrap_replicated_arrays(model.arrays, comm)
        hdf5.write_arrays(staging_directory / MODEL_FILENAME, "model", model.metadata, model.ids, arrays, comm)
        write_text_files(model, staging_directory, with_factors, comm)
        if not is_store_external and store_path.exists():
            shutil.copyfile(store_path, staging_directory / STORE_FILENAME)
        output_directory.publish_result(model.summary, inputs)
