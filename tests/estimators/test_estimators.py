import dataclasses

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import zarr
from scipy.special import expit, softmax
from sklearn.exceptions import DataConversionWarning, NotFittedError
from sklearn.metrics import accuracy_score, log_loss, ndcg_score, r2_score
from sklearn.utils import compute_sample_weight

from daskboost import DaskBoostClassifier, DaskBoostRanker, DaskBoostRegressor, Dataset, train
from daskboost.options import Options

FEW = {"n_estimators": 5, "learning_rate": 0.3}


def refuse_to_compute(*args, **kwargs):
    raise AssertionError("Something was computed.")


def lazy_series(values, npartitions=3):
    return dd.from_pandas(pd.Series(values), npartitions=npartitions)


COLUMNS = {
    "list": list,
    "object": lambda values: values.astype(object),
    "series": pd.Series,
    "nullable": lambda values: pd.Series(values).convert_dtypes(),
    "category": lambda values: pd.Series(pd.Categorical(values, np.unique(values)[::-1])),
    "polars": pl.Series,
    "dask array": lambda values: da.from_array(values, chunks=((500, 0, 700),)),
    "unknown chunks": lambda values: da.from_array(values, chunks=170)[da.ones(len(values), dtype=bool, chunks=170)],
    "dask series": lazy_series,
    "dask category": lambda values: lazy_series(values, 5).astype("category"),
}


@pytest.mark.parametrize("kind", [DaskBoostRegressor, DaskBoostClassifier, DaskBoostRanker])
def test_every_option_is_a_parameter_and_a_typo_gets_a_suggestion(kind):
    assert kind().get_params().keys() >= {field.name for field in dataclasses.fields(Options)}
    assert repr(kind(max_depth=3)) == f"{kind.__name__}(max_depth=3)"
    with pytest.raises(ValueError, match="Did you mean 'max_leaves'"):
        kind(num_leaves=3)
    with pytest.raises(NotFittedError):
        kind().feature_importances_  # noqa: B018


def test_the_regressor_gives_the_model_of_train(data):
    X, y, _ = data
    rows = {"sample_weight": np.abs(X[:, 2]), "base_margin": X[:, 3], "eval_set": [(X[:99], y[:99])]}
    rows |= {"sample_weight_eval_set": [np.arange(99)], "base_margin_eval_set": [X[:99, 3]]}
    fitted, model = (
        DaskBoostRegressor(**FEW, subsample=0.7).fit(X, y, **rows),
        train(X, y, **FEW, subsample=0.7, **rows),
    )
    assert fitted.model_.to_bytes() == model.to_bytes()
    np.testing.assert_array_equal(fitted.predict(X, n_rounds=2), model.predict(X, n_rounds=2))
    np.testing.assert_array_equal(fitted.apply(X), model.predict(X, output="leaf"))
    assert fitted.feature_importances_.sum() == pytest.approx(1) and fitted.feature_importances_.argmax() == 0


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("labels", ["strings", "booleans", "integers"])
def test_labels_of_any_type_and_container_give_one_model(data, column, labels):
    X, y, words = (array[np.argsort(data[1])] for array in data)  # No chunk has every class.
    values = {"strings": words, "booleans": y > 0, "integers": np.digitize(y, [0, 3]) * 10 - 7}[labels]
    classes, positions = np.unique(values, return_inverse=True)
    given = COLUMNS[column](values)
    fitted = DaskBoostClassifier(**FEW).fit(X, given, eval_set=[(X, given)])
    objective = (
        {"objective": "multi:softprob", "num_class": 3} if len(classes) > 2 else {"objective": "binary:logistic"}
    )
    assert fitted.model_.to_bytes() == train(X, positions, eval_set=[(X, positions)], **objective, **FEW).to_bytes()
    assert fitted.classes_.tolist() == classes.tolist()
    assert fitted.classes_.dtype.kind in {"strings": "OU", "booleans": "b", "integers": "i"}[labels]
    expected = accuracy_score(values, fitted.predict(X))
    assert fitted.score(X, given) == fitted.score(da.from_array(X, 400), given) == pytest.approx(expected)


