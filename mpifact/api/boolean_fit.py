"""The implementation of `dbtf`: reading the ones and the unknown cells, and running the solver."""

from dataclasses import replace
from typing import Any

from mpifact.api.filling import copy_labelled_object
from mpifact.api.fitting import FitRun
from mpifact.api.models import BooleanModel
from mpifact.boolean.model import FittedBooleanModel
from mpifact.boolean.settings import BooleanSettings
from mpifact.errors import require
from mpifact.io import conversion
from mpifact.io.evaluation_data import EvaluationData, read_test_entries
from mpifact.io.inference.name_matching import resolve_mode
from mpifact.io.options import InputSpec
from mpifact.io.tensor_input import Data
from mpifact.storage import unknown_cells
from mpifact.storage.progress import ConversionProgress
from mpifact.storage.store import Store


def fit_boolean(keywords: dict[str, Any]) -> BooleanModel:
    """Return the model of `dbtf`, given all that function's `keywords`."""
    from mpifact.boolean.dbtf import BooleanSolver

    settings = BooleanSettings.from_keywords(keywords)
    fit = FitRun("dbtf", settings, keywords)
    data = keywords["data"]
    unknown = keywords["unknown"]
    require(
        not (settings.undirected and fit.read_options.same_ids),
        "--same-ids cannot be combined with --undirected, which already makes its modes share their ids",
    )
    with fit.open_output(data, unknown) as target:
        input_spec = InputSpec("ones", keep_unknown=None if target.rules.detects_unknown_cells else False)
        read_options = replace(fit.read_options, same_ids=settings.undirected or fit.read_options.same_ids)
        store = conversion.open_or_convert(data, target, read_options, input_spec, fit.comm)
        undirected_modes = [resolve_mode(store.names, name, "--undirected") for name in settings.undirected or ()]
        require(
            len(set(undirected_modes)) == len(undirected_modes),
            f"--undirected needs two different modes, got {','.join(settings.undirected or ())!r}",
        )
        store = _mask_unknown_cells(fit, target, store, unknown, undirected_modes)
        if store.unknown_count:
            unknown_cells.check_known_cells(store, undirected_modes)
        solver = BooleanSolver(store, settings, fit.comm, undirected_modes)
        fitted = fit.fit_model(FittedBooleanModel, solver, [store], EvaluationData())
        return BooleanModel(fitted, copy_labelled_object(data) if store.unknown_count else None)


def _mask_unknown_cells(
    fit: FitRun, target: conversion.ConversionTarget, store: Store, unknown: Data, undirected_modes: list[int]
) -> Store:
    """Return a copy of `store` with `unknown` and `undirected_modes` applied, or `store` if neither applies."""
    comm = fit.comm
    has_unknown = comm.run_on_root(lambda: unknown is not None)
    if not (has_unknown or undirected_modes):
        return store
    progress = ConversionProgress.create_temporary(target.directory, comm)
    workspace = conversion.create_workspace(progress, fit.read_options, comm)
    cells = None
    if has_unknown:
        cells = read_test_entries(
            unknown, store, fit.read_options, workspace, comm, "the unknown cells", "ones"
        ).entries
    path = progress.directory / conversion.STORE_FILENAME
    return unknown_cells.write_masked_store(store, cells, undirected_modes, path, workspace, comm)
