"""The exchange of models with XGBoost. These tests run under every release from 1.7 on."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from numpy.testing import assert_allclose, assert_array_equal

import daskboost
from daskboost import from_xgboost

RELEASE = tuple(map(int, xgboost.__version__.split(".")[:2]))
OBJECTIVES = {
    "reg:squarederror": {},
    "reg:absoluteerror": {},
    "reg:pseudohubererror": {"huber_slope": 2.5},
    "reg:quantileerror": {"quantile_alpha": 0.3},
    "reg:gamma": {},
    "reg:tweedie": {"tweedie_variance_power": 1.2},
    "reg:logistic": {},
    "binary:logistic": {"scale_pos_weight": 2.0},
    "count:poisson": {},
    "multi:softprob": {"num_class": 3},
    "multi:softmax": {"num_class": 3},
    "rank:ndcg": {},
}
if RELEASE < (2, 0):
    del OBJECTIVES["reg:quantileerror"]
LEARNING = {
    "defaults": "plain",
    "n_estimators": 6,
    "learning_rate": 0.3,
    "grow_policy": "depthwise",
    "max_depth": 4,
    "max_leaves": 0,
    "min_child_weight": 0.1,
    "min_child_samples": 1,
    "reg_lambda": 1.0,
}
N_ROWS = 800
QID = np.arange(N_ROWS) // 20


def make_data(objective="reg:squarederror", as_frame=False):
    """Float64 columns with missing values, of which the last two are categorical."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(N_ROWS, 2)), rng.choice([1, 4, 9], N_ROWS), rng.integers(12, size=N_ROWS)])
    score = X[:, 0] + np.sin(3 * X[:, 1]) + (X[:, 2] == 4) + np.cos(X[:, 3] * 2)
    absent = rng.random(X.shape) < 0.1
    X[absent] = np.nan
    score += 2 * absent[:, 1] - 2 * absent[:, 2]
    y = np.digitize(score, [0, 1]) if objective.startswith(("multi", "rank")) else np.exp(score / 3)
    if as_frame:
        X = pd.DataFrame(X, columns=["a", "b c", "word", "number"])
        X["word"] = X["word"].map({1: "z", 4: "B", 9: "apple"}).astype("category")
        X["number"] = pd.Categorical.from_codes(X["number"].fillna(-1).astype(int), np.arange(50, -70, -10))
    return X, (score > 0 if "logistic" in objective else y)


def matrix(X, y=None, **arguments):
    types = None if isinstance(X, pd.DataFrame) else ["q", "q", "c", "c"]
    return xgboost.DMatrix(X, y, feature_types=types, enable_categorical=True, **arguments)


def assert_alike(model, booster, X):
    assert_allclose(model.predict(X), booster.predict(matrix(X)), rtol=1e-5, atol=2e-6)
    assert_allclose(model.predict(X, output="contributions"), booster.predict(matrix(X), pred_contribs=True), atol=1e-4)


