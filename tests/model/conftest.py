"""Random models, and a plain reading of what they mean."""

import numpy as np
import pytest

from daskboost.data.columns.schema import Schema
from daskboost.model.model import Model
from daskboost.model.tree import LEAF, NODE, Round, Tree


def _random_tree(rng, n_leaves, levels, thresholds, output, chain):
    children, leaves = {}, [0]
    for index in range(n_leaves - 1):
        parent = leaves.pop(-1 if chain else 0 if rng.random() < 0.8 else rng.integers(len(leaves)))
        children[parent] = [2 * index + 1, 2 * index + 2]
        leaves += children[parent]
    order = [0]
    for name in order:
        order += children.get(name, [])
    nodes, categories = np.zeros(len(order), NODE), []
    nodes["feature"] = nodes["left"] = LEAF
    nodes["value"], nodes["count"] = rng.normal(size=len(order)), rng.integers(1, 100, len(order))
    splits = [position for position, name in enumerate(order) if name in children]
    for rank, position in enumerate(splits):
        node, feature = nodes[position], rng.integers(len(levels))
        node["feature"], node["left"], node["gain"] = feature, 2 * rank + 1, rng.random()
        node["missing_left"] = rng.random() < (0.98 if chain else 0.5)
        if levels[feature] is None:
            node["threshold"] = rng.normal(-3, 0.2) if chain else rng.choice(thresholds)
        else:
            node["is_categorical"], node["category_start"] = True, len(categories)
            categories += np.flatnonzero(rng.random(len(levels[feature])) < rng.choice([0, 0.3, 0.7])).tolist()
            node["category_stop"] = len(categories)
    for node in nodes[splits[::-1]]:
        nodes["count"][splits[(node["left"] - 1) // 2]] = nodes["count"][node["left"] : node["left"] + 2].sum()
    nodes["cover"] = nodes["count"] / 4
    return Tree(nodes, np.array(categories, np.int32), output)


@pytest.fixture
def random_model():
    def make(n_leaves=(8, 1, 20, 5, 2), *, levels=(None,) * 4, n_outputs=1, thresholds=None, chain=False, **given):
        """One round for each of `n_leaves`; 0 gives an empty round. With several outputs, some trees are left out."""
        rng = np.random.default_rng(0)
        thresholds = rng.normal(size=2000) if thresholds is None else thresholds
        rounds = [
            Round(
                tuple(
                    _random_tree(rng, size, levels, thresholds, output, chain)
                    for output in range(n_outputs)
                    if size and (n_outputs == 1 or rng.random() < 0.8)
                )
            )
            for size in n_leaves
        ]
        multiclass = {"name": "multi:softprob", "num_class": n_outputs}
        arguments = {
            "schema": Schema.of(len(levels), given.pop("names", None), levels, given.pop("missing", np.nan)),
            "objective": multiclass if n_outputs > 1 else {"name": "reg:squarederror"},
            "base_margin": rng.normal(size=n_outputs),
            "rounds": rounds,
        }
        return Model(**arguments | given)

    return make


@pytest.fixture
def random_rows():
    def make(model, n_rows, dtype=np.float64):
        """Rows with missing values, and with an unseen level in each column of integer categories."""
        rng = np.random.default_rng(1)
        columns = [
            rng.normal(size=n_rows) if levels is None else rng.choice([*levels, 999], n_rows)
            for levels in model.schema.levels
        ]
        X = np.column_stack(columns).astype(dtype)
        X[rng.random(X.shape) < 0.1] = np.nan
        return X

    return make


class Plain:
    """The meaning of a model, in Python that shares nothing with the kernels."""

    @staticmethod
    def child(model, tree, node, row):
        value = float(row[node["feature"]])
        if np.isnan(value):
            return node["left"] + (not node["missing_left"])
        if not node["is_categorical"]:
            return node["left"] + (value > float(node["threshold"]))
        listed = tree.categories[node["category_start"] : node["category_stop"]]
        return node["left"] + any(model.schema.levels[node["feature"]][level] == value for level in listed)

    def leaf(self, model, tree, row):
        position = 0
        while tree.nodes[position]["feature"] != LEAF:
            position = self.child(model, tree, tree.nodes[position], row)
        return position

    def margins(self, model, X):
        margins = np.tile(model.base_margin, (len(X), 1))
        for tree in (tree for this in model.rounds for tree in this.trees):
            margins[:, tree.output] += tree.nodes["value"][[self.leaf(model, tree, row) for row in X]]
        return margins[:, 0] if model.n_outputs == 1 else margins


@pytest.fixture
def plain():
    return Plain()
