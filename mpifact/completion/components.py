"""Operations on entire components: balancing, orthogonalization, importance scores and pruning."""

import functools

import numpy as np

from mpifact.common import Array
from mpifact.completion.averaging import ModelFactors, ModelGeometry
from mpifact.completion.factor_state import FactorState
from mpifact.completion.kernels.entries import TILE_SIZE
from mpifact.completion.penalty import Penalty
from mpifact.completion.validation import ValidationSet

MIN_IMPORTANCE = 1e-3  # The minimum relative decrease in the validation squared error for a useful component.
_DEGENERACY_RATIO = 0.02  # A component is degenerate if its independent fraction is below this multiple of the median.
# The number of Newton steps for the balanced scales: one is exact for a single tensor, and coupling needs more.
_NEWTON_STEPS = 4
_MIN_REQUIRED_COST = 0.05  # The minimum removal cost of a required component, as a fraction of the validation MSE.
_MAX_PRUNING_COST = 0.4  # The total removal cost at which pruning is abandoned, as a fraction of the validation MSE.
# The minimum ratio of a required component's removal cost to any redundant component's removal cost.
_MIN_COST_RATIO = 10
_PROJECTION_SWEEPS = 12  # The number of ALS sweeps that compensate for a removal, unless its cost is negligible.
# The number of validation entries per batch, which bounds the memory for per-component estimates.
_ENTRIES_PER_BATCH = 2**12


def balance_norms(state: FactorState, penalty: Penalty) -> None:
    """Rescale each component's columns to minimize `penalty` without changing their product.

    Within a tensor, the modes other than the first-updated one get equal penalty terms. The first-updated mode's term
    equals theirs or, if tensors share that mode, the sum over the tensors. A component near underflow is set to 0.
    """
    terms = state.compute_penalty_terms(penalty)
    is_nonzero = (terms > np.finfo(state.factors.dtype).tiny ** 0.5).all(axis=0)
    log_terms = np.log(np.where(is_nonzero, terms, 1.0))
    first_mode = state.sweep_order[0].index
    other_modes = [[mode for mode in tensor.modes if mode != first_mode] for tensor in state.tensors]
    log_means = np.array([log_terms[modes].mean(axis=0) for modes in other_modes])
    mode_counts = np.array([[len(modes)] for modes in other_modes])

    log_shift = np.zeros(log_terms.shape[1])  # The change in the logarithm of the first mode's term.
    for _ in range(_NEWTON_STEPS):
        other_terms = np.exp(log_means - log_shift / mode_counts)
        derivative = 1 + (other_terms / mode_counts).sum(axis=0) / other_terms.sum(axis=0)
        log_shift -= (log_terms[first_mode] + log_shift - np.log(other_terms.sum(axis=0))) / derivative

    log_targets = log_terms + log_shift
    for modes, log_target in zip(other_modes, log_means - log_shift / mode_counts, strict=True):
        log_targets[modes] = log_target
    exponent = 1 if penalty.is_l1 else 2
    state.factors.rescale_components(np.where(is_nonzero, np.exp((log_targets - log_terms) / exponent), 0.0))


def compute_importances(state: FactorState, validation_set: ValidationSet) -> Array:
    """Return the relative increase in the squared error of `validation_set` when each component is removed.

    The importance of a degenerate component is capped below MIN_IMPORTANCE.
    """
    factors = state.factors
    state.compute_estimates(validation_set)
    errors = validation_set.values - validation_set.estimates
    table_rows = validation_set.table_rows.reshape(len(errors) + TILE_SIZE, -1)[: len(errors)]
    sums = np.zeros(factors.rank + 1)  # The increase for each component, followed by the squared error itself.
    sums[-1] = errors @ errors
    for subset in reversed(state.list_batches()):  # The last batch is still active, which saves one activation.
        if not subset.components:
            continue
        factors.activate_subset(subset)
        factors.fill_unseen_rows()
        for start in range(0, len(errors), _ENTRIES_PER_BATCH):
            span = slice(start, start + _ENTRIES_PER_BATCH)
            estimates = functools.reduce(np.multiply, (factors.table.take(rows, axis=0) for rows in table_rows[span].T))
            increases = 2 * errors[span] @ estimates + np.einsum("ek,ek->k", estimates, estimates)
            sums[list(subset.components)] += increases[: len(subset.components)]
    state.comm.allreduce_sum(sums)
    importances = sums[:-1] / max(sums[-1], 1e-300)
    capped_importances = importances.clip(max=MIN_IMPORTANCE / 10)
    return state.comm.broadcast(np.where(_detect_degenerate_components(state), capped_importances, importances))


