"""Start, advance and end the sampler of a fit. Trial chains and the final chains both use these functions."""

from mpifact.completion.context import FitContext
from mpifact.completion.likelihoods import Noise
from mpifact.completion.posterior import Chain, Posterior


def begin_sampling(context: FitContext, noise: Noise) -> None:
    """Start a new posterior, and its first chain at the current factors and at `noise`."""
    context.run.chain = Chain(noise)
    context.posterior = Posterior(context.state, context.settings, context.run.chain)
    context.posterior.start_chain(noise)


def sample_window(context: FitContext, posterior: Posterior, is_first_chain: bool) -> None:
    """Run a window of sweeps and add it to `posterior`. Its weight is 0 in the burn-in, and then rises."""
    budget = context.sampling_budget
    window = posterior.draw_window(context.run.sweep_count, budget.window_sweeps)
    context.run.sweep_count += budget.window_sweeps
    weight = min(max(posterior.chain.window_count - budget.burn_in_windows, 0), context.policy.max_window_weight)
    posterior.add_window(window, weight, is_first_chain)


def end_sampling(context: FitContext, posterior: Posterior) -> None:
    """Make the mean of `posterior` the current factors."""
    context.state.set_factors(posterior.mean, posterior.chain.correlations)
    context.state.factors.noise_precisions = []
    context.run.chain = None
    context.posterior = None
