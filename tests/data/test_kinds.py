"""Columns keep their kind, text is read for what it spells, and equal values are one level."""

import datetime
import decimal
import io

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import daskboost
from daskboost.data.columns.schema import Schema
from tests.data.helpers import streamed
from tests.data.test_frames import partitions

nan = np.nan
rng = np.random.default_rng(0)
N = 400
AMOUNTS = (rng.lognormal(7, 1.5, N) * rng.choice([1, 1, -1], N)).round(2)
COUNTS = rng.integers(0, 5000, N)
DAYS = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 400, N), "D"))
MOMENTS = DAYS + pd.to_timedelta(rng.integers(0, 86_400, N), "s")
SPANS = pd.Series(pd.to_timedelta(rng.integers(0, 3 * 86_400, N), "s"))
POSTCODES = rng.choice(rng.integers(10_000, 99_999, 60), N)
EUROPEAN = str.maketrans(",.", ".,")


def frame(values, dtype=None):
    return pd.DataFrame({"c": pd.Series(values, dtype=dtype)})


def schema_of(values, **options):
    return streamed(frame(values), **options).schema


def encoded(schema, values):
    return schema.encode(frame(values)).ravel()


def seconds(times):
    return (times - (pd.Timestamp(0) if times.dtype.kind == "M" else pd.Timedelta(0))).dt.total_seconds().to_numpy()


def spelled(pattern, values=AMOUNTS):
    return [pattern.format(value) for value in values]


def with_cell(values, cell):
    return [*values[:7], cell, *values[8:]]