def test_an_evaluation_set_that_lacks_a_class_keeps_the_training_positions(data):
    X, _, words = data
    X_valid, y_valid = X[words != "high"], words[words != "high"]
    fitted = DaskBoostClassifier(**FEW).fit(X, words, eval_set=[(X_valid, y_valid)])
    expected = log_loss(y_valid, fitted.predict_proba(X_valid), labels=fitted.classes_)
    assert fitted.model_.history["valid_0"]["mlogloss"][-1] == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"eval_set\[0\]: y has the label 'high'"):
        DaskBoostClassifier().fit(X_valid, y_valid, eval_set=[(X, words)])


def logistic(y, margin):
    return expit(margin) - y, expit(margin) * expit(-margin)


def multinomial(y, margin):
    p = softmax(margin, axis=1)
    return p - np.eye(3)[y.astype(int)], 2 * p * (1 - p)


@pytest.mark.parametrize(
    ("objective", "n_classes"),
    [(None, 2), (None, 3), ("multi:softprob", 2), ("multi:softmax", 3), (logistic, 2), (multinomial, 3)],
)
def test_every_prediction_is_lazy_on_dask_input_and_they_agree(data, objective, n_classes):
    X, y, words = data
    fitted = DaskBoostClassifier(objective=objective, **FEW).fit(X, words if n_classes == 3 else y > 0)
    margins, probabilities = fitted.decision_function(X), fitted.predict_proba(X)
    expected = softmax(margins, axis=1) if n_classes == 3 else np.c_[expit(-margins), expit(margins)]
    np.testing.assert_allclose(probabilities, expected)
    np.testing.assert_array_equal(fitted.predict(X), fitted.classes_[expected.argmax(axis=1)])
    for lazy in da.from_array(X, chunks=((500, 0, 700), 3)), dd.from_pandas(pd.DataFrame(X), npartitions=3):
        for method in fitted.predict, fitted.predict_proba, fitted.decision_function, fitted.apply:
            with dask.config.set(scheduler=refuse_to_compute):
                result = method(lazy)
            assert (result.dtype, result.shape[1:]) == (method(X).dtype, method(X).shape[1:])
            np.testing.assert_array_equal(result.compute(), method(X))


@pytest.mark.parametrize("class_weight", ["balanced", {"high": 3.0, "low": 0.5}])
@pytest.mark.parametrize("labels", ["series", "dask array", "dask series"])
@pytest.mark.parametrize("weights", [None, np.asarray, COLUMNS["unknown chunks"]])
def test_class_weights_are_those_of_scikit_learn(data, class_weight, labels, weights):
    X, _, words = data
    own = np.abs(X[:, 2]) if weights else 1.0
    expected = DaskBoostClassifier(**FEW).fit(X, words, compute_sample_weight(class_weight, words) * own)
    fitted = DaskBoostClassifier(class_weight=class_weight, **FEW)
    fitted.fit(da.from_array(X, 400), COLUMNS[labels](words), weights and weights(own))
    assert fitted.model_.to_bytes() == expected.model_.to_bytes()


def test_zarr_and_column_vectors_are_read_as_labels(data):
    X, y, _ = data
    labels = (y > 0).astype(np.int8) + 1
    expected = DaskBoostClassifier(**FEW).fit(X, labels).model_.to_bytes()
    assert DaskBoostClassifier(**FEW).fit(zarr.array(X), zarr.array(labels, chunks=500)).model_.to_bytes() == expected
    for column in da.from_array(labels[:, None], 500), lazy_series(labels).to_frame():
        with pytest.warns(DataConversionWarning):
            assert DaskBoostClassifier(**FEW).fit(da.from_array(X), column).model_.to_bytes() == expected


@pytest.mark.parametrize("dtype", [">i4", ">f8", ">U1"])
def test_labels_may_be_big_endian(data, dtype):
    X, labels = data[0], (data[1] > 0).astype(int).astype(dtype)
    expected = DaskBoostClassifier(**FEW).fit(X, data[1] > 0)
    for given in labels, da.from_array(labels, 500):
        fitted = DaskBoostClassifier(**FEW).fit(X, given)
        assert fitted.model_.to_bytes() == expected.model_.to_bytes()
        assert fitted.score(X, given) == expected.score(X, data[1] > 0)


