"""Row arguments are matched by position, and are refused if their indexes or graphs show different orders."""

import operator

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, r2_score

import daskboost
from daskboost import DaskBoostClassifier, DaskBoostRanker, DaskBoostRegressor

N = 900
rng = np.random.default_rng(0)
table = pd.DataFrame({"a": rng.normal(size=N), "b": rng.normal(size=N), "k": rng.integers(0, 30, N)})
table = table.assign(y=2 * table.a + table.b, w=rng.uniform(0.5, 2, N), grade=lambda t: np.digitize(t.y, [-1, 1]))
FEATURES, FEW = ["a", "b"], {"n_estimators": 4, "learning_rate": 0.5}
REFUSED = "different orders"


def fit(X, y, **others):
    return daskboost.train(X, y, **FEW, **others)


def lazily(rows, npartitions=4):
    return dd.from_pandas(rows, npartitions, sort=False)


def shuffled(rows, seed=1):
    return rows.sample(frac=1, random_state=seed)


HOLDERS = {
    "pandas": lambda X, y: (X, y),
    "dask": lambda X, y: (lazily(X), lazily(y)),
    "other partitions": lambda X, y: (lazily(X), lazily(y, 7)),
    "lazy X": lambda X, y: (lazily(X), y),
    "lazy y": lambda X, y: (X, lazily(y)),
}
INDEXES = {
    "default": table.index,
    "numbers": pd.Index(rng.permutation(10 * N)[:N]),
    "text": pd.Index([f"row {i}" for i in range(N)]),
    "dates": pd.date_range("2024-01-01", periods=N, freq="h", tz="UTC"),
    "repeated": pd.Index(table.k),
}
REORDERINGS = {
    "shuffled": shuffled,
    "reversed": lambda rows: rows.iloc[::-1],
    "rotated": lambda rows: rows.iloc[np.roll(np.arange(N), N // 4)],
    "one swap": lambda rows: rows.iloc[[N - 1, *range(1, N - 1), 0]],
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("index", INDEXES)
def test_another_order_is_refused_however_the_rows_are_held(holder, index):
    rows = table.set_axis(INDEXES[index])
    for reorder in REORDERINGS.values():
        for X, y in (rows[FEATURES], reorder(rows.y)), (reorder(rows[FEATURES]), rows.y):
            with pytest.raises(ValueError, match=f"X and y .*{REFUSED}"):
                fit(*HOLDERS[holder](X, y))


@pytest.mark.parametrize(
    ("own", "other"),
    [
        (pd.Index(np.arange(N) - 5, "int32"), lambda index: index.astype("Int64")),
        (INDEXES["numbers"], lambda index: index.astype(float)),
        (INDEXES["numbers"], lambda index: index.astype(object)),
        (INDEXES["text"], pd.CategoricalIndex),
        (INDEXES["dates"], lambda index: index.as_unit("s").tz_convert("Asia/Tokyo")),
        (pd.MultiIndex.from_arrays([table.k, INDEXES["text"]]), lambda index: index),
    ],
)
def test_equal_labels_are_recognised_in_any_type(own, other):
    X, y = table[FEATURES].set_axis(own), table.y.set_axis(other(own))
    assert fit(X, y).to_bytes() == fit(X, y.to_numpy()).to_bytes()
    with pytest.raises(ValueError, match=REFUSED):
        fit(X, y.iloc[::-1])


@pytest.mark.parametrize("holder", HOLDERS)
def test_two_different_samples_of_a_table_are_refused(holder):
    with pytest.raises(ValueError, match=REFUSED):
        fit(*HOLDERS[holder](shuffled(table[FEATURES])[:700], shuffled(table.y, 2)[:700]))


@pytest.mark.parametrize("holder", HOLDERS)
def test_indexes_that_are_reset_shifted_or_unrelated_match_by_position(holder):
    rows = shuffled(table)[:700]
    X, y = rows[FEATURES], rows.y
    expected = fit(X, y.to_numpy()).to_bytes()
    for pair in [
        (X, y.reset_index(drop=True)),
        (X.reset_index(drop=True), y),
        (X.set_axis(shuffled(table, 3).index[:701][:-1]), y.set_axis(shuffled(table, 3).index[:701][1:])),
        (X.set_axis(pd.Index(rng.permutation(N)[:700], name="customer")), y),
    ]:
        assert fit(*HOLDERS[holder](*pair)).to_bytes() == expected
    assert fit(lazily(X), lazily(y, 3).reset_index(drop=True)).to_bytes() == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_reset_after_a_shuffle_of_all_rows_is_told_from_a_shuffle_of_one_argument(seed):
    rows = shuffled(table.assign(noise=np.random.default_rng(seed + 1).normal(size=N)), seed)
    X, words = rows[FEATURES].assign(k=rows.k.astype(str)), rows.grade.astype(str)
    expected = fit(X, rows.y.to_numpy()).to_bytes()
    assert fit(X, rows.y.reset_index(drop=True)).to_bytes() == expected
    assert fit(X.reset_index(drop=True), rows.y).to_bytes() == expected
    assert DaskBoostClassifier(**FEW).fit(X, words.reset_index(drop=True), rows.w).score(X, words) > 0.8
    with pytest.raises(ValueError, match=REFUSED):  # Nothing shows which is meant.
        fit(X, rows.noise.reset_index(drop=True))
    by_label = table.sort_values("y", ignore_index=True)
    with pytest.raises(ValueError, match=REFUSED):  # Sorting makes the wrong pairs look related too.
        fit(by_label[FEATURES].sort_values("a"), by_label.y)


@pytest.mark.parametrize("name", ["filtered", "shuffled", "sampled"])
def test_rows_that_are_split_together_after_a_reset_match_by_position(name):
    rows = {"filtered": table[table.k > 3], "shuffled": shuffled(table), "sampled": shuffled(table)[:700]}[name]
    # A filter keeps the order, so there the indexes settle it even if y does not depend on X.
    X, y = rows[FEATURES].reset_index(drop=True), rows.w if name == "filtered" else rows.y
    for chosen in np.r_[:200, 400:700], np.random.default_rng(5).permutation(700)[:500]:
        part, labels, weights = X.iloc[chosen], y.iloc[chosen], rows.w.iloc[chosen]
        expected = fit(part, labels.to_numpy(), sample_weight=weights.to_numpy()).to_bytes()
        assert fit(part, labels, sample_weight=weights).to_bytes() == expected
        with pytest.raises(ValueError, match=REFUSED):
            fit(part, labels, sample_weight=shuffled(weights))
        with pytest.raises(ValueError, match=REFUSED):
            fit(part, shuffled(labels))


@pytest.mark.parametrize("hold", [lambda rows: rows, lazily])
def test_every_call_compares_every_argument(hold):
    rows = table.sort_values("k")
    X, y, grade, qid = (hold(rows[name]) for name in (FEATURES, "y", "grade", "k"))
    wrong = {name: hold(shuffled(rows[name])) for name in ("y", "w", "grade", "k")}
    regressor, classifier = DaskBoostRegressor(**FEW).fit(X, y), DaskBoostClassifier(**FEW).fit(X, grade)
    ranker = DaskBoostRanker(**FEW).fit(X, grade, qid=qid)
    for call in [
        lambda: fit(X, y, sample_weight=wrong["w"]),
        lambda: fit(rows[FEATURES].to_numpy(), y, sample_weight=wrong["w"]),
        lambda: fit(X, y, base_margin=wrong["w"].to_frame()),
        lambda: fit(X, grade, qid=wrong["k"], objective="rank:ndcg"),
        lambda: fit(X, y, eval_set=[(X, wrong["y"])]),
        lambda: fit(X, y, eval_set=[(X, y)], sample_weight_eval_set=[wrong["w"]]),
        lambda: fit(X, wrong["y"], tree_method="exact"),
        lambda: daskboost.cv(X, wrong["y"]),
        lambda: daskboost.Dataset(X, wrong["y"]),
        lambda: DaskBoostClassifier().fit(X, wrong["grade"]),
        lambda: DaskBoostClassifier().fit(X, grade, eval_set=[(X, wrong["grade"])]),
        lambda: DaskBoostClassifier(class_weight="balanced").fit(X, grade, wrong["w"]),
        lambda: regressor.score(X, wrong["y"]),
        lambda: regressor.score(X, shuffled(rows.y)),
        lambda: regressor.score(X, lazily(rows.y.iloc[::-1])),
        lambda: classifier.score(X, grade, wrong["w"]),
        lambda: ranker.score(X, wrong["grade"], qid=qid),
        lambda: np.asarray(regressor.predict(X, base_margin=wrong["w"])),
        lambda: np.asarray(regressor.predict(X, base_margin=shuffled(rows.w))),
    ]:
        with pytest.raises(ValueError, match=REFUSED):
            call()


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_frame_of_margins_for_several_classes_is_compared_too(holder):
    margins, options = table[["a", "b", "w"]], {"objective": "multi:softprob"}
    expected = fit(table[FEATURES], table.grade, base_margin=margins.to_numpy(), **options)
    X, given = HOLDERS[holder](table[FEATURES], margins)
    assert fit(X, table.grade, base_margin=given, **options).to_bytes() == expected.to_bytes()
    predicted = expected.predict(table[FEATURES], base_margin=margins.to_numpy())
    np.testing.assert_array_equal(np.asarray(expected.predict(X, base_margin=given)), predicted)
    X, wrong = HOLDERS[holder](table[FEATURES], shuffled(margins))
    with pytest.raises(ValueError, match=REFUSED):
        fit(X, table.grade, base_margin=wrong, **options)
    with pytest.raises(ValueError, match=REFUSED):
        np.asarray(expected.predict(X, base_margin=wrong))


def reorderings_in_dask():
    frame, names = lazily(table, 6), lazily(pd.DataFrame({"k": range(30), "name": 1.0}), 5)
    return frame.shuffle("k"), frame.set_index("k", drop=False), frame.merge(names, on="k")


def test_scores_after_a_shuffle_or_join_are_those_of_the_table():
    X = table[FEATURES]
    regressor, classifier = DaskBoostRegressor(**FEW).fit(X, table.y), DaskBoostClassifier(**FEW).fit(X, table.grade)
    r2 = r2_score(table.y, regressor.predict(X), sample_weight=table.w)
    accuracy = accuracy_score(table.grade, classifier.predict(X))
    for frame in reorderings_in_dask():
        assert regressor.score(frame[FEATURES], frame.y, frame.w) == pytest.approx(r2)
        assert regressor.score(frame[FEATURES], frame.y.repartition(npartitions=2), frame.w) == pytest.approx(r2)
        assert classifier.score(frame[FEATURES], frame.grade) == pytest.approx(accuracy)
        for arrays in (frame[FEATURES].values, frame.y.values), (frame[FEATURES], frame.y.values):
            for call in regressor.score, fit:
                with pytest.raises(ValueError, match=r"separate runs of a shuffle.*the whole table"):
                    call(*arrays)
        whole = frame.persist()
        assert regressor.score(whole[FEATURES].values, whole.y.values, whole.w) == pytest.approx(r2)


def mean_errors(frame):
    """Two calls that each pair a frame with an array that is taken from it, and what they must give."""
    regressor = DaskBoostRegressor(**FEW).fit(table[FEATURES], table.y)
    X, y, predicted = frame.drop(columns="y"), frame.y.values, regressor.predict(table[FEATURES])
    return [
        (lambda: regressor.score(X, y), r2_score(table.y, predicted)),
        (lambda: abs(regressor.predict(X) - y).mean().compute(), abs(predicted - table.y).mean()),
    ]


@pytest.mark.parametrize("method", ["disk", "tasks"])
@pytest.mark.parametrize("broadcast", [False, True])
def test_an_array_whose_join_runs_on_other_partitions_is_refused(tmp_path, method, broadcast):
    lazily(table, 9).to_parquet(tmp_path)
    with dask.config.set({"dataframe.shuffle.method": method}):
        frame = dd.read_parquet(tmp_path).merge(lazily(table[["k"]].drop_duplicates(), 2), broadcast=broadcast)
        for call, _ in mean_errors(frame):
            with pytest.raises(ValueError, match="separate runs"):
                call()


def test_an_array_whose_shuffle_repeats_its_order_is_taken():
    for call, expected in mean_errors(lazily(table).shuffle("k", shuffle_method="tasks")):
        assert call() == pytest.approx(expected)


def test_a_ranker_scores_a_frame_that_dask_sorts_by_query():
    rows = table.sort_values("k")
    ranker = DaskBoostRanker(**FEW).fit(rows[FEATURES], rows.grade, qid=rows.k)
    frame = reorderings_in_dask()[1]
    expected = ranker.score(rows[FEATURES], rows.grade, qid=rows.k, k=5)
    assert ranker.score(frame[FEATURES], frame.grade, qid=frame.k, k=5) == pytest.approx(expected)
    with pytest.raises(ValueError, match="comes back"):
        ranker.score(lazily(table[FEATURES]), table.grade, qid=table.k)


def test_score_reads_a_shared_source_once_and_copes_with_other_boundaries():
    reads, regressor = [], DaskBoostRegressor(**FEW).fit(table[FEATURES], table.y)
    expected = pytest.approx(r2_score(table.y, regressor.predict(table[FEATURES])))
    frame = lazily(table).map_partitions(lambda rows: reads.append(1) or rows, meta=table[:0])
    assert regressor.score(frame[FEATURES], frame.y) == expected
    assert len(reads) == frame.npartitions
    uneven = dd.from_pandas(table.y, 1).repartition(divisions=[0, 10, 20, 30, N - 1])
    assert regressor.score(frame[FEATURES], uneven) == expected


@pytest.mark.parametrize("filesystem", ["fsspec", "arrow"])
def test_lazy_predictions_line_up_with_a_parquet_frame_and_with_its_columns(tmp_path, filesystem):
    lazily(table, 11).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path, filesystem=filesystem)
    rows = frame.compute()
    X = rows[FEATURES]
    assert frame.y.values.npartitions < frame.npartitions
    model, classifier = fit(X, rows.y), DaskBoostClassifier(**FEW).fit(X, rows.grade)
    predicted, expected = model.predict(frame[FEATURES]), model.predict(X)
    for combine in operator.sub, operator.lt, np.maximum, lambda p, y: y - 2 * p, lambda p, y: np.where(y > 0, p, y):
        np.testing.assert_array_equal(combine(predicted, frame.y.values).compute(), combine(expected, rows.y.values))
    with_margin = model.predict(frame[FEATURES], base_margin=np.full(N, model.base_margin[0]))  # Its sizes are known.
    np.testing.assert_allclose((with_margin - frame.y.values).compute(), expected - rows.y)
    for hits in [
        frame.grade.values == classifier.predict(frame[FEATURES]),
        classifier.predict_proba(frame[FEATURES]).argmax(axis=1) == frame.grade.values,
    ]:
        np.testing.assert_array_equal(hits.compute(), classifier.predict(X) == rows.grade)
    assert predicted.npartitions == frame.npartitions
    if filesystem == "fsspec":  # With the other reader, Dask cannot assign any array.
        np.testing.assert_array_equal(frame.assign(predicted=predicted).compute()["predicted"], expected)


@pytest.mark.usefixtures("reads_twice")
def test_the_exact_method_refuses_a_source_that_changes():
    noise = da.zeros((200, 2), chunks=70).map_blocks(lambda chunk: np.random.default_rng().random(chunk.shape))
    steady = da.from_array(table[FEATURES].to_numpy()[:200], chunks=90)
    for X, y in (noise, steady[:, 0]), (steady, noise[:, 0]):
        with pytest.raises(ValueError, match="changed between two readings"):
            fit(X, y, tree_method="exact")


def test_predicting_with_a_margin_from_the_same_frame_stays_lazy():
    reads, model = [], fit(table[FEATURES], table.y)
    frame = lazily(table).map_partitions(lambda rows: reads.append(1) or rows, meta=table[:0])
    predicted = model.predict(frame[FEATURES], base_margin=frame.w)
    assert not reads
    np.testing.assert_array_equal(predicted.compute(), model.predict(table[FEATURES], base_margin=table.w))
