"""The levels of categorical columns, identified by value."""

import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

Level = str | int | float
MAX_LEVELS = 65_534  # With "missing" and "unlisted", that fills a uint16.
UNSEEN = -1  # The position of a level that training did not see.


def level_of(value: Any) -> Level:
    """Return the one level for a value, whatever its type: 1, 1.0 and True are equal. Other objects become text."""
    if type(value) is str:
        return value
    if isinstance(value, numbers.Integral | np.bool_) and -(2**63) <= int(value) < 2**64:
        return int(value)
    if isinstance(value, numbers.Real):
        number = float(value)
        return int(number) if number.is_integer() and -(2**63) <= number < 2**64 else number
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def in_order(levels: Iterable[Level]) -> list[Level]:
    """Sort levels, numbers before strings."""
    listed: list[Any] = list(levels)
    return sorted(level for level in listed if type(level) is not str) + sorted(x for x in listed if type(x) is str)


def extend_levels(known: Sequence[Level], found: Iterable[Level], limit: int = MAX_LEVELS) -> tuple[Level, ...]:
    """Return the `known` levels in their places, followed by as many of the others as `limit` allows."""
    listed = set(known)
    new = [level for level in found if level not in listed]
    return (*known, *in_order(new[: max(limit - len(known), 0)]))


class Factorized(NamedTuple):
    """One categorical column of some rows."""

    codes: np.ndarray  # integers (n_rows,): positions in `levels`, or -1 for missing
    levels: list[Level]  # those that occur, in no particular order
    is_text: bool = False  # Dates and decimals have levels that are strings too.

    def translate(self, per_level: Iterable[Any], for_missing: Any, dtype: Any) -> np.ndarray:
        """Return each row's entry in a table that has one entry per level."""
        return np.array([*per_level, for_missing], dtype).take(self.codes)

    def tally(self, rows: np.ndarray | slice) -> dict[Level, int]:
        """Count each level that occurs in some of the rows."""
        counts = np.bincount(self.codes[rows] + 1, minlength=len(self.levels) + 1)[1:].tolist()
        return {level: count for level, count in zip(self.levels, counts, strict=True) if count}


class LevelCounts(NamedTuple):
    """A column's levels and their sampled counts. The size is bounded, however the rows are divided."""

    levels: set[Level] | None  # None once there are too many
    sampled: Counter[Level]  # counts in the sample of rows

    @classmethod
    def merge(cls, parts: Sequence[Self], limit: int) -> Self:
        levels: set[Level] | None = set()
        sampled: Counter[Level] = Counter()
        for counts in parts:
            sampled.update(counts.sampled)
            levels = None if levels is None or counts.levels is None else levels | counts.levels
        return cls(None if levels is None or len(levels) > limit else levels, sampled)

    def by_frequency(self) -> dict[Level, int]:
        """Return each level with its count in the sample, the most frequent first.

        If there were too many, only those that the sample holds twice are given, which an identifier is not.
        """
        levels = self.levels if self.levels is not None else [key for key, n in self.sampled.items() if n > 1]
        ordered = sorted(in_order(levels), key=self.sampled.__getitem__, reverse=True)
        return {level: self.sampled[level] for level in ordered}
