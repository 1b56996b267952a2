"""Fit cmfrec on 2 threads in double precision, and print the fields of `peers.EpochMeasurement` as JSON.

Usage: cmfrec_epochs.py TRAIN RANK LAMBDA EPOCHS

The epoch time is the minimum over cmfrec's two solvers. A 1-epoch fit's time is subtracted to exclude set-up.
This script runs under the peer's interpreter, so it must be valid Python 3.11 and must not import mpifact.
"""

import json
import sys
import time

import numpy as np
import pandas as pd
from cmfrec import CMF
from scipy.sparse import coo_array


def fit_model(matrix, rank, lambda_, epoch_count, use_conjugate_gradients):
    """Return a model fitted to `matrix`, and the elapsed time in seconds."""
    model = CMF(
        k=rank,
        lambda_=lambda_,
        niter=epoch_count,
        use_cg=use_conjugate_gradients,
        finalize_chol=False,
        use_float=False,
        nthreads=2,
        user_bias=False,
        item_bias=False,
        center=False,
        precompute_for_predictions=False,
        verbose=False,
    )
    start_time = time.perf_counter()
    model.fit(matrix)
    return model, time.perf_counter() - start_time


def main():
    train_path = sys.argv[1]
    rank = int(sys.argv[2])
    lambda_ = float(sys.argv[3])
    epoch_count = int(sys.argv[4])
    frame = pd.read_csv(train_path, sep=" ", header=None)
    rows = frame[0].to_numpy() - 1
    columns = frame[1].to_numpy() - 1
    values = frame[2].to_numpy()
    matrix = coo_array((values, (rows, columns)))

    epoch_seconds = np.inf
    for use_conjugate_gradients in (True, False):
        _, one_epoch_seconds = fit_model(matrix, rank, lambda_, 1, use_conjugate_gradients)
        model, total_seconds = fit_model(matrix, rank, lambda_, epoch_count, use_conjugate_gradients)
        epoch_seconds = min(epoch_seconds, (total_seconds - one_epoch_seconds) / (epoch_count - 1))
    errors = values - np.einsum("ek,ek->e", model.A_[rows], model.B_[columns])
    measurement = {
        "entry_count": matrix.nnz,
        "rank": model.A_.shape[1],
        "training_rmse": errors.std(),
        "epoch_seconds": epoch_seconds,
    }
    print(json.dumps(measurement))


if __name__ == "__main__":
    main()