SPELLINGS = {
    "plain": (spelled("{}"), AMOUNTS),
    "placeholder": (with_cell(spelled("{}"), "?"), with_cell(AMOUNTS, nan)),
    "floats beside text": (
        with_cell((AMOUNTS / 10).round(3).tolist(), " N/A"),
        with_cell((AMOUNTS / 10).round(3), nan),
    ),
    "thousands": (spelled(" {:,.2f} "), AMOUNTS),
    "decimal comma": ([text.translate(EUROPEAN) for text in spelled("{:,.2f}")], AMOUNTS),
    "spaces and euros": ([text.replace(",", "\xa0").replace(".", ",") for text in spelled("{:,.2f} €")], AMOUNTS),
    "accounts": ([f"${value:,.2f}" if value > 0 else f"(${-value:,.2f})" for value in AMOUNTS], AMOUNTS),
    "accounts, padded": ([f" $  {v:,.2f} " if v > 0 else f" $ ({-v:,.2f})" for v in AMOUNTS], AMOUNTS),
    "percentages": (spelled("{}%", COUNTS), COUNTS / 100),
    "units": (spelled("{} kg", COUNTS), COUNTS),
    "whole, with a placeholder": (with_cell(spelled("{}", COUNTS % 90), "#N/A"), with_cell(COUNTS % 90, nan)),
    "whole and seldom repeated": (spelled("{}", COUNTS), COUNTS),
    "flags": (with_cell(spelled("{}", COUNTS > 999), " FALSE"), with_cell(COUNTS > 999, False)),
    "offsets": (MOMENTS.dt.tz_localize("UTC").dt.tz_convert("America/Lima").astype(str).tolist(), seconds(MOMENTS)),
    "twelve hours": (MOMENTS.dt.strftime("%m/%d/%Y %I:%M:%S %p").tolist(), seconds(MOMENTS)),
    "durations": (SPANS.astype(str).tolist(), seconds(SPANS)),
    "times of day": (MOMENTS.dt.strftime("%H:%M").tolist(), seconds(MOMENTS) % 86_400 // 60 * 60),
}
SPELLINGS |= {
    pattern: (spelled(pattern), AMOUNTS)
    for pattern in ("Rs. {}", "USD{}", "{} kr.", "{} m2", "{} sq ft", "${}/mo", "'{}", ' "{}"', '="{}"')
}
SPELLINGS["compact days"] = DAYS.dt.strftime("%Y%m%d").tolist(), DAYS.dt.strftime("%Y%m%d").astype(int).tolist()
SPELLINGS |= {
    pattern: (MOMENTS.dt.strftime(pattern).tolist(), seconds(MOMENTS))
    for pattern in (
        "%Y%m%dT%H%M%S",
        "%a %b %d %X %Y",
        "%d/%b/%Y:%X +0000",
        "%d%b%Y:%X",
        "%Y年%m月%d日 %X",
        "%Y-%b-%d %X",
    )
}
SPELLINGS |= {
    pattern: (DAYS.dt.strftime(pattern).tolist(), seconds(DAYS))
    for pattern in ("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m-%d-%Y", "%d.%m.%Y", "%d-%b-%Y", "%A, %B %d, %Y")
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_text_is_read_for_what_it_spells_on_any_layout(name):
    texts, expected = SPELLINGS[name]
    schema = Schema.from_json(schema_of(texts).to_json())
    assert schema.levels == (None,)
    assert_array_equal(encoded(schema, texts), np.array(expected, float))
    assert_array_equal([encoded(schema, texts[i : i + 1])[0] for i in range(9)], np.array(expected[:9], float))
    if name != "floats beside text":  # Dask makes strings of those.
        assert streamed(dd.from_pandas(frame(texts), 7), np.zeros(N)).schema.to_json() == schema.to_json()
    assert schema_of(texts, categorical_features=["c"]).levels[0]


@pytest.mark.parametrize(
    "texts",
    [
        spelled("{}", POSTCODES),
        with_cell(spelled("{}", POSTCODES), "?"),
        with_cell(spelled("{}", POSTCODES), "K1A 0B1"),
        spelled("{:05d}", COUNTS),
        spelled("{}", COUNTS % 70),
        spelled("{}.0", COUNTS % 70),
        spelled("{}", np.arange(N)),
        spelled("SKU {}", COUNTS),
        spelled("{}A", COUNTS % 50),
        spelled("10.0.{0}.{0}", COUNTS % 250),
        spelled("1.{}.10", COUNTS % 12),
        [f"{count % 4}.{count % 13}" for count in COUNTS],
        [*spelled("{}.1", COUNTS % 30), "4.4.2", "5.1.1"],
        ["10", "11", "12", "8.1", "9", "7.0", "7.1.1"] * 9,
        [*spelled("{}", COUNTS / 10), "V45", "V58.6", "E849"],
        ["$5", "$10", "$20", "$50", "$100", "free"] * 30,
        spelled("555-{:04d}", COUNTS),
        spelled("3.{}", COUNTS % 14),
        ["36 months", "60 months"] * 9,
        ["1", "2", "3", "5more"] * 9,
        [">7", ">8", "?"] * 9,
        ["yes", "no", "?"] * 9,
    ],
    ids=lambda texts: texts[7],
)
def test_codes_stay_categories(texts):
    assert set(schema_of(texts).levels[0]) == set(texts)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (with_cell(spelled("{}"), "about 5"), "'about 5', which cannot be read"),
        (with_cell(spelled("{}", COUNTS), "-"), "'-', which cannot be read"),
        (with_cell(spelled("${}"), "€5.10"), "'€5.10', which cannot be read"),
        (with_cell(spelled("{}"), "1,5"), "'1,5', although its values in training were written like 1,234.5"),
        (spelled("{:,}", COUNTS + 1000), r"'\d,\d\d\d', which has one meaning if"),
        (with_cell(DAYS.astype(str).tolist(), "2024-02-30"), "'2024-02-30', which cannot be read"),
        ([f"<{value}" if value < 0 else str(value) for value in AMOUNTS], "'<-.*', which cannot be read"),
        (with_cell(spelled("{}", COUNTS / 10), "1.2.3"), "'1.2.3', which cannot be read"),
        (MOMENTS.dt.strftime("%Y-%m-%d_%H-%M-%S").tolist(), "which cannot be read"),
        (["2024-01-01", "2024-01-02", "never"], "'never', which cannot be read"),
        (["01/02/2024", "03/02/2024"] * 9, "'0./02/2024', which has one meaning if"),
        (DAYS.dt.strftime("%d/%m/%y").tolist(), "whose year has only two digits"),
        ([1.5, datetime.date(2024, 1, 1)] * 9, "both dates and numbers"),
    ],
)
def test_what_has_no_meaning_or_two_is_refused_with_the_value(texts, message):
    with pytest.raises(ValueError, match=f"Column 'c' .*{message}.*categorical_features"):
        schema_of(texts)
    assert schema_of(texts, categorical_features=["c"]).levels[0]


def test_levels_are_found_inside_the_quotes_that_a_space_after_a_comma_leaves():
    later = pd.read_csv(io.StringIO('id,c\n1, "Oslo"\n2, "Lima"\n3, "Pune"\n')).c
    assert_array_equal(encoded(schema_of(["Lima", "Oslo"] * 9), later), [1, 0, -1])


