"""The hyperparameters of one mode's prior, drawn from their posterior given its rows.

The rows z of the active columns, with the bias as one more column, are a stationary Gaussian autoregression:

    z[i] - m = r (z[i - 1] - m) + sqrt(1 - r^2) e[i],    e[i] ~ N(0, P^-1)

m and P have a Normal-Wishart prior, as in Salakhutdinov and Mnih's BPMF. A mode with no order learns r = 0.
Each subset of columns has separate hyperparameters, so the table of active columns holds all that they depend on.
"""

from dataclasses import dataclass

import numpy as np

from mpifact.common import Array
from mpifact.completion.distribution import Mode
from mpifact.completion.kernels.draws import draw_wishart_root
from mpifact.parallel.communicator import Communicator

_CORRELATION_GRID = np.array([0, 0.2, 0.4, 0.55, 0.7, 0.8, 0.87, 0.92, 0.95, 0.97, 0.985, 0.995])
# The prior weight of r = 0, which makes it about as likely a priori as all other values together.
_ZERO_CORRELATION_ODDS = len(_CORRELATION_GRID)
# The number of rows per column above which the variance floor applies to the innovations: see `draw_from_posterior`.
_MIN_ROWS_PER_COLUMN = 4
_PRIOR_MEAN_WEIGHT = 1.0  # The prior mean of m, which is 0, counts as this many rows.


@dataclass(frozen=True)
class ModeHyperparameters:
    mean: Array
    precision: Array
    correlation: float

    @classmethod
    def draw_from_posterior(
        cls, rows: Array, mode: Mode, rng: np.random.Generator, comm: Communicator, correlation: float | None = None
    ) -> ModeHyperparameters:
        """Return a draw given all the `rows` of `mode`. Unless `correlation` is given, r is drawn first, with m and P
        integrated out."""
        row_count, column_count = rows.shape
        if correlation is not None:
            r = np.array([correlation])
        else:
            r = _CORRELATION_GRID if row_count > 2 else _CORRELATION_GRID[:1]
        # An unused column's variance is at the floor that the Wishart scale sets, and a high r would lower the floor of
        # its innovations. With few rows that is useful shrinkage. With many it would be false evidence of an order, so
        # there the floor applies to the innovations themselves.
        floors = 1 / (1 - r**2) if row_count > _MIN_ROWS_PER_COLUMN * column_count else np.ones(len(r))
        mean_weights = _PRIOR_MEAN_WEIGHT + ((1 - r) * row_count + 2 * r) / (1 + r)
        scatters, row_sums = _compute_scatter_matrices(rows, mode.owned_rows, r, floors, mean_weights, comm)
        cholesky_factors = np.linalg.cholesky(scatters)
        degrees_of_freedom = column_count + row_count
        index = 0
        if len(r) > 1:
            log_evidence = -column_count / 2 * ((row_count - 1) * np.log(1 - r**2) + np.log(mean_weights))
            log_evidence -= degrees_of_freedom * np.log(np.einsum("rkk->rk", cholesky_factors)).sum(axis=1)
            log_evidence += column_count * column_count / 2 * np.log(floors)
            log_evidence[0] += np.log(_ZERO_CORRELATION_ODDS)
            index = int(np.argmax(log_evidence + rng.gumbel(size=len(r))))

        precision_root = np.zeros((column_count, column_count))
        mean_noise = rng.standard_normal(column_count)
        random_key = np.uint64(rng.integers(2**63))
        draw_wishart_root(precision_root, mean_noise, cholesky_factors[index], degrees_of_freedom, random_key)
        mean = row_sums[index] / mean_weights[index] + mean_noise / np.sqrt(mean_weights[index])
        return cls(mean, precision_root.T @ precision_root, float(r[index]))

    def compute_conditionals(self, rows: Array, owned_rows: slice) -> tuple[Array, Array]:
        """Return the prior of each of `owned_rows` given its neighbours in `rows`: its multiple of P, and its mean."""
        r = self.correlation
        indices = np.arange(owned_rows.start, owned_rows.stop)
        if not r:
            return np.ones(len(indices)), np.tile(self.mean, (len(indices), 1))
        # A row at an end has one neighbour, which is counted twice at half the weight.
        previous_indices = np.abs(indices - 1)
        next_indices = len(rows) - 1 - np.abs(len(rows) - 2 - indices)
        is_end = previous_indices == next_indices
        neighbour_weights = np.where(is_end, r / 2, r / (1 + r**2))[:, None]
        centers = self.mean + neighbour_weights * (rows[previous_indices] + rows[next_indices] - 2 * self.mean)
        return np.where(is_end, 1, 1 + r**2) / (1 - r**2), centers


def _compute_scatter_matrices(
    rows: Array, owned_rows: slice, r: Array, floors: Array, mean_weights: Array, comm: Communicator
) -> tuple[Array, Array]:
    """Return, for each correlation in `r`, the inverse of the posterior Wishart scale and a weighted sum of `rows`."""
    column_count = rows.shape[1]
    local_rows = rows[owned_rows].astype(np.float64, copy=False)
    lag_count = 2 if r.any() else 1
    # One array holds the products at each lag and then the sum, so that one message reduces them all.
    sums = np.empty((lag_count * column_count + 1, column_count))
    sums[:column_count] = local_rows.T @ local_rows
    sums[-1] = local_rows.sum(axis=0)
    if lag_count > 1:
        later_rows = local_rows[1:] if owned_rows.start == 0 else local_rows
        lagged_products = later_rows.T @ rows[max(owned_rows.start - 1, 0) : max(owned_rows.stop - 1, 0)]
        np.add(lagged_products, lagged_products.T, out=sums[column_count:-1])
    comm.allreduce_sum(sums)
    end_rows = rows[[0, -1]].astype(np.float64)
    row_sums = (np.outer(1 - r, sums[-1]) + np.outer(r, end_rows.sum(axis=0))) / (1 + r[:, None])
    lag_weights = np.array([1 + r**2, -r][:lag_count]) / (1 - r**2)
    scatters = lag_weights.T @ sums[:-1].reshape(lag_count, -1)
    scatters[:, :: column_count + 1] += floors[:, None]
    corrections = np.empty((len(r), 3, column_count))  # The corrections for the two end rows and for the mean.
    corrections[:, :2] = (r / np.sqrt(1 - r**2))[:, None, None] * end_rows
    corrections[:, 2] = row_sums / np.sqrt(mean_weights)[:, None]
    scatters = scatters.reshape(-1, column_count, column_count)
    for scatter, vectors in zip(scatters, corrections, strict=True):
        scatter -= vectors.T.copy() @ vectors
    return scatters, row_sums
