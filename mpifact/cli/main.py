"""Tensor factorization over MPI.

Usage:
  mpifact <command> [<argument>...]

Commands:
  dbtf      Find blocks in 0/1 data, by Boolean CP or Tucker factorization.
  sals      Estimate missing values or learn to recommend, by subset alternating least squares.
  cdtf      Fit the models of sals by coordinate descent, which also offers L1 and non-negativity.
  convert   Convert data to a store, the HDF5 file that fits read without parsing.
  generate  Write a synthetic tensor with a known ground truth.
  info      Show how a file is read, its shape, and the memory that a fit needs.
  predict   Estimate cells with a fitted model.
  fill      Write a table with its missing cells filled, and their error bars.
  score     Measure a model's accuracy on test data.
  top       List the best unseen items along a mode, such as each user's recommendations.
  explain   Describe a model's components by their labels, or list anomalies.
  report    Write one HTML page about a model.
  export    Write a model in another program's format.
  compile   Compile the kernels of common jobs ahead of time.

Each command runs serially or under mpirun, and prints its usage with --help. mpifact --version prints the version.
"""

import contextlib
import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

import mpifact

if TYPE_CHECKING:
    from mpifact.parallel.communicator import Communicator

COMMANDS = [line.split()[0] for line in __doc__.partition("Commands:\n")[2].splitlines() if line.startswith("  ")]
_MODULE_BY_COMMAND = {"sals": "completion", "cdtf": "completion"}
# The commands that continue after a stop signal until they can save a checkpoint.
_RESUMABLE_COMMANDS = ("dbtf", "sals", "cdtf", "convert")


def main() -> NoReturn:
    # Block stop signals until the handlers are installed. Slow imports are deferred so that this runs early.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT))
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = "1"
    gc.set_threshold(200_000)  # Imports allocate many objects but create little garbage.
    exit_status = _run_command(sys.argv[1:] or ["--help"])
    gc.freeze()  # Skip the garbage collection at exit, which takes about 0.1 s.
    raise SystemExit(exit_status)  # MPICH disconnects from its launcher only on a normal exit.


def _run_command(arguments: list[str]) -> int:
    """Run the command in `arguments` and return its exit status. Only process 0 prints a collective error."""
    from mpifact import errors
    from mpifact.cli import console
    from mpifact.parallel import job
    from mpifact.parallel.communicator import Communicator
    from mpifact.parallel.launch import LaunchInfo

    errors.use_cli_option_names = True
    is_root = LaunchInfo.from_environment().index == 0
    try:
        is_help_or_version = arguments[0] in ("help", "--version") or {"-h", "--help"} & set(arguments)
        comm = Communicator.create_serial() if is_help_or_version else Communicator.from_mpi(None)
        if comm.size > 1:
            is_root = comm.is_root
        console.configure_output(is_root)
        handlers = contextlib.nullcontext() if is_help_or_version else _handle_signals()
        with handlers, job.abort_on_partial_failure(comm), contextlib.suppress(console.EarlyExit):
            _dispatch_command(arguments, comm)
    except Exception as error:
        if is_root:
            job.print_error(error)
        return job.get_exit_status(error)
    return 0


@contextlib.contextmanager
def _handle_signals() -> Iterator[None]:
    """Unblock the stop signals inside the block, and ignore them after it, so that they cannot change the exit status.

    Call this after MPI initialization, which may install a signal handler.
    """
    from mpifact.parallel import signals

    # `catch_stop_signals` restores this no-op handler on exit. SIG_IGN would discard a pending signal.
    for signal_number in signals.STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: None)
    try:
        with signals.catch_stop_signals():
            signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
        for signal_number in signals.STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)


def _dispatch_command(arguments: list[str], comm: Communicator) -> None:
    from mpifact.cli import console
    from mpifact.errors import InputError

    command = arguments[0]
    if command in ("-h", "--help", "help"):
        console.print_result(__doc__.strip())
    elif command == "--version":
        console.print_result(f"mpifact {mpifact.__version__}")
    elif command in COMMANDS:
        module = importlib.import_module(f"mpifact.cli.{_MODULE_BY_COMMAND.get(command, command)}")
        if command not in _RESUMABLE_COMMANDS:
            comm.stop_if_signalled()
        module.run_command(arguments)
    else:
        raise InputError(f"unknown command {command!r}; the commands are {', '.join(COMMANDS)}")