@pytest.mark.parametrize(
    "options", [{}, {"colsample_bytree": 0.5}, {"max_depth": 3}, {"parallelism": "voting"}, {"parallelism": "feature"}]
)
def test_a_trailing_separator_does_not_change_the_model(options):
    X = pd.DataFrame(np.random.default_rng(1).normal(size=(N, 7)), columns=list("abcdefg"))
    saved = [pd.read_csv(io.StringIO(X.to_csv(index=False).replace("\n", end))) for end in ("\n", ",\n")]
    assert saved[1].shape[1] == 8
    clean, other = (daskboost.train(rows, X.sum(axis=1), n_estimators=5, **options).predict(rows) for rows in saved)
    assert_array_equal(other, clean)


def test_partitions_may_disagree_on_whether_a_column_is_text():
    parts = [frame([1.5, 2.5]), frame(["?", "3.5"]), frame([None, None], "string")]
    assert streamed(partitions(*parts), np.zeros(6)).schema.to_json() == schema_of([1.5, 2.5, "?", "3.5"]).to_json()


def test_text_at_prediction_is_read_if_it_has_one_meaning_or_training_settled_it():
    amounts, dates, day_first = schema_of(AMOUNTS), schema_of(DAYS), schema_of(DAYS.dt.strftime("%d/%m/%Y"))
    assert_array_equal(encoded(amounts, ["1,234.5", "2,5", "0.125", "?", "yes"]), [1234.5, 2.5, 0.125, nan, 1])
    assert_array_equal(encoded(dates, ["13/01/1970", "01/13/1970", "2 Jan 1970"]) / 86_400, [12, 12, 1])
    assert_array_equal(encoded(day_first, ["01/02/1970", "1970-01-02"]) / 86_400, [31, 1])
    for schema, text in [(amounts, "1.234"), (amounts, "5%"), (dates, "01/02/1970"), (day_first, "01/13/1970")]:
        with pytest.raises(ValueError, match=f"Column 'c' .*'{text}'"):
            encoded(schema, [text])


KINDS = {"number": COUNTS, "instant": DAYS, "duration": SPANS, "text": spelled("w{}", COUNTS)}


@pytest.mark.parametrize("options", [{}, {"categorical_features": ["c"]}])
@pytest.mark.parametrize("kind", KINDS)
def test_another_kind_is_refused(kind, options):
    schema = Schema.from_json(schema_of(KINDS[kind], **options).to_json())
    assert schema.kind(0) == kind
    for other in KINDS.keys() - {kind}:
        for given in (frame(KINDS[other]), frame(KINDS[other], "category"), frame(KINDS[other]).to_numpy()):
            with pytest.raises(ValueError, match="Column 'c'"):
                schema.encode(given)
    assert np.isnan(encoded(schema, [nan, nan])).all()


HOURS = pd.Series(pd.date_range("2024-03-01", periods=3, freq="h", tz="UTC"))
MIDNIGHTS = pd.Series(pd.date_range("2024-03-01", periods=3))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (HOURS, HOURS.dt.tz_convert("Asia/Tokyo")),
        (HOURS, HOURS.dt.tz_localize(None).dt.as_unit("s")),
        (MIDNIGHTS, MIDNIGHTS.dt.date),
        (MIDNIGHTS, MIDNIGHTS.dt.to_period("D")),
        (MIDNIGHTS, MIDNIGHTS.dt.strftime("%d %b %Y")),
        (pd.to_timedelta([1, 2, 30], "h"), pd.Series([datetime.timedelta(hours=h) for h in (1, 2, 30)], dtype=object)),
        ([0.1, 1 / 3, 2.0], np.float32([0.1, 1 / 3, 2])),
        ([0.1, 0.25, 2.7], np.float16([0.1, 0.25, 2.7])),
        (pd.interval_range(0, 3), pd.interval_range(0.0, 3.0)),
        ([0.1, 0.25, 2.0], list(map(decimal.Decimal, ["0.10", "0.250", "2.00"]))),
        ([1, 2, 2**60 + 1], ["1", "2.0", str(2**60 + 1)]),
        (["00501", "02134", "10115"], [501, 2134, 10115]),
        (["1", "2", "x"], [1.0, 2, "X"]),
        (["Lima", "New York", "São Paulo"], [" LIMA", "new  york.", "Sa\u0303o Paulo "]),
        (["a", "b"], pd.Series([b"a", b"b"], dtype=pd.ArrowDtype(pa.binary(1)))),
        (["a", "b"], pd.arrays.SparseArray(["a", "b"], fill_value="a")),
        (["no", "yes"], [False, True]),
        (["N", "Y"], ["false", "TRUE"]),
    ],
)
def test_equal_values_and_evident_respellings_are_one_level(first, second):
    for trained, served in [(first, second), (second, first)]:
        schema = schema_of(trained, categorical_features=["c"])
        assert sorted(encoded(schema, trained)) == list(range(len(first)))
        assert_array_equal(encoded(schema, served), encoded(schema, trained))


