"""The metrics by name, and the reading of the option `eval_metric`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from daskboost.losses.aft import aft_losses
from daskboost.losses.auc import CurveArea, precision_terms, roc_terms
from daskboost.losses.base import Metric, Rows
from daskboost.losses.concordance import Concordance
from daskboost.losses.custom import CustomMetric
from daskboost.losses.links import POSITIVE_LABELS, PROBABILITIES, Labels, Link, indices
from daskboost.losses.ndcg import BINARY_GAINS, BINARY_LABELS, DEFAULT_GAINS, QueryMetric
from daskboost.losses.over_outputs import over_outputs
from daskboost.losses.row_losses import MEAN_METRICS, MeanLoss
from daskboost.options import POSITIVE, Options, Range, integer, interval
from daskboost.peers.hints import DIALECTS, unknown_name


class Measured(Protocol):
    """What metrics need to know of the `Objective` whose margins they measure."""

    @property
    def name(self) -> str: ...

    @property
    def link(self) -> Link: ...

    @property
    def n_classes(self) -> int: ...

    @property
    def parts(self) -> Sequence[Measured]: ...

    def as_measured(self, rows: Rows) -> list[Rows]: ...

    @property
    def labels(self) -> Labels: ...

    @property
    def default_metric(self) -> str: ...

    def response(self, margins: np.ndarray) -> np.ndarray: ...


_CURVES = {"auc": roc_terms, "aucpr": precision_terms}
_OF_QUERIES, _OF_TIMES = ("ndcg", "map"), ("aft-nloglik", "concordance")
METRIC_NAMES = [*MEAN_METRICS, *_CURVES, *_OF_QUERIES, *_OF_TIMES]


class _Parameter(NamedTuple):
    """What may follow "@" in a name. Without it, the objective's parameter of the same meaning applies, if any."""

    values: Range
    default: float
    option: str = ""


_POWER = _Parameter(interval("[1, 2]"), Options.tweedie_variance_power, "tweedie_variance_power")
_PARAMETERS = {
    "mphe": _Parameter(POSITIVE, Options.huber_slope, "huber_slope"),
    "quantile": _Parameter(interval("(0, 1)"), Options.quantile_alpha, "quantile_alpha"),
    "error": _Parameter(interval("(0, 1)"), 0.5),
    "tweedie-nloglik": _POWER,
    "tweedie-deviance": _POWER,
    "ndcg": _Parameter(integer(1), 2**31 - 1),
    "map": _Parameter(integer(1), 2**31 - 1),
}


def listed_metrics(eval_metric: Any) -> list[Any]:
    """Return the option `eval_metric` as a list, once it is seen to hold only functions and known names."""
    wanted = list(eval_metric) if isinstance(eval_metric, list | tuple) else [eval_metric]
    if not wanted or not all(isinstance(item, str) or callable(item) for item in wanted):
        raise ValueError(f"eval_metric must be a name, a function or a list of them, but is {eval_metric!r}.")
    for item in wanted:
        if isinstance(item, str):
            _parse(item, None)
    return wanted


def make_metrics(eval_metric: Any, objective: Measured) -> list[Metric]:
    """Return the metrics that the option `eval_metric` asks for, in order and with distinct names."""
    wanted = listed_metrics(objective.default_metric if eval_metric is None else eval_metric)
    metrics: dict[str, Metric] = {}
    link = None if objective.name == "custom" else objective.link
    for position, item in enumerate(wanted):
        metric = (
            CustomMetric.of(item, objective.response, link, objective.n_classes)
            if callable(item)
            else metric_named(item, objective)
        )
        if metric.name in metrics:
            metric = replace(metric, name=f"{metric.name}_{position}")
        metrics[metric.name] = metric
    return list(metrics.values())


def metric_named(name: str, objective: Measured) -> Metric:
    """Return a built-in metric for the margins of `objective`, or raise ValueError if it does not suit them."""
    if len(objective.parts) > 1:
        return over_outputs([metric_named(name, part) for part in objective.parts], objective.as_measured)
    family, parameters = _parse(name, objective)
    noise = getattr(objective, "noise", None)
    if bool(noise) != (family in _OF_TIMES):
        way_out = "Use 'aft-nloglik' or 'concordance'" if noise else "It needs objective='survival:aft'"
        raise ValueError(f"eval_metric {name!r} does not suit objective {objective.name!r}. {way_out}.")
    if noise:
        return (
            Concordance(name, higher_is_better=True) if family == "concordance" else MeanLoss(name, aft_losses, noise)
        )
    is_multiclass = objective.n_classes > 1
    if family not in _CURVES and is_multiclass != (
        family in MEAN_METRICS and MEAN_METRICS[family].link is Link.SOFTMAX
    ):
        way_out = "Use 'mlogloss', 'merror', 'auc' or 'aucpr'" if is_multiclass else "It needs a multiclass objective"
        raise ValueError(f"eval_metric {name!r} does not suit objective {objective.name!r}. {way_out}.")
    metric: Metric
    if family in _OF_QUERIES:
        is_map, if_empty = family == "map", float(not name.endswith("-"))
        gains = BINARY_GAINS if is_map else getattr(objective, "gains", DEFAULT_GAINS)
        metric = QueryMetric(name, gains, int(parameters[0]), if_empty, is_map, higher_is_better=True)
        labels = BINARY_LABELS if is_map else indices(len(gains), "label_gain")
    elif family in _CURVES:
        metric, labels = CurveArea(name, _CURVES[family], objective.n_classes, higher_is_better=True), PROBABILITIES
    else:
        metric, labels = _mean_loss(name, family, parameters, objective)
    if is_multiclass:
        labels = indices(objective.n_classes, "num_class")
    return metric if labels.covers(objective.labels) else replace(metric, labels=labels)


def _parse(name: str, objective: Measured | None) -> tuple[str, tuple[float, ...]]:
    """Return the family and the parameters in a name such as "quantile@0.9"."""
    family, at, text = (name.removesuffix("-") if name.startswith(_OF_QUERIES) else name).partition("@")
    if family not in METRIC_NAMES:
        raise unknown_name("eval_metric", family, METRIC_NAMES, (peer.metrics for peer in DIALECTS.values()))
    if family not in _PARAMETERS:
        if at:
            raise ValueError(f"eval_metric {family!r} takes no parameter, but is given as {name!r}.")
        return family, ()
    parameter = _PARAMETERS[family]
    if not at:
        return family, (float(getattr(objective, parameter.option, parameter.default)),)
    with contextlib.suppress(ValueError):
        if parameter.values.accepts(int(text) if text.isdigit() else float(text)):
            return family, (float(text),)
    raise ValueError(f"In eval_metric {name!r}, what follows '@' must be {parameter.values.text}.")


def _mean_loss(name: str, family: str, parameters: tuple, objective: Measured) -> tuple[Metric, Labels]:
    """Return a metric of `MEAN_METRICS`, and the labels that it accepts."""
    mean = MEAN_METRICS[family]
    parameters = parameters or mean.parameters
    # A custom objective's link is unknown, so its margins are taken to be on the metric's own scale.
    link = mean.link if objective.name == "custom" else objective.link
    if family == "error":
        return MeanLoss(name, mean.losses, (link.margin(np.array(parameters)).item(),)), mean.labels
    labels = POSITIVE_LABELS if mean.link is Link.LOG and parameters == (2.0,) else mean.labels
    return MeanLoss(name, mean.losses, parameters, None if link is mean.link else (link, mean.link), mean.root), labels
