"""Write a model, a Dataset store and a half-done checkpoint with the installed release, and what they must give.

Run it once for each release that changes a format: ``python tests/released/write.py tests/released/VERSION``.
The files are never written again, since they stand for what users have stored.
"""

import sys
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


def write(folder):
    make_rows().to_parquet(folder / "rows.parquet", compression="zstd")
    X = pd.read_parquet(folder / "rows.parquet")
    y = X.pop("label")
    options = {"objective": "multi:softprob", "n_estimators": 8}
    model = daskboost.train(X, y, **options)
    model.save(folder / "model.json")
    data = daskboost.Dataset(X, y, store=folder / "store.zarr")
    daskboost.train(X, y, checkpoint_dir=folder, callbacks=[lambda progress: progress.round == 4], **options)
    np.savez_compressed(
        folder / "expected.npz",
        probabilities=model.predict(X),
        contributions=model.predict(X[:20], output="contributions"),
        amount_cuts=data.binning.cuts[0],
    )


if __name__ == "__main__":
    write(Path(sys.argv[1]))
