"""List the files of an input, and dispatch each to the reader for its format."""

import contextlib
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from mpifact.common import log
from mpifact.errors import InputError, require
from mpifact.io.formats import array_files
from mpifact.io.formats.arrays import open_object
from mpifact.io.formats.baskets import is_basket_text, open_text_baskets
from mpifact.io.formats.blocks import File, TextFile, is_seekable, open_archive
from mpifact.io.formats.multipart import add_partition_columns
from mpifact.io.formats.signatures import check_directory, detect_format
from mpifact.io.formats.store_reader import open_store
from mpifact.io.formats.text import open_text_table
from mpifact.io.inference.layout import Layout, infer_layout
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.source import Source, prefix_errors
from mpifact.io.table import Table
from mpifact.io.table_reader import create_table_sources

if TYPE_CHECKING:
    from mpifact.io.formats.workbooks import Sheet

# The loader function and the index base of each array format.
_ARRAY_LOADERS = {
    "npy": (array_files.load_npy, 0),
    "npz": (array_files.load_npz, 0),
    "mat": (array_files.load_mat, 1),
    "mtx": (array_files.load_matrix_market, 1),
}
# The name prefixes of hidden files, such as .DS_Store, Spark's _SUCCESS and Excel's lock files.
_HIDDEN_PREFIXES = (".", "_", "~$")


@dataclass(frozen=True)
class InputFile:
    file: File
    format: str
    # The keys and values of parent directories named key=value.
    partition_labels: dict[str, str] = field(default_factory=dict)

    @property
    def is_table(self) -> bool:
        return self.format in ("text", "tns", "xlsx", "parquet")

    @property
    def requires_serial_read(self) -> bool:
        """Whether the format's library can only load the entire file, so that a single process must read it."""
        return self.format in ("npz", "mat", "mtx")


def is_store(path: Path) -> bool:
    with contextlib.suppress(InputError):
        return path.is_file() and detect_format(path) == "store"
    return False


def list_input_files(paths: list[Path]) -> list[InputFile]:
    """Return the files in `paths`, with directories and zip archives expanded and their hidden files excluded.

    A key=value directory that is named in `paths` becomes a partition label only if it differs between the files.
    """
    labelled_files = []
    for path in paths:
        input_files = _expand_path(path)
        path_labels = _parse_partition_labels(path.parts if path.is_dir() else path.parts[:-1])
        labelled_files += [(input_file, path_labels) for input_file in input_files]
    varying_keys = {
        key
        for _, labels in labelled_files
        for key, label in labels.items()
        if any(other_labels.get(key) != label for _, other_labels in labelled_files)
    }
    input_files = []
    for input_file, labels in labelled_files:
        varying_labels = {key: label for key, label in labels.items() if key in varying_keys}
        input_files.append(replace(input_file, partition_labels=varying_labels | input_file.partition_labels))
    return input_files


def _expand_path(path: Path) -> list[InputFile]:
    """Return the files at or under `path`. Raises InputError if there are none, or if `path` is not a valid input."""
    require(path.exists(), f"{path}: there is no such file")
    require(path.is_file() or path.is_dir(), f"{path}: a pipe cannot be read in parallel; save it to a file")
    require(
        not all((path / name).is_file() for name in ("model.h5", "summary.json")),
        f"{path} is an output directory, not data; use explain to describe its model, or pass the training file",
    )
    try:
        for root in _list_table_roots(path):
            check_directory(root)
        input_files = list(_iter_input_files(path, {}))
    except OSError as error:
        raise InputError(f"{path}: its contents cannot be listed ({error})") from None
    require(input_files, f"{path}: the directory or archive contains no files")
    return input_files


def _list_table_roots(path: Path) -> list[Path]:
    """Return the candidate table roots: the ancestors of `path` reached through key=value or "data" directories."""
    roots = []
    path = path.absolute()
    while path.is_dir() and (path.name == "data" or _parse_partition_labels([path.name])):
        if not os.access(path.parent, os.R_OK):
            break
        path = path.parent
        roots.append(path)
    return roots


def _parse_partition_labels(directory_names: Sequence[str]) -> dict[str, str]:
    """Return the key and value of each Hive-style name key=value in `directory_names`."""
    pairs = (name.split("=", 1) for name in directory_names if re.match(r"\w[^=]*=", name))
    return {unquote(key): unquote(label).replace("__HIVE_DEFAULT_PARTITION__", "") for key, label in pairs}


def _iter_input_files(file: File, partition_labels: dict[str, str]) -> Iterator[InputFile]:
    """Yield `file`, or, for a directory or a zip archive, its member files, recursively and in natural order."""
    if not file.is_dir():
        with prefix_errors(str(file)):
            file_format = detect_format(file)
            if file_format == "zip":
                require(is_seekable(file), "nested or compressed zip archives are not supported; unpack the outer one")
                file = zipfile.Path(open_archive(Path(str(file))))
            elif file_format == "mtx" and array_files.is_general_coordinate_matrix(file):
                file_format = "tns"
        if file_format != "zip":
            yield InputFile(file, file_format, partition_labels)
            return
    check_directory(file)
    children: list[File] = [child for child in file.iterdir() if not child.name.startswith(_HIDDEN_PREFIXES)]
    for child in sorted(children, key=_compute_natural_sort_key):
        child_labels = _parse_partition_labels([child.name]) if child.is_dir() else {}
        yield from _iter_input_files(child, partition_labels | child_labels)


def _compute_natural_sort_key(file: File) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name)


