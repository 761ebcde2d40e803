import subprocess
import sys

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from daskboost import DaskBoostClassifier, DaskBoostRegressor

# The checks' data sets have a few dozen rows. Limits that count rows would also tell a weight of 2 from a repeated row.
SMALL = {"n_estimators": 10, "learning_rate": 0.5, "max_depth": 3, "min_child_samples": 1, "min_child_weight": 0.1}


@pytest.mark.filterwarnings("ignore:.*found no split")
@parametrize_with_checks([DaskBoostRegressor(**SMALL), DaskBoostClassifier(**SMALL)])
def test_scikit_learn_check(estimator, check):
    check(estimator)


def test_scikit_learn_is_imported_only_for_the_estimators():
    code = "import sys, daskboost; assert not {'sklearn', 'pandas'} & set(sys.modules); daskboost.DaskBoostRanker()"
    subprocess.run([sys.executable, "-c", code], check=True)
