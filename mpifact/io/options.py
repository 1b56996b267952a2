"""The read options of an input, the resulting schema, and the caller's requirements for the input."""

import dataclasses
import io
import math
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from mpifact.errors import InputError, require
from mpifact.io.parsing import time_bins
from mpifact.settings import Settings
from mpifact.storage import limits
from mpifact.storage.ids import Ids

Form = Literal["long", "wide", "baskets"]
_COLUMN_CODE_PATTERN = re.compile(r"(.+):([-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?)", re.IGNORECASE)
_INFINITY_PATTERN = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)


def _normalize_missing(missing: Any) -> tuple[Any, ...] | None:
    """Return one or several values of --missing as a tuple. An infinity becomes text, since JSON has no infinity."""
    if missing is None:
        return None
    values = missing if isinstance(missing, Iterable) and not isinstance(missing, str) else [missing]
    return tuple(str(value) if value in (-math.inf, math.inf) else value for value in values) or None


def _parse_mode_column(mode: str) -> tuple[str, str | None]:
    """Return the column name and the time unit (or None) in `mode`, an item of --modes."""
    name, colon, suffix = mode.rpartition(":")
    unit = suffix.strip().lower()
    return (name, unit) if colon and time_bins.is_unit(unit) else (mode, None)


@dataclass(frozen=True)
class ReadOptions(Settings):
    """The options for reading an input. Options that are not set are inferred from the input."""

    modes: tuple[str, ...] | None = None
    value: str | None = None
    wide: bool = False
    long: bool = False
    baskets: bool = False
    missing: tuple[float | str, ...] | None = None
    strip_flags: bool = False
    blank_is_zero: bool = False
    shape: tuple[int, ...] | None = None
    empty_bins: Literal["keep", "drop"] | None = None
    duplicates: Literal["keep", "mean", "sum", "last"] = "keep"
    same_ids: tuple[str, ...] | None = None
    sheet: str | None = None
    header: bool | None = None
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    encoding: str = "utf-8"
    memory: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "missing", _normalize_missing(self.missing))
        super().__post_init__()

    def validate(self) -> None:
        require(self.wide + self.long + self.baskets < 2, "pass only one of --wide, --long and --baskets")
        require(not (self.baskets and (self.modes or self.value)), "--baskets cannot be used with --modes or --value")
        if self.shape is not None:
            require(min(self.shape) > 0, f"--shape must be >= 1 in every mode, got {min(self.shape)}")
            require(
                sum(self.shape) <= limits.MAX_ROWS,
                f"--shape must total at most {limits.MAX_ROWS:,} rows (the limit), got {sum(self.shape):,}",
            )
        if self.same_ids and self.same_ids != ("none",):
            require(
                len(self.same_ids) > 1, f"--same-ids must list at least 2 modes or be 'none', got {self.same_ids[0]!r}"
            )
        require(self.separator != "", "--separator is empty")
        self.require_at_least(1, "memory")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise InputError(
                f"--encoding={shlex.quote(self.encoding)} is not a text encoding that Python supports"
            ) from None

    @property
    def mode_columns(self) -> list[tuple[str, str | None]]:
        """The column name and the time unit (or None) of each item of `modes`.

        >>> ReadOptions(modes="when:month,user:token").mode_columns
        [('when', 'month'), ('user:token', None)]
        """
        return [_parse_mode_column(mode) for mode in self.modes or ()]

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The numbers in `missing`, infinities included.

        >>> ReadOptions(missing=["-999", "-Inf", "n.a."]).missing_numbers
        [-999.0, -inf]
        """
        values = self.missing or ()
        return [float(value) for value in values if isinstance(value, float) or _INFINITY_PATTERN.fullmatch(value)]

    @property
    def column_codes(self) -> list[tuple[str, float]]:
        """The column name and the numeric value of each COLUMN:VALUE in `missing`.

        >>> ReadOptions(missing=["age:999", -1, ":"]).column_codes
        [('age', 999.0)]
        """
        matches = [_COLUMN_CODE_PATTERN.fullmatch(value) for value in self.missing or () if isinstance(value, str)]
        return [(match[1], float(match[2])) for match in matches if match]

    @property
    def infers_codes(self) -> bool:
        """Whether a number that `missing` does not list may be detected as a missing-value code."""
        return "none" not in (self.missing or ())

    @property
    def merges_rows(self) -> bool:
        """Whether rows of a wide table may share ids, because `modes` bins them or `duplicates` aggregates them."""
        return self.duplicates != "keep" or any(unit for _, unit in self.mode_columns)

    @property
    def specifies_form(self) -> bool:
        """Whether `wide`, `long`, `modes` or `value` is set."""
        return bool(self.wide or self.long or self.modes or self.value)

    def get_format_options(self) -> ReadOptions:
        """Return the options that also apply to test, query and coupled files, which share a format but no schema."""
        return ReadOptions(
            missing=self.missing, strip_flags=self.strip_flags, blank_is_zero=self.blank_is_zero,
            separator=self.separator, decimal=self.decimal, date_format=self.date_format, encoding=self.encoding,
        )  # fmt: skip


@dataclass(frozen=True)
class Origin:
    """The schema that a tensor was read with. Its store and models save it, to parse related files in the same way.

    The field names are stored in files. A field that a file lacks takes its default.
    """

    how: str = ""  # A description for log messages and the summary's `read_as`.
    form: Form | None = None
    header: list[str] | None = None
    width: int | None = None  # The column count of the input table.
    columns: list[int] | None = None  # The indices of the mode columns.
    value: str | None = None  # The name of the value column.
    value_column: int | None = None
    value_columns: list[int] | None = None  # The indices of all value columns.
    # The indices of the label columns that are not modes.
    attribute_columns: list[int] = dataclasses.field(default_factory=list)
    row_count: int | None = None  # The row count of the input table, set only for a wide table.
    label_checksum: str | None = None  # The checksum of the first labels of a wide table with numbered records.
    # The zero-based indices of a wide table's summary rows.
    summary_rows: list[int] = dataclasses.field(default_factory=list)
    # The summary ids of each mode of a long table.
    summary_ids: list[list[str]] = dataclasses.field(default_factory=list)
    units: list[str | None] = dataclasses.field(default_factory=list)  # The time unit of each binned mode.
    date_format: str | None = None
    missing: tuple[float | str, ...] | None = None
    has_only_modes: bool = False  # Whether a Boolean entry list was read with all its columns in --modes.

    def __post_init__(self) -> None:
        object.__setattr__(self, "missing", _normalize_missing(self.missing))

    def get_unit(self, mode: int) -> str | None:
        """Return the time unit that bins `mode`, or None."""
        return self.units[mode] if self.units else None


@dataclass(frozen=True)
class ReferenceSchema:
    """The modes of a tensor or model that another input, such as a test file, must match."""

    names: Sequence[str]
    ids: Sequence[Ids]
    origin: Origin
    header: bool | None = None  # The fit's --header, used if `names` and `ids` do not determine the first row's role.


@dataclass(frozen=True)
class InputSpec:
    """The caller's requirements for an input.

    The input has all the modes of `reference`, or shares the one mode of `coupled_reference`, if either is set.
    """

    kind: Literal["ones", "values", "either", "cells"]
    reference: ReferenceSchema | None = None
    coupled_reference: ReferenceSchema | None = None
    # Whether each cell's duplicate count or event count is stored as its value, if `kind` is "ones".
    keep_counts: bool = False
    # Whether unknown cells are stored with a sentinel value, if `kind` is "ones". None means if unknown cells occur.
    keep_unknown: bool | None = False
    # Whether an entry list without a value column is read as event counts, if `kind` is "values".
    allow_events: bool = False
    # The method that assigns ids to a table's rows:
    #   inferred: by schema inference;
    #   training: with the ids used in the fit, because the input is the training table;
    #   numbered: by row number, for new records;
    #   literal:  from every label column, without detecting attributes, summaries or missing-value codes.
    row_id_policy: Literal["inferred", "training", "numbered", "literal"] = "inferred"

    def defaults_to_baskets(self, read_options: ReadOptions) -> bool:
        """Return whether `reference` was read from baskets, `kind` is "ones", and `read_options` specify no form."""
        has_basket_reference = self.reference is not None and self.reference.origin.form == "baskets"
        return has_basket_reference and self.kind == "ones" and not read_options.specifies_form
