"""The benchmark's tensors. Each is generated on first use, and cached in the output directory."""

import numpy as np
import pyarrow as pa
from pyarrow import csv

from mpifact.storage.store import Store
from tests.benchmarks.commands import run_mpifact

# The shape and the entry count of each ratings tensor.
RATINGS_SPECS = {
    "ratings3": ((100_000, 10_000, 100), 10**7),
    "ratings3-positive": ((100_000, 10_000, 100), 10**7),
    "ratings4": ((50_000, 5_000, 100, 24), 5 * 10**6),
    "matrix": ((100_000, 10_000), 10**7),
    "short-mode": ((100_000, 10_000, 3), 2 * 10**6),
}
RATINGS_RANK = 10
RATINGS_NOISE = 0.1  # The standard deviation of the noise. The noiseless values have unit variance.
POWER_LAW_EXPONENTS = (0.6, 0.9)  # The row frequency exponents of the first two modes. Other modes are uniform.
OVERSAMPLING_RATIO = 1.4  # The ratio of drawn cells to requested cells, which allows for discarded duplicates.


def draw_skewed_cells(shape, cell_count, rng):
    """Return the coordinates, by mode, of `cell_count` distinct cells in random order, with power-law row counts."""
    weights_by_mode = [np.ones(length) for length in shape]
    for mode, exponent in enumerate(POWER_LAW_EXPONENTS):
        weights_by_mode[mode] = rng.permutation(np.arange(10.0, 10 + shape[mode]) ** -exponent)
    draw_count = int(OVERSAMPLING_RATIO * cell_count)
    coordinates = [rng.choice(len(weights), draw_count, p=weights / weights.sum()) for weights in weights_by_mode]
    flat_indices = pa.array(np.ravel_multi_index(coordinates, shape)).unique().to_numpy()
    assert len(flat_indices) >= cell_count, f"drew {len(flat_indices)} distinct cells, expected >= {cell_count}"
    return np.unravel_index(flat_indices[:cell_count], shape)


def get_ratings_paths(context, name):
    """Return the training and test files of the ratings tensor `name`. The test file has 10% of the entries."""
    train_path = context.output_directory / f"{name}.train.tns"
    test_path = context.output_directory / f"{name}.test.tns"
    if not test_path.exists():
        columns = _generate_ratings(name)
        test_count = len(columns[0]) // 10
        _write_columns(train_path, [column[test_count:] for column in columns], " ")
        _write_columns(test_path, [column[:test_count] for column in columns], " ")
    return train_path, test_path


def _generate_ratings(name):
    """Return the columns of the ratings tensor `name`: 1-based coordinates, and then noisy low-rank values."""
    shape, entry_count = RATINGS_SPECS[name]
    rng = np.random.default_rng(0)
    coordinates = draw_skewed_cells(shape, entry_count, rng)
    draw_column = rng.random if "positive" in name else rng.standard_normal
    values = np.zeros(entry_count)
    for _ in range(RATINGS_RANK):
        values += np.prod([draw_column(length)[rows] for length, rows in zip(shape, coordinates, strict=True)], axis=0)
    noisy_values = values / values.std() + rng.normal(0, RATINGS_NOISE, entry_count)
    return [*(rows + 1 for rows in coordinates), np.round(noisy_values, 5)]


def get_ratings_store(context, name, *options):
    """Return the store of the training entries of the ratings tensor `name`, converted with `options`."""
    store_path = context.output_directory / f"{name}{''.join(options)}.h5"
    if not store_path.exists():
        train_path, _ = get_ratings_paths(context, name)
        run_mpifact("convert", train_path, "-o", store_path, *options)
    return Store(store_path)


def get_synthetic_store(context, kind, shape, **settings):
    """Return the store that `mpifact generate` writes for `kind` and `shape`, with `settings` as its options."""
    options = [
        f"--{name.replace('_', '-')}={','.join(map(str, np.ravel(value)))}"
        for name, value in {"shape": shape, **settings}.items()
    ]
    store_path = context.output_directory / f"{kind}{''.join(options)}.h5"
    if not store_path.exists():
        run_mpifact("generate", kind, "-o", store_path, *options)
    return Store(store_path)


def read_columns(store):
    """Return the coordinates of the entries of `store`, by mode, followed by their values if it has any."""
    chunks = list(store.iterate_chunks(0, 0, store.entries))
    columns = [np.concatenate([chunk.coordinates[mode] for chunk in chunks]) for mode in range(store.order)]
    if store.has_values:
        columns.append(np.concatenate([chunk.values_or_ones for chunk in chunks]))
    return columns


def get_csv_path(store):
    """Return the path of a CSV file, without a header, that has the entries of `store`."""
    csv_path = store.path.with_suffix(".csv")
    if not csv_path.exists():
        _write_columns(csv_path, read_columns(store), ",")
    return csv_path


def _write_columns(path, columns, separator):
    table = pa.table(columns, names=list(map(str, range(len(columns)))))
    csv.write_csv(table, path, csv.WriteOptions(include_header=False, delimiter=separator))
