"""The expected errors of mpifact, and message formatting. Each error is raised on every process of a job."""

import json
import re
import shlex

# A pattern that matches terminal control codes, line separators and bidirectional text controls.
_CONTROL_CHARACTERS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
# Matches an option with its value, if any. It also matches quoted text, so that options inside quotes are skipped.
_OPTION_PATTERN = re.compile(
    r"""(?<!\w)'[^']*'|"[^"]*"|(?<![^\s(])--(?P<name>[a-z][a-z-]+)"""
    r"""(=(?P<value>(?:'[^']*'|"'")+|[.,](?=\s|$)|\S*[^\s,;)]))?"""
)
_BOOLEAN_KEYWORDS = (
    "wide",
    "long",
    "baskets",
    "blank_is_zero",
    "strip_flags",
    "pivot",
    "header",
    "boolean",
    "force",
    "resume",
    "nonneg",
    "single",
    "seen",
    "implicit",
    "exact",
)
use_cli_option_names = False  # Whether messages use option names instead of Python keywords. Set by the CLI.


def escape_control_characters(text: str) -> str:
    r"""Return `text` with control characters replaced by backslash escapes, so that it is safe for a terminal.

    >>> print(escape_control_characters("\x1b[31mZoë"))
    \x1b[31mZoë
    """
    return re.sub(_CONTROL_CHARACTERS, lambda match: ascii(match[0])[1:-1], text)


def format_user_message(message: str) -> str:
    r"""Return `message` with control characters escaped and, in the Python API, options translated to keywords.

    >>> format_user_message("use --no-header, --modes=a,b or --blank-is-zero; '--x' is not a --lambda")
    'use header=False, modes="a,b" or blank_is_zero=True; \'--x\' is not a `lambda_`'
    """
    if not use_cli_option_names:
        message = _OPTION_PATTERN.sub(_translate_option, message)
    return escape_control_characters(message)


def _translate_option(match: re.Match[str]) -> str:
    """Return the Python keyword syntax for a `match` of `_OPTION_PATTERN`. Quoted text is returned unchanged."""
    name = match["name"]
    if not name:
        return match[0]
    keyword = "lambda_" if name == "lambda" else name.removeprefix("no-").replace("-", "_")
    if match["value"]:
        return f"{keyword}={_to_python_literal(match['value'])}"
    is_type_error = match.string.startswith(" must be", match.end())
    if keyword in _BOOLEAN_KEYWORDS and not is_type_error:
        return f"{keyword}={not name.startswith('no-')}"
    return f"`{keyword}`"


def _to_python_literal(option_value: str) -> str:
    """Return the Python literal for `option_value`, which may be shell-quoted."""
    if re.fullmatch(r"-?\d[\d.]*|None|True|False", option_value):
        return option_value
    is_quoted = option_value[0] == option_value[-1] == "'"
    text = shlex.split(option_value)[0] if is_quoted else option_value
    return json.dumps(text, ensure_ascii=False)


class JobError(Exception):
    """An error that terminates the job. The message gives the cause, and the CLI exits with `exit_status`."""

    exit_status = 1

    def __str__(self) -> str:
        return format_user_message(super().__str__())


class ClosedPipeError(JobError):
    """The reader of the output pipe has closed it."""


class InputError(JobError, ValueError):
    """Invalid usage or invalid input. It is a `ValueError`, and its message names the option or keyword to change."""

    exit_status = 2


class AmbiguousInputError(InputError):
    """The input has more than one valid interpretation. The message names the option that selects one."""


class JobInterruptedError(JobError):
    """A signal stopped the job, and its progress is saved."""

    exit_status = 75


class NoProgressError(JobInterruptedError):
    """A signal stopped the job before it saved new progress, so requeueing it could loop forever."""

    exit_status = 76


def raise_if_ambiguous(is_ambiguous: object, message: str) -> None:
    """Raise `AmbiguousInputError` with `message` if `is_ambiguous` is true."""
    if is_ambiguous:
        raise AmbiguousInputError(message)


def require(condition: object, message: str) -> None:
    """Raise `InputError` with `message` if `condition` is false."""
    if not condition:
        raise InputError(message)
