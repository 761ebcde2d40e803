"""One list of numbers per column, held in two arrays, so that a million columns cost no Python."""

import array
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np


def starts_of(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return where each run starts when runs of these lengths are laid end to end, and then where the last ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=starts[1:])
    return starts


class RaggedArrays(NamedTuple):
    """A `Ragged` as kernels take it. List j is ``values[starts[j] : starts[j + 1]]``."""

    starts: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Ragged:
    """A sequence of float64 arrays."""

    starts: np.ndarray  # int64 (n + 1,)
    values: np.ndarray  # float64 (starts[-1],)

    @classmethod
    def empty(cls, n: int) -> Self:
        return cls(np.zeros(n + 1, np.int64), np.empty(0))

    @classmethod
    def chain(cls, parts: Iterable[Self]) -> Self:
        """Return the lists of each part in turn. One buffer grows in place, so the parts need not all be held."""
        lengths, values = [], array.array("d")
        for part in parts:
            lengths.append(part.lengths)
            values.frombytes(part.values.view(np.uint8).data)
        return cls(starts_of(np.concatenate(lengths)), np.frombuffer(values))

    @classmethod
    def interleave(cls, parts: Sequence[Self]) -> Self:
        """Return the lists in which list j is list j of every part, one after another."""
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

    @property
    def arrays(self) -> RaggedArrays:
        return RaggedArrays(self.starts, self.values)

    def count_below(self, limits: np.ndarray) -> np.ndarray:
        """Count the values of each list j that are below ``limits[j]``, in sections that keep temporaries small."""
        edges = np.union1d(self.starts.searchsorted(np.arange(0, len(self.values), 2**17)), [0, len(self)])
        counts = np.empty(len(self), np.int64)
        for start, stop in itertools.pairwise(edges.tolist()):
            part = self.section(start, stop)
            below = starts_of(part.values < np.repeat(limits[start:stop], part.lengths))
            counts[start:stop] = np.diff(below[part.starts])
        return counts

    def section(self, start: int, stop: int) -> Self:
        """Return the lists from `start` to `stop`, as a view of the values."""
        starts = self.starts[start : stop + 1]
        return type(self)(starts - starts[0], self.values[starts[0] : starts[-1]])

    def replace(self, lists: dict[int, np.ndarray]) -> Self:
        """Return these lists with others in some places. They are copied only if one of those differs."""
        lists = {index: values for index, values in lists.items() if not np.array_equal(values, self[index])}
        if not lists:
            return self
        parts, done = [], 0
        for index in sorted(lists):
            parts += [self.section(done, index), type(self)(np.array([0, len(lists[index])]), lists[index])]
            done = index + 1
        return self.chain([*parts, self.section(done, len(self))])
