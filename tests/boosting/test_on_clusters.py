"""The strategies and the stateful options on worker processes, some of which are killed."""

import os
import signal

import pytest

from tests.boosting.support import STATEFUL, fit, variant
from tests.runners.runner_support import RUNNERS, cluster_of, in_round, wait_until

pytestmark = pytest.mark.usefixtures("lockstep")

ELECTION = {"parallelism": "voting", "top_k": 2}


@pytest.fixture(scope="module")
def two_processes():
    with cluster_of(2) as client:
        yield client


@pytest.fixture
def client(two_processes):
    scheduler = two_processes.cluster.scheduler
    wait_until(
        lambda: len(scheduler.running) == 2 and not scheduler.tasks, state=lambda: (scheduler.running, scheduler.tasks)
    )
    return two_processes


@pytest.mark.parametrize("runner", [*RUNNERS, "threads"])
@pytest.mark.parametrize("name", ["sparse", "categories", "multiclass", "sampling", "ranking"])
def test_strategies_give_the_models_of_one_process(client, name, runner):
    X, y, options = variant(name)
    options = options | {"n_estimators": 2, "max_depth": 3}
    where = {"client": client, "runner": runner} | ({"memory_limit": "150kB"} if name == "sampling" else {})
    assert fit(X, y, **options, **where, parallelism="feature").to_bytes() == fit(X, y, **options).to_bytes()
    voted = fit(X, y, **options, **where, **ELECTION)
    assert voted.options["n_voters"] == 2
    assert voted.to_bytes() == fit(X, y, **options, **ELECTION, n_voters=2).to_bytes()


# Options that go together share a kill, since a worker takes seconds to come back.
@pytest.mark.parametrize(
    ("names", "runner"),
    [
        (["dropout", "line search", "penalties", "compression"], "resident"),
        (["accelerated", "voting"], "resident"),
        (["conjugate", "feature"], "resident"),
        (["conjugate", "voting"], "graph"),
        (["dropout", "feature"], "graph"),
    ],
    ids=str,
)
def test_a_killed_worker_does_not_change_the_model(client, names, runner):
    X, y, _ = variant("plain")
    options = {"n_estimators": 7, "eval_set": [(X[:500], y[:500])]}
    for name in names:
        options |= STATEFUL[name]
    kill = in_round(4, lambda: os.kill(min(client.run(os.getpid).values()), signal.SIGKILL))
    model = fit(X, y, **options, client=client, runner=runner, callbacks=kill)
    assert model.to_bytes() == fit(X, y, **options).to_bytes()


def test_a_checkpoint_keeps_its_voters_on_another_number_of_workers(client, tmp_path):
    X, y, _ = variant("plain")
    fit(X, y, **ELECTION, client=client, checkpoint_dir=tmp_path, callbacks=[lambda progress: True])
    assert fit(X, y, **ELECTION, checkpoint_dir=tmp_path).to_bytes() == fit(X, y, **ELECTION, n_voters=2).to_bytes()
