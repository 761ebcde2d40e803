"""What objectives and metrics see of the data, and what a metric is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from daskboost.losses.links import Labels
from daskboost.losses.sums import add_totals, ratio


class Rows(NamedTuple):
    """One shard's rows, never empty. The arrays may be paged out afterwards, so a result must not be a view of them."""

    first_row: int
    labels: np.ndarray  # float64 (n_rows,), or (n_targets, n_rows)
    weights: np.ndarray | None  # float64 (n_rows,); a row of weight 0 counts for nothing
    query_starts: np.ndarray | None  # int64 (n_queries + 1,)
    margins: np.ndarray  # float64 (n_outputs, n_rows)
    has_gaps: bool = False  # Whether some of several targets may be NaN, which a row then does not serve.

    @property
    def n_rows(self) -> int:
        return self.margins.shape[1]


class Reduce(Protocol):
    """Run a picklable function on every shard of one data set and combine the results, in no fixed order.

    Each call is one exchange with the workers. `combine` must be exactly associative and commutative.
    """

    def __call__(self, per_block: Callable[[Rows], Any], combine: Callable[[Any, Any], Any]) -> Any: ...


@dataclass
class Metric(ABC):
    """One number for a whole data set, with the same bits however its rows are divided."""

    name: str
    higher_is_better: bool = field(default=False, kw_only=True)
    labels: Labels | None = field(default=None, kw_only=True)  # None when the objective's own check suffices.

    @abstractmethod
    def evaluate(self, reduce: Reduce) -> float:
        """Return the value for the rows that `reduce` visits."""

    def find_direction(self, reduce: Reduce) -> bool:
        """Return whether higher values are better. A metric that does not know tries itself out on these rows."""
        return self.higher_is_better

    def check_labels(self, rows: Rows) -> None:
        if self.labels:
            self.labels.check_values(rows.labels, "y", f"eval_metric {self.name!r}")


@dataclass
class OnePassMetric(Metric):
    """A weighted mean. Its three steps are public so that line search can measure several steps in one exchange."""

    @abstractmethod
    def per_block(self, rows: Rows) -> tuple[int, int]:
        """Return the exact totals of the weighted values and of the weights."""

    combine = staticmethod(add_totals)

    def finish(self, total: tuple[int, int]) -> float:
        """Return the metric's value, given the combined totals of all blocks."""
        return ratio(*total)

    def evaluate(self, reduce: Reduce) -> float:
        return self.finish(reduce(self.per_block, self.combine))
