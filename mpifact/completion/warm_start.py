"""Start a fit from a fitted model: its factor rows, matched by id, and its hyperparameters.

The hyperparameters are reused and not selected again, because that model was trained on the validation entries.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from mpifact.common import Array, ceil_div, log
from mpifact.completion import factor_arrays
from mpifact.completion.context import FitContext
from mpifact.completion.dataset import Dataset
from mpifact.completion.factor_state import FactorState, Snapshot
from mpifact.completion.model import FittedCompletionModel
from mpifact.completion.penalized_fit import record_baseline_errors
from mpifact.completion.penalty import Penalty
from mpifact.completion.policy import SearchPolicy
from mpifact.completion.preprocessing import FitInputs
from mpifact.completion.settings import CompletionSettings
from mpifact.completion.stage import Stage
from mpifact.errors import require
from mpifact.io.inference.name_matching import find_permutation
from mpifact.migrations.completion import migrate_hyperparameters
from mpifact.runtime.serialization import deserialize
from mpifact.runtime.solver import Step
from mpifact.storage import ids

_MIN_KNOWN_FRACTION = 0.5  # The minimum fraction of the entries whose ids the model must contain.


@dataclass(frozen=True)
class WarmStart(Stage):
    model: FittedCompletionModel
    model_modes: list[int]  # The model's mode index for each mode of the data.
    penalty: Penalty | None  # None if the priors are learned.

    @classmethod
    def create(cls, model: FittedCompletionModel, inputs: FitInputs, policy: SearchPolicy) -> WarmStart | None:
        """Return the stage, or warn and return None if the hyperparameters of `model` are needed and are incompatible
        with the data. Raise InputError if `inputs` conflict with `model`."""
        store = inputs.stores[0]
        settings = inputs.settings
        order = len(model.shape)
        require(order == store.order, f"the model of --init has {order} modes, and the data has {store.order}")
        require(
            settings.rank in (None, "auto", model.rank),
            f"--rank={settings.rank} conflicts with the model of --init, which has rank {model.rank}; omit one of them",
        )
        warm_start = cls(model, find_permutation(model.names, store.names) or list(range(order)), None)
        if settings.lambda_ is not None and warm_start.rank:
            return replace(warm_start, penalty=_create_requested_penalty(model, settings))
        for name in ("model", "lambda_bias", "weighted", "pooling", "absent_weight"):
            requested = getattr(settings, name)
            saved = model.summary.get(name)
            require(
                requested in (None, saved),
                f"the model of --init has {name}={saved}, got {requested}; to change it, pass --lambda too",
            )
        if reason := warm_start._find_mismatch(inputs, policy):
            log.warning(f"ignoring --init: the model {reason}")
            return None
        if model.summary["lambda"] is None:
            return warm_start
        return replace(warm_start, penalty=Penalty.from_summary(model.summary))

    @property
    def rank(self) -> int:
        """The model's rank, without the zero components that pad it."""
        return self.model.summary.get("useful_components", self.model.rank)

    def _find_mismatch(self, inputs: FitInputs, policy: SearchPolicy) -> str | None:
        """Return the reason why the model's hyperparameters are incompatible with `inputs`, or None."""
        model = self.model
        summary = model.summary
        settings = inputs.settings
        store = inputs.stores[0]
        for name in ("nonneg", "penalty"):
            if summary["settings"][name] != getattr(settings, name):
                return f"has {name}={summary['settings'][name]}, expected {getattr(settings, name)}"
        if model.is_implicit != bool(settings.implicit):
            return f"has implicit={model.is_implicit}, expected {bool(settings.implicit)}"
        if not self.rank or (summary["lambda"] is None and not model.metadata.get("choices")):
            return "has no nonzero components"
        sample = store.sample_entries(settings.seed, inputs.comm)
        model_rows = list(sample.coordinates)
        for mode, model_mode in enumerate(self.model_modes):
            model_rows[model_mode] = ids.find_rows(model.ids[model_mode], store.ids[mode]).take(
                sample.coordinates[mode]
            )
        is_known = np.min(model_rows, axis=0) >= 0
        if is_known.mean() < _MIN_KNOWN_FRACTION:
            return (
                f"contains the ids of {is_known.mean():.0%} of the entries, expected at least {_MIN_KNOWN_FRACTION:.0%}"
            )
        if model.is_implicit:
            return None
        errors = np.abs(model.estimate_cells(model_rows) - sample.values_or_ones)[is_known]
        model_rmse = max(summary.get("held_out_rmse", 0), summary["train_rmse"], 1e-3 * sample.values_or_ones.std())
        median_error = inputs.comm.broadcast_scalar(np.median(errors))
        max_error = policy.max_refit_error_ratio * model_rmse
        if median_error > max_error:
            return f"has a median absolute error of {median_error:.3g} on this data, above the limit of {max_error:.3g}"
        return None

    def get_settings(self, requested: CompletionSettings) -> CompletionSettings:
        """Return the `requested` settings with the model's rank and weights."""
        summary = self.model.summary
        coupled_weight = requested.coupled_weight
        if requested.lambda_ is None and coupled_weight == 1:
            coupled_weight = summary.get("coupled_weight") or 1.0
        # An automatic rank is one of the conditions for standardizing a tensor's columns.
        keeps_auto_rank = summary["settings"]["rank"] == "auto" and summary.get("standardised") and not self.penalty
        return replace(
            requested,
            init="model",
            rank="auto" if keeps_auto_rank else self.model.rank,
            absent_weight=(self.penalty.absent_weight if self.penalty else None) or None,
            coupled_weight=coupled_weight,
        )

    def is_compatible(self, dataset: Dataset) -> bool:
        """Return whether the hyperparameters hold for `dataset`. Learned hyperparameters need the same
        transform and coupling."""
        summary = self.model.summary
        scaler = dataset.main.transform.column_scaler
        has_same_transform = (dataset.store.names[scaler.mode] if scaler else None) == summary.get("standardised")
        has_same_coupling = ("coupled_train_rmse" in summary) == (len(dataset.tensors) > 1)
        return bool(self.penalty) or (has_same_transform and has_same_coupling)

    def run_steps(self, context: FitContext, stage_state: None) -> Iterable[Step]:
        state = context.state
        penalty = self.penalty or self._restore_sampler_hyperparameters(context)
        context.run.penalty = penalty
        context.load_entries(None)
        state.resize_factors([], self.rank)
        if not context.settings.has_absent:
            record_baseline_errors(context, Penalty.from_settings(context.settings))
        elif context.settings.lambda_ is None:
            context.run.summary["popularity_weight"] = self.model.summary.get("popularity_weight", 0)
        state.restore_snapshot(Snapshot(self._match_factor_rows(state, penalty.has_biases), penalty.has_biases))
        return ()

    def _restore_sampler_hyperparameters(self, context: FitContext) -> Penalty:
        """Copy the model's validation result and noise to `context.run`, with one short chain. Returns its penalty."""
        policy = context.policy
        saved = deserialize(migrate_hyperparameters(self.model.metadata["choices"]))
        schedule = saved["schedule"]
        window_count = schedule.started_chain_count * schedule.windows_per_chain
        if self.model.summary["settings"]["init"] != "model":  # A refit's schedule has been shortened already.
            window_count = ceil_div(window_count, policy.refit_window_divisor)
        window_count = max(window_count, policy.min_refit_windows)
        context.run.schedule = replace(
            schedule, max_chain_count=1, started_chain_count=1, windows_per_chain=window_count
        )
        context.run.validation_result = saved["validation_result"]
        penalty: Penalty = saved["penalty"]
        return penalty

    def _match_factor_rows(self, state: FactorState, has_biases: bool) -> list[Array]:
        """Return the model's factors for this process's rows, in latent units. A new id gets its mode's mean row."""
        columns = [np.zeros_like(mode_columns) for mode_columns in state.factors.local_columns]
        for tensor_index, tensor in enumerate(state.tensors):
            self._copy_tensor_rows(state, tensor_index, columns, has_biases)
            if scaler := tensor.transform.column_scaler:
                mode = state.modes[tensor.modes[scaler.mode]]
                columns[mode.index][: self.rank] /= scaler.scales[mode.owned_rows]
        factor_arrays.rescale_columns(state, columns, [1 / tensor.transform.scale for tensor in state.tensors])
        return columns

    def _copy_tensor_rows(self, state: FactorState, tensor_index: int, columns: list[Array], has_biases: bool) -> None:
        """Copy the model's factors and biases for one tensor to `columns`, if it has a tensor of that order."""
        model = self.model
        rank = self.rank
        tensor = state.tensors[tensor_index]
        is_main = tensor_index == 0
        prefix = factor_arrays.TENSOR_PREFIXES[tensor_index]
        factors = model.get_mode_arrays(f"{prefix}factors")
        biases = model.get_mode_arrays(f"{prefix}biases") if has_biases else []
        model_ids = model.ids if is_main else model.ids[len(model.shape) :]
        if len(factors) != len(tensor.modes):
            return
        for axis, mode_index in enumerate(tensor.modes):
            model_mode = self.model_modes[axis] if is_main else axis
            local_ids = tensor.store.ids[axis][state.modes[mode_index].owned_rows]
            rows = ids.find_rows(model_ids[model_mode], local_ids)
            if is_main or axis > 0:  # The shared mode has the main tensor's factor.
                factor = factors[model_mode][:, :rank]
                columns[mode_index][:rank] = np.where(rows[:, None] < 0, factor.mean(axis=0), factor[rows]).T
            if is_main:
                columns[mode_index][:rank] -= model.get_popularity_shift(model_mode)[:rank, None]
            if biases:
                mode_biases = np.where(rows < 0, biases[model_mode].mean(), biases[model_mode][rows])
                mean_shift = model.arrays[f"{prefix}mean"][0] - tensor.mean if axis == 0 else 0.0
                columns[mode_index][rank + tensor_index] = mode_biases + mean_shift


def _create_requested_penalty(model: FittedCompletionModel, settings: CompletionSettings) -> Penalty:
    """Return the penalty of `settings`, which give lambda, with the biases and absent weight of `model` as defaults."""
    absent_weight = settings.absent_weight or model.summary.get("absent_weight", 0)
    require(not settings.implicit or absent_weight, "the model of --init has no absent weight; pass --absent-weight")
    penalty = replace(Penalty.from_settings(settings), absent_weight=absent_weight)
    has_biases = settings.model == "bias" or (settings.model is None and bool(model.biases))
    return penalty if has_biases else replace(penalty, lambda_bias=None)
