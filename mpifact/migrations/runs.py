"""Convert the identity of a run that an earlier release saved, and select the rules for reading its input."""

from pathlib import Path
from typing import Any

from mpifact.io.reader_rules import ReaderRules
from mpifact.migrations.readers import Version1Rules, Version2Rules
from mpifact.storage import ids
from mpifact.storage.hdf5_reader import SavedFile

# The keys of a saved run identity, which `runtime/checkpoints.py` writes.
ID_CHECKSUM_KEY = "data (its ids differ)"
READER_VERSION_KEY = "reader_version"

_RULES_BY_VERSION = {rules.version: rules for rules in (Version1Rules, Version2Rules)}


def read_identity(file: SavedFile) -> dict[str, Any]:
    """Return the run identity in `file`, a checkpoint or a model, with the current keys.

    ID_CHECKSUM_KEY is absent for a version 1 checkpoint, which has no ids.
    """
    identity = dict(file.metadata["identity"])
    if READER_VERSION_KEY not in identity:
        # Release 0.2.0 saved no "numbering". Release 0.3.0 saved 3, or 1 if it had resumed a run of 0.2.0.
        identity[READER_VERSION_KEY] = 1 if identity.pop("numbering", 1) == 1 else 2
    if ID_CHECKSUM_KEY not in identity:
        saved_ids = file.read_ids()
        if saved_ids:
            identity[ID_CHECKSUM_KEY] = ids.compute_checksum(saved_ids)
    return identity


def select_reader_rules(file: SavedFile) -> ReaderRules:
    """Return the rules of the release that started the run in `file`, a checkpoint or a model."""
    rules_type = _RULES_BY_VERSION.get(read_identity(file)[READER_VERSION_KEY])
    return rules_type(file.read_ids()) if rules_type else ReaderRules()


def remove_obsolete_files(work_directory: Path) -> None:
    """Remove the lock file that a killed job of release 0.2.0 leaves in `work_directory`."""
    (work_directory / "lock").unlink(missing_ok=True)
