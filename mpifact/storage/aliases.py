"""Normalize id aliases: the alternative representations that programs produce when they load and save a table."""

import contextlib
import re
import unicodedata
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np

MIDNIGHT_SUFFIX = " 00:00:00"
_FLOAT_PATTERN = r"-?(0|[1-9][0-9]{0,29})(\.[0-9]+|(\.[0-9]+)?[eE][-+][0-9]{2})"
_TIMESTAMP_PATTERN = r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:.*"
# The next two patterns have RE2 syntax, for Arrow.
DECOMPOSED_PATTERN = r"[\p{M}\x{1100}-\x{11FF}]"  # Matches combining marks and Hangul jamo.
# Matches every id that `normalize_id` may change.
ALIAS_PATTERN = (
    rf"^({_FLOAT_PATTERN}|{_TIMESTAMP_PATTERN}|.* days{MIDNIGHT_SUFFIX}|(?i:true|false)|'.*)$|{DECOMPOSED_PATTERN}"
)


def normalize_id(label: str) -> str:
    """Return the canonical form of `label`.

    >>> [normalize_id(label) for label in ("7.0", "1e+10", "0.50", "007", "TRUE", "2024-03-01T00:00", "'=1+1")]
    ['7', '10000000000', '0.5', '007', 'True', '2024-03-01', '=1+1']
    """
    if re.fullmatch(_FLOAT_PATTERN, label):
        number = Decimal(label)
        return str(int(number)) if number == int(number) else repr(_shorten_float32(float(number)))
    if re.fullmatch(_TIMESTAMP_PATTERN, label):
        with contextlib.suppress(ValueError, OverflowError):
            timestamp = datetime.fromisoformat(label)
            return str(timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp).removesuffix(MIDNIGHT_SUFFIX)
    if label.casefold() in ("true", "false"):
        return label.capitalize()
    return unicodedata.normalize("NFC", re.sub(r"^'(?=[-=+@'0-9])", "", label).removesuffix(MIDNIGHT_SUFFIX))


def _shorten_float32(number: float) -> float:
    """Return the shortest decimal of a float32 that was widened to `number`, or else `number`.

    >>> _shorten_float32(0.10000000149011612), _shorten_float32(0.1000000001)
    (0.1, 0.1000000001)
    """
    narrowed = np.float32(number)
    return float(str(narrowed)) if float(narrowed) == number else number
