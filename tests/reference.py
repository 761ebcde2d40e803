"""A small, slow tree learner in plain NumPy that shares no code with the package.

It tries every distinct value, so it matches the histogram method when no column has more values than bins.
"""

from dataclasses import dataclass

import numpy as np

# Learning options whose defaults may depend on the data, fixed at XGBoost's values.
PLAIN = {
    "defaults": "plain",
    "learning_rate": 0.3,
    "grow_policy": "depthwise",
    "max_depth": 6,
    "max_leaves": 0,
    "min_child_weight": 1.0,
    "min_child_samples": 1,
    "reg_lambda": 1.0,
}


@dataclass
class Learner:
    defaults: str = "plain"  # It knows no others.
    learning_rate: float = 0.3
    grow_policy: str = "depthwise"
    max_depth: int = 6
    max_leaves: int = 0
    min_child_weight: float = 1.0
    min_child_samples: int = 1
    reg_lambda: float = 1.0
    reg_alpha: float = 0.0
    max_delta_step: float = 0.0
    gamma: float = 0.0

    def value(self, g, h):
        value = -np.sign(g) * np.maximum(np.abs(g) - self.reg_alpha, 0) / (h + self.reg_lambda)
        return np.clip(value, -self.max_delta_step, self.max_delta_step) if self.max_delta_step else value

    def score(self, g, h):
        value = self.value(g, h)
        return -(2 * g * value + (h + self.reg_lambda) * value**2 + 2 * self.reg_alpha * np.abs(value))

    def best_split(self, X, g, h):
        """(gain, column, which rows go left), or None."""
        best = None
        for column, x in enumerate(X.T):
            lefts = x <= np.unique(x[~np.isnan(x)])[:, None]
            for left in [*lefts, *(lefts | np.isnan(x))]:
                if min(left.sum(), (~left).sum()) < max(self.min_child_samples, 1):
                    continue
                if min(h[left].sum(), h[~left].sum()) < self.min_child_weight:
                    continue
                sides = self.score(g[left].sum(), h[left].sum()) + self.score(g[~left].sum(), h[~left].sum())
                gain = sides - self.score(g.sum(), h.sum())
                if gain > 1e-9 and gain >= self.gamma and (best is None or gain > best[0]):
                    best = gain, column, left
        return best

    def tree(self, X, g, h):
        """What one tree adds to each row's margin. Leaves are split one at a time."""

        def leaf(rows, depth):
            is_open = not self.max_depth or depth < self.max_depth
            return rows, depth, self.best_split(X[rows], g[rows], h[rows]) if is_open else None

        leaves = [leaf(np.arange(len(X)), 0)]
        while len(leaves) != self.max_leaves and any(split for _, _, split in leaves):
            open_leaves = [i for i, (_, _, split) in enumerate(leaves) if split]
            by_gain = self.grow_policy == "lossguide"
            rows, depth, (_, _, left) = leaves.pop(max(open_leaves, key=lambda i: leaves[i][2][0] if by_gain else -i))
            leaves += [leaf(rows[left], depth + 1), leaf(rows[~left], depth + 1)]
        out = np.zeros(len(X))
        for rows, _, _ in leaves:
            out[rows] = self.learning_rate * self.value(g[rows].sum(), h[rows].sum())
        return out

    def margins(self, X, y, n_rounds, base=0.0, weights=1.0, logistic=False):
        margins = np.full(len(y), base, float)
        for _ in range(n_rounds):
            p = 1 / (1 + np.exp(-margins)) if logistic else margins
            margins += self.tree(X, weights * (p - y), weights * (p * (1 - p) if logistic else np.ones(len(y))))
        return margins


def coarse_table(seed, n_rows=400, n_columns=5, missing=0.15):
    """Features with few distinct values and some missing, and a noisy target with interactions."""
    rng = np.random.default_rng(seed)
    X = np.round(rng.normal(size=(n_rows, n_columns)) * 3)
    y = X[:, 0] * X[:, 1] / 6 + np.sin(X[:, 2]) + rng.normal(size=n_rows)
    X[:, 1:][rng.random((n_rows, n_columns - 1)) < missing] = np.nan
    return X, y
