"""Kernels on a score matrix, which has a row for each context and a column for each item."""

from mpifact.common import Array
from mpifact.jit.compiler import compile_kernel


@compile_kernel
def set_scores(scores: Array, starts: Array, stops: Array, items: Array, values: Array) -> None:
    """Write `values` to the scores of each context c's `items[starts[c]:stops[c]]`. A single value is broadcast."""
    for context in range(len(scores)):
        for index in range(starts[context], stops[context]):
            if 0 <= items[index] < scores.shape[1]:
                scores[context, items[index]] = values[min(index, len(values) - 1)]


@compile_kernel
def count_higher_scores(counts: Array, scores: Array, contexts: Array, target_scores: Array) -> None:
    """Set `counts` to the number of items that score above each target in its context. A tie counts as 0.5."""
    for target in range(len(target_scores)):
        row = scores[contexts[target]]
        score = target_scores[target]
        doubled_count = 0
        for item in range(len(row)):
            doubled_count += (row[item] > score) + (row[item] >= score)
        counts[target] = doubled_count / 2


@compile_kernel
def select_top_items(top_items: Array, top_scores: Array, scores: Array) -> None:
    """Push each row of `scores` into the min-heap in that row of `top_scores`, with the items in `top_items`."""
    size = top_scores.shape[1]
    for context in range(len(scores)):
        row = scores[context]
        heap = top_scores[context]
        items = top_items[context]
        min_score = heap[0]
        for item in range(len(row)):
            if row[item] > min_score:
                parent = 0
                child = 1
                while child < size:
                    child += child + 1 < size and heap[child + 1] < heap[child]
                    if heap[child] >= row[item]:
                        break
                    heap[parent] = heap[child]
                    items[parent] = items[child]
                    parent = child
                    child = 2 * child + 1
                heap[parent] = row[item]
                items[parent] = item
                min_score = heap[0]
