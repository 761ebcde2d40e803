"""FastTree's ensemble compression: a lasso that reproduces the ensemble's own margins with fewer trees."""

from dataclasses import dataclass, replace

import numpy as np

from daskboost.boosting.booster import Booster
from daskboost.model.model import Model
from daskboost.model.multipliers import round_multipliers
from daskboost.model.tree import Round, Tree
from daskboost.randomness import COMPRESSION, stream, uniforms
from daskboost.shards.shard import Shard
from daskboost.shards.steps import ShardStep

_ROWS_PER_TREE = 100
_MOST_VALUES = 2**29  # 4 GiB of tree outputs. It is fixed, since a memory limit must not change the model.
_N_PENALTIES, _LEAST_PENALTIES = 100, 5
_GOOD_FIT, _LEAST_IMPROVEMENT = 0.999, 1e-5


@dataclass
class TreeOutputs(ShardStep):
    """What each of the first `n_rounds` adds for a sample of rows: (first row, (n_outputs, n_sampled, n_rounds))."""

    n_rounds: int
    key: int
    fraction: float

    def on_shard(self, shard: Shard, journal: list) -> list[tuple[int, np.ndarray]]:
        shard.catch_up(journal)
        is_sampled = uniforms(self.key, shard.first_row, shard.n_rows) < self.fraction
        rows = np.flatnonzero(is_sampled & (shard.weights > 0) if len(shard.weights) else is_sampled)
        margins = np.empty_like(shard.arrays["margins"])
        outputs = np.empty((len(margins), len(rows), self.n_rounds))
        for number, finished in enumerate(journal[1 : self.n_rounds + 1]):
            margins[:] = 0
            finished.routing.add_to(shard, number, finished.values, margins)
            outputs[:, :, number] = margins[:, rows]
        return [(shard.first_row, outputs)]

    def combine(self, a: list, b: list) -> list:
        return a + b


def compress(model: Model, booster: Booster) -> Model:
    """`model`, which `booster` made, with this fit's trees reweighted and the unused ones gone."""
    options, n_earlier = booster.options, booster.initial.n_rounds if booster.initial else 0
    earlier, own = model.rounds[:n_earlier], model.rounds[n_earlier:]
    n_sampled = min(_ROWS_PER_TREE * len(own), _MOST_VALUES // (len(own) * model.n_outputs))
    step = TreeOutputs(len(own), stream(options.seed, COMPRESSION, 0), n_sampled / booster.runner.datasets[0].n_rows)
    pieces = sorted(booster.runner.run(step), key=lambda piece: piece[0])
    multipliers = round_multipliers(model.rounds)[n_earlier:]

    factors, base_margin = np.empty((model.n_outputs, len(own))), model.base_margin.copy()
    for output in range(model.n_outputs):
        columns = np.concatenate([outputs[output] for _, outputs in pieces]) * multipliers
        # A negative weight would turn a monotone tree around.
        weights, intercept = lasso(columns, options.max_compressed_trees, bool(options.monotone_constraints))
        factors[output] = weights * multipliers
        base_margin[output] += intercept
    kept = [
        tuple(_scaled(tree, factor) for tree in finished.trees if (factor := factors[tree.output, number]))
        for number, finished in enumerate(own)
    ]
    rounds = earlier + [Round(trees) for trees in kept if trees]
    return Model(
        schema=model.schema,
        objective=model.objective,
        base_margin=model.base_margin,
        rounds=_with_intercepts(rounds, n_earlier, base_margin - model.base_margin),
        options=model.options,
        history=model.history,
    )


def _scaled(tree: Tree, factor: float, shift: float = 0.0) -> Tree:
    nodes = tree.nodes.copy()
    nodes["value"] = nodes["value"] * factor + shift
    return replace(tree, nodes=nodes)


def _with_intercepts(rounds: list[Round], first: int, intercepts: np.ndarray) -> list[Round]:
    """Add each output's intercept to its first tree. In the base margin, a user's `base_margin` would replace it."""
    owed = dict(enumerate(intercepts.tolist()))
    return rounds[:first] + [
        Round(tuple(_scaled(tree, 1.0, owed.pop(tree.output, 0.0)) for tree in finished.trees))
        for finished in rounds[first:]
    ]


def lasso(columns: np.ndarray, max_active: int | None, positive: bool) -> tuple[np.ndarray, float]:
    """Weights and an intercept with which few of the `columns` give nearly the sum of them all."""
    from sklearn.linear_model import lasso_path
    from threadpoolctl import threadpool_limits

    n_rows, n_columns = columns.shape
    varies = np.ptp(columns, axis=0) > 0 if n_rows else np.zeros(n_columns, bool)
    if not varies.any():
        return np.ones(n_columns), 0.0
    means = columns.mean(axis=0)
    centred = (columns - means)[:, varies]
    target = centred.sum(axis=1)
    with threadpool_limits(1):  # The order of a threaded sum depends on the machine.
        norms, target_norm = np.linalg.norm(centred, axis=0), np.linalg.norm(target)
        centred, target = centred / norms, target / target_norm
        smallest = 0.05 if n_rows < n_columns else 1e-4
        path = lasso_path(centred, target, eps=smallest, alphas=_N_PENALTIES, positive=positive, max_iter=10_000)[1].T
        fits = [1 - np.sum((target - centred @ solution) ** 2) for solution in path]
    chosen = path[0]
    for i, solution in enumerate(path):
        if max_active and np.count_nonzero(solution) > max_active:
            break
        chosen = solution
        if i + 1 >= _LEAST_PENALTIES and (fits[i] > _GOOD_FIT or fits[i] - fits[i - 1] < _LEAST_IMPROVEMENT * fits[i]):
            break
    weights = np.zeros(n_columns)
    weights[varies] = chosen * target_norm / norms
    return weights, float(np.sum(means * (1 - weights)))
