"""Which worker should hold which shard. Nothing here talks to a cluster."""

import bisect
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from daskboost.shards.site import Span, voter_of

_TOLERANCE = 0.03  # The slowest worker sets the pace, so an excess of rows is an excess of time.
_LEAST_MOVE = 16


def tiling(part: Span, held: Sequence[Span], preferred: Collection[Span]) -> list[Span] | None:
    """Shards from the sorted list `held` that cover a part exactly once, or None if some of its rows are missing.

    Shards may overlap after a part that had been cut was loaded again.
    """
    first, last = (bisect.bisect_left(held, (part.data_set, row)) for row in (part.start, part.stop))
    best: dict[int, tuple[int, list[Span]]] = {part.start: (0, [])}  # By last row: the preferred rows, and the shards.
    for span in held[first:last]:
        if span.start in best:
            score, spans = best[span.start]
            score += span.n_rows * (span in preferred)
            if span.stop not in best or score > best[span.stop][0]:
                best[span.stop] = score, [*spans, span]
    return best[part.stop][1] if part.stop in best else None


def balance_rows(
    owners: Mapping[Span, str], threads: Mapping[str, int], cut: Callable[[Span, int], list[Span]]
) -> dict[Span, str]:
    """New owners that give each worker rows in proportion to its threads, moving few.

    `cut(span, row)` is called where no whole shard is small enough to move, and returns the pieces.
    """
    rows_per_thread = sum(span.n_rows for span in owners) / sum(threads.values())
    shares: dict[str, list[Span]] = {address: [] for address in threads}
    excess = {address: -rows_per_thread * n_threads for address, n_threads in threads.items()}
    for span, address in owners.items():
        shares[address].append(span)
        excess[address] += span.n_rows
    slack = max(_LEAST_MOVE, _TOLERANCE * rows_per_thread)
    givers = list(threads)
    while givers:
        giver, taker = max(givers, key=excess.__getitem__), min(excess, key=excess.__getitem__)
        amount = int(min(excess[giver], -excess[taker]))
        if amount < 1 or (excess[giver] <= slack and shares[taker]):
            break
        gap = excess[giver] - excess[taker]
        movable = [span for span in shares[giver] if span.n_rows <= amount + slack and span.n_rows < gap]
        if not movable:
            whole = min(shares[giver], key=lambda span: span.n_rows)
            pieces = cut(whole, whole.stop - amount)
            shares[giver].remove(whole)
            shares[giver] += pieces
            movable = [span for span in pieces if span.n_rows < gap and span.start > whole.start]
        if not movable:
            givers.remove(giver)
            continue
        span = max(movable, key=lambda span: span.n_rows)
        shares[giver].remove(span)
        shares[taker].append(span)
        excess[giver] -= span.n_rows
        excess[taker] += span.n_rows
    return {span: address for address, spans in shares.items() for span in spans}


def balance_voters(
    owners: Mapping[Span, str], threads: Mapping[str, int], voter_edges: Sequence[int]
) -> dict[Span, str]:
    """New owners that keep each voter whole, where most of its rows are if that worker has room."""
    rows: Counter[tuple[int, str]] = Counter()
    for span, address in owners.items():
        rows[voter_of(span, voter_edges), address] += span.n_rows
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
    return {span: homes[voter_of(span, voter_edges)] for span in owners}
