"""Time training beside lightgbm.dask and xgboost.dask on a cluster whose hosts are joined by limited links."""

import argparse
import contextlib
import functools
import gc
import itertools
import os
import signal
import statistics
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import dask
import distributed
import pandas as pd
from numba.core import event

from benchmarks import report
from benchmarks.harness import Contender, Outcome, describe_error, race
from benchmarks.hosts import Host, Link, Network, leave_network
from benchmarks.peers import DASK_PEERS
from benchmarks.problems import REAL_DATA, Source
from benchmarks.training import WARM_UP, chunked, fit_daskboost
from benchmarks.workloads import NETWORK_WORKLOADS

_PORT = 8786
_CHUNKS_PER_WORKER = 4
_RUNNERS = ["resident", "auto", "graph"]
_PEERS = {peer.name: peer for peer in DASK_PEERS}


class Setting(NamedTuple):
    link: Link
    workloads: tuple = ("",)  # Parts of the names of those that run when none is named.
    rounds: int | None = None
    has_distant_client: bool = False


SETTINGS = {
    "1gbit": Setting(Link(1000)),
    "10gbit": Setting(Link(10_000), ("2Mx26-depth6", "2Mx26-leaves63")),
    "1ms": Setting(Link(1000, 0.001), ("2Mx26-depth6", "2Mx26-leaves63")),
    "distant": Setting(Link(1000), ("2Mx26-leaves63",), rounds=60, has_distant_client=True),
}


@dataclass
class NetworkOutcome(Outcome):
    """The bytes and the loss are those of the first run."""

    sent_bytes: int = 0
    client_bytes: int = 0

    def __str__(self):
        if not self.seconds:
            return super().__str__()
        sent = f"{self.sent_bytes / 1e6:8.1f} MB, {self.client_bytes / 1e6:.1f} on the client's link"
        return f"{self.median:8.2f} s {sent}  loss {self.loss:.5g}"


class Place(NamedTuple):
    """Where a client is. Its `suffix` ends the names of the contenders that run from there."""

    suffix: str
    host: Host
    client: distributed.Client


class Cluster:
    """A Dask cluster on `network`, with a client on the scheduler's host, and another on the laptop if there is one."""

    def __init__(self, stack, network, threads, log):
        self.network, self.problem, self.homes = network, None, {}
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        # A worker has no nanny, whose semaphores would outlive it, but it has the environment that one would set.
        environment = {
            name: str(value) for name, value in dask.config.get("distributed.nanny.pre-spawn-environ").items()
        }
        environment["DASK_TEMPORARY_DIRECTORY"] = folder
        scheduler = network.scheduler
        address = f"tcp://{scheduler.address}:{_PORT}"

        def start(host, program, *arguments):
            arguments = *arguments, "--host", host.address, "--no-dashboard"
            host.start(f"distributed.cli.{program}", *arguments, env=environment, stdout=log, stderr=log)

        def connect(suffix, host, address, **keywords):
            with host.entered():
                client = distributed.Client(address, timeout=60, set_as_default=False, **keywords)
            stack.callback(client.close, timeout=5)
            return Place(suffix, host, client)

        start(scheduler, "dask_scheduler", "--port", _PORT)
        for host in network.workers:
            start(host, "dask_worker", address, "--nthreads", threads, "--no-nanny")
        self.places = [connect("", scheduler, address)]
        self.client = self.places[0].client
        self.client.wait_for_workers(len(network.workers), timeout=120)
        if network.distant:
            relayed = f"tcp://{scheduler.address}:{network.relay(_PORT)}"
            self.places.append(connect(", distant", network.laptop, relayed, direct_to_workers=False))

    def load(self, problem):
        """Put equal shares of the rows on the workers, unless they are there and no fit has moved them."""
        if problem is self.problem and self._homes() == self.homes:
            return
        for name in self.client.list_datasets():
            self.client.unpublish_dataset(name)
        n_chunks = _CHUNKS_PER_WORKER * len(self.network.workers)
        parts = {name: getattr(problem, name) for name in ("X", "y", "X_test", "y_test")}
        if isinstance(problem.X, pd.DataFrame):
            parts |= {
                "y": pd.Series(problem.y, problem.X.index),
                "y_test": pd.Series(problem.y_test, problem.X_test.index),
            }
        with self.client.as_current():
            self.parts = {name: chunked(part, n_chunks, self.client) for name, part in parts.items()}
            self.client.publish_dataset(**self.parts)
        self.problem, self.homes = problem, self._homes()

    def _homes(self):
        return dict(self.client.who_has(distributed.futures_of(list(self.parts.values()))))

    def compilations(self):
        """How many kernels have been compiled here and on the workers since the first call."""

        def count():  # It is nested so that it is sent by value, and the workers need not import every peer.
            if not hasattr(event, "benchmark_recorder"):
                event.benchmark_recorder = event.RecordingListener()
                event.register("numba:compile", event.benchmark_recorder)
            return len(event.benchmark_recorder.buffer)

        return count() + sum(self.client.run(count).values())


