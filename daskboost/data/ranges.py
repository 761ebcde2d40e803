"""Dividing rows into consecutive ranges. A division is given by its edges, from 0 to the number of rows."""

import math

import numpy as np

_SLOT_TOLERANCE = 0.05  # A chunk is split only if a slot's share would otherwise be off by more than this.


def even_edges(n_rows: int, n_ranges: int) -> np.ndarray:
    n_ranges = max(min(n_ranges, n_rows), 1)
    return np.arange(n_ranges + 1) * n_rows // n_ranges


def nearest(edges: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Return the nearest allowed edge to each of `edges`."""
    above = allowed.searchsorted(edges).clip(1, len(allowed) - 1)
    return np.where(edges - allowed[above - 1] <= allowed[above] - edges, allowed[above - 1], allowed[above])


def snap(edges: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    """Move each edge to the nearest allowed one, and drop empty ranges. If `allowed` is None, all edges are."""
    return edges if allowed is None else np.unique(nearest(edges, allowed))


def block_edges(n_rows: int, max_rows: int, query_starts: np.ndarray | None) -> list[int]:
    """Divide the rows into few and even ranges of whole queries. Only a single query may exceed `max_rows`."""
    if query_starts is None:
        return even_edges(n_rows, math.ceil(n_rows / max_rows)).tolist()
    edges = [0]
    while (left := n_rows - edges[-1]) > 0:
        even = edges[-1] + math.ceil(left / math.ceil(left / max_rows))
        end = query_starts.searchsorted(even)
        if query_starts[end] - edges[-1] > max_rows and query_starts[end - 1] > edges[-1]:
            end -= 1
        edges.append(int(query_starts[end]))
    return edges


def part_edges(
    n_rows: int, n_slots: int, max_rows: int, chunk_edges: np.ndarray | None, allowed: np.ndarray | None
) -> np.ndarray:
    """Divide the rows into a multiple of `n_slots` even ranges, of about `max_rows` at most.

    Chunks, which cost the same to read in part as in whole, are joined but split only to give every slot its share.
    """
    edges = even_edges(n_rows, math.ceil(n_rows / max_rows / n_slots) * n_slots)
    if chunk_edges is not None:
        edges, shares = snap(edges, chunk_edges), even_edges(n_rows, n_slots)
        edges = np.union1d(edges, shares[abs(nearest(shares, edges) - shares) > _SLOT_TOLERANCE * n_rows / n_slots])
    return snap(edges, allowed)
