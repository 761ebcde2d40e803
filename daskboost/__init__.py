"""Gradient-boosted trees for data in Dask."""

import importlib
from typing import TYPE_CHECKING, Any

from daskboost.boosting.progress import Progress
from daskboost.boosting.stopping import (
    ConsecutiveGeneralityLoss,
    GeneralityLoss,
    GeneralityToProgressRatio,
    LowProgress,
    Tolerant,
)
from daskboost.boosting.warming import warm_up
from daskboost.cross_validation import cv
from daskboost.data.dataset import Dataset
from daskboost.losses.custom import maximize, minimize
from daskboost.model.io.lightgbm_import import from_lightgbm
from daskboost.model.io.xgboost_import import from_xgboost
from daskboost.model.model import Model, load
from daskboost.runtime.errors import TrainingInterrupted
from daskboost.training import train
from daskboost.translation import translate_options

if TYPE_CHECKING:
    from daskboost.estimators import DaskBoostClassifier, DaskBoostRanker, DaskBoostRegressor

__version__ = "0.2.0"

__all__ = [
    "ConsecutiveGeneralityLoss",
    "DaskBoostClassifier",
    "DaskBoostRanker",
    "DaskBoostRegressor",
    "Dataset",
    "GeneralityLoss",
    "GeneralityToProgressRatio",
    "LowProgress",
    "Model",
    "Progress",
    "Tolerant",
    "TrainingInterrupted",
    "cv",
    "from_lightgbm",
    "from_xgboost",
    "load",
    "maximize",
    "minimize",
    "train",
    "translate_options",
    "warm_up",
]


def __getattr__(name: str) -> Any:
    """The estimators are imported on first use, since scikit-learn takes longer to load than a small fit."""
    if name not in __all__:
        raise AttributeError(f"module 'daskboost' has no attribute {name!r}")
    return getattr(importlib.import_module("daskboost.estimators"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