def orthogonalize_components(state: FactorState) -> None:
    """Replace the components of an uncoupled matrix with its scaled singular vectors. Higher orders are unchanged.

    Only a matrix is invariant to mixing its components. All columns must be excluded from the residuals.
    """
    if len(state.modes) > 2:
        return
    mode_columns = [columns[: state.factors.rank] for columns in state.factors.local_columns]
    gram_roots = []
    inverse_roots = []
    for columns in mode_columns:
        eigenvalues, eigenvectors = np.linalg.eigh(state.comm.allreduce_sum(np.matmul(columns, columns.T, dtype=float)))
        norms = np.sqrt(np.where(eigenvalues > 1e-15 * eigenvalues[-1], eigenvalues, 0))
        gram_roots.append(eigenvectors * norms)
        inverse_roots.append(eigenvectors * np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0))
    left, singular_values, right = np.linalg.svd(gram_roots[0].T @ gram_roots[1])
    for columns, inverse_root, rotation in zip(mode_columns, inverse_roots, (left, right.T), strict=True):
        # Broadcast, because the sign of a singular vector is arbitrary and can differ between CPU types.
        columns[:] = state.comm.broadcast(inverse_root @ rotation * np.sqrt(singular_values)).T @ columns
    state.factors.previous_columns = None
    state.factors.active_subset = None


def find_negligible_components(state: FactorState, max_mean_square: float) -> list[int]:
    """Return the components whose mean square over all cells of the main tensor is at most `max_mean_square`."""
    modes = state.tensors[0].modes
    mean_squares = state.compute_penalty_terms(Penalty(0.0))[modes] / [[state.modes[mode].length] for mode in modes]
    return np.flatnonzero(mean_squares.prod(axis=0) <= max_mean_square).tolist()


def prune_redundant_components(
    state: FactorState, validation_mse: float
) -> tuple[ModelFactors, ModelFactors | None] | None:
    """Return the model without its redundant components, and that model with one more removed (None at rank 1).

    Return None if no component is redundant, or if no clear gap separates the removal costs of redundant and required
    components. Costs are compared with `validation_mse`. The remaining components are refitted after each removal.
    """
    geometry = ModelGeometry(state)
    full_model = state.factors.local_columns
    min_required_cost = _MIN_REQUIRED_COST * validation_mse
    model = full_model
    total_cost = 0.0
    max_removed_cost = 1e-4 * validation_mse
    while total_cost < _MAX_PRUNING_COST * validation_mse:
        estimated_costs = geometry.compute_removal_costs(model)
        reduced_model = None
        cost = np.inf
        if len(estimated_costs) > 1:
            reduced_model = [np.delete(columns, estimated_costs.argmin(), axis=0) for columns in model]
            is_significant = estimated_costs.min() > _MIN_REQUIRED_COST / 10 * validation_mse
            geometry.project_model(reduced_model, [(1.0, full_model)], _PROJECTION_SWEEPS if is_significant else 1)
            cost = geometry.compute_distance(reduced_model, full_model) - total_cost
        is_required = min(cost, estimated_costs.min()) > max(_MIN_COST_RATIO * max_removed_cost, min_required_cost)
        if is_required and model is not full_model:
            return model, reduced_model
        if reduced_model is None:
            break
        model = reduced_model
        total_cost += cost
        max_removed_cost = max(max_removed_cost, cost)
    return None


def _detect_degenerate_components(state: FactorState) -> Array:
    """Return a mask of the components whose column in every mode is nearly a linear combination of the others.

    ALS can converge to three components that represent two. Each then seems required, as it cancels the others' errors.
    """
    rank = state.factors.rank
    local_grams = np.array([columns[:rank] @ columns[:rank].T for columns in state.factors.local_columns], np.float64)
    grams = state.comm.allreduce_sum(local_grams)
    norms = np.sqrt(np.einsum("mkk->mk", grams)).clip(min=1e-150)
    cosines = grams / norms[:, :, None] / norms[:, None, :] + 1e-4 * np.eye(rank)
    # The fraction of a column's squared norm that lies outside the span of the others, maximized over the modes.
    independent_fractions = (1 / np.einsum("mkk->mk", np.linalg.inv(cosines))).max(axis=0)
    return independent_fractions < _DEGENERACY_RATIO * np.median(independent_fractions)
