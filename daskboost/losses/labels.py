"""Which labels a loss can take."""

import math
from typing import NamedTuple

import numpy as np


class Labels(NamedTuple):
    text: str
    low: float = -math.inf
    high: float = math.inf
    integers: bool = False

    def covers(self, other: "Labels") -> bool:
        return self.low <= other.low and other.high <= self.high and (other.integers or not self.integers)

    def check(self, low: float, high: float, integers: bool, argument: str, user: str) -> None:
        """Refuse labels that run from `low` to `high` unless they are covered."""
        if not self.covers(Labels("", low, high, integers)):
            fractions = ", not all of them integers" if self.integers and not integers else ""
            raise ValueError(
                f"{user} needs labels that are {self.text}, "
                f"but {argument} has labels from {low:.10g} to {high:.10g}{fractions}."
            )

    def check_values(self, labels: np.ndarray, argument: str, user: str) -> None:
        integers = self.integers and bool((labels == np.floor(labels)).all())
        self.check(labels.min(), labels.max(), integers, argument, user)


ANY_LABELS = Labels("numbers")
PROBABILITIES = Labels("in [0, 1]", 0, 1)
NON_NEGATIVE_LABELS = Labels("at least 0", 0)
POSITIVE_LABELS = Labels("above 0", math.ulp(0))


def indices(count: int, limited_by: str) -> Labels:
    return Labels(f"integers from 0 to {count - 1} (see {limited_by})", 0, count - 1, integers=True)
