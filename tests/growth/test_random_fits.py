"""Seeded random fits give the same bytes however they are run. CI runs these with bounds checks in the kernels too."""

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
