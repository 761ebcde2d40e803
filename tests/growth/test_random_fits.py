"""Seeded random fits give the same bytes however they are run. CI runs these with bounds checks in the kernels too."""

import numpy as np
import pytest

from tests.random_fits import model_bytes, random_fit, small_cluster

pytestmark = pytest.mark.usefixtures("eager_threads")


@pytest.fixture(scope="module")
def client():
    with small_cluster() as client:
        yield client


# Fit 67 enlarges its frontier between two requests for the same roots.
@pytest.mark.parametrize("seed", [*range(40), 67])
def test_any_execution_gives_the_model_of_one_thread(seed, client):
    X, y, options, execution = random_fit(seed, rarer_kernels=False)
    assert model_bytes(X, y, options, execution, client) == model_bytes(X, y, options, {"n_jobs": 1}, client)


@pytest.mark.parametrize("seed", range(100, 124))
def test_any_execution_draws_the_samples_of_one_thread(seed, client):
    X, y, options, execution = random_fit(seed, rarer_kernels=False)
    shares = not options.keys() & {"dropout_rate", "line_search"}
    method = "uniform" if shares and seed % 4 == 0 else "gradient_based"
    options |= {"sampling_method": method, "subsample": [0.4, 0.02][seed % 5 == 0], "subsample_freq": 1 + shares}
    assert model_bytes(X, y, options, execution, client) == model_bytes(X, y, options, {"n_jobs": 1}, client)


@pytest.mark.parametrize("seed", range(200, 224))
def test_any_execution_fits_several_outputs_survival_and_forests_as_one_thread_does(seed, client):
    X, y, options, execution = random_fit(seed, rarer_kernels=False)
    rng = np.random.default_rng(seed)
    noisy = y[:, None] + rng.normal(size=(len(y), 3))
    if seed % 4 == 0:
        y = np.where(rng.random(noisy.shape) < 0.2, np.nan, noisy * [1e-6, 1, 1e6])
        options |= {"objective": "reg:absoluteerror", "missing_labels": "drop"}
    elif seed % 4 == 1:
        y, options = noisy[:, 0], options | {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.7]}
    elif seed % 4 == 2:
        y = np.where(rng.random((len(y), 2)) < 0.3, [0, np.inf], np.exp(np.sort(noisy[:, :2])))
        options |= {"objective": "survival:aft"}
    else:
        options = {name: value for name, value in options.items() if name not in ("dropout_rate", "line_search")}
        options |= {"num_parallel_tree": 3, "colsample_bynode": 0.5, "feature_weights": rng.random(X.shape[1])}
    if seed % 3 == 0:
        options |= {"sampling_method": "gradient_based", "subsample": 0.4}
    assert model_bytes(X, y, options, execution, client) == model_bytes(X, y, options, {"n_jobs": 1}, client)
