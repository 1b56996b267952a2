"""The help text of shared options, and the parser that converts a command line to keywords."""

import csv
import difflib
import re
from typing import Any

from docopt import DocoptExit, docopt

from mpifact.cli import console
from mpifact.errors import InputError, require
from mpifact.runtime.settings import DEFAULT_CHECKPOINT_INTERVAL, FitSettings

READ_OPTIONS_HELP = """
Reading:
  --modes=COLUMNS      The columns that hold ids, by name or by number from 1, as in user,item. Add a unit to
                       bin a time, as in date:month. The units are minute, hour, day, week, month, year, hourofday
                       and weekday, or a width such as 15min or 6h.
  --value=COLUMN       The column that holds the values, or none. In a file of several arrays, the array's name.
  --wide               The table is a matrix: labels first, and a column for each id of the last mode.
  --long               The table has a row for each cell.
  --baskets            Each line lists the items of one row of a 0/1 matrix.
  --missing=VALUE      A value that means missing, such as 0, -999 or -inf. Repeat the option for more values.
                       COLUMN:VALUE applies to one column, and none disables the detection of other codes.
  --strip-flags        Read a number with a flag after it, such as 82.5 b or 78.1*, as the number.
  --blank-is-zero      An empty value is 0, and not missing.
  --shape=LENGTHS      The length of each mode, as in 100,50,7. Integer ids get a row even if they do not occur.
  --empty-bins=POLICY  keep or drop the time bins that have no entry (default: keep; required if nearly all are empty).
  --duplicates=POLICY  How to combine the values of a repeated cell: keep, mean, sum or last (default: keep).
  --same-ids=MODES     Share one list of ids among these modes, such as a graph's heads and tails, or none
                       (default: two modes that have mostly the same ids).
  --sheet=NAME         The workbook's sheet (default: the first visible one with cells).
  --header             The first row names the columns.
  --no-header          The first row is an entry.
  --separator=TEXT     The column separator. The words tab and space are also accepted.
  --decimal=MARK       The decimal mark: a point or a comma.
  --date-format=FORM   The format of times, such as %d/%m/%Y. For numbers: seconds, milliseconds,
                       microseconds, nanoseconds or spreadsheet.
  --encoding=NAME      The text's encoding, if it is not UTF-8.
  --memory=MB          The memory limit per process during conversion. Data above the limit spills to disk.
"""

GENERAL_OPTIONS_HELP = """
General:
  -q --quiet           Print no progress.
  -v --verbose         Print every step of a fit, instead of one line per phase.
  -h --help            Print this help.
"""

# Maps each option that is specific to sals or to cdtf to the command that accepts it.
_COMMAND_BY_OPTION = {"--nonneg": "cdtf", "--penalty": "cdtf", "--subset": "sals"}
# Maps each negated flag to the keyword that it sets to False.
_KEYWORD_BY_NEGATED_FLAG = {
    "--no-text": "text",
    "--no-header": "header",
    "--unweighted": "weighted",
    "--no-implicit": "implicit",
}
LABELS_HELP = """\
  --labels=MODE:FILE   Show names instead of a mode's ids. The file's first column has the ids, and its second
                       the names. Repeat the option for more modes."""
FOLD_IN_HELP = """\
  --fold-in=FILE       Entries of ids that the model has not seen, such as a new user's. Factor rows are solved
                       for them first. The saved model is not changed."""


def format_fit_help(defaults: FitSettings, default_rank: object) -> str:
    """Return the help text of the options that all fit commands accept."""
    return f"""
Fitting:
  -o DIR --output=DIR  The result directory.
  --rank=K             The number of components, or auto to select it (default: {default_rank}).
  --iterations=T       The maximum number of outer iterations (default: {defaults.iterations}).
  --tolerance=E        Stop when the loss decreases by less than this fraction; 0 runs every iteration
                       (default: {defaults.tolerance}).
  --seed=S             The random seed (default: {defaults.seed}).
  --resume             Continue from the directory's checkpoint, or start if there is none.
  --checkpoint-interval=S  Seconds between checkpoints
                       (default: {DEFAULT_CHECKPOINT_INTERVAL}, or more if saving is slow).
  --force              Overwrite a finished result in the directory.
  --no-text            Do not write the factors as text files. model.h5 still has them.
"""


