"""Run a peer's Gibbs sampler, and print its test RMSE and its run time in seconds as JSON.

Usage: chains.py smurff|myfm TRAIN TEST RANK SWEEPS

This script runs under the peer's interpreter, so it must be valid Python 3.11 and must not import mpifact.
"""

import json
import sys
import time
from typing import NamedTuple

import numpy as np
from scipy import sparse

BURN_IN_FRACTION = 1 / 3
SMURFF_THREAD_COUNT = 2


class Entries(NamedTuple):
    coordinates: tuple  # An array of 0-based indices for each mode.
    values: np.ndarray  # The entry values, standardized by the training values' mean and standard deviation.


def run_smurff(train, test, shape, rank, sweep_count):
    """Return SMURFF's estimates for `test`, and its sampling time in seconds, with normal priors and adaptive noise."""
    import smurff

    def to_tensor(entries):
        if len(shape) == 2:
            return sparse.coo_matrix((entries.values, entries.coordinates), shape)
        return smurff.SparseTensor((entries.values, entries.coordinates), shape)

    burn_in_count = int(BURN_IN_FRACTION * sweep_count)
    sample_count = sweep_count - burn_in_count
    priors = ["normal"] * len(shape)
    session = smurff.TrainSession(priors, rank, SMURFF_THREAD_COUNT, burn_in_count, sample_count, seed=1, verbose=0)
    session.addTrainAndTest(to_tensor(train), to_tensor(test), smurff.AdaptiveNoise(1.0, 1e4))
    start_time = time.perf_counter()
    session.init()
    while session.step():
        pass
    seconds = time.perf_counter() - start_time
    estimates_by_cell = {prediction.coords: prediction.pred_avg for prediction in session.getTestPredictions()}
    test_cells = zip(*(rows.tolist() for rows in test.coordinates), strict=True)
    return np.array([estimates_by_cell[cell] for cell in test_cells]), seconds


def run_myfm(train, test, shape, rank, sweep_count):
    """Return myFM's estimates for `test`, and its single-threaded sampling time in seconds."""
    import myfm

    def encode_one_hot(coordinates):
        """Return a design matrix with a group of one-hot features for each mode."""
        groups = [sparse.identity(length, format="csr")[rows] for length, rows in zip(shape, coordinates, strict=True)]
        return sparse.hstack(groups, format="csr")

    model = myfm.MyFMRegressor(rank)
    train_features = encode_one_hot(train.coordinates)
    sample_count = int((1 - BURN_IN_FRACTION) * sweep_count)
    start_time = time.perf_counter()
    model.fit(train_features, train.values, n_iter=sweep_count, n_kept_samples=sample_count, group_shapes=list(shape))
    seconds = time.perf_counter() - start_time
    return model.predict(encode_one_hot(test.coordinates)), seconds


def to_entries(table, mean, deviation):
    """Return `table`, whose rows are 1-based coordinates followed by a value, as standardized `Entries`."""
    return Entries(tuple(table[:, :-1].T.astype(int) - 1), (table[:, -1] - mean) / deviation)


def main():
    peer, train_path, test_path, rank, sweep_count = sys.argv[1:]
    train_table = np.loadtxt(train_path)
    mean = train_table[:, -1].mean()
    deviation = train_table[:, -1].std()
    train = to_entries(train_table, mean, deviation)
    test = to_entries(np.loadtxt(test_path), mean, deviation)
    shape = [
        int(max(train_rows.max(), test_rows.max())) + 1
        for train_rows, test_rows in zip(train.coordinates, test.coordinates, strict=True)
    ]
    run_sampler = {"smurff": run_smurff, "myfm": run_myfm}[peer]
    estimates, seconds = run_sampler(train, test, shape, int(rank), int(sweep_count))
    rmse = deviation * np.sqrt(np.mean((estimates - test.values) ** 2))
    print(json.dumps({"rmse": rmse, "seconds": seconds}))


if __name__ == "__main__":
    main()
