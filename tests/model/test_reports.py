import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

ODD_NAMES = ["cost in $ or $\\frac{", "a_b^c", "two\nlines", "x" * 200]


def test_importances_total_the_splits_of_the_frame(random_model):
    model = random_model(levels=(None, ("x", "y"), None, None), names="abcd")
    by_feature = model.to_frame().groupby("feature")
    for kind, totals in {
        "gain": by_feature.gain.sum(),
        "cover": by_feature.cover.sum(),
        "count": by_feature.size(),
    }.items():
        assert_allclose(model.feature_importance(kind), totals[list("abcd")])
    with pytest.raises(ValueError, match="kind must be"):
        model.feature_importance("weight")


def test_the_frame_is_enough_to_predict(random_model, random_rows):
    model = random_model(levels=(None, (5, 3, 7)))
    X, frame = random_rows(model, 20), model.to_frame().set_index(["tree", "node"])
    for row, leaves, margin in zip(X, model.predict(X, output="leaf"), model.predict(X), strict=True):
        for tree, leaf in enumerate(leaves):
            node, depth = frame.loc[tree, 0], 0
            while node.feature is not None:
                value = row[int(node.feature[1:])]
                left = value <= node.threshold if node.categories is None else value not in node.categories
                left = node.missing_left if np.isnan(value) else left
                node, depth = frame.loc[tree, node.left if left else node.right], depth + 1
            assert (node.name, node.depth) == ((tree, leaf), depth)
        assert_allclose(model.base_margin[0] + frame.value[list(enumerate(leaves))].sum(), margin)


def test_a_model_without_trees_describes_itself(random_model):
    model = random_model((0,))
    assert model.to_frame().empty
    assert not model.feature_importance().any()
    assert repr(model) == "<daskboost.Model: reg:squarederror, 1 round, 0 trees, 4 columns>"
    with pytest.raises(ValueError, match="no trees"):
        model.plot_tree()
    with pytest.raises(ValueError, match="eval_set"):
        model.plot_history()


def test_odd_characters_in_plots_stay_text(random_model):
    history = {"_$\\bad{$": {"$\\worse{$": [3.0, 2.0]}}
    model = random_model((400, 1), names=ODD_NAMES, levels=(None, None, ("$\\a{", "$"), None), history=history)
    figure = Figure()
    importance, curves, tree, leaf = figure.subplots(4)
    model.plot_importance(ax=importance)
    model.plot_history(ax=curves)
    model.plot_tree(ax=tree)
    model.plot_tree(1, ax=leaf)
    figure.savefig(io.BytesIO(), format="svg")  # Markup like that would raise here.
    assert ODD_NAMES[0] in [label.get_text() for label in importance.get_yticklabels()]
    assert [text.get_text() for text in curves.get_legend().get_texts()] == list(history)
