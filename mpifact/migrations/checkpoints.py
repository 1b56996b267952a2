"""Convert a checkpoint of any released format version to the current version."""

from typing import Any

from mpifact.common import Array
from mpifact.migrations import boolean, completion, version1


def migrate_checkpoint(
    version: int, metadata: dict[str, Any], arrays: dict[str, Array], value_scales: list[float] | None
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the serialized state and the arrays. `value_scales` is set for completion and None for DBTF."""
    state = metadata["state"]
    if version < 2:
        state, arrays = version1.migrate_checkpoint(metadata, arrays, value_scales)
    if version < 3:
        state = boolean.migrate_state(state) if value_scales is None else completion.migrate_state(state)
    return state, arrays
