"""What each optimiser, dropout and compression gain or cost on real data.

python -m benchmarks.toolbox
python -m benchmarks.toolbox california_housing --leaves 2
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np

import daskboost
from benchmarks.problems import BINARY, MULTICLASS, REAL_DATA, Source, real

DATA = {"california_housing": "reg:squarederror", "adult": BINARY, "higgs_sample": BINARY, "letter": MULTICLASS}
TREES = {
    "defaults": "plain",
    "grow_policy": "lossguide",
    "max_depth": 0,
    "min_child_weight": 0.001,
    "min_child_samples": 10,
    "reg_lambda": 1.0,
}
SHRUNK = {"learning_rate": 0.1}
METHODS = {
    "Gradient descent": SHRUNK,
    "Line search": {"line_search": True},
    "Accelerated": {"optimizer": "accelerated"},
    "Conjugate": {"optimizer": "conjugate"},
    "Smoothing 0.3": SHRUNK | {"smoothing": 0.3},
    "Dropout 0.02": {"learning_rate": 1.0, "dropout_rate": 0.02},
    "Compression": SHRUNK | {"compress_ensemble": True},
    "Compression to 30": SHRUNK | {"compress_ensemble": True, "max_compressed_trees": 30},
}
EARLY = 30


def measure(problem, options, n_rounds):
    """Held-out loss after a few rounds; that, rounds kept and seconds when validation rows choose the last round."""
    n_fitted = len(problem.y) * 4 // 5
    X, y, eval_set = problem.X[:n_fitted], problem.y[:n_fitted], [(problem.X[n_fitted:], problem.y[n_fitted:])]
    options = TREES | options | {"objective": problem.objective, "verbose": False}
    early = daskboost.train(X, y, **options, n_estimators=EARLY)  # This one also loads the kernels.
    began = time.perf_counter()
    model = daskboost.train(X, y, **options, n_estimators=n_rounds, eval_set=eval_set, pruning="best")
    seconds = time.perf_counter() - began
    losses = [problem.loss(fitted.predict(problem.X_test)) for fitted in (early, model)]
    texts = [np.format_float_positional(loss, 4, fractional=False, trim="-") for loss in losses]
    early_text = "" if options.get("compress_ensemble") else texts[0]
    return f"{early_text} | {texts[1]} | {model.n_trees / model.n_outputs:.0f} | {seconds:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(DATA)[:3], help=f"some of {', '.join(DATA)}")
    parser.add_argument("--leaves", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--data", type=Path, default=REAL_DATA, help="the folder of real data sets")
    settings = parser.parse_args()
    warnings.filterwarnings("ignore", ".*found no split")  # A fit that has diverged has no hessians left.
    print(f"| Data | Method | Loss at {EARLY} rounds | Loss when pruned | Trees kept | Seconds |")
    print("| --- | --- |" + " ---: |" * 4)
    for name in settings.names:
        problem = real(Source(folder=settings.data), name, DATA[name])
        for position, (method, options) in enumerate(METHODS.items()):
            figures = measure(problem, options | {"max_leaves": settings.leaves}, settings.rounds)
            print(f"| {'' if position else name} | {method} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