def test_new_levels_and_respellings_of_several_stay_unseen():
    schema = schema_of(["polish", "Polish", "7", "F", "?"])
    assert schema.levels == (("7", "?", "F", "Polish", "polish"),)
    found = encoded(schema, ["POLISH", "Polish ", "Czech", "8", "7.5", "no", "?", "n/a"])
    assert_array_equal(found, [-1, 3, -1, -1, -1, -1, 1, nan])


def test_training_merges_equal_values_and_rare_slips_unless_text_is_marked():
    texts = ["Oslo"] * 20 + ["OSLO", "Lima ", "Lima", " ", "yes", "Yes"]
    schema = schema_of(texts)
    assert schema.levels == (("Lima", "Oslo", "Yes"),)
    assert_array_equal(encoded(schema, texts[19:]), [1, 1, 0, 0, nan, 2, 2])
    assert set(schema_of(texts, categorical_features=["c"]).levels[0]) == set(texts)
    parts = [frame(HOURS), frame(HOURS.dt.tz_convert("Asia/Tokyo"))]
    assert len(streamed(partitions(*parts), np.zeros(6), categorical_features=["c"]).schema.levels[0]) == 3


def test_a_schema_without_kinds_reads_as_release_0_1_did():
    schema = Schema.of(2, ["c", "d"], [["Oslo"], None])
    assert schema.encode(pd.DataFrame({"c": ["oslo"], "d": [pd.Timestamp(9, unit="s")]})).tolist() == [[-1, 9]]
    assert schema.to_json().keys() == {"n_columns", "names", "levels", "missing"}


def test_dates_beside_datetimes_keep_their_times():
    values = pd.Series([datetime.date(1970, 1, 2), datetime.datetime(1970, 1, 1, 1), None], dtype=object)
    assert_array_equal(encoded(schema_of(values), values), [86_400, 3600, nan])


@pytest.mark.parametrize(
    "change", [{"types": {"0": {"kind": "colour"}}}, {"types": {"0": {"kind": "text"}}}, {"integer_labels": [1]}]
)
def test_bad_types_in_a_file_are_refused(change):
    with pytest.raises(ValueError, match="schema is not valid"):
        Schema.from_json(schema_of([1.5]).to_json() | change)


SALES = pd.DataFrame(
    {
        "day": DAYS,
        "amount": np.where(COUNTS % 20, AMOUNTS, nan),
        "paid": COUNTS % 3 > 0,
        "city": np.array(["Oslo", "Lima", None])[COUNTS % 7 % 3],
    }
)
TARGET = seconds(DAYS) / 1e7 + np.sign(AMOUNTS) + SALES["paid"] + (SALES["city"] == "Lima")


def fit(X, y=TARGET, **options):
    return daskboost.train(X, y, n_estimators=8, **options)


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ({}, {}),
        ({}, {"dtype": str}),
        ({}, {"keep_default_na": False, "na_values": {"city": [""]}}),
        ({"sep": ";", "decimal": ",", "date_format": "%d %b %Y"}, {"sep": ";"}),
        ({"na_rep": " ", "date_format": "%Y-%m-%dT%H:%M:%SZ", "float_format": "{:,.2f}".format}, {}),
    ],
)
def test_a_csv_gives_the_clean_model_and_predictions(written, read, tmp_path):
    clean = fit(SALES)
    SALES.to_csv(tmp_path / "sales.csv", index=False, **written)
    for table in (
        pd.read_csv(tmp_path / "sales.csv", **read),
        dd.read_csv(tmp_path / "sales.csv", blocksize=5000, **read),
    ):
        assert_array_equal(np.asarray(clean.predict(table)), clean.predict(SALES))
        assert_array_equal(fit(table).predict(SALES), clean.predict(SALES))


def test_a_padded_header_still_names_the_columns():
    table = pd.read_csv(io.StringIO(SALES.to_csv(index=False).replace(",", ", ")))
    assert_array_equal(fit(SALES).predict(table), fit(SALES).predict(SALES))
    assert_array_equal(fit(table).predict(SALES), fit(SALES).predict(SALES))


def test_arrays_and_lists_match_by_position_and_numbered_frames_by_number():
    model = fit(SALES)
    for rows in (SALES.to_numpy(), SALES.to_numpy().tolist()):
        assert_array_equal(model.predict(rows), model.predict(SALES))
    numbered = SALES.set_axis(range(4), axis=1)
    assert_array_equal(fit(numbered).predict(numbered.rename(columns=str).iloc[:, ::-1]), model.predict(SALES))
    with pytest.raises(ValueError, match="lacks columns"):
        model.predict(numbered)


