"""Two kinds of heap: a binary one in two arrays, and a linked one, of which many can share an array.

In both the greatest key comes first, and among equal keys the least item.
"""

import numpy as np

from daskboost.runtime.jit import helper

LINK = np.dtype([("key", np.float64), ("item", np.int64), ("left", np.int64), ("right", np.int64)])  # -1 is no child.


@helper
def _precedes(key: float, item: int, other_key: float, other_item: int) -> bool:
    return (key > other_key) | ((key == other_key) & (item < other_item))


@helper
def push(keys: np.ndarray, items: np.ndarray, size: int, key: float, item: int) -> int:
    """Add an item to a binary heap, and return the new size."""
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
    """Remove and return the first item of a binary heap. The size falls by one."""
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


@helper
def merge(links: np.ndarray, a: int, b: int) -> int:
    """Merge two linked heaps, given by their tops or -1, and return the new top. They are skew heaps."""
    top, tail = max(a, b), -1
    while a >= 0 and b >= 0:
        if _precedes(links[b].key, links[b].item, links[a].key, links[a].item):
            a, b = b, a
        if tail < 0:
            top = a
        else:
            links[tail].left = a
        tail, a = a, links[a].right
        links[tail].right = links[tail].left
    if tail >= 0:
        links[tail].left = max(a, b)
    return top
