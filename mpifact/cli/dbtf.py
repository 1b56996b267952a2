"""The `mpifact dbtf` command."""

import mpifact
from mpifact.boolean.settings import BooleanSettings
from mpifact.cli import console, options
from mpifact.runtime.driver import format_metrics

_DEFAULTS = BooleanSettings()
USAGE = f"""Find blocks in 0/1 data, by Boolean CP or Tucker factorization.

Usage:
  mpifact dbtf <tensor>... -o DIR [options]
{options.format_fit_help(_DEFAULTS, _DEFAULTS.rank)}
Boolean:
  --init=START         The initialization: fibers grows each block from the data; random follows the published
                       algorithm (default: {_DEFAULTS.init}).
  --starts=L           The number of initializations. The fit continues from the best (default: {_DEFAULTS.starts}).
  --effort=E           A multiplier for the length of the local search; 0 skips it (default: {_DEFAULTS.effort}).
  --one-weight=W       The cost of a one that no block covers, where a covered zero costs 1. Raise it for
                       sparse data (default: {_DEFAULTS.one_weight}).
  --exact              Forbid blocks that cover a zero. With --rank=auto, find few blocks that cover all the ones.
  --min-size=N         The minimum number of ids of a block in each mode; or one number per mode, as in 2,1,2.
  --unknown=FILE       Cells that count as neither one nor zero, in addition to the data's NaN and empty cells.
  --undirected=A,B     Modes A and B are the two ends of an undirected edge. They share one list of ids, and
                       the cell of an id with itself is unknown.
  --core=LENGTHS       Fit a Tucker model with a core of this shape, such as 4,4,4.
  --cache-rank=V       The maximum number of components per table of precomputed Boolean sums. It affects only speed
                       and memory (default: sized for the CPU cache).
{options.READ_OPTIONS_HELP}"""


def run_command(arguments: list[str]) -> None:
    keywords = options.parse_arguments(USAGE, arguments)
    summary = mpifact.dbtf(keywords.pop("tensor"), **keywords).summary
    console.print_result(format_metrics({name: summary[name] for name in ("rank", "error", "precision", "recall")}))
