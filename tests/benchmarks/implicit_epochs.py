"""Fit implicit's ALS on 2 threads, save its factors, and print the epoch times in seconds as JSON.

Usage: implicit_epochs.py PAIRS.npz FACTORS.npz RANK EPOCHS LAMBDA ABSENT_WEIGHT

This script runs under the peer's interpreter, so it must be valid Python 3.11 and must not import mpifact.
"""

import json
import sys

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse


def main():
    pairs_path, factors_path = sys.argv[1:3]
    rank, epoch_count = map(int, sys.argv[3:5])
    lambda_, absent_weight = map(float, sys.argv[5:])
    pairs = np.load(pairs_path)
    matrix = sparse.csr_matrix((np.ones(len(pairs["users"]), np.float32), (pairs["users"], pairs["items"])))
    # implicit gives absent cells weight 1, so its equivalent loss is mpifact's divided by `absent_weight`.
    model = AlternatingLeastSquares(
        rank, lambda_ / absent_weight, 1 / absent_weight, iterations=epoch_count, num_threads=2, random_state=0
    )
    epoch_seconds = []
    model.fit(matrix, show_progress=False, callback=lambda _epoch, seconds, _loss: epoch_seconds.append(seconds))
    np.savez(factors_path, users=model.user_factors, items=model.item_factors)
    print(json.dumps(epoch_seconds))


if __name__ == "__main__":
    main()
