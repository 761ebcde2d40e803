"""A metric of one output, taken over several."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from daskboost.losses.base import Metric, OnePassMetric, Reduce, Rows

Split = Callable[[Rows], list[Rows]]  # It gives the rows as each output sees them.


def over_outputs(metrics: Sequence[Any], split: Split) -> Metric:
    """Join one metric for each output. A mean is taken over all rows of all outputs, and any other is averaged."""
    kind = _Pooled if isinstance(metrics[0], OnePassMetric) else _Averaged
    return kind(metrics[0].name, metrics, split, higher_is_better=metrics[0].higher_is_better)


def reduce_part(reduce: Reduce, split: Split, output: int, per_block: Callable[[Rows], Any], combine: Any) -> Any:
    """Do as `reduce` does, on the rows as one output sees them."""
    return reduce(functools.partial(_on_part, split, output, per_block), combine)


def _on_part(split: Split, output: int, per_block: Callable[[Rows], Any], rows: Rows) -> Any:
    return per_block(split(rows)[output])


@dataclass
class _Pooled(OnePassMetric):
    metrics: Sequence[OnePassMetric]
    split: Split

    def per_block(self, rows: Rows) -> tuple[int, int]:
        totals = [metric.per_block(own) for metric, own in zip(self.metrics, self.split(rows), strict=True)]
        return sum(total for total, _ in totals), sum(weight for _, weight in totals)

    def finish(self, total: tuple[int, int]) -> float:
        return self.metrics[0].finish(total)


@dataclass
class _Averaged(Metric):
    """Outputs for which the metric is undefined, such as a label that no row has, are left out."""

    metrics: Sequence[Metric]
    split: Split

    def evaluate(self, reduce: Reduce) -> float:
        values = (m.evaluate(functools.partial(reduce_part, reduce, self.split, k)) for k, m in enumerate(self.metrics))
        defined = [value for value in values if not math.isnan(value)]
        return math.fsum(defined) / len(defined) if defined else math.nan
