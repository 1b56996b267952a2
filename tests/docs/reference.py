"""Generate the two reference pages from the commands' help and the public docstrings."""

import importlib
import inspect
import re
import textwrap

import mpifact
from mpifact.api.models import Model
from mpifact.api.parameters import PARAMETER_DOCS
from mpifact.cli import completion, main, options
from tests.helpers import ROOT

_NOTICE = "<!-- `make docs` writes this page from {}. Edit those instead of this page. -->"
_FUNCTION_ORDER = ("sals", "cdtf", "dbtf", "load", "explain", "report", "export", "convert", "generate")
# Groups of parameters that several functions take. Each group is documented once.
_SHARED_SECTION_TITLES = {
    "completion": "Completion keywords",
    "output": "Output keywords",
    "reading": "Reading keywords",
}


def generate_pages():
    """Return the Markdown text of each reference page, by path."""
    return {
        ROOT / "docs/reference-commands.md": _generate_command_page(),
        ROOT / "docs/reference-python.md": _generate_python_page(),
    }


def get_usage(command):
    if command in ("sals", "cdtf"):
        return completion.format_usage(command)
    return importlib.import_module(f"mpifact.cli.{command}").USAGE


def _generate_command_page():
    purposes = re.findall(r"^  (\w+)  +(.*)", main.__doc__, re.MULTILINE)
    paragraphs = [
        "# Command reference",
        _NOTICE.format("the help texts in mpifact/cli"),
        "This page has the text of `mpifact COMMAND --help` for every command. Each command runs serially or under "
        "`mpirun`, and takes the [general options](#general-options). For worked examples, start from "
        "[choosing a command](choosing.md).",
        _format_table(
            ["Command", "Purpose"], [(f"[`{name}`](#mpifact-{name})", purpose) for name, purpose in purposes]
        ),
    ]
    for command in main.COMMANDS:
        purpose, _, details = get_usage(command).partition("\n\n")
        paragraphs += [f"## mpifact {command}", purpose]
        if command == "cdtf":
            paragraphs.append("It has the options of [`sals`](#mpifact-sals), with these instead of `--subset`:")
            sals_lines = get_usage("sals").splitlines()
            paragraphs.append(
                _format_code_block("\n".join(line for line in details.splitlines()[2:] if line not in sals_lines))
            )
            continue
        paragraphs.append(_format_code_block(details.replace(options.READ_OPTIONS_HELP, "")))
        if options.READ_OPTIONS_HELP in details:
            paragraphs.append("It also takes the [reading options](#reading-options).")
    paragraphs += ["## Reading options", "[Inputs](inputs.md) explains how a file is read without them."]
    paragraphs += [
        _format_code_block(options.READ_OPTIONS_HELP),
        "## General options",
        _format_code_block(options.GENERAL_OPTIONS_HELP),
    ]
    return _format_page(paragraphs)


def _generate_python_page():
    functions = sorted(filter(str.islower, mpifact.__all__), key=_FUNCTION_ORDER.index)
    classes = [Model, *(getattr(mpifact, name) for name in mpifact.__all__ if not name.islower())]
    paragraphs = [
        "# Python reference",
        _NOTICE.format("the docstrings in mpifact/api"),
        "This page has the docstring of every public function, class and method. [Python](python.md) is the "
        "introduction. The examples assume `import mpifact`.",
        "Functions: " + ", ".join(f"[`{name}`](#mpifact{name})" for name in functions) + ".",
        "Classes: " + ", ".join(f"[`{cls.__name__}`](#{cls.__name__.lower()})" for cls in classes) + ".",
    ]
    for name in functions:
        paragraphs += _format_function(f"## mpifact.{name}", getattr(mpifact, name))
    for cls in classes:
        paragraphs += _format_class(cls)
    for section, title in _SHARED_SECTION_TITLES.items():
        paragraphs += [f"## {title}", _format_parameters(inspect.cleandoc(PARAMETER_DOCS[section]), mpifact.sals)]
    return _format_page(paragraphs)


def _format_class(cls):
    """Return the paragraphs that document `cls` and its public members."""
    members = {name: member for name, member in vars(cls).items() if not name.startswith("_")}
    attributes = [
        (f"`{name}`", inspect.getdoc(member)) for name, member in members.items() if isinstance(member, property)
    ]
    paragraphs = [f"## {cls.__name__}", *inspect.getdoc(cls).split("\n\n")]
    if Model in cls.__bases__:
        paragraphs.append("It has all the attributes and methods of [`Model`](#model), and also the following.")
    if attributes:
        paragraphs.append(_format_table(["Attribute", "Meaning"], attributes))
    for name, member in members.items():
        if callable(member):
            paragraphs += _format_function(f"### {cls.__name__}.{name}", member)
    return paragraphs


def _format_function(heading, function):
    """Return the paragraphs that document `function`, with links instead of the shared parameter groups."""
    summary, *titles_and_bodies = re.split(r"\n\n(\w+)\n-+\n", inspect.getdoc(function))
    sections = dict(zip(titles_and_bodies[::2], titles_and_bodies[1::2], strict=True))
    parameter_text = sections.get("Parameters", "")
    links = []
    for section, title in _SHARED_SECTION_TITLES.items():
        shared_text = inspect.cleandoc(PARAMETER_DOCS[section])
        if shared_text in parameter_text:
            parameter_text = parameter_text.replace(shared_text, "")
            links.append(f"the [{title.lower()}](#{title.lower().replace(' ', '-')})")
    paragraphs = [heading, f"`{_format_signature(function)}`", summary]
    if parameter_text:
        paragraphs.append(_format_parameters(parameter_text, function))
    if links:
        paragraphs.append(f"It also takes {' and '.join(filter(None, (', '.join(links[:-1]), links[-1])))}.")
    return_type, _, description = sections["Returns"].partition("\n")
    if return_type != "None":
        paragraphs.append(f"Returns: {return_type}. {' '.join(description.split())}".rstrip())
    return [*paragraphs, _format_code_block(sections["Examples"], "python")]


def _format_signature(function):
    """Return the signature of `function`, with its keyword-only parameters abbreviated to `*, ...`."""
    parameters = [parameter for name, parameter in inspect.signature(function).parameters.items() if name != "self"]
    names = [parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]
    if len(names) < len(parameters):
        names.append("*, ...")
    return f"{function.__name__}({', '.join(names)})"


def _format_parameters(text, function):
    """Return a table of the numpydoc parameter list `text`, with the defaults of `function`."""
    parameters = inspect.signature(function).parameters
    rows = []
    for name, type_name, description in re.findall(r"^(\w+) : (.*)((?:\n .*)*)", text, re.MULTILINE):
        default = parameters[name].default
        default_text = "required" if default is inspect.Parameter.empty else f"`{default!r}`".replace("'", '"')
        rows.append((f"`{name}`", type_name.removesuffix(", optional"), default_text, description))
    return _format_table(["Parameter", "Type", "Default", "Meaning"], rows)


def _format_table(header, rows):
    lines = ["| " + " | ".join(" ".join(cell.split()) for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _format_code_block(text, language="text"):
    return f"```{language}\n{text.strip('\n')}\n```"


def _wrap_paragraph(paragraph):
    is_prose = not paragraph.startswith(("|", "```", "#", "<"))
    return textwrap.fill(paragraph, 120, break_long_words=False, break_on_hyphens=False) if is_prose else paragraph


def _format_page(paragraphs):
    return "\n\n".join(map(_wrap_paragraph, paragraphs)) + "\n"
