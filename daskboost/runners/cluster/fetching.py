"""The threads runner beside a cluster: workers bin the chunks, and the blocks come to the calling process."""

from collections.abc import Callable
from typing import Any

from daskboost.data.block import Block
from daskboost.options import Options
from daskboost.runners.base import OnProgress
from daskboost.runners.cluster.monitor import ClusterMonitor
from daskboost.runners.context import FitContext
from daskboost.runners.threads import ThreadRunner


class FetchingRunner(ThreadRunner):
    def __init__(self, context: FitContext, options: Options, monitor: ClusterMonitor) -> None:
        super().__init__(context, options)
        self._monitor = monitor

    def load(self, on_progress: OnProgress) -> None:
        super().load(on_progress)
        self._monitor.close()

    def _compute(self, loads: list[Any], keep: Callable[[list[Block]], None]) -> None:
        for _, blocks in self._monitor.finished(self._monitor.client.compute(loads)):
            keep(blocks)

    def close(self) -> None:
        self._monitor.close()
        super().close()
