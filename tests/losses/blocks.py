"""Rows in memory, divided as shards would divide them."""

import functools
import itertools
import pickle

import numpy as np

from daskboost.data.inputs.targets import Summary, Targets
from daskboost.losses.base import Rows
from daskboost.losses.catalog import make_objective
from daskboost.losses.metrics import make_metrics
from daskboost.options import Options


def divide(labels, margins=None, weights=None, starts=None, n_blocks=1):
    labels = np.asarray(labels, float)
    margins = np.zeros(len(labels)) if margins is None else margins
    margins = np.asarray(margins, float).reshape(len(labels), -1).T
    allowed = np.arange(len(labels) + 1) if starts is None else np.asarray(starts)
    inner = np.random.default_rng(n_blocks).choice(allowed, n_blocks - 1)
    return [
        Rows(
            int(a),
            labels[a:b].T.copy(),
            None if weights is None else np.array(weights[a:b], float),
            None if starts is None else allowed[(a <= allowed) & (allowed <= b)] - a,
            margins[:, a:b].copy(),
        )
        for a, b in itertools.pairwise(np.unique([0, *inner, len(labels)]))
    ]


def reducer(blocks, message_sizes=None):
    """Visits the blocks last to first, with everything pickled as it would be for a worker."""

    def reduce(per_block, combine):
        per_block, combine = pickle.loads(pickle.dumps((per_block, combine)))
        result = functools.reduce(combine, map(per_block, reversed(blocks)))
        if message_sizes is not None:
            message_sizes.append(len(pickle.dumps(result)))
        return result

    return reduce


def objective_for(labels, has_queries=True, **options):
    summary = Summary.of(Targets(np.asarray(labels, float).T, None, None), has_queries)
    return make_objective(Options.checked(options), summary)


def gradients_of(objective, blocks):
    """(gradients, hessians), each (n_rows,) or (n_rows, n_outputs)."""
    constant = objective.round_constant(reducer(blocks))
    outs = [np.full((objective.n_outputs, rows.n_rows, 2), np.nan, np.float32) for rows in blocks]
    for rows, out in zip(blocks, outs, strict=True):
        objective.gradients(rows, constant, out)
    pairs = np.concatenate(outs, axis=1).T
    return pairs[..., 0] if objective.n_outputs == 1 else pairs


def measure(metric, objective, blocks, message_sizes=None):
    return make_metrics(metric, objective)[0].evaluate(reducer(blocks, message_sizes))