def contender_for(name, cluster, place, workload, problem):
    """Its job is the whole of a timed run, and returns the NetworkOutcome."""
    is_warm = False

    def fit(data, changes):
        if name in _PEERS:
            with contextlib.redirect_stdout(None):  # lightgbm.dask prints.
                return _PEERS[name].train(data, workload.options | changes, workload.cluster[1], place.client)
        return fit_daskboost(workload, data, workload.cluster[1], runner=name, client=place.client, **changes)

    def timed_fit(changes):
        cluster.load(problem)
        with place.host.entered(), place.client.as_current():
            data = replace(problem, **{part: place.client.get_dataset(part) for part in cluster.parts})
            gc.collect()
            time.sleep(0.2)  # The workers are still freeing what the last fit left.
            before, start = cluster.network.bytes_sent(place.host), time.perf_counter()
            predict = fit(data, changes)
            seconds, after = time.perf_counter() - start, cluster.network.bytes_sent(place.host)
        return predict, seconds, after[0] - before[0], after[1] - before[1]

    def job():
        nonlocal is_warm
        if not is_warm:
            timed_fit(WARM_UP)
            is_warm = True
        while True:
            compilations = cluster.compilations()
            predict, seconds, sent_bytes, client_bytes = timed_fit({})
            if cluster.compilations() == compilations:  # Else the warm-up missed a kernel.
                break
        loss = float(problem.loss(predict(problem.X_test)))
        return NetworkOutcome(
            name not in _PEERS, [seconds], loss=loss, sent_bytes=sent_bytes, client_bytes=client_bytes
        )

    label = name if name in _PEERS else f"daskboost {name}"
    return Contender(label + place.suffix, functools.partial(contextlib.nullcontext, job), is_ours=name not in _PEERS)


def _measure_here(contender, limit):
    """No peer is stopped at `limit`, since its bytes are wanted and its tasks would go on running."""
    try:
        with contender.prepare() as job:
            return job()
    except Exception as error:
        return NetworkOutcome(contender.is_ours, error=describe_error(error))


def _median_ratio(numerator, denominator):
    """The median, over the turns in which both ran, of one contender's time over another's."""
    return statistics.median(a / b for a, b in zip(numerator.seconds, denominator.seconds, strict=False))


def table_rows(outcomes, names):
    """The cells for the contenders `names`, which ran from one place."""
    peers = [outcomes[name] for name in names if outcomes[name].seconds and not outcomes[name].is_ours]
    for name in names:
        outcome, near = outcomes[name], outcomes[name.removesuffix(", distant")]
        if not outcome.seconds:
            yield [name, "0", "failed", *[""] * 5]
            continue
        seconds, speed_up, share = f"{outcome.median:.1f}", "", ""
        if near is not outcome and near.seconds:
            seconds += f" ({_median_ratio(outcome, near):.2f} of near by)"
        if peers and outcome.is_ours:
            speed_up = f"**{_median_ratio(min(peers, key=lambda peer: peer.median), outcome):.2f}**"
            share = f"**{outcome.sent_bytes / min(peer.sent_bytes for peer in peers):.2f}**"
        sent, on_link = f"{outcome.sent_bytes / 1e6:,.0f}", f"{outcome.client_bytes / 1e6:,.1f}"
        yield [name, str(len(outcome.seconds)), seconds, speed_up, sent, share, on_link, f"{outcome.loss:.4f}"]


