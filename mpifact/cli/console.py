"""Console output. Only process 0 prints: results go to stdout, and progress goes to stderr."""

import contextlib
import logging
import os
import sys
from pathlib import Path
from typing import Any, TextIO

from mpifact.common import log
from mpifact.errors import escape_control_characters
from mpifact.parallel.launch import is_under_mpirun

_LAUNCHER_NAMES = ("mpirun", "mpiexec", "orterun", "prterun")
_DEFAULT_TERMINAL_WIDTH = 80
_is_output_enabled = True


class EarlyExit(Exception):
    """Ends a command successfully before it runs, for example after --help."""


class _ProgressBarHandler(logging.Handler):
    """A log handler for terminals, which shows one progress bar per phase instead of one line per step."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if hasattr(record, "is_repeat"):
            return
        phase = getattr(record, "phase", None)
        step, step_count = getattr(record, "progress", None) or (None, None)
        if self._bar is not None and phase != self._bar.desc:
            self.flush()
        if phase is None or (step is None and phase != "choosing" and self._bar is None):
            print(record.getMessage(), file=sys.stderr, flush=True)
            return
        if self._bar is None:
            initial_step = (step or 1) - 1
            self._bar = tqdm(
                desc=phase, total=step_count, initial=initial_step, unit=" steps", ncols=_get_terminal_width()
            )
        self._bar.total = step_count
        self._bar.set_postfix_str(record.getMessage().rpartition(", " if step is None else ": ")[2], refresh=False)
        self._bar.update(1 if step is None else step - self._bar.n)

    def flush(self) -> None:
        """Close the current progress bar, which is shown as complete even if its phase stopped early."""
        if self._bar is None:
            return
        if self._bar.total:
            self._bar.total = self._bar.n
        self._bar.close()
        self._bar = None


def configure_output(is_root: bool) -> None:
    """Install the log handler, and disable all output unless `is_root`."""
    global _is_output_enabled
    _is_output_enabled = is_root
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log.setLevel(logging.INFO)
    log.propagate = False
    if not is_root:
        log.addHandler(logging.NullHandler())
    elif is_terminal(sys.stderr):
        log.addHandler(_ProgressBarHandler())
        log.setLevel(logging.DEBUG)
    else:
        log.addHandler(logging.StreamHandler())


def disable_progress_bars() -> None:
    """Log progress as lines, even on a terminal."""
    log.handlers = [
        logging.StreamHandler() if isinstance(handler, _ProgressBarHandler) else handler for handler in log.handlers
    ]
    log.setLevel(logging.INFO)


def disable_progress_log() -> None:
    log.setLevel(logging.WARNING)


def print_result(text: str) -> None:
    """Print `text` to stdout on process 0, with control characters escaped."""
    if _is_output_enabled:
        print(escape_control_characters(text), flush=True)


def is_terminal(stream: TextIO) -> bool:
    """Return whether `stream` is displayed on a terminal. Under mpirun it is a pipe, so check the launcher's stream."""
    if not is_under_mpirun():
        return stream.isatty()
    import psutil

    with contextlib.suppress(OSError, psutil.Error):
        for parent in psutil.Process().parents():
            if parent.name().startswith(_LAUNCHER_NAMES):
                device_path = Path(f"/proc/{parent.pid}/fd/{stream.fileno()}").readlink()
                return str(device_path).startswith(("/dev/pts/", "/dev/tty"))
    return stream.isatty()


def _get_terminal_width() -> int:
    with contextlib.suppress(OSError):
        return os.get_terminal_size(2).columns or _DEFAULT_TERMINAL_WIDTH
    return int(os.environ.get("COLUMNS", _DEFAULT_TERMINAL_WIDTH))
