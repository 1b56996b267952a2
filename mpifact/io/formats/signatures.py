"""Detect a file's format from its signature (magic number), or else from its extension."""

import json
import re
from pathlib import Path

from mpifact.errors import InputError
from mpifact.io.formats.blocks import File, open_archive, open_decompressed

_COMPRESSION_EXTENSIONS = (".gz", ".bz2", ".xz", ".zst")
_FORMAT_BY_EXTENSION = {
    ".h5": "store", ".hdf5": "store", ".parquet": "parquet", ".pq": "parquet", ".npy": "npy", ".npz": "npz",
    ".mtx": "mtx", ".mat": "mat", ".xlsx": "xlsx", ".xlsm": "xlsx", ".zip": "zip", ".tns": "tns",
}  # fmt: skip
_HEAD_BYTES = 4096
# A lookahead that requires a null byte, so that a printable signature does not match the start of a text table.
_NULL_BYTE_LOOKAHEAD = rb"(?=[^\0]*\0)"
_SIGNATURES = {
    "store": rb"\x89HDF",
    "parquet": rb"PAR1[\x00-\x08\x15]",
    "npy": rb"\x93NUMPY",
    "mtx": rb"(?i)%%MatrixMarket",
    "mat": _NULL_BYTE_LOOKAHEAD + rb"MATLAB 5.0 MAT-file",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
_EXPORT_HINT = "save its table as CSV or Parquet"
_PYTHON_HINT = "load it in Python, and pass the DataFrame or array to mpifact"
# The signature, file extensions and error message hint of each unsupported format.
_UNSUPPORTED_FORMATS = {
    "a MATLAB 7.3 file": (rb"MATLAB 7.3 MAT-file", "", "save it again with -v7"),
    "an old or encrypted Excel workbook": (rb"\xd0\xcf\x11\xe0", ".xls .xlsb", "save it as .xlsx or CSV"),
    "an OpenDocument spreadsheet": (rb"(?s)PK.{28}mimetypeapplication/vnd\.oasis", ".ods", "save it as .xlsx or CSV"),
    "JSON": (None, ".json .jsonl .ndjson", _EXPORT_HINT),  # See _is_json.
    "XML or HTML": (
        rb"(?i)\s*<(\?xml\s|!doctype\s+\w|html(\s+[\w:]+=|>\s*<))",
        ".xml .html .htm .graphml .gexf .rdf .owl", _EXPORT_HINT
    ),
    "a Markdown table": (rb"(.*\n){1,5}? *\|? *:?---+:? *\|[-:| ]*\r?\n", ".md", _EXPORT_HINT),
    "RDF Turtle": (rb"\s*@(prefix +\S*:|base) *<", ".ttl .n3", "save its triples with tabs between them"),
    "a GML or Pajek graph": (rb"(?i)\s*(graph\s*\[\s|\*vertices( +\d+)+\s*\n)", ".gml", "save its edges as CSV"),
    "Weka's ARFF": (rb"(?i)(\s*%.*\n)*\s*@relation\s.*\n\s*(%|@attribute\s|@data\s)", ".arff", _EXPORT_HINT),
    "LIBSVM data": (rb"([-+.\d]+( [1-9]\d*:(\d|-?\d*\.\d+)){2,} ?\r?\n){2}", ".libsvm .svm", "save it as .npz"),
    "a dense or factored Tensor Toolbox file": (rb"[kt]?tensor\s*\n\d+\s*\n", ".ktensor", "save it as an sptensor"),
    "a Python pickle": (rb"\x80[\x02-\x05]", ".pkl .pickle .joblib", _PYTHON_HINT),
    "a PyTorch file": (None, ".pt .pth", "save the tensor as .npy"),
    "Arrow or Feather": (_NULL_BYTE_LOOKAHEAD + rb"(ARROW1\0|FEA1)", ".feather .arrow", _EXPORT_HINT),
    "ORC or Avro": (rb"Obj\x01|ORC[\x00-\x08]", ".orc .avro", _EXPORT_HINT),
    "netCDF": (rb"CDF[\x01\x02\x05]", ".nc .nc4", "open it with xarray, and pass the DataArray to mpifact in Python"),
    "an SQLite database": (rb"SQLite format 3\0", ".sqlite .sqlite3", _EXPORT_HINT),
    "R data": (rb"RD[AX][23]\n[AX]\n|X\n\0\0\0[\x02\x03]", ".rds .rda .rdata", _EXPORT_HINT),
    "a Stata, SPSS or SAS file": (
        _NULL_BYTE_LOOKAHEAD + rb"(<stata_dta>|\$FL[23]@)", ".dta .sav .sas7bdat .xpt", _EXPORT_HINT
    ),
    "a PDF or Word document": (rb"%PDF-\d\.\d *[\r\n]", ".pdf .doc .docx", _EXPORT_HINT),
    "an image": (rb"\x89PNG|\xff\xd8\xff|II\*\0|MM\0\*", ".png .jpg .jpeg .tif .tiff", "save its pixels as .npy"),
    "a tar, 7z or RAR archive": (rb"(?s).{257}ustar(  )?\0|7z\xbc\xaf|Rar!\x1a", ".tar .tgz .7z .rar", "unpack it"),
}  # fmt: skip
# Directory formats that are not a concatenation of their data files, each with a pattern for an identifying path.
_DIRECTORY_MARKERS = {
    "a Delta Lake table": r"_delta_log",
    "an Apache Hudi table": r"\.hoodie",
    "an Apache Iceberg table": r"metadata/.*\.metadata\.json(\.gz)?",
    "an Apache Paimon table": r"snapshot/snapshot-\d+",
    "a Lance dataset": r"_versions/.*\.manifest",
    "a Zarr array": r"\.zarray|\.zgroup|zarr\.json",
}
_MARKER_SUBDIRECTORIES = ("metadata", "snapshot", "_versions")


def get_extension(file: File) -> str:
    """Return the lowercase extension of `file`, ignoring a compression extension.

    >>> get_extension(Path("a.b.TNS.gz"))
    '.tns'
    """
    name = Path(file.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSION_EXTENSIONS else name.suffix


def detect_format(file: File) -> str:
    """Return a value of _FORMAT_BY_EXTENSION, or "text". Raises InputError for a known unsupported format."""
    with open_decompressed(file) as stream:
        head = stream.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
    extension = get_extension(file)
    file_format = next((name for name, signature in _SIGNATURES.items() if re.match(signature, head)), None)
    if file_format == "zip":
        file_format = _detect_archive_format(file)
        if file_format is None and extension in (".npz", ".xlsx"):
            file_format = _FORMAT_BY_EXTENSION[extension]
    # netCDF 4 and some other formats are HDF5 containers, which only their extension distinguishes from a store.
    if file_format is None or (file_format == "store" and extension not in _FORMAT_BY_EXTENSION):
        _reject_unsupported_format(head, extension)
    if file_format:
        return file_format
    return "zip" if head.startswith(b"PK\x03\x04") else _FORMAT_BY_EXTENSION.get(extension, "text")


def _reject_unsupported_format(head: bytes, extension: str) -> None:
    """Raise InputError if a file's first bytes `head` or its `extension` match one of _UNSUPPORTED_FORMATS."""
    for name, (signature, extensions, hint) in _UNSUPPORTED_FORMATS.items():
        has_signature = _is_json(head) if name == "JSON" else signature and re.match(signature, head)
        if has_signature or extension in extensions.split():
            raise InputError(f"the file is {name}, which mpifact does not support; {hint}")


def check_directory(directory: File) -> None:
    """Raise InputError if metadata determines the contents of `directory`, whose data files may hold deleted rows."""
    paths = [entry.name for entry in directory.iterdir()]
    for name in _MARKER_SUBDIRECTORIES:
        if name in paths and (directory / name).is_dir():
            paths += [f"{name}/{entry.name}" for entry in (directory / name).iterdir()]
    for name, marker in _DIRECTORY_MARKERS.items():
        if any(re.fullmatch(marker, path) for path in paths):
            raise InputError(f"{directory}: the directory is {name}, which mpifact does not support; {_PYTHON_HINT}")


def _is_json(head: bytes) -> bool:
    """Return whether `head` starts a JSON document or line, and not a row whose first id is like [0, 10).

    >>> [_is_json(head) for head in (b'{"a": 1}\\n{"a', b'[1, 2', b'[0, 10),x\\n', b'{"a": 1}\\tx\\n')]
    [True, True, False, False]
    """
    text = head.decode(errors="replace").lstrip()
    if not re.match(r'(\[\s*)?(\{\s*"|\[\s*[-\d"\[])', text):
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except RecursionError:
        return True
    except json.JSONDecodeError as error:
        is_truncated = "\n" not in text[error.pos :]
        return is_truncated or not re.match(r"\[ *[-\d]", text)
    return bool(re.match(r",? *(\r|\n|\{|$)", text[end:]))


def _detect_archive_format(file: File) -> str | None:
    """Return "xlsx" or "npz" if the members of the zip archive `file` identify that format, and None otherwise."""
    try:
        with open_decompressed(file) as stream, open_archive(stream) as archive:
            names = archive.namelist()
    except InputError:
        return None
    if "xl/workbook.xml" in names:
        return "xlsx"
    return "npz" if names and get_extension(file) != ".zip" and all(name.endswith(".npy") for name in names) else None
