"""The explanation and the report of a completion model."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpifact.common import Array, ceil_div
from mpifact.completion.model import FittedCompletionModel
from mpifact.models.dense import fill_training_array
from mpifact.models.tensor_view import TensorView
from mpifact.reports.cells import get_cell_labels, to_text_rows
from mpifact.reports.explanation import Component, Explanation, Listing, Report

_SCATTER_POINT_COUNT = 4000  # The approximate number of training entries in the scatter plot.


class CompletionReport(Report[FittedCompletionModel]):
    entry_noun = "entries"
    components_heading = "Components"

    def format_summary(self) -> tuple[str, list[tuple[str, str]]]:
        summary = self.model.summary
        if "absent_weight" in summary:
            names = {"held_out_ndcg": "held-out NDCG at 10", "popularity_ndcg": "by popularity alone"}
            suffix = f": absent cells weigh {summary['absent_weight']:.3g}, with lambda {summary['lambda']:.3g}"
            return suffix, [(f"{summary[key]:.3f}", name) for key, name in names.items() if key in summary]
        split = "train" if summary["test_rmse"] is None else "test"
        metrics = {
            "training RMSE" if split == "train" else "test RMSE": summary[f"{split}_rmse"],
            "with biases alone": summary[f"bias_only_{split}_rmse"],
            "with the mean alone": summary[f"mean_only_{split}_rmse"],
            "held-out RMSE": summary.get("held_out_rmse"),
            f"held-out RMSE, in each {summary.get('standardised')}'s deviations": summary.get("standardised_rmse"),
        }
        penalty = "learned priors" if summary["lambda"] is None else f"lambda {summary['lambda']:.3g}"
        if summary["weighted"]:
            penalty = f"weighted {penalty}"
        suffix = f": the {summary['model']} model with {penalty}"
        return suffix, [(f"{value:.4g}", name) for name, value in metrics.items() if value is not None]

    def iterate_plots(self, training: TensorView) -> Iterator[Any]:
        from mpifact.reports import plots

        model = self.model
        if model.rank:
            columns = np.argsort(-self._compute_weights(), kind="stable")
            caption = (
                "The components with the largest weights. An ordered mode is drawn as curves. Any other mode shows "
                "the rows with the largest loadings, red where positive and blue where negative."
            )
            figure = plots.plot_loadings(model.loadings, model.display_labels, model.column_names, columns)
            yield "Loadings", caption, figure
            if coupled_factors := model.get_mode_arrays("coupled_factors"):
                mode_names = [f"coupled mode {mode + 1}" for mode in range(len(coupled_factors))]
                caption = "The same components in the coupled tensor, whose first mode is the shared one."
                figure = plots.plot_loadings(coupled_factors, model.ids[len(model.shape) :], mode_names, columns)
                yield "Coupled loadings", caption, figure
        if not model.is_implicit:
            yield self._create_scatter_plot(training)
        yield from plots.iterate_progress_plots(model, "model selection")

    def _create_scatter_plot(self, training: TensorView) -> Any:
        from mpifact.reports import plots

        model = self.model
        if "held_out" in model.arrays:
            caption = "Held-out entries, as estimated by the selected model before it was refitted to include them."
            actual, estimated = model.arrays["held_out"].T
        else:
            caption = "Training entries, since this fit held none out. The error on new entries will be larger."
            stride = ceil_div(training.store.entries, _SCATTER_POINT_COUNT)
            chunks = [chunk.select(np.arange(0, len(chunk), stride)) for chunk in training.iterate_chunks()]
            actual = np.concatenate([chunk.values_or_ones for chunk in chunks])
            estimated = np.concatenate([model.estimate_cells(training.to_model_rows(chunk)) for chunk in chunks])
        return "Estimated against actual", caption, plots.plot_scatter(actual, estimated)

    def create_dense_array(self) -> Array:
        return fill_training_array(self.model)[0]

    def _compute_weights(self) -> Array:
        """Return the root mean square of each component over all cells of the tensor."""
        mean_squares = [
            np.einsum("ik,ik->k", factor, factor, dtype=float) / len(factor) for factor in self.model.loadings
        ]
        return np.prod(np.sqrt(mean_squares), axis=0)

    def _describe_components(self, limit: int) -> dict[int, Component]:
        weights = self._compute_weights()
        columns = [int(column) for column in np.argsort(-weights, kind="stable") if weights[column]]
        return {column: self._describe_component(column, weights[column], limit) for column in columns}

    def _describe_component(self, column: int, weight: float, limit: int) -> Component:
        modes = []
        for mode, (mode_name, factor) in enumerate(zip(self.model.column_names, self.model.loadings, strict=True)):
            loadings = factor[:, column] / np.sqrt(np.mean(factor[:, column] ** 2))
            rows = np.argsort(-np.abs(loadings), kind="stable")[:limit]
            pairs = zip(self._get_labels(mode, rows), loadings[rows], strict=True)
            modes.append((mode_name, [f"{label} ({loading:+.2f})" for label, loading in pairs], 0))
        return Component(f"Component {column + 1}", f"weight {weight:.4g}", modes)

    def _create_listings(self, training: TensorView, limit: int) -> list[Listing]:
        model = self.model
        header = [*model.column_names, "value", "estimate"]
        listings = []
        if "outliers" in model.arrays:
            title = f"Outliers, left out of the fit: {model.summary['outliers']:,}"
            listings.append(Listing(title, header, self._list_outliers(limit)))
        title = "Least expected events" if model.is_implicit else "Largest residuals"
        listings.append(Listing(title, header, self._list_largest_residuals(training, limit)))
        return listings

    def _list_outliers(self, limit: int) -> list[list[str]]:
        """Return the labels, value and estimate of the first `limit` entries that the fit excluded as outliers."""
        *coordinates, values = self.model.arrays["outliers"][:limit].T
        rows = [mode_rows.astype(np.int64) for mode_rows in coordinates]
        columns = [self._get_labels(mode, mode_rows) for mode, mode_rows in enumerate(rows)]
        for numbers in (values, self.model.estimate_cells(rows)):
            columns.append([f"{number:.6g}" for number in numbers])
        return [list(row) for row in zip(*columns, strict=True)]

    def _list_largest_residuals(self, training: TensorView, limit: int) -> list[list[str]]:
        """Return the labels, value and estimate of the `limit` entries of `training` with the largest residuals.

        If the ids of a mode have different units, each residual is divided by its id's scale.
        """
        model = self.model
        scales = [model.get_scales(mode) for mode in range(len(model.shape))]
        largest: list[tuple[float, list[str]]] = []
        for chunk in training.iterate_chunks():
            rows = training.to_model_rows(chunk)
            values = chunk.values_or_ones
            estimates = model.estimate_cells(rows)
            magnitudes = np.abs((1 if model.is_implicit else values) - estimates)
            magnitudes /= math.prod(mode_scales[mode_rows] for mode_scales, mode_rows in zip(scales, rows, strict=True))
            indices = np.argpartition(-magnitudes, min(limit, len(magnitudes)) - 1)[:limit]
            cells = get_cell_labels(model, training.store.ids, [mode_rows[indices] for mode_rows in chunk.coordinates])
            for index, cell in zip(indices, to_text_rows(cells), strict=True):
                largest.append((magnitudes[index], [*cell, f"{values[index]:.6g}", f"{estimates[index]:.6g}"]))
            largest = sorted(largest, reverse=True)[:limit]
        return [row for _, row in largest]

    def _explain_cell(self, components: dict[int, Component], contributions: Array) -> Explanation:
        columns = sorted(components, key=lambda column: -abs(contributions[column]))
        rows = [[components[column].title, f"{contributions[column]:+.4g}"] for column in columns]
        bias_names = [*(f"Bias of {mode_name}" for mode_name in self.model.column_names), "Mean"]
        bias_terms = contributions[self.model.rank :]
        rows += [[name, f"{term:+.4g}"] for name, term in zip(bias_names, bias_terms, strict=False)]
        total = contributions.sum()
        estimate = self.model.to_score(total)
        if estimate != total:
            rows.append(["Clipping to range", f"{estimate - total:+.4g}"])
        return Explanation([], [Listing(f"Estimate {estimate:.6g}", ["term", "adds"], rows)])
