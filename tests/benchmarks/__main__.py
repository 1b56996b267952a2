"""Benchmark mpifact, and write a table and a plot for each part. Run without mpirun, on an idle machine.

Usage:
  benchmarks [<part>...] [options]

Parts:
  speed     Epoch time and memory against the peers, alternating the two programs. The default.
  answers   Complete fits against SMURFF and myFM on the files in --data, against --release, and on 1 and 2 processes.
  accuracy  Test error of the default completion of the tensors in --data, with one seed for each of --repeats.
  events    Ranking metrics of the default fit of the events in --data, and epoch time against implicit.
  blocks    Boolean errors, exact covers and anomalies, on the .txt matrices, .pairs.gz and .tsv graphs in --data.
  kernels   Throughput of the main kernels, against this machine's peak memory bandwidth and flop rate.
  features  Run time of every feature, from the command line and from Python.
  figures   Figures 1 and 8 of the DBTF paper.
  scale     The papers' largest tensors. Requires 20 GB of memory and 30 GB of disk.
  counts    Work, memory and messages per process, on up to 16 processes.
  cores     Speed-up from each doubling of the process count, up to this machine's core count.

Options:
  --folder=DIR          Directory for the results and the cached tensors [default: build/bench].
  --only=PATTERN        Measure only the rows whose name matches this regular expression.
  --repeats=N           Repetitions of each short measurement [default: 3].
  --entries=N           Entry count of the large inputs of the part `features` [default: 3000000].
  --data=DIR            Directory with pairs of files, NAME.train.tns and NAME.test.tns (.tsv for events).
  --splatt=PATH         A SPLATT binary that has the command `complete`.
  --splatt-single=PATH  A SPLATT binary built in single precision.
  --smurff=PYTHON       A Python interpreter that can import smurff.
  --myfm=PYTHON         A Python interpreter that can import myfm.
  --release=DIR         A checkout of a previous release, in which to time the same commands.
  --implicit=PYTHON     A Python interpreter that can import implicit.
  --cmfrec=PYTHON       A Python interpreter that can import cmfrec.
"""

import importlib
import re
from pathlib import Path

from docopt import docopt

from tests.benchmarks.context import BenchmarkContext

PARTS = re.findall(r"^  ([a-z]+)  +[A-Z]", __doc__, re.MULTILINE)
PEER_NAMES = ("splatt", "splatt-single", "cmfrec", "implicit", "smurff", "myfm", "release")


def main():
    options = docopt(__doc__)
    parts = options["<part>"] or ["speed"]
    for part in parts:
        if part not in PARTS:
            raise SystemExit(f"<part> must be one of {', '.join(PARTS)}, got {part!r}")
    for part in parts:
        context = BenchmarkContext(
            part=part,
            output_directory=Path(options["--folder"]).resolve(),
            data_directory=Path(options["--data"]).resolve() if options["--data"] else None,
            row_pattern=options["--only"] or "",
            repeat_count=int(options["--repeats"]),
            large_entry_count=int(options["--entries"]),
            peer_paths={name: options[f"--{name}"] for name in PEER_NAMES},
        )
        importlib.import_module(f"tests.benchmarks.{part}").run_benchmark(context)


if __name__ == "__main__":
    main()
