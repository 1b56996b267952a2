"""The mapping from a tensor's observed values to the latent values that the factors are fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass

from mpifact.common import Array


@dataclass(frozen=True)
class ColumnScaler:
    """A center and a scale per id of a `mode` whose ids are in different units. The last index is for unseen ids."""

    mode: int
    centers: Array
    scales: Array

    def standardize_values(self, values: Array | float, coordinates: Sequence[Array]) -> Array:
        """Return the standard scores of `values`, which are at `coordinates`."""
        rows = coordinates[self.mode]
        return (values - self.centers[rows]) / self.scales[rows]


@dataclass(frozen=True)
class Transform:
    """Standardizes values by `column_scaler`, if there is one, and then divides them by `scale`.

    It is affine, so `solution.py` inverts it on the factors and biases, and a saved model is in the data's units.
    """

    scale: float = 1.0
    column_scaler: ColumnScaler | None = None

    def standardize_values[V: (Array, float)](self, values: V, coordinates: Sequence[Array]) -> Array | V:
        """Return `values` standardized by `column_scaler`, if there is one, and not divided by `scale`."""
        if self.column_scaler:
            return self.column_scaler.standardize_values(values, coordinates)
        return values

    def compute_latent_values[V: (Array, float)](self, values: V, coordinates: Sequence[Array]) -> Array | float:
        """Return the latent values of `values`, which are at `coordinates`."""
        return self.standardize_values(values, coordinates) / self.scale

    def get_error_scales(self, coordinates: Sequence[Array]) -> Array | float:
        """Return the factor that converts a latent error at each of `coordinates` to the data's units."""
        if self.column_scaler:
            return self.scale * self.column_scaler.scales[coordinates[self.column_scaler.mode]]
        return self.scale