@pytest.fixture(autouse=True)
def names_that_old_releases_rely_on(monkeypatch):
    """NumPy 2 and scikit-learn 1.8 removed them."""
    if RELEASE < (3, 1):
        monkeypatch.setattr(np, "NaN", np.nan, raising=False)
        monkeypatch.setattr(xgboost.XGBRegressor, "_estimator_type", "regressor", raising=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def like(X):
    """Before 3.1, XGBoost knows a category only by its position in the dtype."""
    return {"like": X} if RELEASE < (3, 1) and isinstance(X, pd.DataFrame) else {}


def export(model, path, **arguments):
    model.to_xgboost(path, **arguments)
    json.loads(path.read_bytes(), parse_constant=pytest.fail)
    return xgboost.Booster(model_file=path)


@pytest.mark.parametrize("as_frame", [False, True])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_an_imported_model_predicts_the_same_and_exports_again(objective, as_frame, path):
    X, y = make_data(objective, as_frame)
    data = matrix(X, y, qid=QID if objective == "rank:ndcg" else None)
    booster = xgboost.train(
        {"objective": objective, "max_depth": 4, "tree_method": "hist", **OBJECTIVES[objective]}, data, 6
    )
    booster.save_model(path)
    model = from_xgboost(path, **like(X))
    assert model.objective.items() >= OBJECTIVES[objective].items()
    assert_alike(model, booster, X)
    assert_alike(model, export(model, path), X)


@pytest.mark.parametrize("as_frame", [False, True])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_xgboost_predicts_the_same_from_a_trained_model(objective, as_frame, path):
    X, y = make_data(objective, as_frame)
    given = {"qid": QID} if objective == "rank:ndcg" else {}
    given |= {} if as_frame else {"categorical_features": [2, 3]}
    model = daskboost.train(X, y, objective=objective, **LEARNING, **OBJECTIVES[objective], **given)
    booster = export(model, path, **like(X))
    assert_alike(model, booster, X)
    assert_array_equal(model.predict(X, output="leaf"), booster.predict(matrix(X), pred_leaf=True))
    assert_allclose(from_xgboost(path).predict(X), model.predict(X), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("options", [{"dropout_rate": 0.4}, {"tree_method": "exact"}, {"max_bin": 1000}])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_other_kinds_of_training_export(options, dtype, path):
    X, y = make_data()
    model = daskboost.train(X.astype(dtype), y, categorical_features=[2, 3], **LEARNING, **options)
    assert_alike(model, export(model, path), X)


def test_an_imported_model_can_be_trained_further(path):
    X, y = make_data(as_frame=True)
    xgboost.train({"max_depth": 3, "tree_method": "hist"}, matrix(X, y), 3).save_model(path)
    imported = from_xgboost(path, **like(X))
    model = daskboost.train(X, y, init_model=imported, **LEARNING)
    assert_allclose(model.predict(X, n_rounds=3), imported.predict(X))
    assert np.std(model.predict(X) - y) < 0.7 * np.std(imported.predict(X) - y)
    assert_alike(model, export(model, path), X)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "parameters",
    [
        {"booster": "dart", "rate_drop": 0.5},
        {"num_parallel_tree": 3, "subsample": 0.6, "objective": "multi:softprob", "num_class": 3},
        {"tree_method": "exact", "gamma": 3.0},
        {"grow_policy": "lossguide", "max_leaves": 40, "max_depth": 0, "tree_method": "hist"},
    ],
)
def test_other_kinds_of_xgboost_model_import(parameters, path):
    X, y = make_data("multi")
    booster = xgboost.train(parameters, xgboost.DMatrix(X, y), 5)
    booster.save_model(path)
    assert_allclose(from_xgboost(path).predict(X), booster.inplace_predict(X), rtol=1e-5, atol=2e-6)


def test_the_older_layout_of_dart_and_base_score_imports(path):
    X, y = make_data()
    booster = xgboost.train({"base_score": 0.5}, xgboost.DMatrix(X, y), 2)
    document = json.loads(booster.save_raw("json"))
    learner = document["learner"]
    learner["gradient_booster"] = {"name": "dart", "gbtree": learner["gradient_booster"], "weight_drop": [0.5, 0.5]}
    learner["learner_model_param"]["base_score"] = "5E-1"
    path.write_text(json.dumps(document))
    assert_allclose(from_xgboost(path).predict(X), 0.25 + booster.inplace_predict(X) / 2, rtol=1e-5)


def test_an_early_stopped_model_predicts_as_the_object_that_saved_it(path):
    X, y = make_data()
    estimator = xgboost.XGBRegressor(early_stopping_rounds=3).fit(X, y, eval_set=[(X, y[::-1])], verbose=False)
    estimator.get_booster().save_model(path)
    assert_allclose(from_xgboost(path).predict(X), estimator.get_booster().inplace_predict(X), rtol=1e-5)
    estimator.save_model(path)
    assert_allclose(from_xgboost(path).predict(X), estimator.predict(X), rtol=1e-5)


def test_float64_values_beside_a_threshold_go_as_their_float32_does(path):
    X, y = make_data()
    booster = xgboost.train({}, xgboost.DMatrix(X[:, :1], y), 10)
    booster.save_model(path)
    model = from_xgboost(path)
    at = np.unique(model.thresholds()[1])
    rows = np.concatenate([at, np.nextafter(at, np.inf), np.nextafter(at, -np.inf)])[:, None]
    for other in (booster, export(model, path)):
        assert_array_equal(model.predict(rows, output="leaf"), other.predict(xgboost.DMatrix(rows), pred_leaf=True))


def test_missing_zero_reads_sparse_rows_as_xgboost_does(path):
    X = scipy.sparse.random(500, 10, density=0.3, format="csr", random_state=0)
    booster = xgboost.train({}, xgboost.DMatrix(X, (X != 0) @ np.arange(10.0)), 5)
    booster.save_model(path)
    model = from_xgboost(path, missing=0)
    assert_allclose(model.predict(X), booster.inplace_predict(X), rtol=1e-5)
    with pytest.warns(UserWarning, match="missing=0"):
        model.to_xgboost(path)


@pytest.mark.parametrize(
    "shape",
    [
        {"n_leaves": (9, 0, 1, 30)},
        {"n_leaves": ()},
        {"n_outputs": 3},
        {"objective": {"name": "binary:logistic"}, "base_margin": [18.0]},
        {"objective": {"name": "binary:logistic"}, "base_margin": [-18.0]},
    ],
)
def test_odd_models_export_and_come_back(shape, random_model, random_rows, path):
    levels = (None, None, (7, 0, 3), tuple(range(20)))
    model = random_model(levels=levels, thresholds=np.array([-np.inf, 1 + 2.0**-24, np.inf]), **shape)
    X = random_rows(model, 300)
    X[:2, :2] = np.finfo(np.float32).max * np.array([[1], [-1]])
    expected = model.predict(X, output="margin")
    assert_allclose(export(model, path).predict(matrix(X), output_margin=True), expected, rtol=1e-5, atol=2e-6)
    assert_allclose(from_xgboost(path).predict(X, output="margin"), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_a_custom_objective_exports_its_margins(n_outputs, random_model, random_rows, path):
    objective = {"name": "custom"} | ({"num_class": 3} if n_outputs > 1 else {})
    model = random_model(n_outputs=n_outputs, objective=objective, thresholds=np.array([1 + 2.0**-24]))
    X = random_rows(model, 50)
    with pytest.warns(UserWarning, match="custom objective"):
        assert_allclose(export(model, path).inplace_predict(X), model.predict(X), atol=1e-5)


def test_categories_that_training_never_saw_can_be_listed(random_model, path):
    model = random_model(levels=(("b", "d"), (5, 7)), names=["word", "number"])
    X = pd.DataFrame({"word": ["a", "b", "c", "d", None], "number": [7, 5, 6, 6, 1]}).astype("category")
    model.to_xgboost(path, like=X[:0])
    assert_allclose(xgboost.Booster(model_file=path).inplace_predict(X), model.predict(X), atol=1e-5)


@pytest.mark.skipif(RELEASE < (3, 4), reason="earlier releases cut such names short")
def test_category_names_beyond_ascii_cross_both_ways(random_model, path):
    words = ("zé", "b", "日本", "", "z")
    model = random_model(levels=(words,), names=["word"])
    X = pd.DataFrame({"word": pd.Categorical(words)})
    assert_allclose(export(model, path).inplace_predict(X), model.predict(X), atol=1e-5)
    assert from_xgboost(path).schema.levels == (words,)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"levels": (None,), "names": ["when"], "thresholds": np.array([1.7e9 + 0.5])}, "float32.*'when'"),
        ({"levels": ((0.5, 1.5),), "names": ["size"]}, "categories of column 'size'"),
        ({"levels": ((-1, 1),)}, "categories of column 0"),
        ({"n_leaves": (1,), "base_margin": [1e60]}, "overflow"),
    ],
)
def test_what_xgboost_cannot_express_is_refused(shape, message, random_model, path):
    with pytest.raises(ValueError, match=message):
        random_model(**shape).to_xgboost(path)
    assert not path.exists()


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"booster": "gblinear"}, "gblinear"),
        ({"objective": "survival:cox"}, "survival:cox"),
        ({"objective": "multi:softprob", "num_class": 3, "multi_strategy": "multi_output_tree"}, "multi_output_tree"),
    ],
)
def test_what_daskboost_cannot_express_is_refused(parameters, message, path):
    if RELEASE < (2, 0) and len(parameters) > 1:
        pytest.skip("XGBoost 2.0 added these")
    xgboost.train(parameters, xgboost.DMatrix(*make_data("multi")), 2).save_model(path)
    with pytest.raises(ValueError, match=message):
        from_xgboost(path)


