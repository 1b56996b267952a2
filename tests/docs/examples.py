"""Parse and run the examples on a page of the manual.

A `console` block holds shell commands, each after `$ `, and a `pycon` block holds Python statements, each after `>>> `.
The lines up to the next prompt are the output. A page runs top to bottom in a separate directory. If it has the
comment `<!-- continues PAGE -->`, it starts with a copy of the files that PAGE's examples created.
"""

import contextlib
import io
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from tests.helpers import BIN_DIRECTORY, MPIRUN, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK_PATTERN = re.compile(r"^```(console|pycon)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_SOURCE_PATTERNS = {
    "console": re.compile(r"^\$ (?:.*<<'EOF'\n(?:.*\n)*?EOF\n|(?:.*\\\n)*.*\n)", re.MULTILINE),
    "pycon": re.compile(r"^>>> .*\n(?:\.\.\. .*\n)*", re.MULTILINE),
}
_COMPILATION_MESSAGE = re.compile(r"^compiling kernels .*\n", re.MULTILINE)  # Printed only on a cache miss.
_SLURM_STUB_DIRECTORY = Path(__file__).parent / "slurm"


@dataclass(frozen=True)
class Example:
    source: str  # The source text, including the prompts.
    output: str
    output_span: tuple[int, int]  # The character offsets of `output` in the page.


def parse_examples(text):
    examples = []
    for block in _BLOCK_PATTERN.finditer(text):
        sources = list(_SOURCE_PATTERNS[block[1]].finditer(text, *block.span(2)))
        assert sources and sources[0].start() == block.start(2), f"this block must begin with a prompt:\n{block[0]}"
        output_ends = [*(source.start() for source in sources[1:]), block.end(2)]
        for source, output_end in zip(sources, output_ends, strict=True):
            examples.append(Example(source[0], text[source.end() : output_end], (source.end(), output_end)))
    return examples


def get_previous_page(page):
    """Return the page named in the `<!-- continues PAGE -->` comment of `page`, or None."""
    match = re.search(r"<!-- continues (\S+) -->", page.read_text())
    return match and ROOT / "docs" / match[1]


def replace_outputs(text, examples):
    """Return the page `text` with the output of each of `examples` substituted at its `output_span`."""
    for example in reversed(examples):
        start, stop = example.output_span
        text = text[:start] + example.output + text[stop:]
    return text


class PageRunner:
    """Runs each page at most once, in a subdirectory of `root_directory`."""

    def __init__(self, root_directory):
        self._root_directory = root_directory
        self._examples_by_page = {}

    def get_directory(self, page):
        return self._root_directory / page.stem

    def run_page(self, page):
        """Return the examples of `page`, with their actual output."""
        if page not in self._examples_by_page:
            directory = self.get_directory(page)
            namespace = {}
            self._prepare_directory(directory, get_previous_page(page))
            self._examples_by_page[page] = [
                replace(example, output=_clean_output(_run_example(example, directory, namespace)))
                for example in parse_examples(page.read_text())
            ]
        return self._examples_by_page[page]

    def _prepare_directory(self, directory, previous_page):
        shutil.rmtree(directory, ignore_errors=True)  # A failed run may have left the directory.
        if previous_page:
            self.run_page(previous_page)
            shutil.copytree(self.get_directory(previous_page), directory, symlinks=True)
        else:
            directory.mkdir()
            for name in ("data", "jobscripts"):
                (directory / name).symlink_to(ROOT / name)


def _run_example(example, directory, namespace):
    if example.source.startswith("$"):
        return _run_shell_example(example, directory)
    return _run_python_example(example, directory, namespace)


def _run_shell_example(example, directory):
    """Return the stderr and then the stdout of `example`. Its exit status must be 0, or 2 for a documented error."""
    command = re.sub(r"^mpirun\b", shlex.join(MPIRUN), example.source.removeprefix("$ "))
    environment = os.environ | {
        "PATH": f"{_SLURM_STUB_DIRECTORY}:{BIN_DIRECTORY}:{os.environ['PATH']}",
        "MPIFACT_BIN": str(BIN_DIRECTORY),
    }
    result = subprocess.run(
        ["bash", "-c", command], cwd=directory, env=environment, capture_output=True, text=True, timeout=300
    )
    expected_status = 2 if re.search(r"^mpifact: ", example.output, re.MULTILINE) else 0
    assert result.returncode == expected_status, f"{example.source}exited with {result.returncode}:\n{result.stderr}"
    return result.stderr + result.stdout


def _run_python_example(example, directory, namespace):
    code = re.sub(r"^(>>>|\.\.\.) ", "", example.source, flags=re.MULTILINE)
    with contextlib.chdir(directory), contextlib.redirect_stdout(io.StringIO()) as stdout:
        exec(compile(code, "<example>", "single"), namespace)
    return stdout.getvalue()


def _clean_output(output):
    """Return `output` without the compilation message and without trailing whitespace."""
    return "".join(f"{line.rstrip()}\n" for line in _COMPILATION_MESSAGE.sub("", output).rstrip().splitlines())
