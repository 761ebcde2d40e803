"""A binary heap in two arrays. The greatest key comes first; among equal keys, the least item."""

import numpy as np

from daskboost.jit import helper


@helper
def _precedes(key: float, item: int, other_key: float, other_item: int) -> bool:
    return (key > other_key) | ((key == other_key) & (item < other_item))


@helper
def push(keys: np.ndarray, items: np.ndarray, size: int, key: float, item: int) -> int:
    """Returns the new size."""
    place = np.uint64(size)
    while place > 0:
        parent = (place - np.uint64(1)) >> np.uint64(1)
        if not _precedes(key, item, keys[parent], items[parent]):
            break
        keys[place], items[place] = keys[parent], items[parent]
        place = parent
    keys[place], items[place] = key, item
    return size + 1


@helper
def pop(keys: np.ndarray, items: np.ndarray, size: int) -> int:
    """Remove and return the first item. The size falls by one."""
    first, last = items[0], np.uint64(size - 1)
    key, item = keys[last], items[last]
    place, child = np.uint64(0), np.uint64(1)
    while child < last:
        sibling = min(child + np.uint64(1), last - np.uint64(1))
        child += np.uint64(_precedes(keys[sibling], items[sibling], keys[child], items[child]))
        if not _precedes(keys[child], items[child], key, item):
            break
        keys[place], items[place] = keys[child], items[child]
        place, child = child, np.uint64(2) * child + np.uint64(1)
    keys[place], items[place] = key, item
    return first
