"""Binning rows into shards on the workers, at the start of a fit and again when a worker is lost."""

import logging
from functools import partial

from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from daskboost.data.inputs.execution import add_tasks
from daskboost.runners.base import OnProgress
from daskboost.runners.cluster.session import Inventory, WorkerSession
from daskboost.runners.cluster.tasks import keep_blocks
from daskboost.runners.cluster.worker_group import WorkerGroup
from daskboost.runners.context import FitContext
from daskboost.runtime import rerouting
from daskboost.runtime.errors import TrainingInterrupted, WorkerLost
from daskboost.runtime.spilling import ScratchError
from daskboost.runtime.threads import run_in_threads
from daskboost.shards.store import RowRange

logger = logging.getLogger("daskboost")


class ShardLoader:
    """Divides the data sets into parts, once, to suit the first workers. Any part can then be loaded on any worker."""

    def __init__(
        self, context: FitContext, workers: WorkerGroup, inventories: dict[str, Inventory], on_progress: OnProgress
    ) -> None:
        self._context, self._workers, self._on_progress = context, workers, on_progress
        threads = [held.n_threads for held in inventories.values()]
        budgets = [held.budget for held in inventories.values()]
        self.parts = {  # How to load each range of rows.
            RowRange(data_set, part.first_row, part.first_row + part.n_rows): part.load
            for data_set, dataset in enumerate(context.datasets)
            for part in context.parts(dataset, threads, budgets)
        }
        self._unreported = set(self.parts)

    def load(self, parts: list[RowRange], inventories: dict[str, Inventory], is_first_reading: bool) -> None:
        logger.debug("Binning %d of %d parts.", len(parts), len(self.parts))
        datasets = self._context.datasets
        try:
            self._bin_on_workers([part for part in parts if datasets[part.data_set].is_lazy])
            self._bin_here([part for part in parts if not datasets[part.data_set].is_lazy], inventories)
        except WorkerLost, TrainingInterrupted, ScratchError:
            raise
        except Exception as error:
            if is_first_reading:  # This is an error in the input.
                raise
            raise TrainingInterrupted(f"The rows of a lost worker could not be read again: {error!r}") from error

    def _bin_on_workers(self, parts: list[RowRange]) -> None:
        # One graph, so that shared inputs are computed once and the scheduler holds chunks back until there is room.
        # The tasks return nothing: a raw chunk and its blocks leave Dask's memory as soon as the shards exist.
        workers, loads = self._workers, [self.parts[part] for part in parts]
        graph = dict(HighLevelGraph.merge(*(load.dask for load in loads)))
        keep = partial(keep_blocks, workers.fit_id, workers.settings)
        tasks = [Task(None, keep, part.data_set, TaskRef(load.key)) for part, load in zip(parts, loads, strict=True)]
        keys = add_tasks(graph, "keep", tasks)
        for position, _ in rerouting.compute(workers.monitor, graph, keys, workers.register_workers):
            self._report(parts[position])

    def _bin_here(self, parts: list[RowRange], inventories: dict[str, Inventory]) -> None:
        """Bin data that is in this process here, since codes are a fraction of the size to send."""
        rows = {
            address: sum(row_range.n_rows for row_range in held.row_ranges) for address, held in inventories.items()
        }
        homes = {}
        for part in parts:
            homes[part] = min(rows, key=lambda address: rows[address] / inventories[address].n_threads)
            rows[homes[part]] += part.n_rows

        def send(part: RowRange) -> None:
            self._workers.call(homes[part], WorkerSession.add, part.data_set, self.parts[part]())
            self._report(part)

        run_in_threads(send, parts, self._context.n_threads)

    def _report(self, part: RowRange) -> None:
        if part in self._unreported:
            self._unreported.remove(part)
            self._on_progress(part.n_rows)
