"""FastTree's ensemble compression: a lasso that reproduces the ensemble's own margins with fewer trees."""

import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskboost.boosting.booster import Booster
from daskboost.model.model import Model
from daskboost.model.tree import LEAF, NODE, Round, Tree, round_multipliers
from daskboost.runtime.randomness import COMPRESSION, stream, uniforms
from daskboost.shards.journal import Journal
from daskboost.shards.shard import Shard
from daskboost.shards.steps import ShardStep

_ROWS_PER_TREE = 100
_MOST_VALUES = 2**29  # 4 GiB of tree outputs. It is fixed, since a memory limit must not change the model.
_N_PENALTIES, _LEAST_PENALTIES = 100, 5
_GOOD_FIT, _LEAST_IMPROVEMENT = 0.999, 1e-5
# At scikit-learn's own tolerance a warm start often passes unchanged, which would look like a stalled fit.
_TOLERANCE = 1e-7


@dataclass
class TreeOutputs(ShardStep):
    """What each of the first `n_rounds` adds for a sample of rows: (first row, (n_outputs, n_sampled, n_rounds))."""

    n_rounds: int
    key: int
    fraction: float

    def on_shard(self, shard: Shard, journal: Journal) -> list[tuple[int, np.ndarray]]:
        shard.catch_up(journal)
        is_sampled = uniforms(self.key, shard.first_row, shard.n_rows) < self.fraction
        rows = np.flatnonzero(is_sampled & (shard.weights > 0) if len(shard.weights) else is_sampled)
        margins = np.empty_like(shard.arrays.margins)
        outputs = np.empty((len(margins), len(rows), self.n_rounds))
        for number, finished in enumerate(shard.finished_rounds[: self.n_rounds]):
            margins[:] = 0
            finished.routing.add_to(shard, number, finished.values, margins)
            outputs[:, :, number] = margins[:, rows]
        return [(shard.first_row, outputs)]

    def combine(self, a: list, b: list) -> list:
        return a + b


def compress(model: Model, booster: Booster) -> Model:
    """Return `model`, which `booster` made, with this fit's trees reweighted and the unused ones gone."""
    options, n_earlier = booster.options, booster.initial.n_rounds if booster.initial else 0
    earlier, own = model.rounds[:n_earlier], model.rounds[n_earlier:]
    n_sampled = min(_ROWS_PER_TREE * len(own), _MOST_VALUES // (len(own) * model.n_outputs))
    fraction = n_sampled / booster.context.training_set.summary.n_weighted_rows
    step = TreeOutputs(len(own), stream(options.seed, COMPRESSION, 0), fraction)
    pieces = sorted(booster.runner.run(step), key=lambda piece: piece[0])
    multipliers = round_multipliers(model.rounds)[n_earlier:]

    factors, intercepts = np.empty((model.n_outputs, len(own))), np.empty(model.n_outputs)
    for output in range(model.n_outputs):
        columns = np.concatenate([outputs[output] for _, outputs in pieces])
        columns *= multipliers
        # A negative weight would turn a monotone tree around.
        weights, intercepts[output] = lasso(columns, options.max_compressed_trees, bool(options.monotone_constraints))
        factors[output] = weights * multipliers
    kept = [
        tuple(_scaled(tree, factor) for tree in finished.trees if (factor := factors[tree.output, number]))
        for number, finished in enumerate(own)
    ]
    return Model(
        schema=model.schema,
        objective=model.objective,
        base_margin=model.base_margin,
        rounds=earlier + _with_intercepts(kept, intercepts),
        options=model.options,
        history=model.history,
    )


def _scaled(tree: Tree, factor: float, shift: float = 0.0) -> Tree:
    nodes = tree.nodes.copy()
    nodes["value"] = nodes["value"] * factor + shift
    return replace(tree, nodes=nodes)


def _with_intercepts(kept: list[tuple[Tree, ...]], intercepts: np.ndarray) -> list[Round]:
    """Add each output's intercept to its first tree. In the base margin, a user's `base_margin` would replace it."""
    owed = dict(enumerate(intercepts.tolist()))
    rounds = [tuple(_scaled(tree, 1.0, owed.pop(tree.output, 0.0)) for tree in trees) for trees in kept]
    rounds.append(tuple(_constant(value, output) for output, value in owed.items() if value))
    return [Round(trees) for trees in rounds if trees]


def _constant(value: float, output: int) -> Tree:
    leaf = np.zeros(1, NODE)
    leaf["feature"], leaf["left"], leaf["value"], leaf["cover"] = LEAF, LEAF, value, 1.0
    return Tree(leaf, np.empty(0, np.int32), output)


def lasso(columns: np.ndarray, max_active: int | None, positive: bool) -> tuple[np.ndarray, float]:
    """Weights and an intercept with which few of the `columns` give nearly the sum of them all. It overwrites them."""
    n_rows, n_columns = columns.shape
    if n_rows < 2:
        return np.ones(n_columns), 0.0
    means, is_constant = columns.mean(axis=0), np.ptp(columns, axis=0) == 0
    columns -= means
    columns[:, is_constant] = 0
    target, weights = columns.sum(axis=1), np.zeros(n_columns)
    if target.any():
        norms, target_norm = np.sqrt(np.einsum("ij,ij->j", columns, columns)), np.sqrt(np.sum(target**2))
        norms[norms == 0] = 1
        columns /= norms
        weights = _follow_path(columns, target / target_norm, max_active, positive) * target_norm / norms
    return weights, float(np.sum(means * (1 - weights)))


def _follow_path(columns: np.ndarray, target: np.ndarray, max_active: int | None, positive: bool) -> np.ndarray:
    """Lower the penalty until the fit is good, stalls, or would take too many trees. All have unit norm."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import lasso_path
    from threadpoolctl import threadpool_limits

    n_rows, n_columns = columns.shape
    solve = partial(lasso_path, columns, target, positive=positive, tol=_TOLERANCE, check_input=False)
    chosen, last_fit = np.zeros(n_columns), 0.0
    # The order of a threaded sum depends on the machine. Nearly equal trees converge slowly, but hardly move the fit.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        gram, products = columns.T @ columns, target @ columns
        penalties = np.abs(products).max() * np.geomspace(1, 0.05 if n_rows < n_columns else 1e-4, _N_PENALTIES)
        for count, penalty in enumerate(penalties[1:, None] / n_rows, 2):  # The first penalty leaves no tree.
            solution = solve(alphas=penalty, precompute=gram, Xy=products, coef_init=chosen.copy())[1][:, 0]
            solution[np.abs(solution) < _TOLERANCE] = 0  # What rounding leaves of a tree that repeats another.
            if max_active and np.count_nonzero(solution) > max_active:
                break
            chosen, fit = solution, solution @ (2 * products - gram @ solution)
            if count >= _LEAST_PENALTIES and (fit > _GOOD_FIT or fit - last_fit < _LEAST_IMPROVEMENT * fit):
                break
            last_fit = fit
    return chosen
