"""Synthetic tables of measurements."""

import numpy as np
import pandas as pd

from tests.helpers import write_file

MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug"]
TRAITS = ["height", "mass", "waist", "arm", "pulse"]


def create_sales(row_count=20, seed=0, level=50):
    """Return a complete store x month table of sales, rounded to 2 decimal places."""
    rng = np.random.default_rng(seed)
    values = np.outer(rng.uniform(0.7, 1.3, row_count), rng.uniform(0.8, 1.2, len(MONTHS))) * level
    values += rng.normal(0, level / 50, values.shape)
    return pd.DataFrame(values.round(2), pd.Index([f"s{row}" for row in range(row_count)], name="store"), MONTHS)


def create_people(row_count=60, seed=0):
    """Return a complete table with a default index, whose columns share one latent factor."""
    rng = np.random.default_rng(seed)
    z_scores = rng.standard_normal((row_count, 1)) + 0.15 * rng.standard_normal((row_count, len(TRAITS)))
    return pd.DataFrame((z_scores * [9, 12, 10, 6, 7] + [170, 70, 85, 60, 72]).round(2), columns=TRAITS)


def hide_cells(table, fraction=0.1, seed=0):
    """Return `table` with `fraction` of its float cells set to NaN, except in the first float column."""
    numbers = table.select_dtypes(float)
    is_hidden = np.random.default_rng(seed).random(numbers.shape) < fraction
    is_hidden[:, 0] = False
    return table.assign(**numbers.mask(is_hidden))


def write_csv(table, path, **options):
    """Write `table` once for all processes, including its index if the index is named, and return `path`."""
    return write_file(path, table.to_csv(**{"index": table.index.names != [None]} | options).encode())


def compute_relative_error(filled, incomplete, complete):
    """Return the root mean square error in the missing cells of `incomplete`, in column standard deviations."""
    errors = (filled[complete.columns].to_numpy(float) - complete.to_numpy()) / complete.std().to_numpy()
    return np.sqrt(np.mean(errors[incomplete[complete.columns].isna()] ** 2))
