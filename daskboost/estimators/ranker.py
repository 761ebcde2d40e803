"""`DaskBoostRanker`."""

from dataclasses import dataclass
from typing import Any

from daskboost.estimators.base import Estimator, suggesting_names
from daskboost.estimators.scoring import ndcg


@suggesting_names
@dataclass(kw_only=True, repr=False, eq=False)
class DaskBoostRanker(Estimator):
    """Gradient-boosted trees that order the rows of each query, by LambdaMART.

    The parameters and attributes are those of `DaskBoostRegressor`. `fit` needs `qid`.

    Examples
    --------
    >>> X, qid = np.random.default_rng(0).normal(size=(1000, 5)), np.arange(1000) // 10
    >>> DaskBoostRanker().fit(X, X[:, 0] > 1, qid=qid).score(X, X[:, 0] > 1, qid=qid) > 0.9
    True
    """

    objective: Any = "rank:ndcg"

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, qid: Any = None, k: int | None = None) -> float:
        """Return the mean NDCG of the queries, over all rows or the top `k`; chunk by chunk on Dask input."""
        if qid is None:
            raise ValueError("A ranker's score needs qid, the query of each row.")
        rows = self._scored_rows(X=X, y=y, sample_weight=sample_weight, qid=qid)
        return ndcg(self._predictor(X, "margin"), self._model.objective, k, rows)
