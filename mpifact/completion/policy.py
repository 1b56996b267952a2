"""The tuned thresholds and work budgets of the search for hyperparameters and of the sampler."""

from dataclasses import dataclass

from mpifact.completion.settings import MAX_AUTO_RANK


@dataclass(frozen=True)
class StoppingCriteria:
    tolerance: float  # The minimum relative decrease that counts as an improvement.
    max_stalled_epochs: int  # The number of epochs without an improvement before an ALS run ends.
    max_failed_restarts: int  # The number of restarts without an improvement before a descent ends.
    max_epochs: int  # The maximum number of epochs in one ALS run.


@dataclass(frozen=True)
class SearchPolicy:
    """Errors are validation errors of latent values, whose typical magnitude is 1."""

    # Descents: see `selection/descent.py`.
    strict_criteria: StoppingCriteria = StoppingCriteria(2e-4, 8, 4, 80)
    loose_criteria: StoppingCriteria = StoppingCriteria(2e-3, 2, 1, 50)
    large_entry_count: int = 10**6  # The entry count above which the loose criteria apply, to limit the run time.
    max_strict_rank: float = 16  # The rank above which the loose criteria apply, since sampling compensates for them.
    error_floor: float = 1e-6  # The validation error below which a search terminates.
    # Lambda divided by the squared error. The benchmark optima range from 4 to 80.
    lambda_per_squared_error: float = 8.0
    min_lambda: float = 1e-9  # The minimum lambda, which keeps the equations nonsingular when the fit is exact.
    power_iterations: int = 3  # The iteration count of the spectral initialization.
    # The multiplier of `power_iterations` if components are unused, since the remaining signal is weak.
    weak_signal_iteration_factor: int = 4
    # The minimum restart count if components are unused, since the remaining signal is weak.
    min_restarts_with_unused: int = 3
    restart_tolerance_factor: float = 10  # The multiplier of `tolerance` for a restart, which costs many epochs.
    # The maximum importance of a component to restart. A new component could not exceed this importance.
    max_replaceable_importance: float = 2
    # The maximum number of components that can cancel each other. More unused components indicate excess rank.
    max_degenerate_components: int = 3

    # The baseline: see `selection/baseline.py`.
    # The multiplier of the bias lambda per step. It is coarse, since the error is flat near the optimum.
    bias_lambda_step: float = 3
    # The step limit of the bias lambda search, whose error keeps decreasing for pure noise.
    max_bias_lambda_steps: int = 8
    # The ratio of the best error to the baseline's error below which `BaselineComparison` is skipped.
    skip_baseline_error_ratio: float = 0.8
    # The validation entry count below which the baseline must be better by one standard error.
    min_reliable_validation_count: int = 50

    # The rank and lambda: see `selection/rank_search.py` and `selection/line_search.py`.
    rank_gain_ratio: float = 0.995  # An error ratio that justifies another doubling of the rank.
    tie_ratio: float = 1.003  # The maximum ratio of two ranks' errors that counts as a tie.
    max_auto_rank: int = MAX_AUTO_RANK  # The rank limit of the search. Run time is quadratic in the rank.
    # The estimated sweep duration below which twice `max_auto_rank` is also tried.
    max_extended_sweep_seconds: float = 0.04
    lambda_step: float = 2.0  # The factor on lambda in each step of a penalized fit's line search.
    max_line_search_steps: int = 20  # The step limit of a line search, whose error keeps decreasing in an exact fit.

    # Trial chains: see `selection/trial_chain.py`.
    initial_gamma_shape: float = 10.0  # The shape of the prior on the ids' noise precisions.
    # The Student-t degrees of freedom. With 4, a long chain downweighted large true values as outliers.
    noise_degrees_of_freedom: float = 30
    # A negligible component's maximum mean square, divided by the squared error.
    negligible_variance_ratio: float = 1e-4
    reinitialization_lambda_divisor: float = 3  # The divisor of lambda while negligible components are reinitialized.
    reinitialization_epochs: int = 2  # The number of epochs after negligible components are reinitialized.
    trial_gain_ratio: float = 0.997  # A trial chain continues while a window lowers its error by this ratio.
    # The first window's relative change in the error below which the rows count as well determined.
    first_window_tolerance: float = 0.01
    # The maximum rank for `NoiseSearch`. At higher ranks, little approximation error is attributed to noise.
    max_noise_search_rank: int = MAX_AUTO_RANK
    # The heavy-tail threshold on the errors' 99th percentile divided by their median. Gaussian errors give 3.8.
    heavy_tail_ratio: float = 4.6

    # Chain lengths: see `budget.py`. The first two shrink with a window that is shorter than `max_window_sweeps`.
    # The number of initial sweeps that are not averaged, because they depend on the descent's result.
    burn_in_sweeps: int = 30
    # The minimum length of a trial chain. A shorter chain's error is too noisy to compare candidates.
    min_trial_sweeps: int = 80
    max_trial_sweeps: int = 150  # The maximum length of a trial chain, which bounds its run time.
    chain_sweeps: int = 140  # The length of a final chain; further sweeps go to new chains.
    max_chains: int = 6  # The maximum number of final chains, which bounds the run time on a small tensor.
    # The minimum window length. With many entries per row, averaging two conditional means suffices.
    min_window_sweeps: int = 2
    # The maximum window length. Over more sweeps the factors drift too far for an arithmetic mean.
    max_window_sweeps: int = 10
    window_seconds: float = 0.5  # The target for a window's estimated duration, which sets its sweep count.
    final_fit_seconds: float = 16.0  # The budget for the estimated duration of all the final chains.
    # The maximum weight of a window in the mean. Weights increase by 1 per window, which ends the burn-in gradually.
    max_window_weight: int = 4

    # The final chains: see `sampled_fit.py`.
    # The convergence threshold on the posterior mean's variance / squared error, in units of --tolerance.
    convergence_tolerance_factor: float = 10
    # The ALS epoch count of a refinement. A chain has no momentum, and at a low rank least squares converges slowly.
    refinement_epochs: int = 150
    restart_epochs: int = 40  # The number of ALS epochs before each chain after the first.
    restart_lambda_decay: float = 0.72  # The factor on lambda after each of the `restart_epochs` epochs.
    # A later chain may raise the training mean square by this ratio. Under the strict criteria, it may instead add
    # these fractions of the validation mean square, and of the validation excess over the training mean square.
    max_chain_error_ratio: float = 1.25
    chain_error_margin: float = 0.005
    chain_excess_margin: float = 0.1

    # Refits: see `warm_start.py`.
    refit_window_divisor: int = 4  # The divisor of the window count in a refit, which starts near the optimum.
    min_refit_windows: int = 5  # The minimum window count of a refit, so that some windows follow the burn-in.
    # The ratio of the median error to the model's RMSE above which the data counts as changed.
    max_refit_error_ratio: float = 3

    # Events: see `selection/event_trials.py`.
    # The first rank tried. The benchmarks select 64 or 128, so a lower rank would only add trials.
    initial_event_rank: int = 32
    # The rank if there are too few events for validation. A low rank reduces overfitting.
    unvalidated_event_rank: int = 4
    # The absent weight at the start of the line search, multiplied by 4 for a matrix.
    initial_absent_weight: float = 0.1
    # The minimum lambda, which keeps the equations nonsingular at a high tensor order, where the initial lambda is
    # tiny.
    min_event_lambda: float = 1e-6
    event_count_exponent: float = 0.5  # The exponent of a row's entry count in its penalty; better than 0 or 1.
    event_trial_epochs: int = 10  # The number of epochs before a candidate is scored.
    # The epoch count per trial above `large_entry_count` entries, which limits the run time.
    large_event_trial_epochs: int = 4
    final_event_epochs: int = 5  # The epoch count of the final fit, which suffices to fit the validation entries.
    # The entry count below which every rank is tried, because trials are fast and scores are noisy.
    small_event_count: int = 10**5
    # The candidate popularity weights, each scored with no refit: see `EventFit`.
    popularity_weights: tuple[float, ...] = (0.0, 0.3, 1.0)
    event_gain_ratio: float = 1.001  # The score ratio that justifies a search step.
    # The score ratio that accepts a higher rank, which gains more from fitting the validation entries.
    event_tie_ratio: float = 0.995


DEFAULT_POLICY = SearchPolicy()  # Tests replace it, so read it as `policy.DEFAULT_POLICY`.
