"""The driver's half of sampling rows: when a sample is drawn, and each row's chance in a gradient-based draw.

A draw needs some totals of all rows. The last sample estimates them, so that the rows themselves are read only once.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from daskboost.losses.objectives import Objective
from daskboost.losses.ranking import Pairwise
from daskboost.losses.sums import ONE, add_totals, exact_sum, ratio
from daskboost.options import Options, ResolvedOptions
from daskboost.runners.base import Runner
from daskboost.shards.journal import Journal, RoundStart
from daskboost.shards.rarity import count_bins, rare_bins, watched_columns
from daskboost.shards.sampling import (
    LEAST_CHANCE,
    LEAST_SCORE_EXPONENT,
    N_SCORE_BUCKETS,
    SCORE_BITS,
    count_scores,
    inverse_chances,
    scores_of,
)
from daskboost.shards.shard import Shard
from daskboost.shards.steps import RoundStep, ShardStep

_HESSIAN_SHARE = 0.5  # What an average hessian adds to a row's chance, beside an average gradient.
# A uniform sample for one round is copied only if it is this small, and of this many rows. Else it is marked in place.
_MOST_COPIED_SHARE, _LEAST_COPIED_FROM = 0.3, 200_000


def can_learn_alone(options: Options, objective: Objective) -> bool:
    """Return whether a sample can take a round without the other rows."""
    keeps_state = options.searches_line or options.dropout_rate or options.random_start or options.num_parallel_tree > 1
    return not (keeps_state or isinstance(objective, Pairwise))


def sample_gradients(options: Options, objective: Objective, n_rows: int) -> Literal["own", "copied"] | None:
    """Return what `FitConfig.sample_gradients` is to be."""
    if options.subsample == 1 or options.tree_method == "exact":
        return None
    if can_learn_alone(options, objective):
        is_small = options.subsample <= _MOST_COPIED_SHARE and n_rows >= _LEAST_COPIED_FROM
        return "own" if is_small or options.sampling_method != "uniform" or options.subsample_freq > 1 else None
    if options.subsample_freq > 1:
        raise ValueError(
            f"subsample_freq={options.subsample_freq} leaves the other rows behind, but ranking, forests, line "
            "search, dropout and random_start need all of them in every round. Pass subsample_freq=1."
        )
    return None if options.sampling_method == "uniform" else "copied"


class CountBins(ShardStep):
    combine = staticmethod(np.add)

    def on_shard(self, shard: Shard, journal: Journal) -> np.ndarray:
        return count_bins(shard, shard.config.layout)


@dataclass
class SumMagnitudes(RoundStep):
    """The exact totals of the absolute gradients and hessians, for each output in turn."""

    start: RoundStart
    combine = staticmethod(add_totals)

    def on_shard(self, shard: Shard, journal: Journal) -> tuple[int, ...]:
        pairs = shard.take_gradients(journal, self.start)
        return tuple(exact_sum(np.abs(own[:, kind], dtype=np.float64)) for own in pairs for kind in range(2))


@dataclass
class CountScores(RoundStep):
    """The histogram of the rows' chances under some factors, before they are bounded."""

    start: RoundStart
    factors: tuple[float, ...]
    combine = staticmethod(np.add)

    def on_shard(self, shard: Shard, journal: Journal) -> np.ndarray:
        scores = scores_of(shard, shard.take_gradients(journal, self.start), self.factors)
        counts = np.zeros(N_SCORE_BUCKETS, np.int64)
        count_scores(scores, shard.weights, inverse_chances(shard), counts)
        return counts


class Sampler:
    """It goes by the finished rounds alone, so a resumed fit draws as the first one did."""

    def __init__(self, runner: Runner, options: ResolvedOptions) -> None:
        """The journal must still be empty."""
        self._runner, self._options, self._config = runner, options, runner.context.config
        layout, n_rows = self._config.layout, runner.context.training_set.summary.n_weighted_rows
        may_have_rare = self._config.is_gradient_based and len(watched_columns(layout))
        if may_have_rare and (rare := rare_bins(runner.run(CountBins()), n_rows, layout)):
            runner.context.journal.append(rare)

    def carry_over(self, start: RoundStart, last: RoundStart | None) -> RoundStart:
        """Return `start` with the last round's sample, if that can tell what the round needs to know before a draw."""
        if last is None or self._config.sample_gradients != "own":
            return start
        return start._replace(drawn_in=last.drawn_in, chance_factors=last.chance_factors)

    def draw_if_due(self, start: RoundStart) -> RoundStart:
        if not self._config.sample_gradients:
            return start
        if start.drawn_in is not None and start.number < start.drawn_in + self._options.subsample_freq:
            return start
        factors = self._chance_factors(start) if self._config.is_gradient_based else ()
        return start._replace(drawn_in=start.number, chance_factors=factors)

    def _chance_factors(self, start: RoundStart) -> tuple[float, ...]:
        """Every output counts alike, so the rows of a rare class have high chances."""
        inverses = [ratio(ONE, total) for total in self._runner.run(SumMagnitudes(start))]
        shares = [1.0, _HESSIAN_SHARE] * self._config.n_outputs
        factors = [
            share * inverse if math.isfinite(inverse) else 0.0 for share, inverse in zip(shares, inverses, strict=True)
        ]
        scale = scale_for(self._runner.run(CountScores(start, tuple(factors))), self._options.subsample)
        return tuple(scale * factor for factor in factors)


def scale_for(counts: np.ndarray, subsample: float) -> float:
    """Return the factor on the scores of a histogram at which the bounded chances average `subsample`."""
    buckets = np.flatnonzero(counts)
    octaves, steps = np.divmod(buckets, 2**SCORE_BITS)
    scores = np.ldexp(1 + (steps + 0.5) / 2**SCORE_BITS, octaves + LEAST_SCORE_EXPONENT)
    n_rows, low, high = counts[buckets].astype(np.float64), 2.0**-32, 2.0**80
    for _ in range(20):
        middle = math.sqrt(low * high)
        n_drawn = math.fsum((n_rows * np.clip(middle * scores, LEAST_CHANCE * subsample, 1.0)).tolist())
        low, high = (middle, high) if n_drawn < subsample * int(counts.sum()) else (low, middle)
    return high
