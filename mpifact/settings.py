"""The base class of settings: frozen dataclasses whose fields are converted and validated on construction."""

import dataclasses
import functools
import math
import os
import types
import typing
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, Literal, Self

from mpifact.errors import InputError, require

_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "True or False", str: "a string"}
_get_field_types: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Each field accepts a value of its annotated type, or the string that the command line passes for it."""

    def __post_init__(self) -> None:
        for name, field_type in _get_field_types(type(self)).items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, _convert_value(value, field_type))
            except TypeError, ValueError:
                message = f"{to_option_name(name)} must be {_describe_type(field_type)}, got {value!r}"
                raise InputError(message) from None
        self.validate()

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Return settings from the items of `keywords` that name a field, and remove those items from `keywords`."""
        field_names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: keywords.pop(name) for name in field_names if name in keywords})

    def validate(self) -> None:
        """Raise `InputError` if a field is out of range or conflicts with another field."""

    def require_at_least(self, minimum: float, *field_names: str) -> None:
        """Raise `InputError` if the value of any field in `field_names` is a number below `minimum`."""
        for name in field_names:
            value = getattr(self, name)
            if isinstance(value, int | float):
                require(value >= minimum, f"{to_option_name(name)} must be >= {minimum}, got {value}")

    def to_dict(self) -> dict[str, Any]:
        """Return the field values by name, without the trailing underscore of a name such as `lambda_`."""
        return {name.rstrip("_"): value for name, value in dataclasses.asdict(self).items()}


def to_option_name(keyword: str) -> str:
    """Return the command-line option for the Python `keyword`.

    >>> to_option_name("lambda_"), to_option_name("lambda_bias")
    ('--lambda', '--lambda-bias')
    """
    return "--" + keyword.rstrip("_").replace("_", "-")


def _convert_value(value: Any, target_type: Any) -> Any:
    """Return `value` converted to `target_type`. Raises `ValueError` or `TypeError` if that is impossible."""
    origin = typing.get_origin(target_type)
    type_arguments = typing.get_args(target_type)
    if origin in (types.UnionType, typing.Union):
        for member_type in sorted(type_arguments, key=lambda member_type: member_type is not types.NoneType):
            try:
                return _convert_value(value, member_type)
            except TypeError, ValueError:
                continue
    elif origin is Literal:
        if value in type_arguments:
            return value
    elif origin is tuple:
        items = tuple(_convert_value(None if item == "" else item, type_arguments[0]) for item in _split_items(value))
        if items:
            return items
    elif target_type is int:
        if isinstance(value, str | Integral) and not isinstance(value, bool):
            return int(value)
    elif target_type is float:
        if math.isfinite(float(value)):
            return float(value)
    elif target_type is str:
        if isinstance(value, str | Integral | os.PathLike):
            return str(value)
    elif isinstance(value, target_type):
        return value
    raise ValueError(value)


def _split_items(value: Any) -> Iterable[Any]:
    """Return the items of `value`, which is a comma-separated string, an iterable or a single item."""
    if isinstance(value, str):
        return value.split(",")
    return value if isinstance(value, Iterable) else [value]


def _describe_type(field_type: Any) -> str:
    """Return the description of `field_type` for an error message, such as "an integer or 'auto'"."""
    origin = typing.get_origin(field_type)
    type_arguments = typing.get_args(field_type)
    if origin is Literal:
        return " or ".join(map(repr, type_arguments))
    if origin is tuple:
        return f"a list in which each item is {_describe_type(type_arguments[0])}"
    if origin:
        return " or ".join(_describe_type(member) for member in type_arguments if member is not types.NoneType)
    return _TYPE_DESCRIPTIONS[field_type]
