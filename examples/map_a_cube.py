"""From a (time, y, x) cube in zarr to a blocked cross-validation and a predicted map in zarr.

Run as ``python examples/map_a_cube.py [PICTURE]``. It needs xarray, and for the picture matplotlib.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import xarray as xr
from distributed import Client, LocalCluster
from scipy.ndimage import gaussian_filter

import daskboost


def fit_and_map(folder):
    cube = xr.open_zarr(folder / "cube.zarr", consolidated=False)
    X, y = cube[["rain", "heat", "height", "cover"]], cube.greenness
    options = {"categorical_features": ["cover"], "missing_labels": "drop", "n_estimators": 40}
    blocks = cube.y // 30 * 100 + cube.x // 30
    scores = daskboost.cv(X, y, groups=blocks, n_folds=3, **options)
    print(f"RMSE on held-out blocks: {scores['test-rmse-mean'].iloc[-1]:.2f}, and with no model {y.std().values:.2f}")
    model = daskboost.train(X, y, **options)
    model.predict(X, where=cube.height > 0).to_zarr(folder / "map.zarr", consolidated=False)


def write_cube(path, n_times=6, shape=(120, 180)):
    """Generated weather, terrain and land cover. The label is missing at sea and under clouds."""
    rng = np.random.default_rng(0)

    def field(scale, *leading):
        smooth = gaussian_filter(rng.normal(size=(*leading, *shape)), scale, axes=(-2, -1))
        return ("time", "y", "x")[-smooth.ndim :], (smooth / smooth.std()).astype(np.float32)

    fields = {"rain": field(12, n_times), "heat": field(20, n_times), "height": field(10), "cover": field(4)}
    cube = xr.Dataset(fields, {"time": np.arange(n_times), "y": np.arange(shape[0]), "x": np.arange(shape[1])})
    cube = cube.assign(height=cube.height + 0.9, cover=(cube.cover + 2).clip(0, 3).astype(np.uint8))
    green = (
        cube.rain * (cube.cover % 3) / 2 + np.cos(cube.heat) - cube.height / 2 + 0.3 * xr.Variable(*field(3, n_times))
    )
    cube["greenness"] = green.where((cube.height > 0) & (xr.Variable(*field(5, n_times)) < 0.5))
    cube.chunk(time=2, y=60, x=90).to_zarr(path, consolidated=False)


def draw(folder, path):
    labels, predictions = (xr.open_zarr(folder / name, consolidated=False) for name in ("cube.zarr", "map.zarr"))
    both = xr.Dataset({"labels": labels.greenness, "predictions": predictions.prediction}).isel(time=0, drop=True)
    grid = both.to_dataarray("map", "greenness").plot(col="map", cmap="YlGn", robust=True, center=False, aspect=1.4)
    grid.set_titles("{value}")
    grid.fig.savefig(path, dpi=100)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_cube(Path(name, "cube.zarr"))
        with (
            LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as cluster,
            Client(cluster),
        ):
            fit_and_map(Path(name))
        if sys.argv[1:]:
            draw(Path(name), sys.argv[1])
