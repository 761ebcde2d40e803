"""Finding the shuffles and joins in a task graph, which decide the order of its rows."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

KEEP_TOGETHER = (
    "persist or write out the whole table first (`frame = frame.persist()`), and only then select X, y and the other "
    "arguments from it. Persisted one by one, each may get its own order of rows."
)

# The beginnings of Dask's names for their tasks. Its disk shuffle orders rows as its tasks happen to finish. The others
# repeat their order for the same partitions, but Dask chooses those anew for each selection of columns.
_RANDOM = "diskshuffle-"
_REPEATABLE = (
    *("shuffle-transfer-", "hash-join-transfer-"),  # peer to peer
    *("group-simpleshuffle-", "group-taskshuffle-", "group-stage-", "inter-broadcastjoin-"),
)


def find_shuffles(graph: Iterable[Any]) -> Counter[str]:
    """The name of each shuffle and join, with its number of tasks."""
    names = Counter(key[0] for key in graph if isinstance(key, tuple) and isinstance(key[0], str))
    return Counter({name: count for name, count in names.items() if name.startswith((_RANDOM, *_REPEATABLE))})


def check_shuffled_alike(shuffles: Mapping[str, Counter[str]]) -> None:
    """Refuse collections that each come from a shuffle of their own. An array has no index that would show it."""
    for first, second in itertools.combinations([name for name in shuffles if shuffles[name]], 2):
        if _order_of(shuffles[first]) != _order_of(shuffles[second]):
            raise ValueError(
                f"{first} and {second} come from separate runs of a shuffle or a join, so their rows may be in "
                f"different orders. Each array that is taken from a Dask DataFrame runs its own. To avoid it, "
                f"{KEEP_TOGETHER}"
            )


def _order_of(shuffles: Counter[str]) -> tuple[set[str], list[int]]:
    """What has to be equal for two graphs to give one order."""
    return {name for name in shuffles if name.startswith(_RANDOM)}, sorted(shuffles.values())
