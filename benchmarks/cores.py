"""What would limit a fit on many cores: the time that a round spends outside kernels, and how work and memory grow."""

import contextlib
import sys
import time
from functools import partial

import numpy as np
from numba.extending import is_jitted

import daskboost
from benchmarks.harness import Contender, measure_in_fork
from benchmarks.problems import Source, dense
from benchmarks.workloads import COMMON, TREES
from daskboost.runtime.numba_internals import FixedTypes

_OPTIONS = COMMON | TREES["depth6"] | {"n_estimators": 21, "defaults": "plain", "verbose": False}


def _time_kernels():
    """Wrap every kernel, all of which must be compiled by now. Return the list to which their processor times go."""
    spent = []

    def timed(kernel, *arguments):
        start = time.thread_time()
        result = kernel(*arguments)
        spent.append(time.thread_time() - start)
        return result

    FixedTypes.__call__ = lambda *arguments, call=FixedTypes.__call__: timed(call, *arguments)
    for module in [module for name, module in sys.modules.items() if name.startswith("daskboost.")]:
        own = {name: kernel for name, kernel in vars(module).items() if is_jitted(kernel) and name != "_run"}
        vars(module).update({name: partial(timed, kernel) for name, kernel in own.items()})
    return spent


@contextlib.contextmanager
def _prepared(problem, n_jobs):
    fit = partial(daskboost.train, problem.X, problem.y, objective=problem.objective, n_jobs=n_jobs, **_OPTIONS)
    fit(n_estimators=2)
    spent, clocks = _time_kernels(), []

    def job():
        fit(callbacks=[lambda _: clocks.append((time.process_time(), sum(spent)))])
        in_all, in_kernels = np.diff(clocks, axis=0).T * 1e3
        return lambda: {"note": f"{np.median(in_kernels):.0f} | {np.median(in_all - in_kernels):.1f}"}

    yield job


def main():
    print("| Rows | `n_jobs` | A round in kernels, processor ms | Outside them | Peak MB |")
    for n_rows in 2_000_000, 10_000_000:
        problem = dense(Source(), n_rows, 28)
        for n_jobs in 1, 2, 16, 64:
            outcome = measure_in_fork(Contender("daskboost", partial(_prepared, problem, n_jobs), is_ours=True))
            result = outcome.error or f"{outcome.note} | {outcome.peak_bytes / 1e6:.0f}"
            print(f"| {n_rows // 10**6}M | {n_jobs} | {result} |", flush=True)


if __name__ == "__main__":
    main()