def open_array(input_file: InputFile, read_options: ReadOptions, input_spec: InputSpec) -> Source:
    """Return the source for `input_file`, which is a store or an array file."""
    _check_sheet_option(input_file, read_options)
    if input_file.format == "store":
        require(is_seekable(input_file.file), "a store cannot be read from an archive or a compressed file; unpack it")
        return open_store(Path(str(input_file.file)), read_options, input_spec)
    load_array, first_id = _ARRAY_LOADERS[input_file.format]
    data = load_array(input_file.file, read_options)
    if input_file.format == "mtx":
        read_options = replace(read_options, wide=True)
    if input_file.format != "npy":  # The loader has already used --value to select an array.
        read_options = replace(read_options, value=None)
    return open_object(data, str(input_file.file), read_options, input_spec, first_id)


def open_tables(input_files: list[InputFile], read_options: ReadOptions, input_spec: InputSpec) -> dict[str, Source]:
    """Return the source of each nonempty file in `input_files`, keyed by its name.

    The files with declared metadata (FROSTT, sptensor, MatrixMarket) form one table, and the other files form a
    second table.
    """
    for input_file in input_files:
        _check_sheet_option(input_file, read_options)
    if read_options.baskets or (input_files and _detect_baskets(input_files[0], read_options, input_spec)):
        return {str(input_file.file): _open_baskets(input_file, read_options) for input_file in input_files}
    undeclared_tables: list[Table] = []
    declared_tables: list[Table] = []
    first_layout: Layout | None = None
    for input_file in input_files:
        reference_layout = None if input_file.format == "tns" else first_layout
        with prefix_errors(str(input_file.file)):
            table, layout = _open_table(input_file, read_options, input_spec, reference_layout)
            require(table or len(input_files) > 1, "the file has no entries")
        if table is None:
            log.warning(f"{input_file.file} is empty")
            continue
        table = add_partition_columns(table, input_file.partition_labels)
        if table.declared:
            declared_tables.append(table)
        else:
            undeclared_tables.append(table)
            first_layout = first_layout or layout
    sources: list[Source] = []
    for tables in filter(None, (undeclared_tables, declared_tables)):
        sources += create_table_sources(tables, read_options, input_spec)
    return {source.name: source for source in sources}


def _detect_baskets(input_file: InputFile, read_options: ReadOptions, input_spec: InputSpec) -> bool:
    """Return whether `input_file` is in basket form, which is inferred only for a model trained on baskets."""
    if not input_spec.reference or not input_spec.defaults_to_baskets(read_options) or input_file.format == "parquet":
        return False
    with prefix_errors(str(input_file.file)):
        text, _ = _open_as_text(input_file, read_options, is_quiet=True)
        return is_basket_text(text, input_spec.reference)


def _open_table(
    input_file: InputFile, read_options: ReadOptions, input_spec: InputSpec, first_layout: Layout | None
) -> tuple[Table | None, Layout | None]:
    """Return the table in `input_file` (None if empty), and the table's layout (None for Parquet)."""
    if input_file.format == "parquet":
        from mpifact.io.formats.parquet import open_parquet_table

        return open_parquet_table(input_file.file), None
    if input_file.format != "xlsx":
        text = TextFile(input_file.file, read_options.encoding)
        return _open_text(input_file, text, text, read_options, input_spec, first_layout)
    from mpifact.io.formats import workbooks

    sheet = _load_sheet(input_file, read_options)
    read_options = replace(read_options, separator=",")
    tagged_text = sheet.get_text(is_tagged=True)
    table, layout = _open_text(input_file, sheet.get_text(), tagged_text, read_options, input_spec, first_layout)
    if table is None or layout is None:
        return None, None
    description = table.description.replace(str(layout.dialect), f"the sheet {sheet.name!r}")
    return replace(workbooks.resolve_tags(table), description=description), layout


def _open_text(
    input_file: InputFile,
    sample_text: TextFile,
    text: TextFile,
    read_options: ReadOptions,
    input_spec: InputSpec,
    first_layout: Layout | None,
) -> tuple[Table | None, Layout | None]:
    """Return the table of `text` and the layout inferred from `sample_text`, or (None, None) for empty text."""
    lines, is_head_complete = sample_text.read_head()
    layout = infer_layout(lines, is_head_complete, input_file.format == "tns", read_options, input_spec, first_layout)
    if layout is None:
        return None, None
    return open_text_table(str(input_file.file), text, layout, is_head_complete, read_options), layout


def _check_sheet_option(input_file: InputFile, read_options: ReadOptions) -> None:
    require(
        read_options.sheet is None or input_file.format == "xlsx",
        f"{input_file.file}: --sheet applies only to an Excel workbook, got {read_options.sheet!r} "
        f"for a file in {input_file.format} format",
    )


def _load_sheet(input_file: InputFile, read_options: ReadOptions, is_quiet: bool = False) -> Sheet:
    """Return the sheet of `input_file` that `read_options` selects, and log its warnings unless `is_quiet`."""
    from mpifact.io.formats import workbooks

    sheet = workbooks.load_sheet(input_file.file, read_options.sheet)
    if not is_quiet:
        for warning in sheet.warnings:
            log.warning(f"the sheet {sheet.name!r} of {input_file.file} {warning}")
    return sheet


def _open_as_text(
    input_file: InputFile, read_options: ReadOptions, is_quiet: bool = False
) -> tuple[TextFile, ReadOptions]:
    """Return the text of `input_file` and its read options. A worksheet is converted to CSV."""
    if input_file.format == "xlsx":
        return _load_sheet(input_file, read_options, is_quiet).get_text(), replace(read_options, separator=",")
    return TextFile(input_file.file, read_options.encoding), read_options


def _open_baskets(input_file: InputFile, read_options: ReadOptions) -> Source:
    with prefix_errors(str(input_file.file)):
        require(input_file.format != "parquet", "--baskets requires a text file or a worksheet, got a Parquet file")
        text, read_options = _open_as_text(input_file, read_options)
        return open_text_baskets(str(input_file.file), text, read_options)
