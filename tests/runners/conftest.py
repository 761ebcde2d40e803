import sys
from pathlib import Path

import dask
import pytest

# Workers inherit the path. They could not import `tests.runners`, where another package has the name `tests`.
sys.path.insert(0, str(Path(__file__).parent))

from runner_support import cluster_of, fit_here, make_rows, wait_until


@pytest.fixture(scope="session")
def rows():
    return make_rows()


@pytest.fixture(scope="session")
def expected(rows):
    return fit_here(*rows)


@pytest.fixture(scope="module")
def two_processes():
    # By default a LocalCluster retires a nanny whose worker happens to be restarting 15 s after an earlier death.
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}), cluster_of(2) as client:
        yield client


@pytest.fixture
def client(two_processes):
    """Two single-threaded worker processes, which are back by now if an earlier test killed them."""
    cluster, scheduler = two_processes.cluster, two_processes.cluster.scheduler
    for name, nanny in list(cluster.workers.items()):
        if nanny.status.name == "closed":  # A failed test must not leave all later ones without their worker.
            del cluster.workers[name]
            cluster.scale(2)
    wait_until(
        lambda: len(scheduler.running) == 2 and not scheduler.tasks, lambda: (scheduler.workers, scheduler.tasks)
    )
    # A new worker sends no heartbeat while it imports, which a short worker_timeout would take for a freeze.
    two_processes.run(make_rows, 1)
    return two_processes
