"""What objectives and metrics see of the data."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np


class Rows(NamedTuple):
    """One shard's rows, never empty. The arrays may be paged out afterwards, so a result must not be a view of them."""

    first_row: int
    labels: np.ndarray  # float64 (n_rows,)
    weights: np.ndarray | None  # float64 (n_rows,); a row of weight 0 counts for nothing
    query_starts: np.ndarray | None  # int64 (n_queries + 1,)
    margins: np.ndarray  # float64 (n_outputs, n_rows)


class Reduce(Protocol):
    """Run a picklable function on every shard of one data set and combine the results, in no fixed order.

    Each call is one exchange with the workers. `combine` must be exactly associative and commutative.
    """

    def __call__(self, per_block: Callable[[Rows], Any], combine: Callable[[Any, Any], Any]) -> Any: ...
