"""What the boosting loop asks of a tree builder."""

import math
from statistics import NormalDist
from typing import NamedTuple, Protocol

import numpy as np

from daskboost.model.tree import Round, Tree
from daskboost.options import ResolvedOptions
from daskboost.shards.journal import RoundStart, Routing
from daskboost.shards.steps import GradientStats
from daskboost.splitting.gain import SplitParams

_ENTROPY_UNIT = 1e-6  # FastTree's.


class RoundTrees(NamedTuple):
    """One round's trees, one for each output, with Newton steps for values. A tree with no split is a single leaf."""

    nodes: np.ndarray  # NODE: every tree's nodes in turn
    trees: tuple[Tree, ...]  # views of `nodes`
    routing: Routing


class Builder(Protocol):
    def grow(self, start: RoundStart, stats: list[GradientStats]) -> RoundTrees:
        """Fit trees to the gradients that the shards have just taken. `stats` are those of the objective's parts."""

    def resume(self, finished: Round) -> Routing:
        """Take note of a round from a checkpoint, and say how rows follow its trees."""


def split_params_of(options: ResolvedOptions) -> SplitParams:
    return SplitParams(
        reg_lambda=float(options.reg_lambda),
        reg_alpha=float(options.reg_alpha),
        max_delta_step=float(options.max_delta_step or math.inf),
        min_child_weight=float(options.min_child_weight),
        min_child_samples=max(1, options.min_child_samples),
        gamma=float(options.gamma),
        first_order=options.gain == "first_order",
        is_plain=not (options.reg_alpha or options.monotone_constraints),
        entropy_bonus=_ENTROPY_UNIT * options.entropy_coefficient,
        confidence=NormalDist().inv_cdf((1 + options.gain_confidence_level) / 2) ** 2,
        temperature=float(options.softmax_temperature),
        split_shrinkage=float(options.split_shrinkage),
        max_thresholds=options.max_thresholds or 0,
    )


def split_params_of_round(params: SplitParams, stats: GradientStats) -> SplitParams:
    """The more of the labels the model explains, the likelier it is that a weak split is real.

    The noise that sampling adds is no reason to shrink a step: the next sample corrects it, while the rows' own stays.
    """
    if not (params.split_shrinkage or stats.moments.terms):
        return params
    shrinkage = params.split_shrinkage * math.sqrt(stats.unexplained) * stats.moments.own_share
    return params._replace(split_shrinkage=shrinkage, dispersion=stats.moments.dispersion)
