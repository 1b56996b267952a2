"""Convert the state of a completion fit, and a model's saved hyperparameters, from format version 2 to version 3."""

import math
from typing import Any

from mpifact.migrations.tags import COMMON_STATE_FIELDS, create_tagged

Fields = dict[str, Any]

# Field name mappings, one per serialized type: from the version 2 name to the current name.
_STATE_FIELDS = COMMON_STATE_FIELDS | {
    "is_baseline": "is_baseline",
    "units": "value_scales",
    "errors": "squared_errors",
    "sweeps": "sweep_count",
    "summary": "summary",
}
_PENALTY_FIELDS = {
    "lambda_": "lambda_",
    "weighted": "count_exponent",
    "lambda_bias": "lambda_bias",
    "weighted_bias": "is_bias_weighted",
    "pooling": "pooling",
    "l1": "is_l1",
    "nonneg": "is_nonnegative",
    "robust_scale": "robust_scale",
    "absent_weight": "absent_weight",
}
_NOISE_FIELDS = {"precisions": "precisions", "tail": "inverse_dof", "most": "max_precision", "shapes": "gamma_shapes"}
_SPLIT_FIELDS = {
    "part": "fraction",
    "sides": "block_shape",
    "telling_sides": "detection_block_shape",
    "share": "block_query_fraction",
    "pieces": "block_count",
    "empty": "empty_block_fraction",
}
_RESULT_FIELDS = {
    "errors": "rmse_by_gap",
    "weight_of_pieces": "block_weight",
    "calibration": "variance_coefficients",
    "plotted": "sample_pairs",
}
_SCHEDULE_FIELDS = {
    "name": "noise_model",
    "baseline_error": "baseline_error",
    "chains": "max_chain_count",
    "windows": "windows_per_chain",
    "started": "started_chain_count",
    "training_rmse": "first_chain_rmse",
}
_CHAIN_FIELDS = {
    "windows": "window_count",
    "averaged": "averaged_window_count",
    "weight": "total_weight",
    "scatter": "window_variance",
    "correlations": "correlations",
}


def migrate_state(saved_state: Fields) -> Fields:
    """Return the tagged state. It records no search stage, so a search restarts from the best saved factors."""
    state = create_tagged("completion.run", saved_state, _STATE_FIELDS)
    state |= migrate_hyperparameters(saved_state)
    state["epoch"] = _migrate_epoch(saved_state)
    chain = saved_state.get("chain")
    if chain and saved_state["phase"] == "iterations":
        state["chain"] = create_tagged("completion.chain", chain, _CHAIN_FIELDS) | _migrate_noise(chain)
    return state


def migrate_hyperparameters(saved: Fields) -> Fields:
    """Return the tagged penalty, validation result and chain schedule, omitting any that `saved` lacks.

    Version 3 values are returned unchanged.
    """
    penalty = saved.get("penalty")
    if penalty and "@type" in penalty:
        return saved
    migrated = {}
    if penalty:
        migrated["penalty"] = create_tagged("completion.penalty", penalty, _PENALTY_FIELDS)
    if result := saved.get("forecast"):
        split = create_tagged("completion.split", result["hold_out"], _SPLIT_FIELDS)
        migrated["validation_result"] = create_tagged("completion.validation_result", result, _RESULT_FIELDS)
        migrated["validation_result"]["split"] = split
    if schedule := saved.get("schedule"):
        migrated["schedule"] = create_tagged("completion.schedule", schedule, _SCHEDULE_FIELDS)
        migrated["schedule"] |= _migrate_noise(schedule)
    return migrated


def _migrate_noise(owner: Fields) -> Fields:
    return {"noise": create_tagged("completion.noise", owner["noise"], _NOISE_FIELDS)}


def _migrate_epoch(saved_state: Fields) -> Fields:
    field_names = {"epochs": "index", "streak": "consecutive_decrease_count", "subsets_done": "completed_subset_count"}
    losses = saved_state.get("losses") or [math.inf]
    epoch = create_tagged("completion.epoch", saved_state, field_names)
    return epoch | {"is_first": not saved_state.get("epochs"), "initial_loss": losses[-1]}
