import numpy as np
import pytest


@pytest.fixture(scope="session")
def data():
    """Features, a number to predict, and three unequal classes as strings."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1200, 4))
    y = 2 * X[:, 0] - X[:, 1] + 0.3 * rng.normal(size=len(X))
    return X, y, np.array(["low", "mid", "high"])[np.digitize(y, [0, 2.5])]
