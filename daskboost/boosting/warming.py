"""Compiling kernels before they are needed, by running small fits."""

import contextlib
import functools
import itertools
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from daskboost.boosting.fit import fit
from daskboost.boosting.progress import Display
from daskboost.data.dataset import Dataset
from daskboost.growth import stages
from daskboost.model.forest import Forest
from daskboost.model.model import Model
from daskboost.model.predict import by_block
from daskboost.model.predict.packed_nodes import pack_nodes
from daskboost.model.tree import LEAF, NODE, Round, Tree
from daskboost.options import FLAG, Options, check_argument
from daskboost.runtime.assistants import assistants, offer
from daskboost.runtime.memory import memory_budget
from daskboost.runtime.threads import resolve_threads

_SHAPE = 3000, 8
_ROWS_WORTH_OVERLAP = 1_000_000  # Fewer are read before much could be compiled.
_MOST_ASSISTANTS = 3  # The engine has that many large subroutines.
_BUDGET_PER_ASSISTANT = 2**29  # Each takes about half of this.
_ORDINARY = "reg:squarederror", "binary:logistic", "multi:softprob"


def warm_up(client: Any = None, *, for_workers: bool = False) -> None:
    """Compile what ordinary fits and predictions need, and leave it in the cache on disk.

    Parameters
    ----------
    client : distributed.Client, optional
        Do it on each worker of this cluster, in place of this process.
    for_workers : bool
        Also compile what only workers and paged fits need, as for an image that workers will run.
    """
    check_argument("for_workers", for_workers, FLAG)
    if Options.checked({"client": client}).client is not None:
        from daskboost.runtime.monitor import ClusterMonitor

        with ClusterMonitor(client, Options.worker_timeout) as monitor:
            tasks = _on_each_worker(client, monitor.wait_for_workers(), functools.partial(warm_up, for_workers=True))
            list(monitor.finished(tasks))
        return
    runners = ["threads", "graph"] if for_workers else ["threads"]
    with assisted(None, Options()):
        for objective, has_categories, dtype in itertools.product(_ORDINARY, [False, True], [np.float32, np.float64]):
            for runner in runners:
                X, model = _small_fit(objective, has_categories, runner, dtype)
            for rows in X, X[:1]:
                model.predict(rows)


@contextlib.contextmanager
def assisted(X: Any, options: Options) -> Iterator[None]:
    """Lend a fit's other cores to compiling, should it need any."""

    def most() -> int:
        affordable = memory_budget(options.memory_limit) // _BUDGET_PER_ASSISTANT
        return min(resolve_threads(options.n_jobs) - 1, affordable, _MOST_ASSISTANTS)

    with assistants(most):
        # In a first fit they have nothing else to do until the rows are binned, and a prediction is likely to follow.
        # Both kernels are asked about, since a caller that trains only on clusters may never compile the engine's.
        if options.tree_method != "exact" and stages.is_never_compiled() and by_block.is_never_compiled():
            offer(functools.partial(_predict_with_a_stump, getattr(X, "dtype", None) == np.float32))
        yield


def _predict_with_a_stump(is_single: bool) -> None:
    nodes = np.zeros(3, NODE)
    nodes["feature"], nodes["left"] = (0, LEAF, LEAF), (1, LEAF, LEAF)
    forest = Forest.of([Round((Tree(nodes, np.empty(0, np.int32), 0),))])
    X = np.zeros((2, 2), np.float32 if is_single else np.float64)
    by_block.BlockPredictor(forest, pack_nodes(forest, np.zeros(2, np.int64))).add_margins(X, np.zeros((2, 1)))


def compile_while_reading(client: Any, X: Any, options: Options, n_rows: int) -> None:
    """Have the workers start on the engine's kernels, which would otherwise wait until the rows are read."""
    if client is None or n_rows < _ROWS_WORTH_OVERLAP or options.tree_method == "exact":
        return
    from distributed import fire_and_forget

    objective = options.objective if options.objective in _ORDINARY else _ORDINARY[1]
    has_text = any(dtype.kind == "O" for dtype in getattr(X, "dtypes", ()) if hasattr(dtype, "kind"))
    job = functools.partial(_compile_once, objective, has_text or options.categorical_features is not None)
    fire_and_forget(_on_each_worker(client, client.scheduler_info(n_workers=-1)["workers"], job))


def _on_each_worker(client: Any, workers: Any, job: Callable[[], None]) -> list[Any]:
    """A task whose worker has left runs elsewhere, where it finds little to do."""
    keys = {address: ("daskboost-warm-up", uuid.uuid4().hex) for address in workers}
    return [
        client.submit(_without_a_slot, job, key=key, workers=[own], allow_other_workers=True)
        for own, key in keys.items()
    ]


def _without_a_slot(job: Callable[[], None]) -> None:
    from distributed import secede

    secede()
    job()


@functools.cache
def _compile_once(objective: str, has_categories: bool) -> None:
    with contextlib.suppress(Exception):  # The fit itself will meet any fault, and report it.
        _small_fit(objective, has_categories, "graph", np.float32)


def _small_fit(objective: str, has_categories: bool, runner: str, dtype: Any) -> tuple[np.ndarray, Model]:
    """The graph runner, without a client, sums and searches apart as workers do."""
    X = np.random.default_rng(0).normal(size=_SHAPE).astype(dtype)
    X[:, 0] = X[:, 0].round()
    y = np.digitize(X[:, :2].sum(axis=1), [0, 1] if objective == "multi:softprob" else [0])
    options = Options(objective=objective, n_estimators=8, runner=runner, n_jobs=1, verbose=False)
    options.categorical_features = [0] if has_categories else None
    sets = [Dataset.streamed(X, y, options=options, client=None)]
    sets.append(Dataset.streamed(X, y, options=options, client=None, reference=sets[0]))
    sets[0].fingerprint  # noqa: B018 (Lazy rows are hashed as they are read.)
    with Display(False, None) as display:
        return X, fit(sets, options, None, None, None, display, ["rows"], is_trial=True)
