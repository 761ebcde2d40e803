"""Training and held-out data, synthetic and real, and the loss on the held-out part."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.special import expit
from sklearn import metrics
from sklearn.datasets import load_svmlight_files

REAL_DATA = Path(__file__).parents[2] / "shared" / "data"
BINARY, MULTICLASS, RANKING = "binary:logistic", "multi:softprob", "rank:ndcg"
_QUERY_ROWS = 100


class Source(NamedTuple):
    """What the command line says about the data."""

    seed: int = 0
    scale: float = 1.0
    folder: Path = REAL_DATA

    def rows(self, count):
        return max(int(count * self.scale), min(count, 1000))


@dataclass(frozen=True)
class Problem:
    objective: str
    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray
    weights: np.ndarray | None = None
    qid: np.ndarray | None = None

    @property
    def n_classes(self):
        return int(self.y.max()) + 1

    def head(self, n_rows):
        """A small problem of the same kind, for warming up."""
        parts = {name: value for name, value in vars(self).items() if hasattr(value, "shape")}
        return replace(self, **{name: value[:n_rows] for name, value in parts.items()})

    def loss(self, predictions):
        """The objective's own loss, or minus NDCG@10."""
        predictions = np.asarray(predictions, np.float64)
        if self.objective == RANKING:
            gains = 2.0 ** self.y_test.reshape(-1, _QUERY_ROWS) - 1
            return -metrics.ndcg_score(gains, predictions.reshape(gains.shape), k=10)
        if self.objective == BINARY:
            return metrics.log_loss(self.y_test, predictions)
        if self.objective == MULTICLASS:
            shares = predictions / predictions.sum(axis=1, keepdims=True)
            return metrics.log_loss(self.y_test, shares, labels=range(self.n_classes))
        if self.objective == "reg:squarederror":
            return metrics.root_mean_squared_error(self.y_test, predictions)
        power = {"count:poisson": 1, "reg:tweedie": 1.5}[self.objective]
        return metrics.mean_tweedie_deviance(self.y_test, predictions, power=power)


# Each takes normal draws to one kind of column: symmetric, skewed, bounded, a count, a flag, mostly zero, rounded.
_COLUMN_KINDS = [
    lambda z: z,
    np.exp,
    np.tanh,
    lambda z: np.floor(np.exp(0.6 * z + 1)),
    lambda z: z > 0.8,
    lambda z: np.maximum(z, 0) ** 2,
    lambda z: np.round(z, 2),
]


def synthetic_table(n_rows, n_columns, seed):
    """Correlated float32 columns of mixed kinds, and a signal of unit scale with curves, steps and interactions."""
    rng = np.random.default_rng(seed)
    n_terms = min(2 * n_columns, 120)
    firsts, seconds = rng.integers(n_columns, size=(2, n_terms))
    sizes = rng.choice([-1, 1], n_terms) / np.arange(2, n_terms + 2) ** 0.6
    sizes = (sizes / np.linalg.norm(sizes)).tolist()
    shapes = [lambda a, b: a, lambda a, b: a * b, lambda a, b: np.sin(2 * a), lambda a, b: (a > 0.5) * (b + 2)]
    X, signal = np.empty((n_rows, n_columns), np.float32), np.zeros(n_rows, np.float32)
    block_rows = max(500_000 // n_columns, 1000)

    def fill(start):
        rows = slice(start, start + block_rows)
        z = np.random.default_rng([seed, 1, start]).standard_normal((n_columns, len(X[rows])), np.float32)
        z[1:] = 0.9 * z[1:] + 0.44 * z[:-1]
        for term, size in enumerate(sizes):
            signal[rows] += size * shapes[term % len(shapes)](z[firsts[term]], z[seconds[term]])
        for position, kind in enumerate(_COLUMN_KINDS):
            z[position :: len(_COLUMN_KINDS)] = kind(z[position :: len(_COLUMN_KINDS)])
        X[rows] = z.T

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(0, n_rows, block_rows)))
    return X, (signal - signal.mean()) / signal.std()


def _split(objective, X, y, n_rows):
    return Problem(objective, X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:])


def _coin_flips(signal, rng):
    return (rng.random(len(signal)) < expit(2 * signal - 0.5)).astype(np.float32)