@pytest.mark.parametrize(
    ("labels", "label", "position"),
    [
        ([1, 2, 3], 1, 0),
        ([10, 20, 30], 30, 2),
        ([10, 20, 30], 1, 1),
        (["1", "2", "3"], 1, 1),
        (pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]), ("a", np.int64(2)), 1),
    ],
)
def test_a_label_names_the_column_that_bears_it(labels, label, position):
    X = pd.DataFrame(np.eye(3), columns=labels)
    assert streamed(X, categorical_features=[label]).schema.categorical == (position,)
    options = fit(X, [0, 1, 2], monotone_constraints={label: 1}, interaction_constraints=[[label]]).options
    assert options["monotone_constraints"][position] == 1
    assert options["interaction_constraints"] == [["1" if labels[0] == 1 else position]]


@pytest.mark.parametrize("labels", [[1, 2, 3], [2, 0, 1], [7, 0, 30], ["a", 0, 1], [0, 2, "b"], ["1", "2", "3"]])
def test_recorded_options_name_the_same_columns_when_passed_back(labels, tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).integers(0, 5, (N, 3)), columns=labels)
    y, options = X.prod(axis=1), {"interaction_constraints": [labels[1:]], "n_estimators": 4}
    model = daskboost.train(X, y, **options)
    for recorded in (model.options, daskboost.Model.from_bytes(model.to_bytes()).options):
        assert_array_equal(daskboost.train(X, y, **recorded).predict(X), model.predict(X))
    daskboost.train(X, y, **options, checkpoint_dir=tmp_path)
    assert_array_equal(daskboost.train(X, y, **model.options, checkpoint_dir=tmp_path).predict(X), model.predict(X))
    batches = [daskboost.DaskBoostRegressor(**given).partial_fit(X, y) for given in (options, model.options)]
    assert_array_equal(*(estimator.partial_fit(X, y).predict(X) for estimator in batches))
    binning_options = daskboost.Dataset(X, y, categorical_features=labels[1:]).binning_options
    assert daskboost.Dataset(X, y, **binning_options).schema.categorical == (1, 2)


def test_a_position_among_labels_that_look_like_positions_is_refused():
    with pytest.raises(ValueError, match="give the label"):
        streamed(pd.DataFrame(np.eye(3), columns=[1, 2, 3]), categorical_features=[0])


def test_training_on_refuses_a_new_column_and_fills_an_empty_one():
    first = fit(SALES.assign(city=nan))
    assert_array_equal(first.predict(SALES), first.predict(SALES.assign(city=nan)))
    assert fit(SALES, init_model=first).schema.levels[3] == ("Lima", "Oslo")
    with pytest.raises(ValueError, match=r"init_model was not trained on: \['extra'\]"):
        fit(SALES.assign(extra=1), init_model=first, eval_set=[(SALES, TARGET)])
    fit(SALES, init_model=first, eval_set=[(SALES.assign(extra=1), TARGET)])


def test_training_on_keeps_respelled_levels_in_their_places():
    first, shouted = fit(SALES), SALES.assign(city=SALES["city"].str.upper())
    expected = fit(SALES, init_model=first).to_bytes()
    assert fit(shouted, init_model=first).to_bytes() == expected
    assert fit(daskboost.Dataset(shouted, TARGET), None, init_model=first).to_bytes() == expected


@pytest.mark.parametrize("tree_method", ["hist", "exact"])
def test_an_ordered_categorical_takes_a_monotone_constraint(tree_method):
    sizes = ["small", "medium", "unused", "large", "huge"]
    codes = np.array([0, 1, 3, 4])[COUNTS % 4]
    X, y = frame(pd.Categorical.from_codes(codes, sizes, ordered=True)), np.array([0.0, 5, 0, 1, 9])[codes]
    options = {"monotone_constraints": {"c": 1}, "tree_method": tree_method}
    model = daskboost.Model.from_bytes(fit(X, y, **options).to_bytes())
    expected = fit(frame(codes), y, **options).predict(frame([0, 1, 2, 3, 4, nan]))
    assert_allclose(model.predict(frame([*sizes, "unseen"])), expected)
    assert (np.diff(expected[:5]) >= 0).all() and expected[4] > expected[0]
    for other in (dd.from_pandas(X, 3), pa.Table.from_pandas(X)):
        assert fit(other, y, **options).to_bytes() == model.to_bytes()
    with pytest.raises(ValueError, match="give it an ordered category dtype"):
        fit(X.astype(str), y, **options)
