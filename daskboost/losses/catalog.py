"""The objectives by name, as options and model files give them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from daskboost.losses.objectives import (
    AbsoluteError,
    Custom,
    Gamma,
    Logistic,
    LogisticRegression,
    Objective,
    Poisson,
    PseudoHuber,
    QuantileError,
    Softmax,
    Softprob,
    SquaredError,
    SquaredLogError,
    Tweedie,
)
from daskboost.losses.ranking import LambdaMap, LambdaMart, Pairwise
from daskboost.losses.several_outputs import SeveralQuantiles, SeveralTargets
from daskboost.losses.survival import AcceleratedFailureTime
from daskboost.options import Options, check_argument, integer
from daskboost.peers.hints import DIALECTS, unknown_name

MOST_OUTPUTS = 10_000

OBJECTIVES: dict[str, type[Objective]] = {
    kind.name: kind
    for kind in (
        *(SquaredError, SquaredLogError, AbsoluteError, PseudoHuber, QuantileError, Poisson, Gamma, Tweedie),
        *(Logistic, LogisticRegression, Softprob, Softmax, LambdaMart, LambdaMap, Pairwise, AcceleratedFailureTime),
    )
}


def make_objective(options: Options, summary: Any) -> Objective:
    """Return the objective that `options` ask for, once the training labels in `summary` are seen to suit it."""
    objective = _for_targets(_from_options(_kind(options.objective), options), summary.n_targets)
    if isinstance(objective, Softprob) and options.num_class is None:
        objective = replace(objective, num_class=min(max(int(summary.label_max) + 1, 2), MOST_OUTPUTS))
    objective.check_labels(summary, "y")
    if empty := [column for column, (low, high) in enumerate(summary.target_ranges) if low > high]:
        raise ValueError(f"Column {empty[0]} of y has no label in any row of positive weight. Leave it out.")
    return objective


def objective_from(description: Mapping[str, Any]) -> Objective:
    """Return the objective that `Objective.describe` described. It is checked, since it may come from a file."""
    parameters = dict(description)
    name, n_targets = parameters.pop("name", None), parameters.pop("num_target", 1)
    if not isinstance(name, str):
        raise ValueError(f"The objective has no name: {description!r:.200}.")
    kind = Custom if name == Custom.name else _kind(name)
    if unknown := parameters.keys() - kind().describe().keys() - ({"num_class"} if kind is Custom else set()):
        raise ValueError(f"objective {name!r} has no parameter {min(unknown)!r}.")
    options = Options.checked({"objective": Softprob.name if kind is Custom else name, **parameters})
    objective = Custom(num_class=options.num_class or 1) if kind is Custom else _from_options(kind, options)
    return _for_targets(objective, n_targets)


def _from_options(kind: type[Objective], options: Options) -> Objective:
    if kind is not QuantileError:
        return kind.from_options(options)
    each = tuple(QuantileError(float(alpha)) for alpha in np.ravel(options.quantile_alpha))
    check_argument("The number of quantiles", len(each), integer(1, MOST_OUTPUTS))
    return SeveralQuantiles(each) if len(each) > 1 else each[0]


def _for_targets(objective: Objective, n_targets: int) -> Objective:
    check_argument("The number of columns in y", n_targets, integer(1, MOST_OUTPUTS))
    if n_targets == 1 or isinstance(objective, AcceleratedFailureTime):
        return objective
    if objective.n_outputs > 1 or isinstance(objective, Pairwise):
        which = "several quantiles" if isinstance(objective, SeveralQuantiles) else "classes or ranks"
        raise ValueError(
            f"y has {n_targets} columns, but objective {objective.name!r} takes one, since it predicts {which}. Fit a "
            "model for each column. For columns of 0 and 1, use objective='binary:logistic'."
        )
    return SeveralTargets((objective,) * n_targets)


def _kind(objective: Any) -> type[Objective]:
    if callable(objective):
        return Custom
    if objective not in OBJECTIVES:
        raise unknown_name("objective", objective, OBJECTIVES, (peer.objectives for peer in DIALECTS.values()))
    return OBJECTIVES[objective]
