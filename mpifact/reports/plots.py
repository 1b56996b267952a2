"""The plots of the HTML report. Their file size is bounded, regardless of the size of the data."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from mpifact.common import Array, ceil_div
from mpifact.models.fitted_model import FittedModel
from mpifact.models.tensor_view import TensorView
from mpifact.runtime.driver import format_metric_name
from mpifact.storage.ids import Ids

_MAX_IMAGE_PIXELS = 200  # The maximum number of pixels along each axis of a block image.
_MAX_HEATMAP_ROWS = 20
_MAX_COMPONENTS = 16  # The maximum number of columns in a heatmap, and of sort keys in a block image.
_MAX_TIMELINE_BLOCKS = 40
_MAX_PANELS = 6
_PANELS_PER_ROW = 3
_MAX_CURVES = 5
_MAX_CURVE_POINTS = 1000
_MAX_LABEL_LENGTH = 22
_CONVERGENCE_METRICS = ("error", "held_out_rmse", "held_out_ndcg", "training_rmse", "test_rmse")
Plot = tuple[str, str, Figure]  # A heading, a caption and a figure.


def iterate_progress_plots(model: FittedModel, preparation_name: str) -> Iterator[Plot]:
    """Yield the convergence plot and any rank search plot. `preparation_name` labels the preparation steps."""
    yield "Convergence", "The error after each reported step.", _plot_convergence(model, preparation_name)
    if trials := model.metadata["ranks"]:
        figure, (axes,) = _create_panels(1, 2.6)
        metric_name = list(trials[0])[1]
        axes.plot([trial["rank"] for trial in trials], [trial[metric_name] for trial in trials], ".-")
        axes.axvline(model.rank, color="grey", linestyle=":")
        axes.set(xlabel="rank", ylabel=format_metric_name(metric_name))
        yield "Choice of rank", "Lower is better. The dotted line marks the chosen rank.", figure


def _create_panels(count: int, height: float) -> tuple[Figure, list[Any]]:
    """Return a figure and its grid of `count` axes, each `height` inches high."""
    column_count = min(count, _PANELS_PER_ROW)
    row_count = ceil_div(count, column_count)
    figure = Figure((10, height * row_count), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def _plot_convergence(model: FittedModel, preparation_name: str) -> Figure:
    curves_by_phase: dict[str, dict[str, list[Any]]] = {}
    for phase, history in ((preparation_name, model.preparation), ("iterations", model.history)):
        for name in _CONVERGENCE_METRICS:
            values = [step[name] for step in history if step.get(name) is not None]
            if values:
                curves_by_phase.setdefault(phase, {})[name] = values
    figure, panels = _create_panels(len(curves_by_phase), 2.6)
    for axes, (phase, curves) in zip(panels, curves_by_phase.items(), strict=True):
        for name, values in curves.items():
            marker = "." if len(values) < 60 else ""
            axes.plot(range(1, len(values) + 1), values, marker=marker, label=format_metric_name(name))
        axes.set(xlabel=phase)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend(frameon=False)
    return figure


def plot_blocks(model: FittedModel, training: TensorView) -> Figure:
    """Return images of the 1-valued cells of `training`, projected onto pairs of modes, with ids sorted by block."""
    pixels, boundaries = zip(*map(_assign_pixels, model.factors), strict=True)
    mode_pairs = list(itertools.combinations(range(len(pixels)), 2))[:_MAX_PANELS]
    images = [np.zeros((pixels[y_mode][-1] + 1, pixels[x_mode][-1] + 1)) for y_mode, x_mode in mode_pairs]
    for chunk in training.iterate_chunks():
        cells = [mode_pixels[rows] for mode_pixels, rows in zip(pixels, training.to_model_rows(chunk), strict=True)]
        for image, (y_mode, x_mode) in zip(images, mode_pairs, strict=True):
            image.ravel()[:] += np.bincount(cells[y_mode] * image.shape[1] + cells[x_mode], minlength=image.size)
    figure, panels = _create_panels(len(mode_pairs), 3.3)
    for axes, image, (y_mode, x_mode) in zip(panels, images, mode_pairs, strict=True):
        axes.imshow(image, cmap="Blues", norm=PowerNorm(0.5), aspect="auto", interpolation="none")
        axes.axhline(boundaries[y_mode] - 0.5, color="crimson", linewidth=0.6)
        axes.axvline(boundaries[x_mode] - 0.5, color="crimson", linewidth=0.6)
        ylabel, xlabel = (f"{model.column_names[mode]} ({model.shape[mode]:,})" for mode in (y_mode, x_mode))
        axes.set(xlabel=xlabel, ylabel=ylabel, xticks=[], yticks=[])
    return figure


def _assign_pixels(factor: Array) -> tuple[Array, int]:
    """Return the pixel index of each row of a Boolean `factor`, and the number of pixels for the rows in blocks.

    The rows in blocks come first, with one pixel each or at least half of the axis.
    An extra last element maps unseen ids.
    """
    row_count, rank = factor.shape
    first_blocks = np.where(factor.any(axis=1), factor.argmax(axis=1) if rank else 0, rank)
    positions = np.argsort(np.lexsort((*(factor.T[:_MAX_COMPONENTS][::-1] == 0), first_blocks)))
    member_count = int((first_blocks < rank).sum())
    pixel_count = min(row_count, _MAX_IMAGE_PIXELS)
    boundary = min(member_count, max(pixel_count // 2, pixel_count * member_count // row_count))
    member_pixels = positions * boundary // max(member_count, 1)
    other_pixels = boundary + (positions - member_count) * (pixel_count - boundary) // max(row_count - member_count, 1)
    return np.append(np.where(positions < member_count, member_pixels, other_pixels), pixel_count - 1), boundary


def plot_timeline(factor: Array, statistics: Array, times: Ids) -> Figure:
    """Return a timeline of the blocks in `factor` and of `statistics`, which has a row for each of `times`.

    The columns of `statistics` are the count of 1-valued cells, the false negative count and the anomaly score.
    """
    figure = Figure((10, 5.5), layout="constrained")
    block_axes, count_axes, score_axes = figure.subplots(3, sharex=True, height_ratios=(3, 2, 2))
    blocks = factor[:, :_MAX_TIMELINE_BLOCKS].T
    edges = np.arange(len(factor) + 1) - 0.5
    if len(blocks):
        extent = (edges[0], edges[-1], len(blocks) + 0.5, 0.5)
        block_axes.imshow(blocks, cmap="Blues", vmin=0, vmax=1.4, aspect="auto", interpolation="none", extent=extent)
        block_axes.yaxis.get_major_locator().set_params(integer=True)
    count_axes.stairs(statistics[:, 0], edges, fill=True, color="lightgrey")
    count_axes.stairs(statistics[:, 1], edges, fill=True, color="crimson")
    score_axes.stairs(statistics[:, 2], edges, fill=True, color="darkorange")
    block_axes.set(ylabel="block")
    count_axes.set(ylabel="ones")
    score_axes.set(ylabel="anomaly score")
    ticks = np.unique(np.linspace(0, len(factor) - 1, 8).astype(int))
    score_axes.set_xticks(ticks, _format_tick_labels(times, ticks), fontsize=8)
    return figure


def plot_loadings(
    factors: Sequence[Array], mode_ids: Sequence[Ids], mode_names: Sequence[str], columns: Array
) -> Figure:
    """Return a panel of the first `columns` of each of `factors`: curves for an ordered mode, otherwise a heatmap."""
    figure, panels = _create_panels(min(len(factors), _MAX_PANELS), 4.2)
    columns = columns[:_MAX_COMPONENTS]
    for axes, factor, labels, mode_name in zip(panels, factors, mode_ids, mode_names, strict=False):
        loadings = factor[:, columns]
        loadings = loadings / np.abs(loadings).max(axis=0).clip(min=1e-30)
        if _is_ordered(loadings[:, :_MAX_CURVES]):
            _draw_curves(axes, loadings, labels, columns)
        else:
            _draw_heatmap(axes, loadings, labels, columns)
        axes.set(title=mode_name)
    return figure


def _draw_curves(axes: Any, loadings: Array, labels: Ids, columns: Array) -> None:
    rows = _sample_evenly(len(loadings), _MAX_CURVE_POINTS)
    for curve, column in zip(loadings.T[:_MAX_CURVES], columns, strict=False):
        axes.plot(rows, curve[rows], linewidth=1.2, label=str(column + 1))
    ticks = _sample_evenly(len(loadings), 6)
    axes.set_xticks(ticks, _format_tick_labels(labels, ticks), fontsize=8, rotation=30, ha="right")
    axes.legend(title="component", ncols=_MAX_CURVES, fontsize=8, frameon=False, columnspacing=0.8, handlelength=1)
    axes.set(ylim=(None, 1.45))  # Leaves space for the legend above the curves.


def _draw_heatmap(axes: Any, loadings: Array, labels: Ids, columns: Array) -> None:
    rows = np.sort(np.argsort(-np.abs(loadings).max(axis=1), kind="stable")[:_MAX_HEATMAP_ROWS])
    axes.imshow(loadings[rows], cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto", interpolation="none")
    axes.set_yticks(range(len(rows)), _format_tick_labels(labels, rows), fontsize=8)
    axes.set_xticks(range(loadings.shape[1]), columns + 1, fontsize=8)
    axes.set(xlabel="component")


def _sample_evenly(length: int, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced indices from 0 to `length - 1`."""
    return np.linspace(0, length - 1, min(length, max_count)).astype(int)


