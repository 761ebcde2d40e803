"""Where a cut lies between two neighbouring values, and between which values a column is cut."""

import numpy as np

from daskboost.jit import helper, kernel

_LARGEST = float(np.finfo(np.float64).max)
_LARGEST_32 = float(np.finfo(np.float32).max)
_INFINITY_32 = 2.0**128  # Where float32's infinity would be, as far as rounding is concerned.


@helper
def _clip(value: float, bound: float) -> float:
    return -bound if value < -bound else bound if value > bound else value


@helper
def cut_between(low: float, high: float) -> float:
    """A finite cut near the midpoint, with ``low <= cut < high``.

    If float32 tells the two apart, the cut is the largest float64 that rounds to some float32. The rule
    ``x <= cut`` is then the same as XGBoost's ``float32(x) < threshold``, for every x.
    """
    low_32, high_32 = np.float32(low), np.float32(high)
    if low_32 == high_32:
        middle = _clip(low, _LARGEST) / 2 + _clip(high, _LARGEST) / 2
        return middle if low <= middle < high else _clip(low, _LARGEST)
    above = np.float32(_clip(low, _LARGEST_32) / 2 + _clip(high, _LARGEST_32) / 2)
    return cut_below(high_32 if above <= low_32 else above)


@helper
def cut_below(limit: np.float32) -> float:
    """The cut such that ``x <= cut`` just when ``float32(x) < limit``."""
    previous = np.nextafter(limit, np.float32(-np.inf))
    tie = (_clip(np.float64(previous), _INFINITY_32) + _clip(np.float64(limit), _INFINITY_32)) / 2
    return tie if np.float32(tie) < limit else np.nextafter(tie, -np.inf)


@kernel
def choose_cuts(
    sample: np.ndarray,
    sample_starts: np.ndarray,
    n_zeros: np.ndarray,
    extra: np.ndarray,
    extra_starts: np.ndarray,
    n_bins: int,
    values: np.ndarray,
    counts: np.ndarray,
    cuts: np.ndarray,
    cut_starts: np.ndarray,
) -> None:
    """Write each column's cuts to `cuts`, and their bounds to `cut_starts`.

    A column's sample is sorted, NaN last, and stands with `n_zeros` further zeros. Its `extra` values are sorted too;
    they occur in the data, and get the bins that the sample leaves over. `values` and `counts` are scratch space.
    """
    for column in range(len(n_zeros)):
        n = _count_runs(sample[sample_starts[column] : sample_starts[column + 1]], values, counts)
        if n_zeros[column]:
            n = _insert(0.0, n_zeros[column], values, counts, n)
        if n <= n_bins:
            n = _unite(extra[extra_starts[column] : extra_starts[column + 1]], values, counts, n)
        cut_starts[column + 1] = cut_starts[column] + _divide(values, counts, n, n_bins, cuts[cut_starts[column] :])


@helper
def _count_runs(ordered: np.ndarray, values: np.ndarray, counts: np.ndarray) -> int:
    n, run, previous = 0, 0, np.nan
    for i in range(len(ordered)):
        value = _clip(ordered[i], _LARGEST)
        if value != value:
            break
        is_new = int(value != previous)
        n += is_new
        run = run * (1 - is_new) + 1
        values[np.uint64(n - 1)], counts[np.uint64(n - 1)], previous = value, run, value
    return n


@helper
def _insert(value: float, count: int, values: np.ndarray, counts: np.ndarray, n: int) -> int:
    place = 0
    while place < n and values[place] < value:
        place += 1
    if place < n and values[place] == value:
        counts[place] += count
        return n
    for i in range(n, place, -1):
        values[i], counts[i] = values[i - 1], counts[i - 1]
    values[place], counts[place] = value, count
    return n + 1


@helper
def _unite(extra: np.ndarray, values: np.ndarray, counts: np.ndarray, n: int) -> int:
    """Add the extra values that are not there yet, once each."""
    shift = len(extra)
    for i in range(n - 1, -1, -1):
        values[i + shift], counts[i + shift] = values[i], counts[i]
    old, new, united = shift, 0, 0
    while old < n + shift or new < shift:
        if new == shift or (old < n + shift and values[old] <= _clip(extra[new], _LARGEST)):
            value, count = values[old], counts[old]
            old += 1
        else:
            value, count = _clip(extra[new], _LARGEST), 1
            new += 1
        if united == 0 or values[united - 1] != value:
            values[united], counts[united] = value, count
            united += 1
    return united


@helper
def _heavy_values(counts: np.ndarray, n: int, n_bins: int) -> tuple[float, int, int]:
    """The count from which a value gets a bin of its own; the rows that leaves; and the cuts that it takes.

    A value is heavy if it has at least the share that a bin of the other values would have.
    """
    total, most = 0, 0
    for i in range(n):
        total += counts[i]
        most = counts[i] if counts[i] > most else most
    bar, light, n_forced, may_fall = total / n_bins, total, 0, True
    while most >= bar:
        light, n_heavy, n_forced = 0, 0, 0
        for i in range(n):
            n_heavy += counts[i] >= bar
            light += 0 if counts[i] >= bar else counts[i]
            n_forced += i > 0 and (counts[i] >= bar or counts[i - 1] >= bar)
        if n_forced >= n_bins:  # Light values between the heavy ones need bins too.
            bar, light, n_forced, may_fall = 1.1 * bar, total, 0, False
        elif may_fall and light / (n_bins - n_heavy) < 0.99 * bar:
            bar = light / (n_bins - n_heavy)
        else:
            break
    return bar, light, n_forced


@helper
def _divide(values: np.ndarray, counts: np.ndarray, n: int, n_bins: int, cuts: np.ndarray) -> int:
    """Cut around each heavy value, and share the other cuts evenly among the rest. Returns the number of cuts."""
    bar, light, n_forced = 0.0, 0, 0
    if n > n_bins:
        bar, light, n_forced = _heavy_values(counts, n, n_bins)
    n_cuts, n_free, n_optional, filled = 0, n_bins - 1 - n_forced, n - 1 - n_forced, 0
    share = light / (n_free + 1)
    for i in range(n - 1):
        count, following = counts[i], counts[np.uint64(i + 1)]
        filled += count if count < bar else 0
        if count < bar and following < bar:
            n_optional -= 1
            if n_free == 0 or (filled + following / 2 <= share and n_optional >= n_free):
                continue
            n_free -= 1
        cuts[n_cuts] = cut_between(values[i], values[i + 1])
        n_cuts += 1
        light -= filled
        filled, share = 0, light / (n_free + 1)
    return n_cuts


@kernel
def sort_short_lists(values: np.ndarray, starts: np.ndarray, longest: int) -> None:
    """Sort, NaN last, each list of at most `longest` values."""
    for column in range(len(starts) - 1):
        first, stop = starts[column], starts[column + 1]
        if stop - first <= longest:
            for i in range(first + 1, stop):
                value, place = values[i], i
                while place > first and value == value and not values[place - 1] <= value:
                    values[place] = values[place - 1]
                    place -= 1
                values[place] = value