@pytest.mark.parametrize("dump_format", ["json", "text"])
def test_a_dump_is_called_one(dump_format, path):
    xgboost.train({}, xgboost.DMatrix(*make_data()), 2).dump_model(str(path), dump_format=dump_format)
    with pytest.raises(ValueError, match=r"is .* dump.*save_model"):
        from_xgboost(path)


def cylinders(labels):
    """A number, and integer categories that are not their own codes."""
    rng = np.random.default_rng(0)
    codes, size = rng.integers(4, size=N_ROWS), rng.normal(size=N_ROWS)
    X = pd.DataFrame({0: size, 1: pd.Categorical.from_codes(codes, [2, 3, 6, 80])}).set_axis(labels, axis=1)
    return X, size + np.array([0.0, 5, 1, 9])[codes]


LABELS = [range(2), [7, 1], ["a", "b"], pd.MultiIndex.from_tuples([("pay", "a"), ("pay", 2)])]


@pytest.mark.parametrize("labels", LABELS)
def test_integer_categories_export_under_any_labels(labels, path):
    X, y = cylinders(labels)
    model = daskboost.train(X, y, **LEARNING)
    assert_alike(model, export(model, path), X)
    assert_allclose(from_xgboost(path).predict(X), model.predict(X), atol=1e-5)
    X.isetitem(1, X.iloc[:, 1].cat.set_categories([80, 1, 6, 3, 2]))
    assert_alike(model, export(model, path, like=X[:0]), X)


