"""The logger, and the utility functions that every layer uses."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from mpifact.errors import format_user_message

Array = npt.NDArray[Any]
log = logging.getLogger("mpifact")


def _format_log_record(record: logging.LogRecord) -> bool:
    record.msg = format_user_message(record.msg)
    return True


log.addFilter(_format_log_record)


@contextlib.contextmanager
def enable_verbose_logging(verbose: bool) -> Iterator[None]:
    """If `verbose`, enable INFO logging inside the block, with a stderr handler if the caller has set no handler."""
    with contextlib.ExitStack() as stack:
        if verbose and not log.isEnabledFor(logging.INFO):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.INFO)
        if verbose and not log.hasHandlers():
            handler = logging.StreamHandler()
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
        yield


@contextlib.contextmanager
def mute_log() -> Iterator[None]:
    """Disable logging inside the block, for example to reread an input whose messages were already logged."""
    was_disabled = log.disabled
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = was_disabled


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with ~ expanded to the home directory. A shell does not expand it in --output=~/x."""
    # Path.expanduser raises for a file name such as ~data.csv.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def get_physical_memory() -> int:
    """Return the machine's memory in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def concatenate_ranges(starts: Array, stops: Array) -> Array:
    """Return the concatenation of `range(start, stop)` for each pair of `starts` and `stops`.

    >>> concatenate_ranges(np.array([5, 9, 0]), np.array([8, 9, 2])).tolist()
    [5, 6, 7, 0, 1]
    """
    counts = stops - starts
    return np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts)


def sort_distinct(values: Array) -> Array:
    """Return the distinct `values` in ascending order. Without counts, `np.unique` imports the slow `numpy.ma`.

    >>> sort_distinct(np.array([3, 1, 3])).tolist()
    [1, 3]
    """
    return np.unique(values, return_counts=True)[0]


def format_count(number: int, noun: str) -> str:
    """Return `number` with thousands separators, followed by the singular or plural of `noun`.

    >>> format_count(1, "entry"), format_count(1200, "entry"), format_count(2, "process")
    ('1 entry', '1,200 entries', '2 processes')
    """
    return f"{number:,} {noun if number == 1 else _to_plural(noun)}"


def _to_plural(noun: str) -> str:
    if noun.endswith("y"):
        return noun[:-1] + "ies"
    if noun.endswith("s"):
        return noun + "es"
    return noun + "s"


def format_truncated_list(names: Sequence[str], max_count: int = 8) -> str:
    """Return the first `max_count` of `names`, separated by commas, with an ellipsis if any are omitted.

    >>> format_truncated_list(["a", "b", "c"], 2)
    'a, b, ...'
    """
    items = list(names[:max_count])
    if len(names) > max_count:
        items.append("...")
    return ", ".join(items)


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
