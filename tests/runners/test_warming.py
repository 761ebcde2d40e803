"""Kernels that are compiled, or loaded from the cache, before a fit needs them."""

import subprocess
import sys

import dask.array as da
import numpy as np
from runner_support import cluster_of, count_kernels, is_clean, once_warm, wait_until

import daskboost

ORDINARY_USE = """
import numpy as np, pandas as pd, daskboost
from numba.core import event
X = np.random.default_rng(1).normal(size=(30_000, 40))
frame = pd.DataFrame(X[:, :5]).assign(town=np.where(X[:, 0] > 0, "a", "b")).rename(columns=str)
with event.install_recorder("numba:compile") as compiled:
    for rows in X, X.astype(np.float32), frame:
        for estimator in daskboost.DaskBoostClassifier(), daskboost.DaskBoostRegressor(defaults="plain"):
            estimator.set_params(n_estimators=20).fit(rows, X[:, 1] > 0, eval_set=[(rows[:99], X[:99, 1] > 0)])
            estimator.predict(rows), estimator.predict(rows[:1])
print(sorted({own.data["dispatcher"].__name__ for _, own in compiled.buffer}))
"""


def test_after_the_command_ordinary_use_compiles_nothing():
    assert "cached" in subprocess.check_output([sys.executable, "-m", "daskboost", "warm-up"], text=True)
    assert subprocess.check_output([sys.executable, "-c", ORDINARY_USE], text=True).strip() == "[]"


STUMP_THEN_MODEL = """
import numpy as np, daskboost
from daskboost.boosting.warming import _predict_with_a_stump
from daskboost.model.predict.by_block import _add_shallow_trees
X = np.random.default_rng(1).normal(size=(1000, 4))
_predict_with_a_stump(False)
print(len(_add_shallow_trees.signatures))
daskboost.train(X, X[:, 0]).predict(X)
print(len(_add_shallow_trees.signatures))
"""


def test_what_an_assistant_compiles_for_prediction_is_what_a_model_then_needs():
    assert subprocess.check_output([sys.executable, "-c", STUMP_THEN_MODEL], text=True).split() == ["1", "1"]


ASSISTANTS_BEFORE_AND_AFTER_PREDICTING = """
import psutil
from daskboost.boosting.warming import _predict_with_a_stump, assisted
from daskboost.options import Options
for _ in range(2):
    with assisted(None, Options(n_jobs=2, memory_limit="1GB")):
        print(len(psutil.Process().children()))
    _predict_with_a_stump(False)
"""


def test_no_assistant_starts_for_a_prediction_that_is_cached_though_the_engine_is_not(tmp_path, monkeypatch):
    for name in "NUMBA_CACHE_DIR", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path))
    command = [sys.executable, "-c", ASSISTANTS_BEFORE_AND_AFTER_PREDICTING]
    assert subprocess.check_output(command, text=True).split() == ["1", "0"]


def test_workers_get_their_kernels_while_the_rows_are_read_or_when_asked(monkeypatch):
    monkeypatch.setattr("daskboost.boosting.warming._ROWS_WORTH_OVERLAP", 1)
    X = da.random.default_rng(0).random((4000, 3), chunks=(1000, 3))
    with cluster_of(2) as client:
        assert not any(client.run(count_kernels).values())
        daskboost.train(X.map_blocks(once_warm, meta=X._meta), np.arange(4000), client=client, n_estimators=1)
        before = client.run(count_kernels)
        daskboost.warm_up(client)
        assert all(count > before[address] for address, count in client.run(count_kernels).items())
        wait_until(lambda: is_clean(client))
