"""The cases of the `features` benchmark, and their input files."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import io, sparse

from tests.benchmarks.commands import run_mpifact
from tests.benchmarks.tensors import get_csv_path, get_synthetic_store, read_columns

PUBLISHED_OPTIONS = {"model": "parafac", "lambda_": 1, "init": "random", "iterations": 10, "tolerance": 0}
MODEL_COMMANDS = ("predict", "score", "top", "explain", "report")


class Invocation(NamedTuple):
    command: str
    paths: list[Path]  # The positional arguments.
    options: dict  # The options, keyed by Python keyword.


def save_labelled_tsv(path, frame):
    string_ids = {name: "id" + frame[name].astype(str) for name in frame.columns[:-1]}
    frame.assign(**string_ids).to_csv(path, sep="\t", index=False)


def save_dense_array(path, matrix):
    """Save the sparse `matrix` as a dense array, with NaN in place of its zeros."""
    array = matrix.toarray()
    np.save(path, np.where(array, array, np.nan))


# By suffix: the tensor's order, and a function that saves a data frame (order 3) or a sparse matrix (order 2).
FILE_FORMATS = {
    ".tsv": (3, save_labelled_tsv),
    ".gz": (3, lambda path, frame: frame.to_csv(path, index=False)),
    ".parquet": (3, lambda path, frame: frame.to_parquet(path)),
    ".npy": (2, save_dense_array),
    ".npz": (2, sparse.save_npz),
    ".mtx": (2, io.mmwrite),
}


def compute_shape(cell_count, order, length_ratio):
    """Return a shape with about `cell_count` cells, in which each mode is `length_ratio` times as long as the next."""
    return [round(cell_count ** (1 / order) * length_ratio ** ((order - 1) / 2 - mode)) for mode in range(order)]


class FeatureInputs:
    """Input files with about `entry_count` entries. Each is generated on first use."""

    def __init__(self, context, entry_count):
        self._context = context
        self._entry_count = entry_count

    def get_valued_store(self, order=3, rank=5, shape=None):
        """Return a planted low-rank tensor. The default `shape` is sparse, but dense enough to recover the model."""
        if shape is None:
            cells_per_entry = 20 if order == 2 else self._entry_count**0.5 / 4
            shape = compute_shape(self._entry_count * cells_per_entry, order, 3 ** (2 / order))
        density = f"{self._entry_count / math.prod(shape):.3g}"
        return get_synthetic_store(self._context, "values", shape, density=density, rank=rank)

    def get_short_row_store(self):
        """Return a tensor with 10 entries per row of its first mode."""
        return self.get_valued_store(rank=3, shape=(self._entry_count // 10, self._entry_count // 1000, 20))

    def get_long_row_store(self):
        """Return a tensor of density 1/3, which has few rows with many entries each."""
        return self.get_valued_store(shape=compute_shape(3 * self._entry_count, 3, 1.5))

    def get_boolean_store(self, order=3, rank=7, factor_density=0.15, kind="blocks"):
        density = min(rank * factor_density**order, 0.7)
        shape = compute_shape(self._entry_count / density, order, 1 / 1.3)
        return get_synthetic_store(self._context, kind, shape, rank=rank, factor_density=factor_density)

    def get_data_path(self, suffix):
        """Return the path of a real-valued tensor in the format `FILE_FORMATS[suffix]`."""
        order, save = FILE_FORMATS[suffix]
        store = self.get_valued_store(order)
        path = store.path.with_suffix(suffix)
        if not path.exists():
            *coordinates, values = read_columns(store)
            if order == 2:
                save(path, sparse.coo_array((values, coordinates)))
            else:
                save(
                    path, pd.DataFrame({f"m{mode}": rows for mode, rows in enumerate(coordinates)} | {"value": values})
                )
        return path

    def get_model_paths(self, fit_command):
        """Return the directory of a model fitted by `fit_command`, and the path of its training entries as CSV."""
        store = self.get_boolean_store() if fit_command == "dbtf" else self.get_valued_store()
        model_directory = store.path.with_suffix(".result")
        if not (model_directory / "summary.json").exists():
            run_mpifact(fit_command, store.path, "-o", model_directory, "--rank=7", "--force")
        return model_directory, get_csv_path(store)


def create_cases(inputs):
    """Return, by row name, a function that generates the case's files from `inputs` and returns its `Invocation`."""
    return (
        _create_completion_cases(inputs)
        | _create_boolean_cases(inputs)
        | _create_conversion_cases(inputs)
        | _create_model_cases(inputs)
    )


