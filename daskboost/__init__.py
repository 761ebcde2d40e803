"""Gradient-boosted trees for data in Dask."""

from daskboost.boosting.progress import Progress
from daskboost.boosting.stopping import (
    ConsecutiveGeneralityLoss,
    GeneralityLoss,
    GeneralityToProgressRatio,
    LowProgress,
    Tolerant,
)
from daskboost.data.dataset import Dataset
from daskboost.losses.custom import maximize
from daskboost.model.files import load
from daskboost.model.model import Model
from daskboost.model.xgboost_import import from_xgboost
from daskboost.runners.errors import TrainingInterrupted
from daskboost.training import train

__version__ = "0.1.0"

__all__ = [
    "ConsecutiveGeneralityLoss",
    "Dataset",
    "GeneralityLoss",
    "GeneralityToProgressRatio",
    "LowProgress",
    "Model",
    "Progress",
    "Tolerant",
    "TrainingInterrupted",
    "from_xgboost",
    "load",
    "maximize",
    "train",
]
