"""Interaction values, shap's objects, the notebook summary, and what a drawn tree says."""

import html.parser
import itertools
import math

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import shap
import xgboost

import daskboost

N = 1500
LONG = [f"Department of {middle} research and development" for middle in ("A", "B", "C", "D")]


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.normal(size=N), "<b>unit</b> $1 $2": rng.choice([*LONG, None], N)})
    X["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(366, size=N), "D")
    return X, X["size"] * (X.iloc[:, 1] == LONG[0]) + 3 * X.iloc[:, 1].isin(LONG[:2]) + 9 * (X["day"] > "2024-06-30")


@pytest.mark.parametrize("objective", ["reg:squarederror", "multi:softprob"])
def test_interactions_are_xgboosts(objective, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N, 6)).astype(np.float32) * [1, 1, 1, 1, 0, 1]
    y = np.digitize(X[:, 0] * X[:, 1] + np.sin(3 * X[:, 2]) * X[:, 5], [-0.5, 0.5])
    X[rng.random(X.shape) < 0.1] = np.nan
    model = daskboost.train(X, y, objective=objective, n_estimators=8)
    model.to_xgboost(tmp_path / "model.json")
    expected = xgboost.Booster(model_file=tmp_path / "model.json").predict(
        xgboost.DMatrix(X[:150]), pred_interactions=True
    )
    actual = model.predict(X[:150], output="interactions")
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_allclose(actual.sum(axis=-1), model.predict(X[:150], output="contributions"), atol=1e-12)
    for rows in da.from_array(X[:150], (40, 6)), scipy.sparse.csr_array(X[:150]):
        np.testing.assert_array_equal(model.predict(rows, output="interactions"), actual)


def test_interactions_with_categories_follow_their_definition(frame):
    X, y = frame
    model = daskboost.train(X, y, n_estimators=1, max_leaves=12, colsample_bynode=1.0, learning_rate=1.0)
    [tree], row = model.rounds[0].trees, model.schema.encode(X[:1])[0]

    def expected_given(known, position=0):
        node = tree.nodes[position]
        if node["left"] < 0:
            return node["value"]
        sides, value = [expected_given(known, node["left"] + side) for side in (0, 1)], row[node["feature"]]
        if node["feature"] not in known:
            return np.average(sides, weights=tree.nodes["cover"][node["left"] : node["left"] + 2])
        listed = tree.categories[node["category_start"] : node["category_stop"]]
        is_right = value in listed if node["is_categorical"] else value > node["threshold"]
        return sides[int(not node["missing_left"] if math.isnan(value) else is_right)]

    actual = model.predict(X[:1], output="interactions")[0]
    for i, j, k in itertools.permutations(range(3)):
        joint = [
            expected_given({i, j, *s}) - expected_given({i, *s}) - expected_given({j, *s}) + expected_given({*s})
            for s in ([], [k])
        ]
        assert actual[i, j] == pytest.approx(np.mean(joint) / 2, abs=1e-12)
    assert abs(actual[0, 1]) > 0.001


def test_large_chunks_of_interactions_are_cut_down():
    X = np.random.default_rng(0).normal(size=(300, 40))
    lazy = daskboost.train(X, X[:, 0], n_estimators=1).predict(da.zeros((10**6, 40), chunks=-1), output="interactions")
    assert lazy.shape == (10**6, 41, 41)
    assert lazy.blocks[0].nbytes <= 2**27


@pytest.mark.filterwarnings("ignore")
def test_shap_plots_an_explanation_with_categories_and_dates_by_value(frame):
    X, y = frame[0].set_axis(["size", "unit", "day"], axis=1), frame[1]
    plt.switch_backend("Agg")
    model = daskboost.train(X, y, n_estimators=5)
    explanation = model.explain(X[:200])
    np.testing.assert_allclose(explanation.values.sum(axis=1) + explanation.base_values, model.predict(X[:200]))
    assert explanation.display_data[:, 1].tolist() == X["unit"][:200].fillna("missing").tolist()
    assert explanation.display_data[0, 2] == str(X["day"][0].date())
    row = int(np.flatnonzero(X["unit"] == LONG[1])[0])
    assert any(
        LONG[1] in text.get_text() for text in shap.plots.waterfall(explanation[row], show=False).get_yticklabels()
    )
    plt.close("all")
    shap.plots.scatter(explanation[:, "unit"], show=False)
    assert {text.get_text() for text in plt.gca().get_xticklabels()} >= {*LONG}
    for plot in shap.plots.beeswarm, shap.plots.bar:
        plt.close("all")
        assert plot(explanation, show=False).get_yticklabels()
    plt.close("all")
    several = daskboost.train(X, pd.DataFrame({"a": y, "b": -y}), n_estimators=5).explain(X[:200])
    np.testing.assert_allclose(several[:, :, "b"].values, -explanation.values, atol=1e-6)


def test_the_notebook_summary_keeps_users_text_as_text(frame):
    X, y = frame
    name, tags, texts = '"><script>alert(1)</script>', set(), []
    model = daskboost.train(X, pd.DataFrame({name: y, "b": y}), n_estimators=5, eval_set={name: (X, np.c_[y, y])})
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(model._repr_html_())
    assert tags == {"div", "b", "br", "table", "tr", "td", "span", "svg", "polyline", "text", "path"}
    assert model._repr_html_().count("<b>") == 1
    for part in name, X.columns[1], "reg:squarederror", "5 rounds", "the threads runner", "rmse":
        assert part in "".join(texts)
    assert "svg" not in daskboost.Model.from_bytes(daskboost.train(X, y, n_estimators=1).to_bytes())._repr_html_()


def test_a_drawn_tree_shows_dates_and_levels_that_can_be_told_apart(frame):
    model = daskboost.train(*frame, n_estimators=1, max_depth=2, colsample_bynode=1.0)
    texts = [text.get_text() for text in model.plot_tree(0).texts]
    plt.close("all")
    assert any("day\n≤ 2024-06-30" in text for text in texts)
    levels = next(text for text in texts if "{" in text).partition("{")[2].partition("}")[0].split(",\n")
    assert len(set(levels)) == len(levels) > 1
    assert all(sum(level.strip("…") in whole for whole in LONG) == 1 for level in levels)
