"""Check the output of the manual's examples, and that its reference pages, options and links are up to date."""

import inspect
import re

import pytest

import mpifact
from mpifact.cli import main, options
from tests.docs import reference
from tests.docs.examples import PAGES, PageRunner, get_previous_page, parse_examples
from tests.docs.outputs import extract_metrics, normalize_output
from tests.helpers import ROOT

STALE_DOCS_HINT = "if the change is intended, run `make docs`"
FIRST_PAGES = [page for page in PAGES if parse_examples(page.read_text()) and not get_previous_page(page)]


@pytest.mark.docs
@pytest.mark.parametrize("first_page", FIRST_PAGES, ids=lambda page: page.stem)
def test_example_output_matches_page(first_page, tmp_path):
    runner = PageRunner(tmp_path)
    for page in [first_page, *(page for page in PAGES if get_previous_page(page) == first_page)]:
        for expected, actual in zip(parse_examples(page.read_text()), runner.run_page(page), strict=True):
            message = f"{page.name}: {expected.source}{STALE_DOCS_HINT}"
            assert normalize_output(actual.output) == normalize_output(expected.output), message
            assert extract_metrics(actual.output) == pytest.approx(extract_metrics(expected.output), rel=0.2), message


def test_continued_page_depends_only_on_first_page():
    assert {get_previous_page(page) for page in PAGES} <= {None, *FIRST_PAGES}


@pytest.mark.parametrize(
    ("output", "is_equivalent"),
    [
        ("search: move 3\nsearch: move 9\nrank 12, error 987\nOrlando,-1e-05\nMiami,0.4", True),
        ("rank 10, errors 1,022\nMiami,0.5\nTampa,0.4", False),
        ("rank 10, error 1,022\nMiami,nan\nTampa,0.4", False),
        ("rank 10, error 1,022\nMiami,0.5,0.1\nTampa,0.4,0.1", False),
        ("rank 10, error 1,022\nMiami,0.5", False),
    ],
)
def test_normalization_ignores_only_numbers_ids_and_progress(output, is_equivalent):
    assert (normalize_output(output) == normalize_output("rank 10, error 1,022\nMiami,0.5\nTampa,0.4")) == is_equivalent


def test_normalization_ignores_loading_sign_but_requires_one():
    assert normalize_output("Denver (-2.19)") == normalize_output("Miami (+1.60)") != normalize_output("Miami (1.60)")


def test_unexecuted_blocks_contain_only_build_and_install_commands():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    allowed_pattern = rf"make( ({'|'.join(targets)})\b.*| *#.*)?|pip install .*|python3\S* -m venv .*|\. \S+/activate.*"
    generated_pages = reference.generate_pages()  # These pages' examples are docstring doctests.
    text = "".join(page.read_text() for page in PAGES if page not in generated_pages)
    blocks = re.findall(r"```(?:sh|bash|python)\n(.*?)```", text, re.DOTALL)
    assert blocks
    assert [line for block in blocks for line in block.splitlines() if not re.fullmatch(allowed_pattern, line)] == []


def test_reference_pages_are_up_to_date():
    for page, text in reference.generate_pages().items():
        assert page.read_text() == text, STALE_DOCS_HINT


def test_public_members_and_parameters_are_documented():
    models = mpifact.BooleanModel, mpifact.CompletionModel
    members = [getattr(model, name) for model in models for name in dir(model) if not name.startswith("_")]
    for member in members + [getattr(mpifact, name) for name in mpifact.__all__]:
        assert inspect.getdoc(member), member
        assert not re.findall(r"^\w+ : .*\n(?! )", inspect.getdoc(member), re.MULTILINE), member


def test_documented_options_exist():
    """Skips the cluster, performance and contributing pages, which list SLURM, benchmark and `make docs` options."""
    option_pattern = r"(?<![\w-])--[a-z][a-z-]+"
    help_text = "".join([main.__doc__, options.GENERAL_OPTIONS_HELP, *map(reference.get_usage, main.COMMANDS)])
    valid_options = set(re.findall(option_pattern, help_text))
    pages = [page for page in PAGES if page.stem not in ("cluster", "performance", "contributing")]
    assert {name for page in pages for name in re.findall(option_pattern, page.read_text())} - valid_options == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], file
