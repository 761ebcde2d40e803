"""Which worker should hold which shard. Nothing here talks to a cluster."""

import bisect
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from daskboost.shards.store import RowRange, voter_of

_TOLERANCE = 0.03  # The slowest worker sets the pace, so an excess of rows is an excess of time.
_LEAST_MOVE = 16


def tiling(part: RowRange, held: Sequence[RowRange], preferred: Collection[RowRange]) -> list[RowRange] | None:
    """Return shards from the sorted `held` that cover a part exactly once, or None if some of its rows are missing.

    Shards may overlap after a part that had been cut was loaded again.
    """
    first, last = (bisect.bisect_left(held, (part.data_set, row)) for row in (part.start, part.stop))
    # By last row: how many preferred rows the best cover up to there has, and its shards.
    best: dict[int, tuple[int, list[RowRange]]] = {part.start: (0, [])}
    for row_range in held[first:last]:
        if row_range.start in best:
            score, row_ranges = best[row_range.start]
            score += row_range.n_rows * (row_range in preferred)
            if row_range.stop not in best or score > best[row_range.stop][0]:
                best[row_range.stop] = score, [*row_ranges, row_range]
    return best[part.stop][1] if part.stop in best else None


def balance_rows(
    owners: Mapping[RowRange, str], threads: Mapping[str, float], cut: Callable[[RowRange, int], list[RowRange]]
) -> dict[RowRange, str]:
    """Return new owners that give each worker rows in proportion to its threads, moving few.

    `cut(row_range, row)` is called where no whole shard is small enough to move, and returns the pieces.
    """
    rows_per_thread = sum(row_range.n_rows for row_range in owners) / sum(threads.values())
    shares: dict[str, list[RowRange]] = {address: [] for address in threads}
    excess = {address: -rows_per_thread * n_threads for address, n_threads in threads.items()}
    for row_range, address in owners.items():
        shares[address].append(row_range)
        excess[address] += row_range.n_rows
    slack = max(_LEAST_MOVE, _TOLERANCE * rows_per_thread)
    givers = list(threads)
    while givers:
        giver, taker = max(givers, key=excess.__getitem__), min(excess, key=excess.__getitem__)
        amount = int(min(excess[giver], -excess[taker]))
        if amount < 1 or (excess[giver] <= slack and shares[taker]):
            break
        gap = excess[giver] - excess[taker]
        movable = [
            row_range for row_range in shares[giver] if row_range.n_rows <= amount + slack and row_range.n_rows < gap
        ]
        if not movable:
            whole = min(shares[giver], key=lambda row_range: row_range.n_rows)
            pieces = cut(whole, whole.stop - amount)
            shares[giver].remove(whole)
            shares[giver] += pieces
            movable = [row_range for row_range in pieces if row_range.n_rows < gap and row_range.start > whole.start]
        if not movable:
            givers.remove(giver)
            continue
        row_range = max(movable, key=lambda row_range: row_range.n_rows)
        shares[giver].remove(row_range)
        shares[taker].append(row_range)
        excess[giver] -= row_range.n_rows
        excess[taker] += row_range.n_rows
    return {row_range: address for address, row_ranges in shares.items() for row_range in row_ranges}


def balance_voters(
    owners: Mapping[RowRange, str], threads: Mapping[str, float], voter_edges: Sequence[int]
) -> dict[RowRange, str]:
    """Return new owners that keep each voter whole, where most of its rows are if that worker has room."""
    rows: Counter[tuple[int, str]] = Counter()
    for row_range, address in owners.items():
        rows[voter_of(row_range, voter_edges), address] += row_range.n_rows
    voters = sorted({voter for voter, _ in rows})
    held = Counter(address for _, address in rows)
    room = dict.fromkeys(threads, 0)
    for _ in voters:
        room[min(room, key=lambda address: ((room[address] + 1) / threads[address], -held[address]))] += 1
    homes: dict[int, str] = {}
    elsewhere = ((voter, address) for voter in voters for address in threads)
    for voter, address in [*(pair for pair, _ in rows.most_common()), *elsewhere]:
        if voter not in homes and room[address]:
            homes[voter] = address
            room[address] -= 1
    return {row_range: homes[voter_of(row_range, voter_edges)] for row_range in owners}
