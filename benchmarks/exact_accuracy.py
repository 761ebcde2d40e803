"""Held-out loss of the exact method against histograms: ``python -m benchmarks.exact_accuracy [NAME ...]``."""

import sys
from functools import partial

import numpy as np

import daskboost
from benchmarks.problems import BINARY, Problem, Source, real

_N_SEEDS = 3
_PLAIN = {"defaults": "plain"}  # The exact method has no others.
_METHODS = {"hist": _PLAIN, "hist, 4096 bins": _PLAIN | {"max_bin": 4096}, "exact": {"tree_method": "exact"}}
_OPTIONS = {
    "n_estimators": 200,
    "learning_rate": 0.1,
    "grow_policy": "depthwise",
    "max_depth": 6,
    "max_leaves": 0,
    "min_child_weight": 1,
    "min_child_samples": 1,
    "reg_lambda": 1,
}


def steps(source, n_steps):
    """A label that jumps at random places along one of five uniform columns, plus noise of 0.1."""
    rng = np.random.default_rng(source.seed)
    X = rng.random((100_000, 5), np.float32)
    heights = rng.normal(size=n_steps + 1)
    y = heights[np.sort(rng.random(n_steps)).searchsorted(X[:, 0])] + rng.normal(0, 0.1, len(X))
    return Problem("reg:squarederror", X[:50_000], y[:50_000], X[50_000:], y[50_000:])


PROBLEMS = {
    name: partial(real, name=name, objective=objective)
    for name, objective in [
        ("higgs_sample", BINARY),
        ("adult", BINARY),
        ("flights", BINARY),
        ("california_housing", "reg:squarederror"),
        ("insurance_counts", "count:poisson"),
    ]
} | {f"{n_steps}_steps": partial(steps, n_steps=n_steps) for n_steps in (10, 100)}


def losses(problem):
    fit = partial(daskboost.train, problem.X, problem.y, objective=problem.objective, verbose=False, **_OPTIONS)
    return [problem.loss(fit(**method).predict(problem.X_test)) for method in _METHODS.values()]


def main(names):
    print("| Data |", " | ".join(_METHODS), "| exact against hist, by seed |")
    print("|---" * (len(_METHODS) + 2) + "|")
    for name in names or PROBLEMS:
        table = np.array([losses(PROBLEMS[name](Source(seed))) for seed in range(_N_SEEDS)])
        means = " | ".join(f"{mean:.5g}" for mean in table.mean(axis=0))
        changes = ", ".join(f"{change:+.1%}" for change in table[:, -1] / table[:, 0] - 1)
        print(f"| {name} | {means} | {changes} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
