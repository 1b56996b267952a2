"""Classify column names, and look up columns and modes by name."""

import re
import unicodedata
from collections.abc import Sequence

from mpifact.errors import InputError, require
from mpifact.io.parsing.time_bins import UNITS

# The column names that identify the value column at any position.
VALUE_NAMES = ("value", "val", "rating", "score", "weight", "count")
NOTE_NAMES = ("note", "notes", "remark", "remarks", "comment", "comments", "description")
TOTAL_NAMES = ("total", "totals", "grandtotal", "subtotal")
USER_NAMES = ("user", "customer", "client", "visitor", "account", "member")
_COUNT_PATTERN = re.compile(
    r"clicks|plays|views|visits|purchases|qty|quantity|freq(uency)?"
    r"|(play|view|click|visit|event|edge|packet|purchase|order|listen|word|item|total|n)?counts?"
)
_COUNT_SUFFIX_PATTERN = re.compile(r"(?i:[\W_]counts?)$|[a-z]Counts?$")
_QUANTITY_PATTERN = re.compile(r"n|num|amount|total|stars|sales")
_ID_PATTERN = re.compile(
    r"(head|relation|rel|tail|subject|predicate|object|entity|source|target|src|dst|dest|destination|origin|from|to"
    r"|sender|recipient|receiver|node|host|port|user|item|customer|client|product|shop|store|movie|song|artist|author"
    r"|person|patient|student|sample|sensor|station|site|region|country|city|zip|gene|drug|tag|category|role|permission"
    r"|row|col|column|mode|index|idx|key|code|name|i|j|k|year|quarter|month|week|weekday|day|date|hour|time|timestamp"
    r"|when|where|t|layer|sku|isbn|asin|article|visitor|account|device)\d*"
)
_ID_SUFFIX_PATTERN = re.compile(r"(?i:(^|[\W_])id|[\W_]no\.?)$|[a-z](Id|ID)$")


def normalize_name(name: str) -> str:
    """Return `name` without case, spaces or underscores, for comparison. An unnamed mode becomes its number.

    >>> normalize_name("User ID") == normalize_name("user_id"), normalize_name("mode 2")
    (True, '2')
    """
    folded_name = re.sub(r"^mode (?=\d+$)", "", unicodedata.normalize("NFKC", name).casefold().strip())
    return re.sub(r"[\s_]+", "", folded_name)


def is_id_name(name: str) -> bool:
    """Return whether `name` is typical of a column of ids, such as "user", "userid" or "order_no"."""
    normalized_name = normalize_name(name)
    return bool(
        _ID_PATTERN.fullmatch(normalized_name)
        or _ID_PATTERN.fullmatch(normalized_name.removesuffix("id"))
        or _ID_SUFFIX_PATTERN.search(name)
    )


def is_generic_value_name(name: str) -> bool:
    """Return whether `name` is "value" or "val", which unlike "score" cannot be one of several variables."""
    return normalize_name(name) in ("value", "val")


def is_quantity_name(name: str) -> bool:
    """Return whether `name` is typical of a column of values, counts or amounts."""
    normalized_name = normalize_name(name)
    return normalized_name in VALUE_NAMES or is_count_name(name) or bool(_QUANTITY_PATTERN.fullmatch(normalized_name))


def is_count_name(name: str) -> bool:
    """Return whether `name` is typical of a column of counts.

    >>> [is_count_name(name) for name in ("play_count", "retryCount", "Qty", "discount", "account")]
    [True, True, True, False, False]
    """
    return bool(_COUNT_SUFFIX_PATTERN.search(name) or _COUNT_PATTERN.fullmatch(normalize_name(name)))


def stem_name(name: str) -> str:
    """Return the normalized `name` without a plural ending or a suffix such as "id".

    >>> {stem_name(name) for name in ("user", "Users", "userId", "user_name")}
    {'user'}
    """
    return re.sub(r"(?<=..)(id|name|code|no)?s?$", "", normalize_name(name))


def is_column_name(cell: str) -> bool:
    """Return whether `cell` is a typical column name, with several characters and no digits."""
    return len(cell) > 1 and not re.search(r"\d", cell) and (is_id_name(cell) or is_quantity_name(cell))


def find_name_index(names: Sequence[str], query: str) -> int | None:
    """Return the index of the only exact match of `query` in `names`, or else the only normalized match, or None."""
    exact_matches = [name == query.strip() for name in names]
    normalized_matches = [normalize_name(name) == normalize_name(query) for name in names]
    for matches in (exact_matches, normalized_matches):
        if sum(matches) == 1:
            return matches.index(True)
    return None


def resolve_column(names: Sequence[str], query: str, option: str, plural_noun: str = "columns") -> int:
    """Return the index in `names` of `query`, a name or a 1-based number. With no header, `names` are empty strings.

    Raises InputError, which cites `option` and calls the items `plural_noun`, if there is no unique match.
    """
    index = find_name_index(names, query)
    if query.strip() and index is not None:
        return index
    normalized_query = normalize_name(query)
    match_count = sum(bool(name) and normalize_name(name) == normalized_query for name in names)
    require(
        not match_count, f"{option} names {query!r}, and {match_count} {plural_noun} have that name; pass its number"
    )
    if normalized_query.isdecimal() and 1 <= int(normalized_query) <= len(names):
        return int(normalized_query) - 1
    choices = ", ".join(names) if any(names) else f"numbered 1 to {len(names)}, with no header"
    unit_hint = f"; a time's units are {', '.join(UNITS)}" if ":" in query else ""
    raise InputError(f"{option} names {query!r}, but the {plural_noun} are {choices}{unit_hint}")


def resolve_mode(names: Sequence[str], query: str, option: str) -> int:
    """Return the index of the mode `query`, which is one of `names` or a 1-based number. An error cites `option`."""
    display_names = [str(mode + 1) if name.isdecimal() else name for mode, name in enumerate(names)]
    return resolve_column(display_names, query, option, "modes")


def find_permutation(names: Sequence[str], expected_names: Sequence[str]) -> list[int] | None:
    """Return the index in `names` of each of `expected_names`, or None unless they differ only in order."""
    keys = list(map(normalize_name, names))
    expected_keys = list(map(normalize_name, expected_names))
    if keys == expected_keys or sorted(keys) != sorted(set(expected_keys)) or any(map(str.isdecimal, keys)):
        return None
    return [keys.index(key) for key in expected_keys]
