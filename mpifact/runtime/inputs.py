"""Prevent a command from overwriting or adding to its input files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from mpifact.errors import require


class InputPaths:
    """The files and directories that a command reads."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._paths = list(paths)

    def __contains__(self, path: Path) -> bool:
        """Return whether `path` is an input file, or a link to one."""
        return path.exists() and any(file.exists() and file.samefile(path) for file in self._iterate_files())

    def _iterate_files(self) -> Iterator[Path]:
        for path in self._paths:
            yield from path.rglob("*") if path.is_dir() else [path]

    def check_output_path(self, output_path: Path) -> None:
        """Raise InputError if `output_path` is an input, or would be read as part of an input directory."""
        require(output_path not in self, f"{output_path} is an input, and would be replaced; choose another --output")
        resolved_path = output_path.resolve()
        for directory in (path.resolve() for path in self._paths if path.is_dir()):
            is_hidden = any(name.startswith((".", "_")) for name in resolved_path.parts[len(directory.parts) :])
            require(
                is_hidden or not resolved_path.is_relative_to(directory),
                f"{output_path} is inside the input directory {directory}, and would be read as part of it; "
                "choose another --output",
            )
