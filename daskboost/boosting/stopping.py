"""When to stop, and how many rounds to keep. Both follow from the metric's history alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from daskboost.options import NON_NEGATIVE, UNIT, Options, check_argument, integer

Values = Sequence[float]


class Curve:
    """A metric's value after each round. It keeps track of the best, so that a round's work does not grow."""

    def __init__(self, higher_is_better: bool, values: Iterable[float] = (), min_delta: float = 0.0) -> None:
        """A value is the new best only if it beats the last best by more than `min_delta`."""
        self.higher_is_better, self._min_delta = higher_is_better, min_delta
        self.values: list[float] = []
        self.best_round = 0  # The earliest, from 0, with the best value. NaN is the worst.
        self._least_loss = math.inf
        for value in values:
            self.append(value)

    def append(self, value: float) -> None:
        loss = -value if self.higher_is_better else value
        if loss < self._least_loss - self._min_delta:
            self.best_round, self._least_loss = len(self.values), loss
        self.values.append(value)

    @property
    def best(self) -> float:
        return self.values[self.best_round]

    @property
    def last(self) -> float:
        return self.values[-1]


class StoppingRule(ABC):
    """Decides after each round, from every validation value so far and, if it asks for them, the training values."""

    needs_training: ClassVar[bool] = False

    @abstractmethod
    def should_stop(self, valid: Curve, train: Values) -> bool: ...


@dataclass(frozen=True)
class Patience(StoppingRule):
    """What `early_stopping_rounds` sets."""

    rounds: int

    def should_stop(self, valid: Curve, train: Values) -> bool:
        return len(valid.values) - 1 - valid.best_round >= self.rounds


@dataclass(frozen=True)
class Tolerant(StoppingRule):
    """Stop when the validation metric is worse than its best by more than `threshold`."""

    threshold: float = 0.01

    def __post_init__(self) -> None:
        check_argument("threshold", self.threshold, NON_NEGATIVE)

    def should_stop(self, valid: Curve, train: Values) -> bool:
        return abs(valid.last - valid.best) > self.threshold


@dataclass(frozen=True)
class _RatioRule(StoppingRule):
    threshold: float = 0.01

    def __post_init__(self) -> None:
        check_argument("threshold", self.threshold, UNIT)

    def should_stop(self, valid: Curve, train: Values) -> bool:
        least = min([valid.last, *train[-1:]])
        if least < 0:
            raise ValueError(
                f"{type(self).__name__} compares ratios, which mean nothing for a negative metric ({least:.6g}). "
                "Use another eval_metric, or Tolerant."
            )
        # With this sign, "greater" means "worse" for either kind of metric.
        sign = -1 if valid.higher_is_better else 1
        return self._fires(valid, train, sign, sign * (1 + sign * self.threshold))

    @abstractmethod
    def _fires(self, valid: Curve, train: Values, sign: int, signed_ratio: float) -> bool: ...


@dataclass(frozen=True)
class GeneralityLoss(_RatioRule):
    """Stop when the validation metric is worse than its best by more than the fraction `threshold`."""

    def _fires(self, valid: Curve, train: Values, sign: int, signed_ratio: float) -> bool:
        return sign * valid.last > signed_ratio * valid.best


@dataclass(frozen=True)
class _ProgressRule(_RatioRule):
    needs_training = True
    window: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_argument("window", self.window, integer(1))

    def _mean_and_best(self, train: Values, sign: int) -> tuple[float, float]:
        recent = train[-self.window :]
        return sum(recent) / len(recent), Curve(sign < 0, recent).best


@dataclass(frozen=True)
class LowProgress(_ProgressRule):
    """Stop when the training metric's mean over `window` rounds is within the fraction `threshold` of their best."""

    def _fires(self, valid: Curve, train: Values, sign: int, signed_ratio: float) -> bool:
        mean, best = self._mean_and_best(train, sign)
        return len(train) > self.window and sign * mean <= signed_ratio * best


@dataclass(frozen=True)
class GeneralityToProgressRatio(_ProgressRule):
    """Stop when the relative loss on validation exceeds the relative progress in training by `threshold`."""

    def _fires(self, valid: Curve, train: Values, sign: int, signed_ratio: float) -> bool:
        mean, best = self._mean_and_best(train, sign)
        return len(train) > self.window and sign * valid.last * best >= signed_ratio * valid.best * mean


@dataclass(frozen=True)
class ConsecutiveGeneralityLoss(StoppingRule):
    """Stop when the validation metric has failed to improve on the round before, `window` times in a row."""

    window: int = 5

    def __post_init__(self) -> None:
        check_argument("window", self.window, integer(1))

    def should_stop(self, valid: Curve, train: Values) -> bool:
        changes = np.diff(valid.values[-self.window - 1 :])
        return len(changes) == self.window and bool(np.all(changes < 0 if valid.higher_is_better else changes >= 0))


def stopping_rules(options: Options) -> list[StoppingRule]:
    """Training stops when any of them fires."""
    patience = options.early_stopping_rounds and Patience(options.early_stopping_rounds)
    return [rule for rule in (patience, options.stopping_rule) if rule]


def check_validation(options: Options, has_validation: bool) -> None:
    for name in ("early_stopping_rounds", "stopping_rule", "pruning"):
        if getattr(options, name) is not None and not has_validation:
            raise ValueError(f"{name} needs a validation set. Pass eval_set=[(X_valid, y_valid)].")


def chooses_round(options: Options) -> bool:
    """Return whether anything asks which round is best."""
    return bool(stopping_rules(options) or options.pruning or options.keep_last_ensemble)


def chosen_round(valid: Curve, options: Options) -> int:
    """Return the last round worth keeping, from 0. A stopping rule overrides pruning."""
    window = options.pruning_window
    if stopping_rules(options) or options.pruning != "tolerant" or len(valid.values) < window:
        return valid.best_round
    means = np.lib.stride_tricks.sliding_window_view(valid.values, window).mean(axis=1)
    best = Curve(valid.higher_is_better, means.tolist()).best
    first_near = int(np.argmax(np.abs(means - best) <= options.pruning_threshold * abs(best)))
    return first_near + window - window // 2 - 1