def _create_fit_case(command, get_store, **options):
    return lambda: Invocation(command, [get_store().path], options)


def _create_completion_cases(inputs):
    get_store = inputs.get_valued_store

    def create_coupled_invocation():
        return Invocation("sals", [get_store().path], {"rank": 5, "coupled": str(get_store(order=2).path)})

    cases = {}
    for order in range(2, 7):
        cases[f"sals, order {order}"] = _create_fit_case("sals", partial(get_store, order), rank=5)
    for rank in (3, 17, 100):
        cases[f"sals, rank {rank}"] = _create_fit_case("sals", partial(get_store, rank=min(rank, 17)), rank=rank)
    cases |= {
        "sals, short rows": _create_fit_case("sals", inputs.get_short_row_store, rank=3),
        "sals, long rows": _create_fit_case("sals", inputs.get_long_row_store, rank=5),
        "sals, automatic rank": _create_fit_case("sals", get_store, rank="auto"),
        "sals, bias model": _create_fit_case("sals", get_store, rank=5, model="bias"),
        "sals, weighted": _create_fit_case("sals", get_store, rank=5, weighted=True),
        "sals, single": _create_fit_case("sals", get_store, rank=5, single=True),
        "sals, coupled": create_coupled_invocation,
        "sals, 10 epochs at rank 100": _create_fit_case("sals", get_store, rank=100, **PUBLISHED_OPTIONS),
        "sals, writing long factors": _create_fit_case(
            "sals", inputs.get_short_row_store, rank=17, **(PUBLISHED_OPTIONS | {"iterations": 1})
        ),
    }
    for rank in (3, 17):
        cases[f"cdtf, rank {rank}"] = _create_fit_case("cdtf", partial(get_store, rank=rank), rank=rank)
    cases["cdtf, L1"] = _create_fit_case("cdtf", get_store, rank=5, penalty="l1")
    cases["cdtf, non-negative"] = _create_fit_case("cdtf", get_store, rank=5, nonneg=True)
    return cases


def _create_boolean_cases(inputs):
    def create_case(options, **store_settings):
        return _create_fit_case("dbtf", partial(inputs.get_boolean_store, **store_settings), **options)

    cases = {}
    for order in range(2, 7):
        cases[f"dbtf, order {order}"] = create_case({"rank": 7}, order=order, factor_density=0.075 * order)
    for rank in (3, 17, 100):
        cases[f"dbtf, rank {rank}"] = create_case({"rank": rank}, rank=rank, factor_density=0.07)
    cases["dbtf, rank 70, dense factors"] = create_case({"rank": 70}, rank=70, factor_density=0.2)
    cases["dbtf, automatic rank"] = create_case({"rank": "auto"})
    cases["dbtf, Tucker"] = create_case({"core": "4,4,4"}, kind="tucker")
    return cases


def _create_conversion_cases(inputs):
    def create_invocation(suffix):
        path = get_csv_path(inputs.get_valued_store()) if suffix == ".csv" else inputs.get_data_path(suffix)
        return Invocation("convert", [path], {})

    return {f"convert {suffix}": partial(create_invocation, suffix) for suffix in (".csv", *FILE_FORMATS)}


def _create_model_cases(inputs):
    def create_invocation(command, fit_command):
        model_directory, csv_path = inputs.get_model_paths(fit_command)
        paths = [model_directory, csv_path] if command in ("predict", "score") else [model_directory]
        options = {"mode": 3} if command == "top" else {}
        return Invocation(command, paths, options)

    return {
        f"{command}, {fit_command}": partial(create_invocation, command, fit_command)
        for fit_command in ("sals", "dbtf")
        for command in MODEL_COMMANDS
    }
