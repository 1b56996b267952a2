"""The sampler's components, compared with closed-form or dense results."""

import numpy as np
import pytest
import scipy.stats
from mpi4py import MPI

import mpifact
from mpifact.completion.autoregression import ModeHyperparameters
from mpifact.completion.averaging import ModelGeometry
from mpifact.completion.dataset import Tensor
from mpifact.completion.factor_state import FactorState
from mpifact.completion.kernels import draws
from mpifact.completion.kernels.entries import TILE_SIZE
from mpifact.completion.rows import EntryWeighting, GibbsRowUpdate, Partition, RowSolver
from mpifact.completion.settings import CompletionSettings
from mpifact.jit.vectors import allocate_aligned_zeros
from tests.helpers import compute_cp_tensor, convert_to_store, create_planted_values

DRAW_COUNT, NOISE_PRECISION, PRIOR_SCALE = 20_000, 4.0, 1.7


class RowDraws:
    """DRAW_COUNT draws of one row with 3 unknowns and 12 entries. The other modes' ids have noise precisions."""

    def __init__(self, inverse_dof=0.0, nonneg=False, noise_shape=0.0):
        rng, count, solver = np.random.default_rng(0), 12, RowSolver(3, None, True, np.float64)
        table = allocate_aligned_zeros((9, solver.subset.get_table_width(np.float64)), np.float64)
        table[:, :3], table[:, 3] = rng.random((9, 3)), rng.uniform(0.5, 2, 9)
        other_rows, values = (
            rng.integers(1, 9, (count + TILE_SIZE, 2), np.uint32),
            rng.standard_normal(count + TILE_SIZE),
        )
        partition = Partition(0, 3, 1.0, 0, np.array([0, count], np.uint64), other_rows.reshape(-1), values[:count])
        weighting, root, center = (
            EntryWeighting([NOISE_PRECISION], inverse_dof, 3.0),
            rng.standard_normal((3, 3)),
            rng.random(3),
        )
        solver.accumulate_equations(solver.equation_buffer[:1], [partition], range(1), table, 0, False, weighting)

        self.products, self.values = table[other_rows[:count], :3].prod(axis=1), values[:count]
        self.weights, self.row_precision = table[0, 3] * table[other_rows[:count], 3].prod(axis=1), table[0, 3]
        residuals = self.values - self.products @ table[0, :3]
        self.weights *= (1 + inverse_dof) / (
            1 + inverse_dof * np.minimum(NOISE_PRECISION * self.weights, 3.0) * residuals**2
        )
        prior = root @ root.T + np.eye(3)
        self.covariance = np.linalg.inv(
            NOISE_PRECISION * self.products.T * self.weights @ self.products + PRIOR_SCALE * prior
        )
        self.mean = self.covariance @ (
            NOISE_PRECISION * self.weights * self.values @ self.products + PRIOR_SCALE * prior @ center
        )

        self.rows, self.centres = np.tile(table[0], (DRAW_COUNT, 1)), np.tile(center, (DRAW_COUNT, 1))
        equations = np.tile(solver.equation_buffer[0], (DRAW_COUNT, 1, 1))
        for key in range(0, (10 if nonneg else 1) * DRAW_COUNT, DRAW_COUNT):
            self.centres[:] = center
            update = GibbsRowUpdate(
                prior, np.full(DRAW_COUNT, PRIOR_SCALE), self.centres, weighting, key, noise_shape, nonneg
            )
            self.error = update.update_rows(self.rows, equations, np.full(DRAW_COUNT, float(count)), 0)
        self.errors = (self.values - self.rows[:, :3] @ self.products.T) ** 2 @ self.weights


@pytest.mark.parametrize("inverse_dof", [0.0, 0.25])
def test_row_draws_match_exact_posterior(inverse_dof):
    row = RowDraws(inverse_dof)
    np.testing.assert_allclose(row.centres, np.tile(row.mean, (DRAW_COUNT, 1)), rtol=1e-5)
    whitened = (row.rows[:, :3] - row.mean) @ np.linalg.cholesky(np.linalg.inv(row.covariance))
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(3), atol=0.04)
    assert min(scipy.stats.kstest(column, "norm").pvalue for column in whitened.T) > 1e-3
    assert row.error == pytest.approx(row.errors.sum(), rel=1e-6)


def test_nonnegative_row_draws_match_truncated_posterior():
    row = RowDraws(nonneg=True)
    unconstrained = np.random.default_rng(1).multivariate_normal(row.mean, row.covariance, 50 * DRAW_COUNT)
    accepted = unconstrained[(unconstrained >= 0).all(axis=1)]
    assert 2000 < len(accepted) < len(unconstrained) / 2
    assert min(scipy.stats.ks_2samp(a, b).pvalue for a, b in zip(row.rows.T, accepted.T, strict=False)) > 1e-3
    assert row.error == pytest.approx(row.errors.sum(), rel=1e-6)


