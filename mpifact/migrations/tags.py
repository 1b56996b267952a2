"""Build the tagged dictionaries that `runtime/serialization.py` reads, without importing the classes that they name."""

from typing import Any

# The state fields common to Boolean and completion fits, mapped from checkpoint version 2 names to current names.
COMMON_STATE_FIELDS = {
    "phase": "phase",
    "preparation": "preparation",
    "history": "history",
    "losses": "losses",
    "is_settled": "has_converged",
    "ranks": "ranks",
    "draws": "rng_stream_count",
}


def create_tagged(tag: str, saved_fields: dict[str, Any], field_names: dict[str, str]) -> dict[str, Any]:
    """Return version 1 of the type `tag`, with the `saved_fields` that `field_names` maps to a current name."""
    fields = {field_names[name]: value for name, value in saved_fields.items() if name in field_names}
    return {"@type": tag, "@version": 1, **fields}
