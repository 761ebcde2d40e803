"""Write a model, a pickle, a Dataset store and checkpoints with the installed release, and what they must give.

Run it once for each release that changes a format: ``python tests/released/write.py tests/released/VERSION``.
The files are never written again, since they stand for what users have stored.
"""

import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import daskboost


def make_rows():
    """Three classes, from numbers with gaps, text, integer categories, dates and flags."""
    rng, n = np.random.default_rng(0), 400
    rows = pd.DataFrame(
        {
            "amount": np.where(rng.random(n) < 0.1, np.nan, rng.normal(size=n).round(2)),
            "city": rng.choice(np.array(["Oslo", "Lima", "Pune", "Baku", None]), n),
            "size": pd.Categorical(rng.choice([10, 20, 30], n)),
            "day": pd.Timestamp("2024-03-01") + pd.to_timedelta(rng.integers(0, 60, n), "D"),
            "flag": rng.random(n) < 0.3,
        }
    )
    score = rows.amount.fillna(1) + (rows.city == "Lima") - (rows["size"] == 20) + rows.day.dt.day / 20 + rows.flag
    return rows.assign(label=np.digitize(score + rng.normal(size=n) / 2, [0.5, 1.5]))


def logistic(y_true, margin):
    p = 1 / (1 + np.exp(-margin))
    return p - y_true, p * (1 - p)


def fit_classifier(X, y, **options):
    return daskboost.DaskBoostClassifier(**options).fit(X[:300], y[:300], eval_set=[(X[300:], y[300:])]).model_


def calls(folder):
    """By name, calls that later releases treat differently. Each takes further options."""
    X = pd.read_parquet(folder / "rows.parquet")
    y = X.pop("label")
    amounts, order = 1000.0 * 20**y, np.arange(len(y))
    X["price"] = np.sin(order) + y  # With more values than bins.
    train = partial(daskboost.train, n_estimators=4)
    return {
        "gamma": partial(train, X, amounts, objective="reg:gamma"),
        "weights": partial(train, X, y == 2, sample_weight=1 + 50.0 * order, objective="binary:logistic"),
        "zero_weights": partial(train, X, y, sample_weight=order % 3),
        "huber": partial(train, X, y, objective="reg:pseudohubererror"),
        "accelerated": partial(train, X, y, optimizer="accelerated", max_depth=2),
        "custom": partial(train, X, y == 2, objective=logistic, max_depth=2),
        "custom_classifier": partial(fit_classifier, X, y == 2, objective=logistic, n_estimators=4, max_depth=2),
        "no_splits": partial(train, X, y, gamma=1e6, base_score=0),
        "exact": partial(train, X.drop(columns="city"), y, tree_method="exact", max_depth=2),
        "text_dates": partial(train, X.assign(day=X.day.dt.strftime("%Y-%m-%d")), X.day.dt.day, max_depth=2),
        "continued": partial(
            train, X.drop(columns="price"), y, objective="multi:softprob", init_model=folder / "model.json", max_depth=1
        ),
    }


def last_leaves(model):
    """The leaf values of each of the last four rounds."""
    return [
        np.concatenate([[], *(tree.nodes["value"][tree.nodes["left"] < 0] for tree in finished.trees)])
        for finished in model.rounds[-4:]
    ]


def write_checkpoints(folder):
    """Each call's checkpoint after two rounds, and the leaves of its uninterrupted model."""
    leaves = {}
    for name, call in calls(folder).items():
        call(checkpoint_dir=folder / "checkpoints" / name, callbacks=[lambda progress: progress.round == 2])
        leaves |= {f"{name}_{number}": values for number, values in enumerate(last_leaves(call()))}
    np.savez_compressed(folder / "checkpoints" / "leaves.npz", **leaves)


def write_pickle(folder):
    """A classifier with a stopping rule, and its classes and probabilities for some rows."""
    X = pd.read_parquet(folder / "rows.parquet")
    y = np.array(["low", "middle", "high"])[X.pop("label")]
    classifier = daskboost.DaskBoostClassifier(
        n_estimators=4, max_depth=2, stopping_rule=daskboost.GeneralityLoss(0.02)
    )
    classifier.fit(X[:300], y[:300], eval_set=[(X[300:], y[300:])])
    stored = classifier, classifier.predict(X[:20]).tolist(), classifier.predict_proba(X[:20]).tolist()
    (folder / "classifier.pickle").write_bytes(pickle.dumps(stored))


def write(folder):
    make_rows().to_parquet(folder / "rows.parquet", compression="zstd")
    X = pd.read_parquet(folder / "rows.parquet")
    y = X.pop("label")
    options = {"objective": "multi:softprob", "n_estimators": 8}
    model = daskboost.train(X, y, **options)
    model.save(folder / "model.json")
    data = daskboost.Dataset(X, y, store=folder / "store.zarr")
    daskboost.train(X, y, checkpoint_dir=folder, callbacks=[lambda progress: progress.round == 4], **options)
    write_checkpoints(folder)
    write_pickle(folder)
    np.savez_compressed(
        folder / "expected.npz",
        probabilities=model.predict(X),
        contributions=model.predict(X[:20], output="contributions"),
        amount_cuts=data.binning.cuts[0],
    )


if __name__ == "__main__":
    write(Path(sys.argv[1]))