def test_noise_precision_draws_match_gamma_posterior():
    row = RowDraws(noise_shape=2.5)
    rates = 2.5 + NOISE_PRECISION * row.errors / row.row_precision / 2
    assert scipy.stats.kstest(row.rows[:, 3] * rates, "gamma", (2.5 + 12 / 2,)).pvalue > 1e-3


def test_row_draw_depends_only_on_row_index():
    def draw_rows(first, step):
        rows, count = np.zeros((20 - first, 8)), len(range(first, 20, step))
        prior = np.eye(2), np.ones(20), np.zeros((20, 2))
        draws.draw_rows(rows, np.empty(count), np.zeros((count, 3, 8)), step, *prior, 1.0, np.uint64(99 + first))
        return rows[::step]

    np.testing.assert_array_equal(draw_rows(3, 2), draw_rows(0, 1)[3::2])


def create_factor_state(shape, rank, shared_directory, comm):
    tensor = Tensor(convert_to_store(np.ones(shape), shared_directory), list(range(len(shape))))
    state = FactorState([tensor], rank, CompletionSettings(), 16, comm)
    state.load_entries()
    return state


@pytest.mark.mpi
@pytest.mark.three_processes
@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_hyperparameter_draw_recovers_planted_prior(correlation, shared_directory, comm):
    rng, mode = np.random.default_rng(2), create_factor_state((4000, 1), 1, shared_directory, comm).modes[0]
    covariance, mean = np.array([[2.0, 1.0], [1.0, 1.5]]), np.array([3.0, -1.0])
    rows = rng.multivariate_normal([0, 0], covariance, 4000)
    for index in range(1, 4000):
        rows[index] = correlation * rows[index - 1] + np.sqrt(1 - correlation**2) * rows[index]
    prior = ModeHyperparameters.draw_from_posterior(rows + mean, mode, rng, comm)
    assert prior.correlation == correlation
    np.testing.assert_allclose(prior.mean, mean, atol=0.25)
    np.testing.assert_allclose(np.linalg.inv(prior.precision), covariance, atol=0.2)


def test_unused_column_does_not_induce_correlation(shared_directory, comm):
    rng, mode = np.random.default_rng(2), create_factor_state((2000, 1), 1, shared_directory, comm).modes[0]
    assert (
        ModeHyperparameters.draw_from_posterior(
            rng.standard_normal((2000, 4)) * [1, 1, 1, 1e-3], mode, rng, comm
        ).correlation
        == 0
    )


@pytest.mark.parametrize("length", [3, 6])
def test_conditional_row_prior_matches_joint_gaussian(length):
    rows, prior = (
        np.random.default_rng(3).standard_normal((length, 1)),
        ModeHyperparameters(np.array([0.4]), np.eye(1), 0.7),
    )
    joint = np.linalg.inv(0.7 ** np.abs(np.subtract.outer(range(length), range(length))))
    strengths, centres = prior.compute_conditionals(rows, slice(0, length))
    np.testing.assert_allclose(strengths, np.diag(joint))
    np.testing.assert_allclose(centres, rows - joint @ (rows - 0.4) / np.diag(joint)[:, None])


def compute_dense_tensor(model):
    return compute_cp_tensor([columns[:-1].T for columns in model]) + sum(np.ix_(*(columns[-1] for columns in model)))


@pytest.mark.mpi
def test_model_distances_match_dense_tensors(shared_directory, comm):
    rng, state = np.random.default_rng(4), create_factor_state((5, 6, 7), 2, shared_directory, comm)
    a, b = ([rng.standard_normal((rank + 1, length)) for length in (5, 6, 7)] for rank in (2, 3))
    local_models = [
        [columns[:, mode.owned_rows] for columns, mode in zip(model, state.modes, strict=True)] for model in (a, b)
    ]
    geometry, squares = ModelGeometry(state), (compute_dense_tensor(a) - compute_dense_tensor(b)) ** 2
    assert geometry.compute_distance(*local_models) == pytest.approx(squares.mean())
    np.testing.assert_allclose(
        geometry.compute_slice_distances(*local_models)[1], squares.mean(axis=(0, 2))[state.modes[1].owned_rows]
    )
    assert geometry.compute_slice_variances(local_models[0])[2] == pytest.approx(
        compute_dense_tensor(a).var(axis=2).mean()
    )


def test_projected_mean_of_rotated_models_equals_original(shared_directory, comm):
    rng, geometry = np.random.default_rng(5), ModelGeometry(create_factor_state((8, 9), 2, shared_directory, comm))
    model = [rng.standard_normal((3, length)) for length in (8, 9)]
    rotated = [np.array([[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 1]]) @ columns for columns in model]
    mean = [(a + b) / 2 for a, b in zip(model, rotated, strict=True)]
    assert geometry.compute_distance(mean, model) > 0.01
    geometry.project_model(mean, [(0.5, model), (0.5, rotated)], 4)
    np.testing.assert_allclose(compute_dense_tensor(mean), compute_dense_tensor(model), atol=1e-5)


