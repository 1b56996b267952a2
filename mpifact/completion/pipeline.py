"""Run a fit's stages in order and then its final fit, and save or restore their state. This implements `Solver`."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from mpifact.common import Array, log
from mpifact.completion import factor_arrays
from mpifact.completion.context import FitContext
from mpifact.completion.factor_state import Snapshot
from mpifact.completion.posterior import Posterior
from mpifact.completion.run_state import RunState
from mpifact.completion.stage import INITIAL_SNAPSHOT, SEARCH_PHASE, FinalFit, Stage
from mpifact.runtime.solver import Solution, Step, list_snapshot_prefixes
from mpifact.runtime.state import FINAL_PHASE
from mpifact.storage.hdf5 import DistributedArray

# The names in a checkpoint of the sets of factors that are not in `FactorState.snapshots`.
_CURRENT_FACTORS = ""
_MOMENTUM_FACTORS = "previous"
_POSTERIOR_MEAN = "average"


class Pipeline:
    def __init__(self, context: FitContext, stages: Sequence[Stage], final_fit: FinalFit) -> None:
        self.context = context
        self._stages = stages
        self._stage_names = [stage.name for stage in stages]
        self._final_fit = final_fit
        # With momentum the loss may plateau for one iteration and then decrease again.
        self.convergence_window = 2 if context.optimizer.uses_momentum else 1

    @property
    def state(self) -> RunState:
        return self.context.run

    def run_preparation(self) -> Iterator[Step]:
        """Yield the remaining steps of the stages, and the first step of the final fit."""
        context = self.context
        run = context.run
        if run.phase == FINAL_PHASE:
            return
        run.phase = SEARCH_PHASE
        first_index = self._stage_names.index(run.stage_name) if run.stage_name else 0
        for stage in self._stages[first_index:]:
            if stage.name != run.stage_name:
                if not stage.is_needed(context):
                    continue
                run.stage_name = stage.name
                run.stage_state = stage.create_state(context)
            yield from stage.run_steps(context, run.stage_state)
        self._clear_search()
        context.state.snapshots.clear()
        run.phase = FINAL_PHASE
        yield self._final_fit.initialize_fit(context)

    def _clear_search(self) -> None:
        run = self.context.run
        run.stage_name = ""
        run.stage_state = None
        run.selection = None
        run.chain = None

    def _reset_stages(self) -> None:
        """Discard the stages' progress and results, so that they run again from the first."""
        self._clear_search()
        run = self.context.run
        run.is_baseline = False
        run.schedule = None
        run.validation_result = None

    def run_iteration(self, checkpoint_callback: Callable[[], None]) -> Step:
        return self._final_fit.run_iteration(self.context, checkpoint_callback)

    def build_solution(self) -> Solution:
        return self._final_fit.build_solution(self.context)

    def get_arrays(self) -> dict[str, DistributedArray]:
        """Return the arrays of a checkpoint, and copy the current squared errors to `self.state`."""
        state = self.context.state
        posterior = self.context.posterior
        has_biases = state.residuals.is_biased
        self.state.squared_errors = state.squared_errors
        snapshots = state.snapshots | {_CURRENT_FACTORS: Snapshot(state.factors.local_columns, has_biases)}
        if state.factors.previous_columns:
            snapshots[_MOMENTUM_FACTORS] = Snapshot(state.factors.previous_columns, has_biases)
        if posterior and posterior.mean:
            snapshots[_POSTERIOR_MEAN] = Snapshot(posterior.mean, has_biases)
        arrays: dict[str, DistributedArray] = {}
        for name, snapshot in snapshots.items():
            prefix = "" if name == _CURRENT_FACTORS else f"{name}/"
            arrays |= factor_arrays.export_snapshot(state, snapshot, prefix=prefix)
        if posterior:
            arrays |= factor_arrays.export_mode_rows(state, "precisions", state.factors.noise_precisions)
            arrays |= factor_arrays.export_variances(state, posterior.variances)
        return arrays

    def restore_state(self, run: RunState, arrays: Mapping[str, Array]) -> None:
        """Continue from the checkpoint that consists of `run` and `arrays`.

        If `run` names no stage of this pipeline, the stages restart. In a fit of values, the factors in `arrays` are
        then candidates for the initial point. A fit of events discards them.
        """
        context = self.context
        value_scales = context.dataset.value_scales
        if run.chain and not np.allclose(run.value_scales, value_scales, 1e-6, 0):
            log.warning(
                f"restarting the fit: the checkpoint has value scales {run.value_scales}, expected {value_scales}"
            )
            return
        scale_ratios = np.divide(run.value_scales or 1.0, value_scales).tolist()
        run.value_scales = value_scales
        context.run = run
        is_resumable = run.phase == FINAL_PHASE or run.stage_name in self._stage_names
        if not is_resumable:
            self._reset_stages()
        context.load_entries(run.split)

        state = context.state
        for prefix in list_snapshot_prefixes(arrays):
            snapshot = factor_arrays.import_snapshot(state, arrays, prefix)
            factor_arrays.rescale_columns(state, snapshot.columns, scale_ratios)
            state.snapshots[prefix.removesuffix("/")] = snapshot
        current_factors = state.snapshots.pop(_CURRENT_FACTORS)
        state.restore_snapshot(current_factors)
        state.squared_errors = run.squared_errors or state.squared_errors
        if momentum_factors := state.snapshots.pop(_MOMENTUM_FACTORS, None):
            state.factors.previous_columns = momentum_factors.columns
        if not is_resumable:
            state.snapshots[INITIAL_SNAPSHOT] = current_factors
        if run.chain:
            context.posterior = Posterior(state, context.settings, run.chain)
            context.posterior.variances = factor_arrays.import_variances(state, arrays)
            state.factors.noise_precisions = factor_arrays.import_mode_rows(state, "precisions", arrays)
            if posterior_mean := state.snapshots.pop(_POSTERIOR_MEAN, None):
                context.posterior.mean = posterior_mean.columns
