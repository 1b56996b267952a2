"""Convert dataclasses to JSON values and back, with an explicit type tag and version on each.

A tag names a class in saved files, so the class itself may be renamed or moved. If a release removes or renames a
field, or changes its meaning, it increments the version and adds a migration. A new field with a default needs neither.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from mpifact.errors import InputError, require

TYPE_KEY = "@type"
VERSION_KEY = "@version"

_classes_by_tag: dict[str, type] = {}
_headers_by_class: dict[type, dict[str, Any]] = {}


def serializable[T](tag: str, version: int = 1) -> Callable[[type[T]], type[T]]:
    """Return a decorator that registers a dataclass under `tag`."""

    def register_class(dataclass_type: type[T]) -> type[T]:
        assert tag not in _classes_by_tag, f"the type tag {tag!r} is registered twice"
        _classes_by_tag[tag] = dataclass_type
        _headers_by_class[dataclass_type] = {TYPE_KEY: tag, VERSION_KEY: version}
        return dataclass_type

    return register_class


def serialize(value: Any) -> Any:
    """Return `value` with each registered dataclass in it replaced by a tagged dictionary. Tuples become lists."""
    if dataclasses.is_dataclass(value):
        fields = {field.name: serialize(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return _headers_by_class[type(value)] | fields
    if isinstance(value, dict):
        return {key: serialize(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [serialize(item) for item in value]
    return value


def deserialize(value: Any) -> Any:
    """Return the inverse of `serialize`. Raises InputError for an unknown tag, version or field."""
    if isinstance(value, list):
        return [deserialize(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: deserialize(item) for key, item in value.items()}
    if TYPE_KEY not in fields:
        return fields
    tag = fields.pop(TYPE_KEY)
    version = fields.pop(VERSION_KEY, None)
    require(tag in _classes_by_tag, f"the saved state has the unknown type {tag!r}; upgrade mpifact to open it")
    dataclass_type = _classes_by_tag[tag]
    expected_version = _headers_by_class[dataclass_type][VERSION_KEY]
    require(
        version == expected_version,
        f"the saved state has version {version} of {tag!r}, expected {expected_version}; upgrade mpifact to open it",
    )
    try:
        return dataclass_type(**fields)
    except TypeError as error:
        raise InputError(f"the saved state has an unknown or missing field in {tag!r}: {error}") from None
