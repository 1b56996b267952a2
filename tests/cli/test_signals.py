"""A signal at any stage of a command results in the documented exit status, without a traceback."""

import signal
import subprocess
import sys

import pytest

from tests.helpers import write_file

# Runs the command line, with a hook that sends the signal at one stage.
SCRIPT = """
import atexit, os, sys, time
from mpifact.cli.main import main

stage = sys.argv.pop(1)
signal_number = int(sys.argv.pop(1))

def send_signal(*_):
    os.kill(os.getpid(), signal_number)

if stage == "import":
    sys.addaudithook(lambda event, arguments: event == "import" and arguments[0] == "numpy" and send_signal())
elif stage == "exit":
    atexit.register(send_signal)
else:
    from pyarrow import csv

    def handle_invalid_row(_):  # Arrow calls this during the parse.
        send_signal()
        time.sleep(0.05)
        return "skip"

    create_parse_options = csv.ParseOptions
    csv.ParseOptions = lambda **options: create_parse_options(**options | {"invalid_row_handler": handle_invalid_row})
main()
"""


@pytest.mark.parametrize(
    ("stage", "stop_signal", "command", "expected_status"),
    [
        ("import", signal.SIGINT, "info", 76),
        ("import", signal.SIGUSR1, "convert", 75),
        ("parse", signal.SIGTERM, "convert", 75),
        ("parse", signal.SIGINT, "info", 76),
        ("exit", signal.SIGTERM, "convert", 0),
    ],
)
def test_stop_signal_exits_with_documented_status(stage, stop_signal, command, expected_status, tmp_path):
    path = write_file(tmp_path / "t.csv", "user,item,value / a,x,1.5 / b,y,2.5 / #comment / c,y,3.5")
    output_options = ["-o", tmp_path / "t.h5"] if command == "convert" else []
    arguments = [sys.executable, "-c", SCRIPT, stage, str(int(stop_signal)), command, path, *output_options]
    process = subprocess.run(arguments, capture_output=True, text=True, timeout=60)
    assert process.returncode == expected_status, process.stderr
    assert "Traceback" not in process.stderr
