"""Convert the state of a Boolean fit from checkpoint version 2 to version 3."""

from typing import Any

from mpifact.migrations.tags import COMMON_STATE_FIELDS, create_tagged


def migrate_state(saved_state: dict[str, Any]) -> dict[str, Any]:
    """Return the tagged fit state. It has no search state, so a search restarts from the best saved factors."""
    return create_tagged("boolean.run", saved_state, COMMON_STATE_FIELDS | {"covers": "covers"})
