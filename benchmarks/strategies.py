"""Time, bytes sent and held-out loss of the three parallel strategies, on wide data and a local cluster.

python -m benchmarks.strategies
"""

import argparse
import time

from distributed import Client

import daskboost
from benchmarks.problems import Source, dense

LEARNING = {
    "objective": "binary:logistic",
    "learning_rate": 0.3,
    "defaults": "plain",
    "grow_policy": "depthwise",
    "max_depth": 5,
    "max_leaves": 0,
    "min_child_weight": 1.0,
    "min_child_samples": 20,
    "reg_lambda": 1.0,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"rows": 40_000, "columns": 2000, "workers": 4, "rounds": 20, "top-k": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    settings = parser.parse_args()
    problem = dense(Source(), settings.rows, settings.columns)
    data = daskboost.Dataset(problem.X, problem.y)
    strategies = {"data": {}, "feature": {}, "voting": {"top_k": settings.top_k}}

    print("| `parallelism` | Seconds | Steps | MB sent | Held-out log loss |")
    print("| --- |" + " ---: |" * 4)
    with Client(n_workers=settings.workers, threads_per_worker=1, dashboard_address=None) as client:
        for name, own in strategies.items():
            options = LEARNING | own | {"parallelism": name, "client": client, "runner": "resident", "verbose": False}
            daskboost.train(data, **options, n_estimators=1)  # Loads the kernels on every worker.
            began = time.perf_counter()
            model = daskboost.train(data, **options, n_estimators=settings.rounds)
            seconds, report = time.perf_counter() - began, model.report
            loss = problem.loss(model.predict(problem.X_test))
            print(f"| `{name}` | {seconds:.1f} | {report.exchanges} | {report.bytes_sent / 1e6:,.0f} | {loss:.4f} |")


if __name__ == "__main__":
    main()
