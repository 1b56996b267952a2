"""Local search moves on a CP model: adding, removing and replacing components, which sweeps cannot do."""

import numpy as np

from mpifact.boolean.candidates import compute_candidate_count, propose_candidates
from mpifact.boolean.coverage import Cover
from mpifact.boolean.sweeps import run_to_convergence

DENSE_WEIGHT_SCALE = 1 / 3  # Scales `one_weight` so that a row of a block must be 3/4 ones instead of 1/2.
MAX_EXTRA_COMPONENTS = 3  # The maximum number of components beyond the rank during a move.
_MIN_RETAINED_CANDIDATES = 2  # The minimum number of inactive components that a pass of new candidates retains.
_MAX_EVALUATED_CANDIDATES = 128  # The maximum number of inactive components that `add_candidate` evaluates.


def reserve_with_candidates(cover: Cover, component_count: int) -> None:
    """Reserve capacity in `cover` for `component_count` components and one pass of candidates."""
    cover.reserve_components(component_count + compute_candidate_count(cover.factors.shape) + _MIN_RETAINED_CANDIDATES)


def add_candidate(cover: Cover, rng: np.random.Generator, is_greedy: bool = True) -> bool:
    """Propose candidates and add one candidate to the model. Return whether a candidate was added.

    If `is_greedy`, the added candidate has the highest gain among the new and the retained candidates.
    Otherwise it is a new candidate, sampled with geometrically decreasing probability in order of gain.
    """
    reserve_with_candidates(cover, len(cover.components))
    inactive = cover.inactive_components[:_MAX_EVALUATED_CANDIDATES]
    inactive_counts = cover.count_exclusive_cells(inactive)
    order = np.argsort(-cover.compute_gain(inactive_counts), kind="stable").tolist()
    worst_slots = [inactive[index] for index in order[-compute_candidate_count(cover.factors.shape) :]]
    candidates = propose_candidates(cover, worst_slots, rng)
    best_new_counts = next(iter(candidates.values()), np.zeros(2))
    if is_greedy and cover.compute_gain(inactive_counts[order[0]]) > cover.compute_gain(best_new_counts):
        candidates = {inactive[order[0]]: inactive_counts[order[0]]}
    if not candidates:
        return False
    index = 0 if is_greedy else min(int(rng.geometric(0.5)), len(candidates)) - 1
    slot = list(candidates)[index]
    cover.add_component(slot, candidates[slot])
    return True


def prune_to_rank(cover: Cover, rank: int) -> None:
    """Alternately converge and remove the component with the lowest gain, until at most `rank` remain."""
    gains = run_to_convergence(cover)
    while len(gains) > rank:
        cover.remove_component(min(gains, key=gains.__getitem__))
        gains = run_to_convergence(cover)


def remove_blocks_with_zeros(cover: Cover) -> None:
    components = cover.components
    cover.set_components([])
    zero_counts = cover.count_exclusive_cells(components)[:, 1]
    cover.set_components([component for component, count in zip(components, zero_counts, strict=True) if not count])


def replace_neighbours(cover: Cover, rank: int, rng: np.random.Generator) -> None:
    """Remove one to three overlapping components and add candidates up to `rank`, so they can merge or recombine."""
    for component in _sample_neighbours(cover, int(rng.integers(1, 4)), rng):
        cover.remove_component(component)
    is_greedy = rng.random() < 0.5
    while len(cover.components) < rank and add_candidate(cover, rng, is_greedy):
        is_greedy = True
    run_to_convergence(cover)


def add_and_prune(cover: Cover, rank: int, rng: np.random.Generator) -> None:
    """Add up to `MAX_EXTRA_COMPONENTS` components, converge, and prune back to `rank`."""
    for _ in range(rng.integers(1, MAX_EXTRA_COMPONENTS + 1)):
        add_candidate(cover, rng, is_greedy=False)
    prune_to_rank(cover, rank)


