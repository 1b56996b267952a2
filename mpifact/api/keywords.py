"""Typed declarations of the keywords that several public functions share.

To add a reading keyword, add a field to `ReadOptions`, its type to `ReadKeywords`, and its description to
`parameters.PARAMETER_DOCS`. `tests/test_structure.py` checks that the three agree.
"""

import dataclasses
import functools
import inspect
import os
import typing
from collections.abc import Callable, Collection, Sequence
from typing import Literal, TypedDict

from mpifact.settings import Settings

PathLike = str | os.PathLike[str]
Columns = str | Sequence[str | int]
MissingValues = float | str | Sequence[float | str]


class ReadKeywords(TypedDict, total=False):
    """The fields of `ReadOptions`, with the types that a caller may pass."""

    modes: Columns | None
    value: str | int | None
    wide: bool
    long: bool
    baskets: bool
    missing: MissingValues | None
    strip_flags: bool
    blank_is_zero: bool
    shape: Sequence[int] | None
    empty_bins: Literal["keep", "drop"] | None
    duplicates: Literal["keep", "mean", "sum", "last"]
    same_ids: Columns | None
    sheet: str | None
    header: bool | None
    separator: str | None
    decimal: Literal[".", ","] | None
    date_format: str | None
    encoding: str
    memory: int | None


class OutputKeywords(TypedDict, total=False):
    """The fields of `OutputOptions`, with the types that a caller may pass."""

    output: PathLike | None
    force: bool
    text: bool
    resume: bool
    checkpoint_interval: float | None
    verbose: bool


def expand_keywords[**P, T](*settings_classes: type[Settings]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that makes `**keywords: Unpack[SomeTypedDict]` behave like explicit keyword-only parameters.

    `inspect.signature` and `help` list each key with its type and default, an unknown keyword raises TypeError, and the
    function receives every key. A key's default is that of the field with its name in `settings_classes`, or None.

    >>> from mpifact.runtime.settings import OutputOptions
    >>> @expand_keywords(OutputOptions)
    ... def get_force(**keywords: typing.Unpack[OutputKeywords]):
    ...     return keywords["force"]
    >>> get_force(), inspect.signature(get_force).parameters["text"]
    (False, <Parameter "text: bool = True">)
    """
    field_defaults = {field.name: field.default for cls in settings_classes for field in dataclasses.fields(cls)}

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)
        *explicit_parameters, variadic_parameter = signature.parameters.values()
        (typed_dict,) = typing.get_args(variadic_parameter.annotation)
        expanded_parameters = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field_defaults.get(name), annotation=hint)
            for name, hint in typing.get_type_hints(typed_dict).items()
        ]
        signature = signature.replace(parameters=[*explicit_parameters, *expanded_parameters])
        defaults = {parameter.name: parameter.default for parameter in expanded_parameters}

        @functools.wraps(function)
        def call_with_defaults(*arguments: P.args, **keywords: P.kwargs) -> T:
            _reject_unknown_keywords(function.__qualname__, keywords, signature.parameters)
            for name, default in defaults.items():
                keywords.setdefault(name, default)
            return function(*arguments, **keywords)

        call_with_defaults.__signature__ = signature  # type: ignore[attr-defined]
        return call_with_defaults

    return decorate


def _reject_unknown_keywords(function_name: str, names: Collection[str], valid_names: Collection[str]) -> None:
    """Raise TypeError, in the interpreter's wording, for the first of `names` that is not in `valid_names`."""
    for name in names:
        if name not in valid_names:
            import difflib

            message = f"{function_name}() got an unexpected keyword argument {name!r}"
            if suggestions := difflib.get_close_matches(name, valid_names, n=1):
                message += f". Did you mean {suggestions[0]!r}?"
            raise TypeError(message)
