"""One list of numbers per column, held in two arrays, so that a million columns cost no Python."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np


def starts_of(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    """Where each of some runs laid end to end starts, and then where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=starts[1:])
    return starts


@dataclass(frozen=True, eq=False)
class Ragged:
    """A sequence of float64 arrays."""

    starts: np.ndarray  # int64 (n + 1,)
    values: np.ndarray  # float64 (starts[-1],)

    @classmethod
    def empty(cls, n: int) -> Self:
        return cls(np.zeros(n + 1, np.int64), np.empty(0))

    @classmethod
    def chain(cls, parts: Sequence[Self]) -> Self:
        """The lists of each part in turn."""
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(starts_of(lengths), np.concatenate([part.values for part in parts]))

    @classmethod
    def interleave(cls, parts: Sequence[Self]) -> Self:
        """List j is list j of every part, one after another."""
        starts = np.sum([part.starts for part in parts], axis=0)
        values, filled = np.empty(starts[-1]), starts[:-1].copy()
        for part in parts:
            values[np.arange(len(part.values)) + np.repeat(filled - part.starts[:-1], part.lengths)] = part.values
            filled += part.lengths
        return cls(starts, values)

    @property
    def lengths(self) -> np.ndarray:
        return self.starts[1:] - self.starts[:-1]

    def __sizeof__(self) -> int:
        return self.starts.nbytes + self.values.nbytes  # Dask's workers account for memory by this.

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.values[self.starts[index] : self.starts[index + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def section(self, start: int, stop: int) -> Self:
        starts = self.starts[start : stop + 1]
        return type(self)(starts - starts[0], self.values[starts[0] : starts[-1]])

    def replace(self, lists: dict[int, np.ndarray]) -> Self:
        """A copy with other lists in some places."""
        if not lists:
            return self
        parts, done = [], 0
        for index in sorted(lists):
            parts += [self.section(done, index), type(self)(np.array([0, len(lists[index])]), lists[index])]
            done = index + 1
        return self.chain([*parts, self.section(done, len(self))])