@pytest.mark.parametrize("labels", LABELS)
def test_integer_categories_import_under_any_labels(labels, path):
    X, y = cylinders(labels)
    booster = xgboost.train({"tree_method": "hist"}, matrix(X, y), 4)
    document = json.loads(booster.save_raw("json"))
    if document["learner"]["gradient_booster"]["model"].pop("cats", None):
        booster.save_model(path)
        assert_alike(from_xgboost(path), booster, X)
        with pytest.raises(ValueError, match="like would be ignored"):
            from_xgboost(path, like=X)
    path.write_text(json.dumps(document))
    assert_alike(from_xgboost(path, like=X[:0]), booster, X)
    nameless = daskboost.Model.from_bytes(from_xgboost(path).to_bytes())
    with pytest.raises(ValueError, match=r"only their codes.*like=frame"):
        nameless.predict(X)
    codes = np.column_stack([X.iloc[:, 0], X.iloc[:, 1].cat.codes])
    assert_allclose(nameless.predict(codes), booster.predict(matrix(X)), atol=1e-5)
    assert_allclose(export(nameless, path).inplace_predict(codes), nameless.predict(codes), atol=1e-5)


@pytest.mark.skipif(RELEASE < (3, 1), reason="earlier releases do not match categories by value")
def test_a_model_of_an_array_takes_the_same_values_in_a_frame(path):
    X, y = cylinders(range(2))
    model = daskboost.train(X.to_numpy(float), y, categorical_features=[1], **LEARNING)
    for rows in (X, X.to_numpy(float)):
        assert_allclose(export(model, path).inplace_predict(rows), model.predict(X), atol=1e-5)


def test_a_constrained_ordered_column_exports_as_categories(path):
    X, y = cylinders(["a", "b"])
    X["b"] = X["b"].cat.reorder_categories([2, 6, 3, 80], ordered=True).mask(X["a"] > 1)
    model = daskboost.train(X, y, monotone_constraints={"b": 1}, **LEARNING)
    assert_alike(model, export(model, path), X)
    X["b"] = X["b"].cat.add_categories([5]).fillna(5)
    assert_alike(model, export(model, path, like=X), X)


def test_damaged_files_are_refused(path):
    booster = xgboost.train({}, xgboost.DMatrix(*make_data()), 1)
    content = booster.save_raw("json")
    for changed, message in [
        (content[:-5], "truncated"),
        (b"{}", "not an XGBoost model"),
        (content.replace(b'"left_children":[1,', b'"left_children":[0,'), "child index"),
        (content.replace(b'"split_indices":[', b'"split_indices":[9,'), "feature index"),
        (content.replace(b'"tree_info":[0', b'"tree_info":[1'), "output"),
    ]:
        path.write_bytes(changed)
        with pytest.raises(ValueError, match=message):
            from_xgboost(path)