def test_score_takes_equal_or_new_labels_but_not_another_type(data):
    X, labels = data[0], (data[1] > 0).astype(int)
    fitted, by_text = DaskBoostClassifier(**FEW).fit(X, labels), DaskBoostClassifier(**FEW).fit(X, labels.astype(str))
    for equal in labels > 0, labels * 1.0, labels.astype(object):
        assert fitted.score(X, equal) == accuracy_score(labels, fitted.predict(X))
    assert fitted.score(X, 7 * labels) == accuracy_score(7 * labels, fitted.predict(X))
    for estimator, other in (fitted, labels.astype(str)), (by_text, labels), (by_text, labels.astype(bytes)):
        for rows in X, da.from_array(X, 500):
            with pytest.raises(ValueError, match="of another type than the classes"):
                estimator.score(rows, other)
    with pytest.raises(ValueError, match="continuous"):
        fitted.score(X, data[1])


def test_a_custom_objective_is_judged_by_log_loss(data):
    X, labels = data[0], data[1] > 1
    fitted = DaskBoostClassifier(objective=logistic, n_estimators=30, early_stopping_rounds=3)
    fitted.fit(X[:800], labels[:800], eval_set=[(X[800:], labels[800:])])
    expected = log_loss(labels[800:], fitted.predict_proba(X[800:]))
    assert min(fitted.model_.history["valid_0"]["logloss"]) == pytest.approx(expected)
    assert fitted.model_.n_rounds > 10


def test_a_resumed_fit_with_a_custom_objective_keeps_its_metric(data, tmp_path):
    rows, options = (data[0], data[1] > 1), FEW | {"objective": logistic}
    expected = DaskBoostClassifier(**options).fit(*rows, eval_set=[rows])
    for callbacks in [lambda progress: progress.round == 2], None:
        fitted = DaskBoostClassifier(**options, checkpoint_dir=tmp_path, callbacks=callbacks)
        fitted.fit(*rows, eval_set=[rows])
    assert fitted.model_.history == expected.model_.history


def test_a_dataset_can_stand_for_the_rows(data):
    X, y, _ = data
    binned = Dataset(X, y > 0)
    fitted = DaskBoostClassifier(**FEW).fit(binned, eval_set=[binned])
    np.testing.assert_array_equal(fitted.predict_proba(X), DaskBoostClassifier(**FEW).fit(X, y > 0).predict_proba(X))
    with pytest.raises(ValueError, match="class_weight cannot reweight a Dataset"):
        DaskBoostClassifier(class_weight="balanced").fit(binned)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_r_squared_is_that_of_scikit_learn_on_any_chunks(data, offset):
    X, y, weights = data[0], data[1] + offset, np.abs(data[0][:, 2]) * (np.arange(1200) >= 500)
    fitted = DaskBoostRegressor(**FEW).fit(X, y)
    expected = pytest.approx(r2_score(y, fitted.predict(X), sample_weight=weights))
    assert fitted.score(X, y, weights) == expected
    assert fitted.score(da.from_array(X, ((500, 0, 700), 4)), lazy_series(y), da.from_array(weights, 77)) == expected
    assert fitted.score(dd.from_pandas(pd.DataFrame(X), npartitions=3), lazy_series(y), weights) == expected
    with pytest.raises(ValueError, match="X has 1200 rows, but the length of y is 5"):
        fitted.score(X, y[:5])


def test_the_ranker_scores_by_ndcg_over_queries_that_span_chunks(data):
    X, relevance, qid = data[0], np.digitize(data[1], [-1, 1, 3]), np.arange(1200) // 20
    fitted = DaskBoostRanker(**FEW).fit(X, relevance, qid=qid, eval_set=[(X, relevance)], eval_qid=[qid])
    for k in None, 3:
        expected = pytest.approx(
            ndcg_score(2.0 ** relevance.reshape(-1, 20) - 1, fitted.predict(X).reshape(-1, 20), k=k)
        )
        assert fitted.score(X, relevance, qid=qid, k=k) == expected
        assert fitted.score(da.from_array(X, 333), lazy_series(relevance), qid=da.from_array(qid, 70), k=k) == expected
    assert fitted.score(X, relevance, qid=qid) == fitted.model_.history["valid_0"]["ndcg"][-1] > 0.9
    for call in fitted.fit, fitted.score:
        with pytest.raises(ValueError, match="needs qid"):
            call(X, relevance)


