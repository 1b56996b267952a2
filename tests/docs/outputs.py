"""Normalize the output of an example for comparison, since fitted values vary with the CPU and the release."""

import csv
import functools
import re

from tests.helpers import ROOT

_PROGRESS = re.compile(r"(seeding|search|annealing|choosing|fitting all entries|iteration \d+): ")
_ROUNDING_DEPENDENT_WARNING = re.compile(r"\d+ of the \d+ components are numerically zero")
_NUMBER = r"-?\d+(?:,\d{3}(?![\d.]))*(?:\.\d*)?(?:e[-+]?\d+)?"
_LOADING = re.compile(r"\([-+]\d+\.\d+\)")  # A signed factor entry. Both its sign and its digits can vary.
_METRIC = re.compile(rf"\b(?:test RMSE|MAE|NDCG at 10|precision|recall) ({_NUMBER})")


def normalize_output(output):
    """Return the non-progress lines of `output`, with # for each number and @ for each sample id or list of ids.

    >>> output = "search: error 9\\nrank 3, error 1,022\\n  hour  05:00 to 09:00, 11:00, and 2 more\\nN14228,MIA,0.5"
    >>> normalize_output(output)
    ['rank #, error #', 'hour @', '@,@,#']
    """
    lines = (
        line for line in output.splitlines() if not (_PROGRESS.match(line) or _ROUNDING_DEPENDENT_WARNING.match(line))
    )
    lines = (re.sub(_NUMBER, "#", _LOADING.sub("(+0)", _compile_id_pattern().sub("@", line))) for line in lines)
    lines = (re.sub(r"@(?:(?:, | to )@)*(?:, and # more)?", "@", line) for line in lines)
    return [
        " ".join(re.sub(r"(# [a-z]+)s\b", r"\1", line).replace("[", "[ ").replace("]", " ]").split()) for line in lines
    ]


def extract_metrics(output):
    """Return the values of the accuracy metrics in `output`.

    >>> extract_metrics("rank 8, train RMSE 7.3, test RMSE 9.5")
    [9.5]
    """
    return [float(value.replace(",", "")) for value in _METRIC.findall(output)]


@functools.cache
def _compile_id_pattern():
    """Return a pattern that matches the non-numeric ids of the sample data, preferring the longest."""
    cells = set()
    for path in (ROOT / "data").glob("*.?sv"):
        _, *rows = csv.reader(path.read_text().splitlines(), delimiter="\t" if path.suffix == ".tsv" else ",")
        cells.update(cell for row in rows for cell in row if not re.fullmatch(_NUMBER, cell))
    alternatives = "|".join(map(re.escape, sorted(cells, key=len, reverse=True)))
    return re.compile(rf"\b(?:{alternatives}|\d-(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun))(?!\w)")
