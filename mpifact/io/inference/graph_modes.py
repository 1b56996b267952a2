"""Find two modes that are the endpoints of a graph's edges, and so share one list of ids."""

import itertools
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from mpifact.io.inference import name_matching
from mpifact.storage import ids

_ENDPOINT_NAMES = (
    {"head", "tail"}, {"source", "target"}, {"source", "destination"}, {"src", "dst"}, {"src", "dest"}, {"from", "to"},
    {"subject", "object"}, {"sender", "receiver"}, {"sender", "recipient"}, {"origin", "destination"},
    {"origin", "dest"}, {"node1", "node2"},
)  # fmt: skip
_MIN_IDS = 5
_MIN_OVERLAP = 0.5  # The minimum fraction of the longer mode's ids that also occur in the other mode.
# The maximum ratio of the id count to the id range. Users and items numbered from 1 overlap by chance.
_MAX_NUMBER_DENSITY = 0.25


def find_graph_modes(mode_names: Sequence[str], mode_ids: Sequence[pa.Array]) -> tuple[int, int] | None:
    """Return the first pair of modes whose id overlap exceeds `_MIN_OVERLAP` and is not due to chance, or None."""
    for first, second in itertools.combinations(range(len(mode_ids)), 2):
        shorter, longer = sorted((mode_ids[first], mode_ids[second]), key=len)
        if len(shorter) < max(_MIN_IDS, _MIN_OVERLAP * len(longer)):
            continue
        has_endpoint_names = {
            name_matching.normalize_name(mode_names[mode]).removesuffix("id") for mode in (first, second)
        } in _ENDPOINT_NAMES
        if not has_endpoint_names and (_is_dense_range(shorter) or _is_dense_range(longer)):
            continue
        if pc.is_in(*ids.cast_to_common_type([longer, shorter])).true_count > _MIN_OVERLAP * len(longer):
            return first, second
    return None


def _is_dense_range(mode_ids: pa.Array) -> bool:
    """Return whether `mode_ids` are numbers with few gaps between them."""
    try:
        low, high = pc.min_max(mode_ids.cast(pa.float64(), safe=False)).as_py().values()
    except pa.ArrowInvalid:
        return False
    return len(mode_ids) > _MAX_NUMBER_DENSITY * (high - low)