def split_component(cover: Cover, rank: int, rng: np.random.Generator) -> None:
    """Divide a random component's rows in one mode between two copies, converge, and prune back to `rank`."""
    if not cover.active_set:
        return
    split_mode = int(rng.integers(len(cover.modes)))
    halves = [int(rng.choice(cover.components)), cover.inactive_components[0]]
    cover.remove_component(halves[0])
    for mode in cover.modes:
        column = cover.factors.get_columns(mode, halves[:1])
        is_first_half = rng.random(column.shape) < 0.5
        columns = [column & is_first_half, column & ~is_first_half] if mode == split_mode else [column, column]
        cover.factors.set_columns(mode, halves, np.vstack(columns))
    for component in halves:
        cover.add_component(component)
    _update_other_modes(cover, split_mode, halves)
    prune_to_rank(cover, rank)


def replace_sparse_block(cover: Cover, rank: int, rng: np.random.Generator) -> None:
    """Replace a component that has many false positives by denser blocks.

    Components whose gain is small relative to that false positive count are also replaced.

    One sparse block that spans several true blocks covers their ones, so no other move can propose those blocks.
    """
    components = cover.components
    if not components:
        return
    counts = cover.count_exclusive_cells(components)
    weights = counts[:, 1] ** 2 + 1
    sparse_index = int(rng.choice(len(components), p=weights / weights.sum()))
    gains = cover.compute_gain(counts)
    low_gain_indices = np.flatnonzero(gains < 0.1 * counts[sparse_index, 1]).tolist() or [int(gains.argmin())]
    for index in sorted({sparse_index, *low_gain_indices}):
        cover.remove_component(components[index])
    with cover.scale_one_weight(DENSE_WEIGHT_SCALE):
        while len(cover.components) < rank and add_candidate(cover, rng):
            pass
    run_to_convergence(cover)


def perturb_neighbours(cover: Cover, rank: int, rng: np.random.Generator) -> None:
    """Flip random entries of two overlapping components, update their other modes first, and converge."""
    factors = cover.factors
    perturbed_mode = int(rng.integers(len(cover.modes)))
    components = _sample_neighbours(cover, 2, rng)
    for component in components:
        cover.remove_component(component)
        for mode in {perturbed_mode, int(rng.integers(len(cover.modes)))}:
            column = factors.get_columns(mode, [component])
            flip_probabilities = np.where(column, 0.3, min(0.3 * column.sum() / max((~column).sum(), 1), 0.5))
            factors.set_columns(mode, [component], column ^ (rng.random(column.shape) < flip_probabilities))
        cover.add_component(component)
    with cover.scale_one_weight(float(rng.choice([DENSE_WEIGHT_SCALE, 1, 1.1, 2]))):
        _update_other_modes(cover, perturbed_mode, components)
        run_to_convergence(cover)
    remaining_count = len(run_to_convergence(cover))
    for _ in range(rank - remaining_count):
        add_candidate(cover, rng)
    run_to_convergence(cover)


def _update_other_modes(cover: Cover, changed_mode: int, components: list[int]) -> None:
    for step in range(1, len(cover.modes)):
        for component in components:
            cover.update_column((changed_mode + step) % len(cover.modes), 1 << component)


def _sample_neighbours(cover: Cover, count: int, rng: np.random.Generator) -> list[int]:
    """Return up to `count` components: a random component, and neighbours sampled by Jaccard similarity to it."""
    components = cover.components
    if len(components) <= count:
        return components
    first_index = int(rng.integers(len(components)))
    similarities = np.zeros(len(components))
    for mode_columns in cover.factors.columns:
        columns = mode_columns[components]
        intersection_sizes = np.bitwise_count(columns & columns[first_index]).sum(axis=1)
        union_sizes = np.bitwise_count(columns | columns[first_index]).sum(axis=1)
        similarities += intersection_sizes / union_sizes
    weights = similarities**2 + 0.01
    weights[first_index] = 0
    other_indices = rng.choice(len(weights), count - 1, replace=False, p=weights / weights.sum())
    return [components[index] for index in (first_index, *other_indices)]


# The moves that the local search cycles through.
MOVES = (
    replace_neighbours,
    add_and_prune,
    replace_sparse_block,
    replace_neighbours,
    split_component,
    perturb_neighbours,
)
