"""Forks, interrupts, and the limits that a job puts on threads and memory."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import dask.array as da
import numpy as np
import psutil
import pytest
from dask.system import CPU_COUNT
from distributed import Client

import daskboost
from daskboost.runtime.memory import Budget
from daskboost.runtime.threads import resolve_threads, run_in_threads

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and uses Linux's limits"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]

X = np.random.default_rng(0).normal(size=(3000, 4))
Y = X[:, 0] * X[:, 1]
GIB = 2**30


def in_a_fork(function):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(function()))
    child.start()
    try:
        theirs.close()  # So that a child that fails is not waited for.
        assert ours.poll(200), "The child hangs."
        return ours.recv()
    finally:
        child.kill()
        child.join()


def test_a_forked_child_trains_on_whatever_its_parent_has(tmp_path, eager_threads):
    lazy = da.from_array(X, (1000, -1))
    kept = [daskboost.Dataset(lazy, Y, store=place) for place in (tmp_path / "bins", f"memory://{tmp_path.name}")]
    kept.append(daskboost.Dataset(X, Y, memory_limit="100kB"))

    def fit_all():
        models = [daskboost.train(data, n_estimators=3, n_jobs=2) for data in kept]
        models += [daskboost.train(lazy, Y, n_estimators=3, runner=runner) for runner in ("threads", "graph")]
        return {model.to_bytes() for model in models}, models[0].predict(lazy).sum().compute()

    expected = fit_all()
    assert in_a_fork(fit_all) == expected == fit_all()


def test_a_forked_child_does_not_wait_for_its_parents_client():
    lazy = da.from_array(X, (1000, -1))
    expected = daskboost.train(lazy, Y, n_estimators=3).to_bytes()
    with Client(n_workers=1, processes=False, dashboard_address="127.0.0.1:0") as client:
        on_cluster = daskboost.Dataset(lazy, Y)

        def child():
            for arguments in ({"X": on_cluster}, {"X": lazy, "y": Y, "client": client}):
                with pytest.raises(ValueError, match="forked"):
                    daskboost.train(**arguments)
            return [
                daskboost.train(*data, n_estimators=3).to_bytes() for data in ([lazy, Y], [daskboost.Dataset(lazy, Y)])
            ]

        assert in_a_fork(child) == [expected] * 2


def test_interrupts_at_any_moment_leave_no_threads_and_no_work_running():
    def child():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        caller, running, n_left_running = threading.get_ident(), set(), 0

        def work(item):
            if threading.get_ident() != caller:
                running.add(item)
                time.sleep(0.002 * (item == 1))
                running.remove(item)
            else:
                time.sleep(1e-4)

        for delay in np.random.default_rng(0).uniform(1e-5, 2e-3, 300):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    run_in_threads(work, range(4), 4)
                time.sleep(0.05)  # The signal is on its way, or Python has dropped it in a finaliser.
            except KeyboardInterrupt:
                n_left_running += len(running)
        time.sleep(0.1)
        return n_left_running, run_in_threads(abs, range(-3, 0), 3), threading.active_count()

    n_left_running, results, n_threads = in_a_fork(child)
    assert (n_left_running, results) == (0, [3, 2, 1])
    assert n_threads <= 4


@pytest.mark.parametrize(("stated", "expected"), [("1", 1), ("1,4", 1), ("9999", None), ("0", None), ("many", None)])
def test_omp_num_threads_caps_the_default_but_not_n_jobs(stated, expected, monkeypatch):
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)  # An earlier test's LocalCluster may have set it.
    monkeypatch.setenv("OMP_NUM_THREADS", stated)
    assert [resolve_threads(n_jobs) for n_jobs in (None, -1, 3)] == [expected or CPU_COUNT] * 2 + [3]


def test_the_limit_that_a_local_cluster_sets_for_its_workers_is_not_the_drivers():
    code = """
import os
from distributed import LocalCluster
with LocalCluster(n_workers=1, dashboard_address="127.0.0.1:0"):
    from daskboost.runtime.threads import resolve_threads
    print(os.environ["OMP_NUM_THREADS"], resolve_threads(None))
"""
    clean = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    assert subprocess.check_output([sys.executable, "-c", code], env=clean, text=True).split() == ["1", str(CPU_COUNT)]


@pytest.mark.parametrize(("name", "counted"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data"), ("RLIMIT_RSS", "rss")])
def test_the_budget_stays_within_an_rlimit(name, counted):
    def child():
        process = psutil.Process()
        limit = getattr(process.memory_info(), counted) + GIB
        process.rlimit(getattr(psutil, name), (limit, limit))
        return Budget.of(None).total

    assert in_a_fork(child) < 0.65 * GIB / 2


V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("membership", "root", "kind", "files"),
    [
        ("0::/slurm/job/step", "/", V2, {"slurm/job/memory.max": GIB, "slurm/job/step/memory.max": "max"}),
        ("0::/job", "/", V2, {"job/memory.high": GIB, "job/memory.max": 2 * GIB, "other/memory.max": 1}),
        ("0::/", "/", V2, {"memory.max": GIB}),
        ("4:cpu,memory:/job/step\n0::/", "/", V1, {"job/memory.limit_in_bytes": GIB, "memory.limit_in_bytes": 2**63}),
        ("4:memory:/docker/abc/job", "/docker/abc", V1, {"job/memory.limit_in_bytes": GIB}),
    ],
)
def test_the_budget_stays_within_the_jobs_cgroup(membership, root, kind, files, tmp_path, monkeypatch):
    for name, limit in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 {root} {tmp_path} rw shared:1 - {kind}\n"
    )
    monkeypatch.setattr("daskboost.runtime.memory._PROCESS", tmp_path)
    monkeypatch.setattr("daskboost.runtime.memory._process_bytes", lambda: GIB // 4)
    assert Budget.of(None).ceiling == int(0.65 * GIB)

    # The job's processes now hold 3/4 of it, of which ours has 1/4. The file cache does not count.
    counts = f"{'anon' if kind == V2 else 'total_rss'} {3 * GIB // 4}\nfile {GIB // 4}\n"
    (tmp_path / next(iter(files))).with_name("memory.stat").write_text(counts)
    assert Budget.of(None).ceiling == int(0.65 * GIB / 2)
