"""Run a completion fit from its keywords: read the inputs, assemble the pipeline and run it."""

import os
from dataclasses import replace
from typing import Any

from mpifact.api.filling import copy_labelled_object
from mpifact.api.fitting import FitRun
from mpifact.api.models import DEFAULT_COUNT, CompletionModel
from mpifact.api.results import open_result
from mpifact.common import expand_path, log
from mpifact.completion.model import FittedCompletionModel
from mpifact.completion.settings import CompletionSettings
from mpifact.errors import require
from mpifact.io import conversion
from mpifact.io.conversion import ConversionTarget
from mpifact.io.evaluation_data import EvaluationData, open_query, read_test_entries
from mpifact.io.inference import event_detection
from mpifact.io.options import InputSpec
from mpifact.io.tensor_input import Data, TensorInput
from mpifact.parallel.communicator import Communicator
from mpifact.storage.progress import ConversionProgress
from mpifact.storage.store import Store

_OTHER_INPUTS = ("test", "validation", "query", "coupled")
_INITIALIZATIONS = ("spectral", "random")


def fit_completion(command: str, keywords: dict[str, Any]) -> CompletionModel:
    """Return the model of `sals` or `cdtf`, given all that function's `keywords`."""
    initial_model = _take_initial_model(keywords)
    settings = CompletionSettings.from_keywords(keywords)
    fit = FitRun(command, settings, keywords)
    # In-memory data is read from process 0, so only process 0 has the list of inputs.
    input_names = fit.comm.run_on_root(lambda: [name for name in _OTHER_INPUTS if keywords[name] is not None])
    inputs = {name: keywords[name] for name in ("data", *input_names)}
    require(
        fit.output_options.output or "query" not in inputs,
        "--query writes estimate.out, so it needs --output; or use predict",
    )
    if initial_model:
        settings = _inherit_settings(settings, initial_model)
    with fit.open_output(*inputs.values(), initial_model and initial_model.path) as target:
        stores, shared_mode, settings = _read_tensors(fit, target, inputs, settings)
        evaluation_data, query = _read_evaluation_data(fit, stores[0], inputs, bool(settings.implicit))

        from mpifact.completion.assembly import assemble_fit
        from mpifact.completion.preprocessing import FitInputs

        fit_inputs = FitInputs(stores, shared_mode, evaluation_data, settings, fit.comm)
        assembled = assemble_fit(fit_inputs, initial_model, fit.saved_rank)
        fit.settings = assembled.settings

        def score_test_events(fitted: FittedCompletionModel) -> dict[str, Any]:
            if not (settings.implicit and "test" in inputs):
                return {}
            return _rank_test_events(fit, fitted, inputs["test"], stores[0])

        fitted = fit.fit_model(
            FittedCompletionModel, assembled.pipeline, stores, evaluation_data, query, score_test_events
        )
        return CompletionModel(fitted, copy_labelled_object(inputs["data"]))


def _take_initial_model(keywords: dict[str, Any]) -> FittedCompletionModel | None:
    """Return the model that the keyword `init` specifies, if any, and replace that keyword by its default."""
    comm = Communicator.from_mpi(keywords["comm"])
    init = comm.run_on_root(lambda: getattr(keywords["init"], "_fitted", keywords["init"]))
    if isinstance(init, str) and init in _INITIALIZATIONS:
        return None
    if isinstance(init, str | os.PathLike):
        with comm.propagate_errors():
            require(expand_path(init).exists(), f"--init must be 'spectral', 'random' or a result folder, not {init!r}")
            init = open_result(init)
    require(isinstance(init, FittedCompletionModel), "--init must be 'spectral', 'random' or a completion model")
    keywords["init"] = "spectral"
    return init