_HEADER = [
    "Workload",
    "Library",
    "Runs",
    "Seconds",
    "Speed-up over the faster peer",
    "MB sent",
    "Bytes over the thriftier peer's",
    "MB on the client's link",
    "Held-out loss",
]


@functools.cache
def _problem(make, source):
    return make(source)


def run_setting(name, arguments):
    """Time the chosen workloads on one cluster, and return the table in Markdown."""
    setting, rows = SETTINGS[name], []
    distant = Link(100, arguments.delay / 1e3) if setting.has_distant_client else None
    with contextlib.ExitStack() as stack:
        network = Network(stack, arguments.workers, setting.link, distant)
        caption = f"`{name}`: {network.describe()}."
        print(caption, flush=True)
        cluster = Cluster(stack, network, arguments.threads, stack.enter_context(arguments.log.open("a")))
        for workload in _matching(arguments.workloads or setting.workloads):
            rounds = arguments.rounds or setting.rounds or workload.options["n_estimators"]
            changes = workload.changes | {"n_estimators": rounds}
            workload = replace(workload, changes=changes, cluster=(arguments.workers, arguments.threads))
            print(workload.name, flush=True)
            try:
                problem = _problem(workload.problem, Source(arguments.seed, arguments.scale, arguments.data))
            except FileNotFoundError as error:
                print(f"  skipped: {error}")
                continue
            by_library = [
                [contender_for(library, cluster, place, workload, problem) for place in cluster.places]
                for library in arguments.only
            ]
            in_turn = list(itertools.chain(*by_library))
            outcomes = race(in_turn, arguments.repeats, arguments.margin, _measure_here)
            label = "{} ({:,} × {}, {} rounds)".format(workload.name, *problem.X.shape, rounds)
            for contenders in zip(*by_library, strict=True):
                for cells in table_rows(outcomes, [contender.name for contender in contenders]):
                    rows.append([label, *cells])
                    label = ""
    return f"{caption}\n\n{report.markdown(_HEADER, rows)}"


def _matching(words):
    return [workload for workload in NETWORK_WORKLOADS if any(word in workload.name for word in words)]


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.network", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    workloads = ", ".join(workload.name for workload in NETWORK_WORKLOADS)
    add("words", nargs="*", help=f"settings ({', '.join(SETTINGS)}) and parts of the workloads' names ({workloads})")
    add("--only", nargs="+", choices=[*_RUNNERS, *_PEERS], default=["resident", *_PEERS], help="runners and peers")
    add("--repeats", type=int, default=3, help="the most runs of each contender")
    add("--margin", type=float, default=1.5, help="a peer this many times slower than the other runs only once")
    add("--rounds", type=int, help="boosting rounds, in place of each workload's own")
    add("--scale", type=float, default=1.0, help="a factor on the number of rows of data")
    add("--workers", type=int, default=2, help="each on a host of its own")
    add("--threads", type=int, default=1, help="in each worker")
    add("--delay", type=float, default=40, help="the distant client's round trip, in milliseconds")
    add("--seed", type=int, default=0, help="of the synthetic data and the splits")
    add("--data", type=Path, default=REAL_DATA, help="the folder of real data sets")
    add("--log", type=Path, default=os.devnull, help="a file for the output of the scheduler and the workers")
    arguments = parser.parse_args()
    arguments.settings = [word for word in arguments.words if word in SETTINGS] or list(SETTINGS)
    arguments.workloads = [word for word in arguments.words if word not in SETTINGS]
    for word in arguments.workloads:
        if not _matching([word]):
            parser.error(f"{word!r} is no setting and matches no workload; see --help")
    return arguments


def main():
    arguments = parse_arguments()
    try:
        leave_network()  # From here on, not even a mistake can reach the machine's own network.
    except PermissionError:
        sys.exit("Making network namespaces takes root. Run this as root, or after `unshare --map-root-user`.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.filterwarnings("ignore", "Parameter n_jobs")  # lightgbm.dask takes each worker's threads.
    tables = []
    try:
        for name in arguments.settings:
            tables.append(run_setting(name, arguments))
    finally:
        machine = f"{arguments.workers} workers of {arguments.threads} thread(s) on {report.describe_machine()}."
        print("", *tables, machine, sep="\n\n")


if __name__ == "__main__":
    main()
