"""The scikit-learn estimators: thin layers over `train` and `Model.predict`."""

from daskboost.estimators.classifier import DaskBoostClassifier
from daskboost.estimators.ranker import DaskBoostRanker
from daskboost.estimators.regressor import DaskBoostRegressor

__all__ = ["DaskBoostClassifier", "DaskBoostRanker", "DaskBoostRegressor"]
