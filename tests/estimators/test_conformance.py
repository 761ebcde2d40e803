import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from sklearn.utils.estimator_checks import check_estimator, parametrize_with_checks

from daskboost import DaskBoostClassifier, DaskBoostRegressor

# The checks' data sets have a few dozen rows. Limits that count rows would also tell a weight of 2 from a repeated row.
SMALL = {"n_estimators": 10, "learning_rate": 0.5, "max_depth": 3, "defaults": "plain", "min_child_weight": 0.1}


@pytest.mark.filterwarnings("ignore:.*found no split")
@parametrize_with_checks([DaskBoostRegressor(**SMALL), DaskBoostClassifier(**SMALL)])
def test_scikit_learn_check(estimator, check):
    check(estimator)


ROUNDING = {"check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "excused"), [(DaskBoostRegressor, set()), (DaskBoostClassifier, ROUNDING)])
def test_at_default_options_only_the_checks_that_the_manual_names_fail(kind, excused):
    results = check_estimator(kind(), on_fail=None)
    assert {result["check_name"] for result in results if result["status"] == "failed"} <= excused


@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
def test_a_weight_differs_from_repeated_rows_by_rounding_alone(container):
    rng = np.random.default_rng(0)
    X, y, weights = rng.random((15, 30)), np.arange(15) % 3, rng.integers(0, 5, 15)
    weighted = DaskBoostClassifier().fit(container(X), y, weights)
    repeated = DaskBoostClassifier().fit(container(X.repeat(weights, axis=0)), y.repeat(weights))
    np.testing.assert_allclose(weighted.decision_function(X), repeated.decision_function(X), rtol=0, atol=1e-5)


def test_scikit_learn_is_imported_only_for_the_estimators():
    code = "import sys, daskboost; assert not {'sklearn', 'pandas'} & set(sys.modules); daskboost.DaskBoostRanker()"
    subprocess.run([sys.executable, "-c", code], check=True)
