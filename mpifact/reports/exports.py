"""Export of a model as .npz, .npy, .ktensor or .csv."""

import contextlib
import csv
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpifact.common import Array
from mpifact.errors import require
from mpifact.models.csv_output import escape_labels
from mpifact.models.fitted_model import FittedModel
from mpifact.parallel.communicator import Communicator
from mpifact.reports.explanation import Report
from mpifact.runtime.output_directory import stage_output_file
from mpifact.storage import arrow, ids

Writer = Callable[[FittedModel, Path], None]


def export_model(report: Report[Any], path: Path, force: bool) -> list[Path]:
    """Write the model of `report` in the format for the suffix of `path`, and return the paths of all files written."""
    model = report.model
    writers = _select_writers(report, path)
    comm = Communicator.create_serial()
    with contextlib.ExitStack() as stack:
        staging_paths = [
            stack.enter_context(stage_output_file(output_path, force, model.get_protected_files(), comm))
            for output_path in writers
        ]
        for writer, staging_path in zip(writers.values(), staging_paths, strict=True):
            writer(model, staging_path)
    return list(writers)


def _select_writers(report: Report[Any], path: Path) -> dict[Path, Writer]:
    """Return the writer for `path`, and the writers for any companion files of its format."""
    model = report.model
    extra_arrays = report.get_extra_arrays()
    formats: dict[str, Writer] = {
        ".ktensor": _write_ktensor,
        ".txt": _write_ktensor,
        ".csv": _write_factor_table,
        ".npy": lambda _, staging_path: _write_npy(report.create_dense_array(), staging_path),
        ".npz": partial(_write_npz, extra_arrays=extra_arrays),
    }
    suffix = path.suffix.lower()
    require(suffix in formats, f"--output must end in {', '.join(formats)} for an export, got {path}")
    writers = {path: formats[suffix]}
    if suffix == ".npy" and model.ids[: len(model.shape)] != [ids.create_range(0, length) for length in model.shape]:
        writers[path.with_suffix(".labels.csv")] = _write_labels
    if suffix == ".csv" and extra_arrays:
        writers[path.with_suffix(".groups.csv")] = _write_tucker_factors
        writers[path.with_suffix(".core.csv")] = _write_core
    return writers


def _write_npz(model: FittedModel, path: Path, extra_arrays: Mapping[str, Array]) -> None:
    factors = model.to_cp()
    arrays = {"weights": np.ones(factors[0].shape[1])}
    for mode, factor in enumerate(factors, 1):
        arrays[f"factor_{mode}"] = factor
    for mode, labels in enumerate(model.labels, 1):
        arrays[f"labels_{mode}"] = labels.astype(str) if labels.dtype == object else labels
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays, **extra_arrays)


def _write_ktensor(model: FittedModel, path: Path) -> None:
    factors = model.to_cp()
    rank = factors[0].shape[1]
    with path.open("w") as file:
        file.write(f"ktensor\n{len(factors)}\n{' '.join(map(str, model.shape))}\n{rank}\n{' '.join(['1'] * rank)}\n")
        for factor in factors:
            file.write(f"matrix\n2\n{len(factor)} {rank}\n")
            np.savetxt(file, factor, "%.17g")


def _write_factor_table(model: FittedModel, path: Path) -> None:
    header = [f"component {column + 1}" for column in range(model.rank)]
    if model.biases:
        header.insert(0, "bias")

    def get_numbers(mode: int) -> Array:
        return np.column_stack([model.biases[mode], model.factors[mode]]) if model.biases else model.factors[mode]

    _write_id_table(model, path, header, get_numbers)


def _write_tucker_factors(model: FittedModel, path: Path) -> None:
    factors = model.get_mode_arrays("tucker")
    column_count = max(factor.shape[1] for factor in factors)
    header = [f"group {column + 1}" for column in range(column_count)]

    def pad_factor(mode: int) -> Array:
        return np.pad(factors[mode], ((0, 0), (0, column_count - factors[mode].shape[1])))

    _write_id_table(model, path, header, pad_factor)


def _write_core(model: FittedModel, path: Path) -> None:
    """Write a CSV line for each nonzero entry of the Tucker core, with its 1-based group index in each mode."""
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        cells = np.argwhere(model.arrays["tucker/core"]) + 1
        csv.writer(file).writerows([_escape_mode_names(model), *cells.tolist()])


def _write_labels(model: FittedModel, path: Path) -> None:
    _write_id_table(model, path, ["index"], lambda mode: np.arange(model.shape[mode])[:, None])


def _write_id_table(model: FittedModel, path: Path, header: list[str], get_numbers: Callable[[int], Array]) -> None:
    """Write a CSV line for each id of each mode, with its row of `get_numbers(mode)` under the columns `header`."""
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow(["mode", "id", *header])
        for mode, mode_name in enumerate(_escape_mode_names(model)):
            rows = zip(escape_labels(model.ids[mode]).to_pylist(), get_numbers(mode), strict=True)
            writer.writerows([mode_name, label, *row.tolist()] for label, row in rows)


def _escape_mode_names(model: FittedModel) -> list[str]:
    return escape_labels(arrow.from_strings(model.column_names)).to_pylist()


def _write_npy(array: Array, path: Path) -> None:
    with path.open("wb") as file:
        np.save(file, array)