def _is_ordered(factor: Array) -> bool:
    """Return whether the lag-1 autocorrelation of the rows of `factor` is significantly positive."""
    centred = factor - factor.mean(axis=0)
    correlations = np.sum(centred[1:] * centred[:-1], axis=0) / np.sum(centred**2, axis=0).clip(min=1e-30)
    return len(factor) >= 8 and bool(correlations.mean() > max(0.2, 3 / np.sqrt(factor.size)) - 1 / len(factor))


def plot_scatter(actual: Array, estimated: Array) -> Figure:
    """Return a scatter plot of `estimated` against `actual`, with the identity line."""
    figure, (axes,) = _create_panels(1, 3.6)
    axes.plot(actual, estimated, ".", ms=3, alpha=0.4, rasterized=True)
    axes.axline((actual.mean(),) * 2, slope=1, color="grey", linewidth=0.8)
    axes.set(xlabel="actual", ylabel="estimated")
    return figure


def _format_tick_labels(labels: Ids, rows: Array) -> list[str]:
    return [_truncate_label(str(labels[int(row)])) for row in rows]


def _truncate_label(label: str) -> str:
    """Return `label` truncated to `_MAX_LABEL_LENGTH`, without unprintable characters."""
    if len(label) > _MAX_LABEL_LENGTH:
        label = label[: _MAX_LABEL_LENGTH - 1] + "…"
    return "".join(filter(str.isprintable, label))
