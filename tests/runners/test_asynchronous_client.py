"""Calls on the event loop of an asynchronous client, which they could never wait for."""

import asyncio

import numpy as np
import pytest
from distributed import Client
from runner_support import OPTIONS, chunked, fit

import daskboost


def beside_a_client(test):
    async def run():
        settings = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
        async with Client(asynchronous=True, processes=False, **settings) as client:
            await test(client)

    asyncio.run(run())


def test_data_in_memory_is_fitted_in_this_process(rows, expected):
    X, y = rows
    table = daskboost.cv(X, y, n_folds=2, **OPTIONS)

    async def test(_):
        assert fit(X, y, eval_set=[]) == fit(daskboost.Dataset(X, y)) == expected
        assert fit(X, y, parallelism="voting") == fit(X, y, parallelism="voting", n_voters=1, runner="threads")
        assert daskboost.cv(X, y, n_folds=2, **OPTIONS).equals(table)
        estimator = daskboost.DaskBoostClassifier(**OPTIONS).fit(X, y)
        assert estimator.score(X, y) == pytest.approx(np.mean(estimator.predict(X) == y))

    beside_a_client(test)


def test_work_for_the_cluster_is_refused_on_the_loop_and_done_from_a_thread(rows, expected):
    X, y = chunked(rows, 3000)
    estimator = daskboost.DaskBoostClassifier(**OPTIONS).fit(*rows)

    async def test(client):
        for call in [
            lambda: fit(X, y),
            lambda: fit(rows[0], client.persist(y)),
            lambda: fit(*rows, runner="resident"),
            lambda: daskboost.cv(X, y),
            lambda: daskboost.Dataset(X, y),
            lambda: estimator.fit(X, y),
            lambda: estimator.score(X, y),
        ]:
            with pytest.raises(ValueError, match=r"asynchronous client.*to_thread"):
                call()
        assert await asyncio.to_thread(fit, X, y, runner="resident") == expected

    beside_a_client(test)