def parse_arguments(usage: str, arguments: list[str]) -> dict[str, Any]:
    """Return the keywords for the `arguments` of the command that `usage` describes, and apply the general options.

    Options that are absent have no keyword, so the defaults of the settings apply.
    """
    usage += GENERAL_OPTIONS_HELP
    if "-h" in arguments or "--help" in arguments:
        console.print_result(usage.strip())
        raise console.EarlyExit
    _validate_option_names(usage, arguments)
    parsed_arguments = _run_docopt(usage, arguments)
    keywords = _to_keywords(parsed_arguments, command=arguments[0])
    if keywords.pop("quiet", False):
        console.disable_progress_log()
    is_fit_command = "--checkpoint-interval" in parsed_arguments
    if keywords.pop("verbose", False) and (is_fit_command or arguments[0] == "info"):
        console.disable_progress_bars()
        keywords["verbose"] = True
    return keywords


def parse_count(text: str, option: str) -> int:
    """Return `text`, the value of `option`, as a non-negative integer."""
    require(text.isdecimal(), f"{option} must be a non-negative integer, got {text!r}")
    return int(text)


def parse_ids(csv_line: str | None) -> list[str] | None:
    """Return the ids in `csv_line` without surrounding whitespace, or None if `csv_line` is None."""
    if csv_line is None:
        return None
    fields = next(csv.reader([csv_line], skipinitialspace=True), [])
    return [field.strip() for field in fields]


def _run_docopt(usage: str, arguments: list[str]) -> dict[str, Any]:
    grammar = usage
    if READ_OPTIONS_HELP in usage:  # docopt allows an option to repeat only if the usage pattern lists it.
        grammar = usage.replace("[options]", "[--missing=VALUE]... [options]")
    try:
        return docopt(grammar, arguments, default_help=False)
    except DocoptExit:
        pattern = usage.partition("Usage:")[2].strip().splitlines()[0]
        raise InputError(f"an argument is missing, repeated or unexpected; the usage is: {pattern}") from None


def _to_keywords(parsed_arguments: dict[str, Any], command: str) -> dict[str, Any]:
    """Return the items of docopt's `parsed_arguments` that are set, under their Python names."""
    keywords: dict[str, Any] = {}
    option_by_keyword: dict[str, str] = {}
    for name, value in parsed_arguments.items():
        if value in (None, False, []) or name == command:
            continue
        keyword = _KEYWORD_BY_NEGATED_FLAG.get(name, name.strip("-<>").replace("-", "_"))
        if keyword == "lambda":
            keyword = "lambda_"
        if keyword in keywords:
            raise InputError(f"{name} cannot be combined with {option_by_keyword[keyword]}")
        option_by_keyword[keyword] = name
        keywords[keyword] = False if name in _KEYWORD_BY_NEGATED_FLAG else value
    return keywords


def _validate_option_names(usage: str, arguments: list[str]) -> None:
    """Raise `InputError` if an option in `arguments` is not listed in `usage`, or lacks its required value."""
    command = arguments[0]
    declarations = re.findall(r"^  (?:-\w (?:[A-Z]+ )?)?(--[\w-]+)(=?)", usage, re.MULTILINE)
    takes_value = {name: bool(equals_sign) for name, equals_sign in declarations}
    for argument, next_argument in zip(arguments, [*arguments[1:], "--"], strict=True):
        name = argument.partition("=")[0]
        if name.startswith("--") and name not in takes_value:
            raise InputError(f"{command} has no option {name}; {_format_option_hint(name, list(takes_value), command)}")
        if takes_value.get(argument) or argument == "-o":
            require(not next_argument.startswith("--"), f"{argument} requires a value")


def _format_option_hint(unknown_option: str, valid_options: list[str], command: str) -> str:
    if unknown_option in _COMMAND_BY_OPTION:
        return f"it is an option of {_COMMAND_BY_OPTION[unknown_option]}"
    if close_matches := difflib.get_close_matches(unknown_option, valid_options, 1):
        return f"did you mean {close_matches[0]}?"
    return f"see mpifact {command} --help"
