"""Architecture rules: import layering, inheritance depth, and complete public signatures and docstrings."""

import ast
import dataclasses
import graphlib
import importlib
import inspect
import pydoc
import re

import pytest

import mpifact
from mpifact.api.keywords import OutputKeywords, ReadKeywords
from mpifact.boolean.settings import BooleanSettings
from mpifact.completion.settings import CompletionSettings
from mpifact.io.options import ReadOptions
from mpifact.runtime.settings import OutputOptions
from mpifact.storage.synthetic import SyntheticSettings
from tests.helpers import ROOT

# A module may import only from its own package and from later layers.
LAYERS = [
    "cli",
    "api",
    "reports",
    "boolean completion",
    "models",
    "runtime",
    "migrations",
    "io",
    "storage",
    "parallel",
    "jit",
    "settings",
    "common",
    "errors",
]
SOURCE_FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in (ROOT / "mpifact").rglob("*.py")
    if not path.stem.startswith("__")
}
MAX_PROJECT_BASE_CLASSES = 2


def iterate_imports(path):
    """Yield the name of every module and member that the file at `path` imports, including inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


IMPORT_GRAPH = {module: set(iterate_imports(path)) for module, path in SOURCE_FILES.items()}


def find_transitive_imports(module):
    return {
        dependency for name in IMPORT_GRAPH.get(module, ()) for dependency in (name, *find_transitive_imports(name))
    }


def test_imports_follow_layer_order_without_cycles():
    depths = {package: depth for depth, layer in enumerate(LAYERS) for package in layer.split()}
    for module, imports in IMPORT_GRAPH.items():
        package = module.split(".")[1]
        imported_packages = {name.split(".")[1] for name in imports & set(SOURCE_FILES)} - {package}
        assert all(depths[imported] > depths[package] for imported in imported_packages), module
        assert package == "parallel" or "mpi4py" not in imports
    graphlib.TopologicalSorter(IMPORT_GRAPH).prepare()


def test_row_solver_does_not_import_mpi():
    dependencies = find_transitive_imports("mpifact.completion.rows")
    assert "mpifact.jit.compiler" in dependencies  # An indirect import: the module exists and the traversal recurses.
    assert "mpi4py" in find_transitive_imports(
        "mpifact.completion.optimizers.sals"
    )  # The traversal detects MPI where it is used.
    assert "mpi4py" not in dependencies
    assert not [name for name in dependencies if name.startswith(("mpi4py.", "mpifact.parallel"))]


def list_project_base_classes(cls):
    return [base for base in cls.__mro__[1:] if base.__module__.startswith("mpifact.")]


def test_no_class_has_more_than_two_project_base_classes():
    base_classes = {
        cls: list_project_base_classes(cls)
        for module in SOURCE_FILES
        for _, cls in inspect.getmembers(importlib.import_module(module), inspect.isclass)
        if cls.__module__ == module
    }
    assert base_classes[mpifact.CompletionModel]  # The scan finds classes and their bases.
    assert {cls: bases for cls, bases in base_classes.items() if len(bases) > MAX_PROJECT_BASE_CLASSES} == {}


def list_public_methods(cls):
    return [getattr(cls, name) for name in dir(cls) if not name.startswith("_") and callable(getattr(cls, name))]


PUBLIC_FUNCTIONS = [getattr(mpifact, name) for name in mpifact.__all__ if name.islower()]
PUBLIC_METHODS = list_public_methods(mpifact.CompletionModel)
# The functions whose shared keywords are declared by a TypedDict.
EXPANDED_FUNCTIONS = [
    mpifact.dbtf,
    mpifact.sals,
    mpifact.cdtf,
    mpifact.convert,
    mpifact.BooleanModel.predict,
    mpifact.BooleanModel.score,
    mpifact.BooleanModel.fill,
]


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS + PUBLIC_METHODS, ids=lambda function: function.__name__)
def test_public_function_declares_and_documents_every_parameter(function):
    parameters = inspect.signature(function).parameters
    docstring = inspect.getdoc(function)
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values())
    assert set(re.findall(r"^(\w+) : ", docstring, re.MULTILINE)) == set(parameters) - {"self"}
    assert "Returns\n-------" in docstring
    assert "Examples\n--------\n>>>" in docstring


@pytest.mark.parametrize(
    ("function", "settings_classes"),
    [
        (mpifact.dbtf, [BooleanSettings, ReadOptions, OutputOptions]),
        (mpifact.sals, [CompletionSettings, ReadOptions, OutputOptions]),
        (mpifact.cdtf, [CompletionSettings, ReadOptions, OutputOptions]),
        (mpifact.convert, [ReadOptions]),
        (mpifact.generate, [SyntheticSettings]),
        (mpifact.BooleanModel.predict, [ReadOptions]),
        (mpifact.BooleanModel.score, [ReadOptions]),
        (mpifact.BooleanModel.fill, [ReadOptions]),
    ],
)
def test_every_setting_is_keyword_with_same_default(function, settings_classes):
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    expected = {field.name: field.default for cls in settings_classes for field in dataclasses.fields(cls)}
    expected.pop({"cdtf": "subset", "generate": "kind"}.get(function.__name__), None)
    assert {name: defaults.get(name, "absent") for name in expected} == expected


@pytest.mark.parametrize(
    ("typed_dict", "settings_class"), [(ReadKeywords, ReadOptions), (OutputKeywords, OutputOptions)]
)
def test_typed_keywords_match_dataclass_fields(typed_dict, settings_class):
    assert typed_dict.__optional_keys__ == {field.name for field in dataclasses.fields(settings_class)}
    assert not typed_dict.__required_keys__


@pytest.mark.parametrize("function", EXPANDED_FUNCTIONS, ids=lambda function: function.__name__)
def test_help_shows_reading_keywords_with_types_and_defaults(function):
    assert "encoding: str = 'utf-8'" in pydoc.plain(pydoc.render_doc(function))


@pytest.mark.parametrize("function", EXPANDED_FUNCTIONS, ids=lambda function: function.__name__)
def test_unknown_keyword_raises_type_error_with_suggestion(function):
    message = rf"{function.__name__}\(\) got an unexpected keyword argument 'seperator'. Did you mean 'separator'\?"
    with pytest.raises(TypeError, match=message):
        function(None, seperator=";")


def test_cdtf_rejects_subset_keyword():
    with pytest.raises(TypeError, match="'subset'"):
        mpifact.cdtf([("a", "x", 1.5)], subset=2)


def test_every_public_model_attribute_is_documented():
    documented_names = set(re.findall(r"`(\w+)[`(]", (ROOT / "docs/python.md").read_text()))
    for model in (mpifact.dbtf([("a", "x")], rank=1), mpifact.sals([("a", "x", 1.5)], rank=1)):
        assert {name for name in dir(model) if not name.startswith("_")} <= documented_names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "`rank` must be >= 1"),
        ({"lambda_": "x"}, "`lambda_` must be a number"),
        ({"wide": True, "long": True}, "wide=True, long=True"),
        ({"modes": "--a,b"}, "`modes` names '--a'"),
    ],
)
def test_python_error_message_names_keywords_not_options(options, message):
    with pytest.raises(mpifact.InputError, match=message):
        mpifact.sals({"a": ["x"], "b": ["y"], "value": [1.5]}, **options)
