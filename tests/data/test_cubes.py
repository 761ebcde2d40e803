"""xarray in and out. The reference is the table that xarray itself makes of a cube."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import daskboost
from daskboost.data.inputs import cubes
from tests.random_fits import small_cluster

DIMS = "time", "y", "x"
OPTIONS = {"n_estimators": 2, "max_leaves": 4, "subsample": 0.7, "missing_labels": "drop"}  # The draws go by position.


def make_cube():
    rng, shape = np.random.default_rng(0), (6, 14, 11)
    rain, heat = rng.normal(size=(2, *shape)).astype(np.float32)
    rain[rng.random(shape) < 0.3], heat[:, :2] = np.nan, np.nan
    variables = {
        "rain": (DIMS, rain),
        "heat": (DIMS[::-1], heat.T),
        "height": (DIMS[1:], rng.normal(size=shape[1:])),
        "season": ("time", np.arange(6) % 4),
        "cover": (DIMS[1:], rng.choice(["field", "town", "wood"], shape[1:])),
    }
    coordinates = {"time": pd.date_range("2020", periods=6), "y": np.arange(14)[::-1] / 2, "x": np.arange(11)}
    cube = xr.Dataset(variables, coordinates)
    target = (cube.rain.fillna(0) * cube.height + (cube.cover == "town") + cube.season).transpose(*DIMS)
    return cube, target.where(rng.random(shape) < 0.8)


CUBE, TARGET = make_cube()
NUMERIC = ["rain", "heat", "height", "season"]


def table_of(cube):
    return cube.to_dataframe(dim_order=DIMS).reset_index(drop=True)


def on_table(names, labels=TARGET, **options):
    frame, y = table_of(CUBE)[names], labels.values.ravel()
    return daskboost.train(frame[~np.isnan(y)], y[~np.isnan(y)], **OPTIONS | options)


@pytest.mark.parametrize("names", [NUMERIC, list(CUBE)], ids=["numbers", "text"])
@pytest.mark.parametrize("band_bytes", [2**26, 5000, 1000, 100])  # Bands of all, of times, of lines and of cells.
@pytest.mark.parametrize("chunks", [None, {"time": 2, "y": 5, "x": 4}, {"time": -1, "y": 8}], ids=str)
def test_the_model_is_that_of_the_table_for_any_chunks(monkeypatch, names, band_bytes, chunks):
    if band_bytes == 100 and (chunks or names != NUMERIC):
        band_bytes = 2000
    monkeypatch.setattr(cubes, "_MOST_BAND_BYTES", band_bytes)
    X, y = (CUBE[names].chunk(chunks), TARGET.chunk(x=7)) if chunks else (CUBE[names], TARGET)
    assert daskboost.train(X, y, **OPTIONS).to_bytes() == on_table(names).to_bytes()


def test_chunks_that_are_deep_in_time_are_computed_once(monkeypatch):
    monkeypatch.setattr(cubes, "_MOST_BAND_BYTES", 3000)
    seen, X = [], CUBE[NUMERIC].chunk(time=-1, y=7)
    X["rain"] = X.rain.copy(data=X.rain.data.map_blocks(lambda chunk: seen.append(1) or chunk, meta=X.rain.data._meta))
    model = daskboost.train(X, TARGET, memory_limit="200kB", **OPTIONS)
    assert model.to_bytes() == on_table(NUMERIC).to_bytes() and len(seen) == 2


def test_cells_are_matched_by_their_coordinates():
    weights, part = 1 + abs(CUBE.y), TARGET.isel(x=slice(2, 9))
    turned = CUBE[NUMERIC].sortby("y").transpose("x", "time", "y").chunk(y=5)
    model = daskboost.train(turned, part, sample_weight=weights, eval_set=[(CUBE[list(CUBE)[::-1]], TARGET)], **OPTIONS)
    frame, flat = table_of(CUBE.isel(x=slice(2, 9))), weights.broadcast_like(part).transpose(*DIMS).values.ravel()
    every = [(table_of(CUBE), TARGET.values.ravel())]
    expected = daskboost.train(frame[NUMERIC], part.values.ravel(), sample_weight=flat, eval_set=every, **OPTIONS)
    assert model.to_bytes() == expected.to_bytes()


def test_a_data_array_gives_its_extra_dimension_as_columns():
    stacked = CUBE[NUMERIC].to_dataarray("band").chunk(time=4)
    model = daskboost.train(stacked, TARGET, **OPTIONS)
    assert model.to_bytes() == on_table(NUMERIC).to_bytes()
    xr.testing.assert_equal(
        model.predict(stacked.isel(band=[3, 1, 0, 2])).where(CUBE.rain > -9), model.predict(CUBE).where(CUBE.rain > -9)
    )
    table = xr.DataArray(table_of(CUBE)[NUMERIC].to_numpy(), dims=["row", "column"])
    plain = daskboost.train(table, TARGET.values.ravel(), **OPTIONS)
    np.testing.assert_array_equal(plain.predict(table), model.predict(table.values))


def test_a_map_is_lazy_keeps_its_coordinates_and_is_missing_where_nothing_is_known(tmp_path):
    model, is_land = on_table(list(CUBE)), CUBE.x > 1
    lazy = model.predict(CUBE.chunk(time=2, y=5), where=is_land)
    assert isinstance(lazy.data, da.Array) and lazy.dims == DIMS
    lazy.to_zarr(tmp_path / "map.zarr", consolidated=False)
    expected = TARGET.copy(data=model.predict(table_of(CUBE)).reshape(TARGET.shape))
    expected = expected.where(is_land & (CUBE.rain.notnull() | CUBE.heat.notnull()))
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "map.zarr", consolidated=False)["prediction"], expected)
    assert expected.isel(x=5).isnull().any()

    parts = model.predict(CUBE.chunk(y=5), output="contributions", where=is_land)
    assert parts.feature.values.tolist() == [*CUBE, "bias"]
    xr.testing.assert_allclose(parts.sum("feature", skipna=False), expected)
    shifted = model.predict(CUBE, base_margin=CUBE.height, where=is_land)
    xr.testing.assert_allclose(shifted, expected + CUBE.height - model.base_margin[0])


def test_a_classifier_fits_scores_and_maps_classes():
    labels = xr.DataArray(
        np.array(["low", "mid", "top", None])[np.digitize(TARGET, [1, 2, np.inf])], TARGET.coords, DIMS
    )
    X, frame, flat = CUBE[NUMERIC].chunk(time=4), table_of(CUBE)[NUMERIC], labels.values.ravel()
    classifier = daskboost.DaskBoostClassifier(**OPTIONS).fit(X, labels)
    is_labelled, is_known = pd.notna(flat), frame[["rain", "heat"]].notna().any(axis=1)
    expected = daskboost.DaskBoostClassifier(**OPTIONS).fit(frame[is_labelled], flat[is_labelled])
    assert classifier.model_.to_bytes() == expected.model_.to_bytes()
    assert classifier.score(X, labels) == pytest.approx(np.mean((expected.predict(frame) == flat)[is_labelled]))
    assert classifier.predict(X).values.ravel().tolist() == np.where(is_known, expected.predict(frame), None).tolist()
    top = classifier.predict_proba(X).sel({"class": "top"}).values.ravel()
    np.testing.assert_array_equal(top, np.where(is_known, expected.predict_proba(frame)[:, 2], np.nan))


def test_each_runner_and_cv_read_a_cube(monkeypatch):
    monkeypatch.setattr(cubes, "_MOST_BAND_BYTES", 8000)
    X, blocks = CUBE[NUMERIC].chunk(time=-1, y=7), CUBE.y // 2 + 10 * (CUBE.x // 4)
    flat = blocks.broadcast_like(TARGET).transpose(*DIMS).values.ravel()
    expected = daskboost.cv(table_of(CUBE)[NUMERIC], TARGET.values.ravel(), groups=flat, n_folds=2, **OPTIONS)
    with small_cluster() as client:
        for runner in "worker", "resident", "graph":
            model = daskboost.train(X, TARGET, client=client, runner=runner, **OPTIONS)
            assert model.to_bytes() == on_table(NUMERIC).to_bytes()
        assert daskboost.cv(X, TARGET, groups=blocks, n_folds=2, client=client, **OPTIONS).equals(expected)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (CUBE, TARGET, "missing_labels='drop'"),
        (CUBE, TARGET.values, "y must be a DataArray"),
        (CUBE, TARGET.isel(time=0), "'rain' has the dimension 'time', which y lacks"),
        (CUBE.rain, TARGET, "exactly one dimension that y lacks"),
        (CUBE.assign_coords(x=CUBE.x + 0.01), TARGET, "does not have each 'x'"),
        (CUBE, CUBE, "y must be numeric"),
    ],
)
def test_what_is_ambiguous_is_refused(X, y, message):
    with pytest.raises(ValueError, match=message):
        daskboost.train(X, y)
