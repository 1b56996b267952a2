"""The `mpifact generate` command."""

import mpifact
from mpifact.cli import console, options
from mpifact.storage.synthetic import SyntheticSettings

_DEFAULTS = SyntheticSettings  # The dataclass whose class attributes are the option defaults.
USAGE = f"""Write a synthetic tensor with a known ground truth.

Usage:
  mpifact generate <kind> -o FILE [options]

The kind is random (uniform ones), blocks (planted Boolean CP), tucker (planted Boolean Tucker)
or values (a planted CP model, partly observed).

Generating:
  -o FILE --output=FILE  The store, a file ending in .h5.
  --shape=LENGTHS      The length of each mode (default: {",".join(map(str, _DEFAULTS.shape))}).
  --density=D          For random and values, the fraction of the cells that are entries (default: {_DEFAULTS.density}).
  --rank=K             For blocks and values, the planted rank (default: {_DEFAULTS.rank}).
  --factor-density=D   The fraction of a Boolean factor that is ones, or a list with one for each mode
                       (default: {_DEFAULTS.factor_density}).
  --added=A            Ones to add, as a fraction of the planted ones (default: {_DEFAULTS.added}).
  --deleted=D          The fraction of the planted ones to delete (default: {_DEFAULTS.deleted}).
  --core=LENGTHS       For tucker, the core's shape (default: 4 in each mode).
  --core-density=D     The fraction of the core that is ones (default: {_DEFAULTS.core_density}).
  --noise=S            For values, the noise's standard deviation; the signal's is 1 (default: {_DEFAULTS.noise}).
  --seed=S             The random seed (default: {_DEFAULTS.seed}).
  --memory=MB          The memory limit per process. Data above the limit spills to disk.
  --force              Overwrite the store if it exists.
"""


def run_command(arguments: list[str]) -> None:
    store = mpifact.generate(**options.parse_arguments(USAGE, arguments))
    console.print_result(f"{store.path}: {store}; planted error {store.metadata['planted']['error']:,}")
