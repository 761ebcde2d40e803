"""Time a first fit and prediction with an empty cache, and then the first use of each common option."""

import argparse
import os
import tempfile
import time

import numpy as np
import scipy.sparse


def changes_for(X, y):
    """Each is a change to the arguments of `train`."""
    codes = np.column_stack([np.arange(len(X)) % 9, X[:, 1:]])
    return {
        "the first fit": {},
        "regression": {"objective": "reg:squarederror"},
        "three classes": {"objective": "multi:softprob", "y": y + (X[:, 1] > 0)},
        "float32": {"X": X.astype(np.float32)},
        "weights": {"sample_weight": abs(X[:, 2])},
        "sampling": {"subsample": 0.5, "colsample_bytree": 0.5},
        "AUC on an evaluation set": {"eval_set": [(X, y)], "eval_metric": "auc"},
        "constraints": {"monotone_constraints": {0: 1}},
        "max_bin=512": {"max_bin": 512},
        "categories": {"X": codes, "categorical_features": [0]},
        "sparse input": {"X": scipy.sparse.csr_array(X * (X > 1))},
        "the exact method": {"tree_method": "exact"},
    }


def main():
    argparse.ArgumentParser("python -m benchmarks.compiling", description=__doc__).parse_args()
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 20))
    y = (X[:, 0] + rng.normal(size=5000) > 0).astype(int)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NUMBA_CACHE_DIR"] = cache
        import daskboost  # Numba reads that variable when it is imported.

        for name, changes in changes_for(X, y).items():
            arguments, start = {"X": X, "y": y, "objective": "binary:logistic"} | changes, time.perf_counter()
            daskboost.train(**arguments, n_estimators=10, verbose=False).predict(arguments["X"])
            print(f"{name:26} {time.perf_counter() - start:5.1f} s", flush=True)


if __name__ == "__main__":
    main()
