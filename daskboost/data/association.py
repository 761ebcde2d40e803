"""Whether labels depend on features, which tells rows that belong together from rows that were paired by accident."""

import numpy as np
import pandas as pd

_MOST_ROWS, _MOST_COLUMNS, _N_GROUPS = 20_000, 200, 6

# In standard deviations, of the column that scores highest. Among 200 independent ones that is about 3.
_INDEPENDENT, _DEPENDENT = 5.0, 6.0


def fits_only_by_position(X: pd.DataFrame, y: pd.Series) -> bool:
    """Whether `y` clearly depends on `X` as the rows stand, and not when they are matched by their unique indexes."""
    rng = np.random.default_rng(0)
    limits = zip(X.shape, (_MOST_ROWS, _MOST_COLUMNS), strict=True)
    rows, columns = (rng.choice(n, min(n, most), replace=False) for n, most in limits)
    features = [_groups(X.iloc[rows, j]) for j in columns]
    by_position, by_index = (
        max((_dependence(feature, labels) for feature in features), default=0.0)
        for labels in (_groups(y.iloc[rows]), _groups(y.loc[X.index[rows]]))
    )
    return by_position > _DEPENDENT and by_index < _INDEPENDENT


def _groups(column: pd.Series) -> np.ndarray:
    """Each row's group: a range of values if they are ordered, and otherwise some of the levels."""
    is_ordered = column.dtype.kind in "biufMm"
    codes, levels = pd.factorize(column if is_ordered else column.astype(str), sort=is_ordered, use_na_sentinel=False)
    if not is_ordered or len(levels) <= _N_GROUPS:
        return codes % _N_GROUPS
    counts = np.bincount(codes)
    return ((counts.cumsum() - counts) * _N_GROUPS // len(codes)).take(codes)


def _dependence(first: np.ndarray, second: np.ndarray) -> float:
    """The G-test of independence between two groupings, in standard deviations by Fisher's approximation."""
    counts = np.bincount(first * _N_GROUPS + second, minlength=_N_GROUPS**2).reshape(_N_GROUPS, _N_GROUPS)
    across, down = counts.sum(axis=1), counts.sum(axis=0)
    expected, is_filled = np.outer(across, down) / len(first), counts > 0
    statistic = 2 * float(counts[is_filled] @ np.log(counts[is_filled] / expected[is_filled]))
    freedom = int((np.count_nonzero(across) - 1) * (np.count_nonzero(down) - 1))
    return float(np.sqrt(2 * max(statistic, 0.0)) - np.sqrt(max(2 * freedom - 1, 0)))