def test_feature_names_follow_the_latest_fit(data):
    X, y, _ = data
    frame = pd.DataFrame(X, columns=list("abcd"))
    fitted = DaskBoostRegressor(**FEW).fit(dd.from_pandas(frame, npartitions=2), y)
    assert fitted.feature_names_in_.tolist() == list("abcd")
    np.testing.assert_array_equal(fitted.predict(frame[list("dcba")]), fitted.predict(X))
    assert not hasattr(fitted.fit(X, y), "feature_names_in_")


@pytest.mark.parametrize("kind", [DaskBoostRegressor, DaskBoostClassifier])
def test_warm_start_adds_rounds_up_to_the_total(data, kind):
    X, y = data[0], data[1 if kind is DaskBoostRegressor else 2]
    fitted = kind(warm_start=True, **FEW).fit(X, y).set_params(n_estimators=8).fit(X, y).fit(X, y)
    at_once = kind(**FEW | {"n_estimators": 8}).fit(X, y)
    np.testing.assert_allclose(fitted.model_.predict(X), at_once.model_.predict(X), atol=1e-5)
    with pytest.raises(ValueError, match="n_estimators must be an integer ≥ 8"):
        fitted.set_params(n_estimators=7).fit(X, y)
    assert fitted.set_params(warm_start=False).fit(X, y).model_.n_rounds == 7


@pytest.mark.filterwarnings("ignore:.*found no split")
@pytest.mark.parametrize("n_classes", [2, 3])
def test_partial_fit_learns_a_class_that_the_first_batch_lacks(data, n_classes):
    X, words = data[0], data[2] if n_classes == 3 else np.where(data[1] > 0, "high", "low")
    fitted = DaskBoostClassifier(**FEW).partial_fit(X[words == "low"], words[words == "low"], classes=np.unique(words))
    for _ in range(3):
        fitted.partial_fit(X, words)
    assert fitted.model_.n_rounds == 20 and fitted.score(X, words) > 0.85
    with pytest.raises(ValueError, match="'other', which is not among the classes"):
        fitted.partial_fit(X, np.full(len(X), "other"))
    with pytest.raises(ValueError, match="not the same as on the first call"):
        fitted.partial_fit(X, words, classes=["a", "b"])
    assert fitted.model_.n_rounds == 20


def test_each_partial_fit_samples_other_columns(data):
    fitted = DaskBoostRegressor(n_estimators=1, colsample_bytree=0.25, random_state=3)
    for _ in range(12):
        fitted.partial_fit(data[0], data[0].sum(axis=1))
    assert np.count_nonzero(fitted.feature_importances_) >= 3


def test_a_numpy_generator_can_be_the_seed(data):
    fits = [DaskBoostRegressor(**FEW, subsample=0.5, random_state=np.random.RandomState(seed)) for seed in (1, 1, 2)]
    first, same, other = (estimator.fit(*data[:2]).model_.to_bytes() for estimator in fits)
    assert first == same != other


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0.5, 1, 2, 3], {}, "continuous"),
        (["a", None, "b", "a"], {}, "nulls"),
        (np.ma.masked_equal([0, 1, 2, 1], 2), {}, "nulls"),
        (da.from_array(np.array([0, 1, 1, np.nan]), 2), {}, "NaN"),
        (["a", 1, "b", 2], {}, "mixes types"),
        ([1, 1, 1, 1], {}, "at least two classes"),
        (np.arange(20_000), {}, "number of classes"),
        ([0, 1, 2, 1], {"objective": "binary:logistic"}, "takes two classes"),
        ([0, 1, 2, 1], {"objective": "reg:squarederror"}, "classifier's objective"),
        ([0, 1, 2, 1], {"num_class": 4}, "there are 3 classes"),
        ([0, 1, 2, 1], {"scale_pos_weight": 2}, "would be ignored"),
        ([0, 1, 0, 1], {"class_weight": {"1": 2}}, "class_weight names"),
        ([0, 1, 0, 1], {"class_weight": {1: -2}}, r"class_weight\[1\]"),
        ([0, 1, 0, 1], {"class_weight": "even"}, "'balanced' or a dict"),
    ],
)
def test_bad_labels_and_options_are_refused_by_name(labels, options, message):
    estimator = DaskBoostClassifier(**options)
    with pytest.raises(ValueError, match=message):
        estimator.fit(np.eye(4), labels)
    assert not hasattr(estimator, "classes_")