@functools.lru_cache(maxsize=1)  # Workloads that share a table run one after another.
def dense(source, n_rows, n_columns, objective=BINARY):
    n_rows, n_test = source.rows(n_rows), source.rows(100_000 if n_columns <= 200 else 20_000)
    if objective == RANKING:
        n_rows, n_test = n_rows - n_rows % _QUERY_ROWS, n_test - n_test % _QUERY_ROWS
    X, signal = synthetic_table(n_rows + n_test, n_columns, source.seed)
    rng = np.random.default_rng([source.seed, 2])
    if objective == BINARY:
        return _split(objective, X, _coin_flips(signal, rng), n_rows)
    noisy = (signal + rng.normal(0, 0.7, len(signal))).astype(np.float32)
    if objective != RANKING:
        return _split(objective, X, noisy, n_rows)
    grades = np.digitize(noisy, np.quantile(noisy, [0.52, 0.84, 0.97, 0.99])).astype(np.float32)
    return replace(_split(objective, X, grades, n_rows), qid=np.arange(n_rows) // _QUERY_ROWS)


def untuned(source, n_rows, n_columns, kind, n_classes=2, n_test=50_000):
    """Kinds of table that played no part in tuning, with columns all alike and labels from a random network."""
    rng, n_rows = np.random.default_rng([source.seed, 4]), source.rows(n_rows)
    z = rng.standard_normal((n_rows + source.rows(n_test), n_columns), np.float32)
    layer = rng.normal(size=(n_columns, 12)) / (1 + np.arange(n_columns)[:, None] / 4)
    scores = np.tanh(z @ (layer / np.linalg.norm(layer, axis=0))) @ rng.normal(size=(12, n_classes))
    y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1).astype(np.float32)
    X = {
        "normal": lambda: z,
        "holes": lambda: np.where(rng.random(z.shape) < 0.3, np.nan, z.astype(np.float64) ** 3),
        "flags": lambda: (z > rng.uniform(0, 2, n_columns)).astype(np.float32),
        "ratings": lambda: np.rint(1.5 * z).clip(-3, 3),
    }[kind]()
    return _split(BINARY if n_classes == 2 else MULTICLASS, X, y, n_rows)


def weighted(source, n_rows, n_columns):
    problem = dense(source, n_rows, n_columns)
    weights = np.random.default_rng([source.seed, 3]).lognormal(-0.25, 0.7, len(problem.y))
    return replace(problem, weights=weights.astype(np.float32))


def sparse(source, n_rows, n_columns, draws_per_row):
    """Like words in documents: a few columns are common and most are rare."""
    rng = np.random.default_rng(source.seed)
    n_rows = source.rows(n_rows)
    total = n_rows + source.rows(50_000)
    rows = np.repeat(np.arange(total, dtype=np.int32), draws_per_row)
    columns = (n_columns * rng.random(len(rows)) ** 3).astype(np.int32)
    X = scipy.sparse.csr_matrix(
        (rng.lognormal(0, 0.5, len(rows)).astype(np.float32), (rows, columns)), (total, n_columns)
    )
    first, second = (X @ (rng.normal(size=(n_columns, 2)) / (1 + np.arange(n_columns)[:, None] / 50))).T
    first, second = ((part - part.mean()) / part.std() for part in (first, second))
    return _split(BINARY, X, _coin_flips(first + 0.5 * first * second, rng), n_rows)


def one_hot(source, n_rows, n_variables, n_levels):
    """What scikit-learn's OneHotEncoder makes of categories with uneven frequencies."""
    rng, n_rows = np.random.default_rng(source.seed), source.rows(n_rows)
    total = n_rows + source.rows(50_000)
    levels = (n_levels * rng.random((total, n_variables)) ** 2).astype(np.int32)
    columns = (levels + n_levels * np.arange(n_variables, dtype=np.int32)).ravel()
    X = scipy.sparse.csr_matrix((np.ones(len(columns), np.float32), columns, np.arange(total + 1) * n_variables))
    return _split(BINARY, X, _coin_flips(X @ rng.normal(size=X.shape[1]) / np.sqrt(n_variables), rng), n_rows)


def agaricus(source):
    """XGBoost's own small example, with its split. Raises FileNotFoundError if it is absent."""
    X, y, X_test, y_test = load_svmlight_files(
        [source.folder / f"agaricus.{part}.libsvm.gz" for part in ("train", "test")]
    )
    for matrix in (X, X_test):  # CatBoost refuses wider indices.
        matrix.indices, matrix.indptr = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return Problem(BINARY, X, y, X_test, y_test)


def real(source, name, objective):
    """A shuffled 80/20 split of a Parquet file whose label is "target". Raises FileNotFoundError if it is absent."""
    frame = pd.read_parquet(source.folder / f"{name}.parquet")
    frame = frame.sample(source.rows(len(frame)), random_state=source.seed, ignore_index=True)
    return _split(objective, frame.drop(columns="target"), frame["target"].to_numpy(), len(frame) * 4 // 5)
