"""A reference implementation of CDTF and SALS, as the manual and the paper specify them.

It updates one row at a time, on dense arrays in which NaN marks a missing cell.
"""

from dataclasses import dataclass, field

import numpy as np

from tests.helpers import compute_cp_tensor


@dataclass
class NaiveSolver:
    """Tensor t uses the factors `modes[t]`, and its squared errors have the weight `weights[t]`."""

    tensors: list
    modes: list
    factors: list
    lambda_: float
    weights: tuple = (1.0,)
    weighted: bool = False
    pooling: float = 0.0
    l1: bool = False
    nonneg: bool = False
    lambda_bias: float | None = None
    losses: list = field(default_factory=list)

    def __post_init__(self):
        self.means = [0 if self.lambda_bias is None else np.nanmean(tensor) for tensor in self.tensors]
        self.biases = [[np.zeros(length) for length in tensor.shape] for tensor in self.tensors]

    def compute_estimates(self, t):
        factors = [self.factors[mode] for mode in self.modes[t]]
        return compute_cp_tensor(factors) + self.means[t] + sum(np.ix_(*self.biases[t]))

    def compute_residuals(self, t):
        return self.tensors[t] - self.compute_estimates(t)

    def compute_rmse(self, t=0):
        return np.sqrt(np.nanmean(self.compute_residuals(t) ** 2))

    def count_entries(self, t, axis):
        """Return the entry count of each slice of tensor `t` along `axis`, multiplied by the tensor's weight."""
        is_observed = np.moveaxis(~np.isnan(self.tensors[t]), axis, 0)
        return self.weights[t] * is_observed.reshape(len(is_observed), -1).sum(axis=1)

    def find_tensor_axes(self, mode):
        """Return a (tensor index, axis) pair for each tensor that has `mode`."""
        return [(t, modes.index(mode)) for t, modes in enumerate(self.modes) if mode in modes]

    def compute_row_penalties(self, mode):
        counts = sum(self.count_entries(t, axis) for t, axis in self.find_tensor_axes(mode))
        return self.lambda_ * (counts if self.weighted else np.ones(len(counts)))

    def compute_bias_penalties(self, t, axis):
        return (self.lambda_bias or 0) * (self.count_entries(t, axis) if self.weighted else 1)

    def compute_loss(self):
        assert len(self.weights) == len(self.tensors)
        loss = sum(weight * np.nansum(self.compute_residuals(t) ** 2) for t, weight in enumerate(self.weights))
        for mode, factor in enumerate(self.factors):
            penalties = self.compute_row_penalties(mode)
            loss += penalties @ (np.abs(factor) if self.l1 else factor**2).sum(axis=1)
            loss -= self.pooling * np.sum((penalties @ factor) ** 2) / penalties.sum()
        for t, biases in enumerate(self.biases):
            loss += sum(np.sum(self.compute_bias_penalties(t, axis) * bias**2) for axis, bias in enumerate(biases))
        return loss

    def update_factor(self, mode, columns):
        factor = self.factors[mode]
        penalties = self.compute_row_penalties(mode)
        center = self.pooling * np.average(factor[:, columns], axis=0, weights=penalties)
        factor[:, columns] = 0
        residuals = {t: self.compute_residuals(t) for t, _ in self.find_tensor_axes(mode)}
        for row in range(len(factor)):
            gram = np.zeros((len(columns), len(columns)))
            right_side = np.zeros(len(columns))
            for t, axis in self.find_tensor_axes(mode):
                r = residuals[t].take(row, axis)
                cells = np.nonzero(~np.isnan(r))
                other_factors = [self.factors[other][:, columns] for other in self.modes[t] if other != mode]
                p = np.prod([other[index] for other, index in zip(other_factors, cells, strict=True)], axis=0)
                gram += self.weights[t] * p.T @ p
                right_side += self.weights[t] * p.T @ r[cells]
            if self.l1:
                right_side = np.sign(right_side) * np.maximum(np.abs(right_side) - penalties[row] / 2, 0)
            else:
                gram += penalties[row] * np.eye(len(columns))
                right_side += penalties[row] * center
            solution = np.linalg.lstsq(gram, right_side)[0]
            factor[row, columns] = solution.clip(min=0) if self.nonneg else solution
        self.losses.append(self.compute_loss())

    def update_biases(self, t, axis):
        self.biases[t][axis][:] = 0
        residuals = np.moveaxis(self.compute_residuals(t), axis, 0)
        sums = self.weights[t] * np.nansum(residuals.reshape(len(residuals), -1), axis=1)
        biases = sums / np.maximum(self.count_entries(t, axis) + self.compute_bias_penalties(t, axis), 1e-300)
        self.biases[t][axis] = biases.clip(min=0) if self.nonneg else biases
        self.losses.append(self.compute_loss())

    def run_epoch(self, subsets, inner=1):
        mode_order = sorted(range(len(self.factors)), key=lambda mode: -len(self.find_tensor_axes(mode)))
        for columns in subsets:
            for mode in mode_order * inner:
                self.update_factor(mode, list(columns))
        if self.lambda_bias is None:
            return
        for t, modes in enumerate(self.modes):
            for mode in mode_order:
                if mode in modes:
                    self.update_biases(t, modes.index(mode))