def _inherit_settings(settings: CompletionSettings, initial_model: FittedCompletionModel) -> CompletionSettings:
    """Return `settings` with `implicit` and the constraints taken from `initial_model`, if they are unset."""
    if initial_model.is_implicit and settings.implicit is None:
        log.info("reading the data as events and any values as counts, to match the model of --init")
        settings = replace(settings, implicit=True)
    if settings.subset == 1 and not settings.nonneg and settings.penalty == "l2":
        model_settings = initial_model.summary["settings"]
        settings = replace(settings, nonneg=model_settings["nonneg"], penalty=model_settings["penalty"])
    return settings


def _read_tensors(
    fit: FitRun, target: ConversionTarget, inputs: dict[str, Data], settings: CompletionSettings
) -> tuple[list[Store], int, CompletionSettings]:
    """Return the stores, their coupled mode, and `settings` with `implicit` set if the data is an event log."""
    comm = fit.comm
    read_options = fit.read_options

    def convert_inputs(input_spec: InputSpec) -> tuple[list[Store], int]:
        if "coupled" not in inputs:
            return [conversion.open_or_convert(inputs["data"], target, read_options, input_spec, comm)], 0
        coupling = inputs["coupled"], target, settings.coupled_mode, settings.coupled_shape
        return conversion.convert_coupled_tensors(inputs["data"], *coupling, read_options, input_spec, comm)

    if settings.implicit:
        return *convert_inputs(InputSpec("ones", keep_counts=True)), settings
    may_be_events = settings.implicit is None and (settings.has_absent or not settings.is_published_algorithm)
    may_be_events = may_be_events and target.rules.detects_events
    stores, shared_mode = convert_inputs(InputSpec("values", allow_events=may_be_events))
    if not may_be_events:
        return stores, shared_mode, settings
    main_store = stores[0]
    if reason := event_detection.find_event_evidence(main_store, comm):
        log.info(f"{reason}, so each row is an event and an absent cell a low-weight zero, as with --implicit")
        if main_store.has_duplicates:
            stores, shared_mode = convert_inputs(InputSpec("values", keep_counts=True))
        return stores, shared_mode, replace(settings, implicit=True)
    if fit.owns_store(main_store) and not read_options.value:
        if not read_options.modes:
            event_detection.check_values_are_not_ids(main_store, settings.seed, comm)
        if target.rules.detects_counts:
            event_detection.check_values_are_not_counts(main_store, settings.seed, comm)
    return stores, shared_mode, settings


def _read_evaluation_data(
    fit: FitRun, store: Store, inputs: dict[str, Data], is_events: bool
) -> tuple[EvaluationData, TensorInput | None]:
    """Return the test, validation and query cells in `inputs`, and the query's reader. If `is_events`, the test
    entries are only validated here, since they are ranked after the fit."""
    workspace = conversion.create_workspace(
        ConversionProgress(fit.staging_directory, fit.comm), fit.read_options, fit.comm
    )
    reference = store, fit.read_options, workspace, fit.comm
    entries = {
        name: read_test_entries(inputs[name], *reference, f"the {name} data", "ones" if is_events else "values")
        for name in ("test", "validation")
        if name in inputs
    }
    query, query_cells = open_query(inputs["query"], *reference) if "query" in inputs else (None, None)
    test_entries = None if is_events else entries.get("test")
    return EvaluationData(test_entries, entries.get("validation"), query_cells), query


def _rank_test_events(fit: FitRun, fitted: FittedCompletionModel, test_data: Data, store: Store) -> dict[str, Any]:
    """Return the summary's ranking metrics for `test_data`."""
    from mpifact.completion.selection.ranking_validation import select_item_mode
    from mpifact.models.evaluation import evaluate_ranking

    mode_number = str(select_item_mode(store) + 1)
    format_options = fit.read_options.get_format_options()
    score = evaluate_ranking(fitted, test_data, mode_number, DEFAULT_COUNT, store.path, format_options, fit.comm)
    return {"test_ndcg": score.ndcg, "test_mrr": score.mrr, "test_popularity_ndcg": score.popularity.ndcg}
