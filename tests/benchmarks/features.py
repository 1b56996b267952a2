"""The run time of every feature on 2 processes, for a small and a large input, as a command and as a Python call."""

import json
import shutil
import sys

import mpifact
from mpifact.parallel.communicator import Communicator
from mpifact.storage.store import Store
from tests.benchmarks.commands import measure_seconds, preload_libraries, run_mpifact, run_worker
from tests.benchmarks.context import format_seconds
from tests.benchmarks.feature_cases import FeatureInputs, create_cases

FIT_COMMANDS = ("sals", "cdtf", "dbtf")
SMALL_ENTRY_COUNT = 30_000
OUTPUT_NAMES = {"convert": "store.h5", "report": "page.html"}  # Every other command's output is named "result".


def run_benchmark(context):
    small_cases = create_cases(FeatureInputs(context, SMALL_ENTRY_COUNT))
    large_cases = create_cases(FeatureInputs(context, context.large_entry_count))
    seconds_by_name = {}
    context.start_table("Feature", "Small, command", "Small, Python", "Large, command", "Large, Python", "Large, error")
    for name in filter(context.is_selected, small_cases):
        small_invocation = small_cases[name]()
        large_invocation = large_cases[name]()
        measure_command(context, small_invocation)  # A warm-up run, which compiles the kernels.
        cells = []
        for invocation in (small_invocation, large_invocation):
            command_seconds = measure_command(context, invocation)
            python_seconds = measure_python_call(context, invocation)
            cells += [format_seconds(command_seconds), format_seconds(python_seconds)]
        seconds_by_name[name] = command_seconds
        context.add_row(name, *cells, format_error_ratio(context, large_invocation))
    context.plot_bars(seconds_by_name, "seconds, for the large input from the command line", scale="log")


def format_error_ratio(context, invocation):
    """Return the latest fit's error divided by the planted model's, or "" if `invocation` has no such error.

    For completion the fit's error is the held-out RMSE, which the published algorithm does not compute.
    """
    if invocation.command not in FIT_COMMANDS or "lambda_" in invocation.options:
        return ""
    summary = mpifact.load(get_output_path(context, invocation.command)).summary
    error = summary["error" if invocation.command == "dbtf" else "held_out_rmse"]
    planted_error = Store(invocation.paths[0]).metadata["planted"]["error"]
    return f"{error / planted_error:.2f}"


def get_output_path(context, command):
    return context.output_directory / "output" / OUTPUT_NAMES.get(command, "result")


def prepare_output_path(context, command):
    """Delete the previous case's output, and return the output path for `command`."""
    output_path = get_output_path(context, command)
    shutil.rmtree(output_path.parent, ignore_errors=True)
    output_path.parent.mkdir()
    return output_path


def format_option(keyword, value):
    """Return the command-line option for the Python argument `keyword=value`."""
    option = f"--{keyword.rstrip('_')}"
    return option if value is True else f"{option}={value}"


def measure_command(context, invocation):
    """Return the run time of `invocation` from the command line in seconds, including start-up."""
    options = [format_option(keyword, value) for keyword, value in invocation.options.items()]
    if invocation.command not in ("score", "explain"):
        options += ["-o", prepare_output_path(context, invocation.command)]
    return run_mpifact(invocation.command, *invocation.paths, *options).seconds


def measure_python_call(context, invocation):
    """Return the run time of `invocation` through the Python API in seconds, excluding start-up."""
    output_path = prepare_output_path(context, invocation.command)
    seconds, _ = run_worker(
        __name__, invocation.command, json.dumps(invocation.options), output_path, *invocation.paths
    )
    return seconds


def run_python_call(command, options, output_path, input_path, *data_paths):
    """Run the Python equivalent of `command`. `input_path` is the data for a fit or a conversion, or else a model."""
    if command in (*FIT_COMMANDS, "convert"):
        getattr(mpifact, command)(input_path, output=output_path, **options)
        return
    model = mpifact.load(input_path)
    comm = Communicator.from_mpi(None)
    if command in ("predict", "score"):
        getattr(model, command)(*data_paths, comm=comm.mpi_comm)
    elif comm.is_root:
        serial_calls = {
            "top": lambda: model.top(**options),
            "explain": lambda: mpifact.explain(model),
            "report": lambda: mpifact.report(model, output_path),
        }
        serial_calls[command]()


def main():
    command, options_json, *paths = sys.argv[1:]
    preload_libraries()
    seconds = measure_seconds(lambda: run_python_call(command, json.loads(options_json), *paths))
    if Communicator.from_mpi(None).is_root:
        print(seconds)


if __name__ == "__main__":
    main()
