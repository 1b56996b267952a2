"""Create the `Dataset` for each kind of fit, which includes fitting its transforms."""

import math
from dataclasses import dataclass, replace

from mpifact.common import log
from mpifact.completion import survey
from mpifact.completion.dataset import Dataset, Moments, Tensor
from mpifact.completion.settings import MIN_ENTRIES_FOR_VALIDATION, CompletionSettings
from mpifact.completion.transforms import Transform
from mpifact.errors import require
from mpifact.io.evaluation_data import EvaluationData
from mpifact.parallel.communicator import Communicator
from mpifact.storage.store import Store

_SINGLE_PRECISION_RANGE = 1e-12, 1e12  # Bounds on the largest magnitude, so that squares and products stay finite.


@dataclass(frozen=True)
class FitInputs:
    """The data and the settings of a completion fit."""

    stores: list[Store]  # The main tensor's store, and then any coupled tensor's store.
    shared_mode: int  # The main tensor's mode that is also the coupled tensor's first mode.
    evaluation_data: EvaluationData
    settings: CompletionSettings
    comm: Communicator

    def list_tensors(self) -> list[Tensor]:
        """Return the tensors, with their modes, weights and requested bounds, and no transform."""
        main_store, *coupled_stores = self.stores
        order = main_store.order
        tensors = [Tensor(main_store, list(range(order)), bounds=self.settings.bounds)]
        for store in coupled_stores:
            modes = [self.shared_mode, *range(order, order + store.order - 1)]
            tensors.append(Tensor(store, modes, weight=self.settings.coupled_weight, bounds=self.settings.bounds))
        return tensors


def create_penalized_dataset(inputs: FitInputs) -> Dataset:
    """Return the dataset of a fit with a penalty.

    If lambda is to be selected, the values are scaled to unit size, so that their units do not affect the result.
    Coupled tensors are equalized by their weight instead. The summary gives that weight, so the fit can be repeated
    with its printed settings.
    """
    settings = inputs.settings
    tensors = inputs.list_tensors()
    moments = [Moments.from_values(store.iterate_local_values(inputs.comm), inputs.comm) for store in inputs.stores]
    magnitudes = [tensor_moments.compute_scale(is_centered=False) for tensor_moments in moments]
    scales = [1.0] * len(tensors)
    if settings.lambda_ is None and settings.init != "model":
        if len(tensors) > 1 and inputs.stores[0].entries >= MIN_ENTRIES_FOR_VALIDATION:
            tensors[1] = replace(tensors[1], weight=tensors[1].weight * (magnitudes[0] / magnitudes[1]) ** 2)
        else:
            scales = magnitudes
    for index, scale in enumerate(scales):
        if settings.single:
            _check_single_precision(max(-moments[index].minimum, moments[index].maximum) / scale)
        tensors[index] = replace(tensors[index], mean=moments[index].mean, transform=Transform(scale))
    return Dataset(tensors, settings.seed, inputs.comm, latent_scale=magnitudes[0] / scales[0])


def _check_single_precision(max_magnitude: float) -> None:
    low, high = _SINGLE_PRECISION_RANGE
    require(
        max_magnitude == 0 or low < max_magnitude < high,
        f"values of magnitude {max_magnitude:.3g} are too {'large' if max_magnitude > 1 else 'small'} for --single, "
        f"which requires a magnitude between {low:g} and {high:g}",
    )


def create_tuned_dataset(inputs: FitInputs) -> Dataset:
    """Return the dataset of a fit that selects its penalty. A default fit is one too if it has too few entries to learn
    priors from, and its columns are then standardized."""
    dataset = create_penalized_dataset(inputs)
    store = dataset.store
    if len(dataset.tensors) > 1 or not inputs.settings.has_default_penalty:
        return dataset
    if store.entries < math.prod(store.shape):
        log.warning(
            f"validation skipped: it requires at least {MIN_ENTRIES_FOR_VALIDATION} entries, got {store.entries}"
        )
    return replace(dataset, tensors=[survey.standardize_small_tensor(dataset.main, dataset.sample, inputs.settings)])


def create_standardized_dataset(inputs: FitInputs) -> Dataset:
    """Return the dataset of a fit that learns its priors, with outliers and bounds detected and values standardized."""
    settings = inputs.settings
    dataset = Dataset(inputs.list_tensors(), settings.seed, inputs.comm)
    tensors = dataset.tensors
    samples = [dataset.sample, *(store.sample_entries(settings.seed, inputs.comm) for store in inputs.stores[1:])]
    shared_modes = [inputs.shared_mode, 0] if len(tensors) > 1 else [None]
    for index, (sample, shared_mode) in enumerate(zip(samples, shared_modes, strict=True)):
        tensors[index] = survey.standardize_tensor(tensors[index], sample, shared_mode, settings, inputs.comm)
    if settings.range is not None:
        tensors[0] = replace(tensors[0], bounds=settings.bounds)
    return dataset


def create_event_dataset(inputs: FitInputs) -> Dataset:
    """Return the dataset of a fit in which absent cells count. A coupled tensor with no values is a binary
    indicator tensor, and is treated as events."""
    settings = inputs.settings
    require(
        settings.implicit or not inputs.stores[0].has_duplicates,
        "--absent-weight requires unique coordinates, but some are repeated; pass --duplicates=sum, mean or last",
    )
    main, *coupled = inputs.list_tensors()
    tensors = [replace(main, has_absent=True, is_events=bool(settings.implicit))]
    for tensor in coupled:
        is_events = tensor.store.has_event_counts or not tensor.store.has_values
        tensors.append(replace(tensor, has_absent=is_events, is_events=is_events))
    mean_squares = [_compute_observed_mean_square(tensor, inputs.comm) for tensor in tensors]
    return Dataset(tensors, settings.seed, inputs.comm, math.sqrt(mean_squares[0]) or 1.0, mean_squares)


def _compute_observed_mean_square(tensor: Tensor, comm: Communicator) -> float:
    if not tensor.has_absent:
        return 0.0
    if tensor.is_events:
        return 1.0
    moments = Moments.from_values(tensor.store.iterate_local_values(comm), comm)
    return moments.mean**2 + moments.deviation**2