@pytest.mark.accuracy
def test_intervals_are_calibrated_on_data_from_generative_model():
    """Ids differ in noise level and entry count. Interval coverage must be near 90% overall and in each stratum."""
    rng, shape = np.random.default_rng(6), (150, 40, 12)
    clean_tensor = compute_cp_tensor([rng.standard_normal((length, 3)) for length in shape]) + rng.standard_normal(
        (150, 1, 1)
    )
    noise = 0.5 / np.sqrt(rng.gamma(3, 1 / 3, (1, 40, 1)) * np.ones(shape))
    noisy_tensor, is_rare = (
        clean_tensor + noise * rng.standard_normal(shape),
        np.arange(150)[:, None, None] < 60 + 0 * clean_tensor,
    )
    is_seen = rng.random(shape) < np.where(is_rare, 0.025, 0.3)
    model = mpifact.sals(np.where(is_seen, noisy_tensor, np.nan), rank=3)
    estimates, deviations = model.predict(np.argwhere(~is_seen), return_std=True)
    is_covered = np.abs(estimates - noisy_tensor[~is_seen]) <= 1.645 * deviations
    is_rare, is_noisy = is_rare[~is_seen], (noise > np.median(noise))[~is_seen]
    assert 0.87 <= is_covered.mean() <= 0.93
    assert all(0.83 < is_covered[is_selected].mean() < 0.96 for is_selected in (is_rare, ~is_rare, is_noisy, ~is_noisy))
    assert deviations[is_rare].mean() > 1.1 * deviations[~is_rare].mean()

    (estimate, _), (unseen, seen) = model.predict([(999, 3, 4), (100, 3, 4)], return_std=True)
    assert unseen > 2 * seen
    assert np.mean(np.abs(noisy_tensor[:, 3, 4] - estimate) < 1.645 * unseen) > 0.75


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"subset": 2, "rank": 18}, marks=pytest.mark.slow),
        pytest.param({"subset": 1, "nonneg": True, "rank": 3}, marks=pytest.mark.slow),
        pytest.param({"coupled": "side"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_selected_hyperparameters_are_independent_of_process_count(options):
    tensor, noisy_tensor = create_planted_values((3, 25, 20), 2, 0.6, 0.2, seed=7, positive=True)
    options = options | ({"coupled": noisy_tensor[:, 0]} if "coupled" in options else {})
    parallel_model, serial_model = (
        mpifact.sals(tensor, iterations=5, comm=comm, **options) for comm in (MPI.COMM_WORLD, MPI.COMM_SELF)
    )
    assert (parallel_model.rank, parallel_model.summary["noise"]) == (serial_model.rank, serial_model.summary["noise"])
    cells = np.argwhere(np.isnan(tensor))
    np.testing.assert_allclose(*(m.predict(cells, return_std=True) for m in (parallel_model, serial_model)), atol=1e-5)


def test_normal_variates_pass_chi_square_test_in_tails():
    count = 2_000_000
    rows, prior = np.zeros((count, 2)), (np.eye(2), np.ones(count), np.zeros((count, 2)))
    for start in range(0, count, 10**5):
        equations, key = np.zeros((10**5, 3, 8)), np.uint64(start)
        draws.draw_rows(rows[start:], np.empty(10**5), equations, 1, *prior, 1.0, key)
    edges = np.r_[-np.inf, np.linspace(-4.4, 4.4, 89), np.inf]
    expected = rows.size * np.diff(scipy.stats.norm.cdf(edges))
    assert scipy.stats.chisquare(np.histogram(rows, edges)[0], expected).pvalue > 1e-3
    assert abs(np.corrcoef(rows.T)[0, 1]) < 0.003


def test_hyperparameter_draws_match_normal_wishart_moments():
    rng, lower = np.random.default_rng(0), np.array([[2.0, 0, 0], [1, 1.5, 0], [-1, 0.5, 1]])
    roots, shifts = np.zeros((20_000, 3, 3)), rng.standard_normal((20_000, 3))
    normals, wishart = shifts.copy(), scipy.stats.wishart(6, np.linalg.inv(lower @ lower.T))
    for root, shift in zip(roots, shifts, strict=True):
        draws.draw_wishart_root(root, shift, lower, 6, np.uint64(rng.integers(2**63)))
    precisions = roots.mT @ roots
    np.testing.assert_allclose(precisions.mean(axis=0), wishart.mean(), rtol=0.04)
    np.testing.assert_allclose(precisions.var(axis=0), wishart.var(), rtol=0.08)
    np.testing.assert_allclose(np.matvec(roots, shifts), normals, atol=1e-9)
