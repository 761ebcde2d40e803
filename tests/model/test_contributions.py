import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from daskboost.model.tree import LEAF


def shapley_by_definition(model, row, plain):
    """Every subset of columns is tried; a split on an unknown column averages its children by cover."""
    n = len(row)

    def expectation(tree, position, known):
        node = tree.nodes[position]
        if node["feature"] == LEAF:
            return node["value"]
        if node["feature"] in known:
            return expectation(tree, plain.child(model, tree, node, row), known)
        children = (node["left"], node["left"] + 1)
        return sum(tree.nodes["cover"][child] * expectation(tree, child, known) for child in children) / node["cover"]

    values = np.zeros((model.n_outputs, n + 1))
    values[:, -1] = model.base_margin
    subsets = [frozenset(subset) for size in range(n + 1) for subset in itertools.combinations(range(n), size)]
    for tree in (tree for this in model.rounds for tree in this.trees):
        worth = {subset: expectation(tree, 0, subset) for subset in subsets}
        values[tree.output, -1] += worth[frozenset()]
        for subset, j in itertools.product(subsets, range(n)):
            if j not in subset:
                values[tree.output, j] += (worth[subset | {j}] - worth[subset]) / (n * math.comb(n - 1, len(subset)))
    return values[0] if model.n_outputs == 1 else values


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"n_leaves": ()},
        {"n_leaves": (0, 1)},
        {"n_leaves": (40, 7), "levels": (None, (0, 3, 7), None, tuple(range(20)), None)},
        {"n_leaves": (6, 6), "n_outputs": 3},
        {"n_leaves": (120,), "chain": True},
    ],
)
def test_contributions_are_the_shapley_values(shape, random_model, random_rows, plain):
    model = random_model(**shape)
    X = random_rows(model, 70)
    expected = [shapley_by_definition(model, row, plain) for row in X[::10]]
    assert_allclose(model.predict(X, output="contributions")[::10], expected, atol=1e-11)


@pytest.mark.parametrize("n_columns", [3, 300])
def test_contributions_sum_to_the_margin_hundreds_of_levels_deep(n_columns, random_model, random_rows):
    model = random_model((400,), levels=(None,) * n_columns, chain=True)
    X = np.nan_to_num(random_rows(model, 100))
    assert_allclose(model.predict(X, output="contributions").sum(axis=1), model.predict(X), atol=1e-10)


def test_leaves_without_cover_are_explained(random_model, random_rows):
    model = random_model((30,))
    model.rounds[0].trees[0].nodes["cover"][20:] = 0
    X = random_rows(model, 100)
    assert_allclose(model.predict(X, output="contributions").sum(axis=1), model.predict(X), atol=1e-12)
