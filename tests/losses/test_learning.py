import numpy as np
import pytest

import daskboost


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e9, 1), (0, 1e-9)])
@pytest.mark.parametrize("level", [None, 0.1, 0.9])
def test_models_cover_their_level_on_new_rows(level, offset, scale):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 3))
    y = offset + scale * (2 * X[:, 0] + rng.exponential(1 + (X[:, 1] > 0)))
    options = {"quantile_alpha": level} if level else {}
    objective = "reg:quantileerror" if level else "reg:absoluteerror"
    model = daskboost.train(X[:20_000], y[:20_000], objective=objective, **options)
    predictions = model.predict(X[20_000:])
    assert (y[20_000:] <= predictions).mean() == pytest.approx(level or 0.5, abs=0.02)
    assert np.corrcoef(predictions, X[20_000:, 0])[0, 1] > 0.8  # 0.87 for the true 0.9 quantile.
