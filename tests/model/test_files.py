import base64
import contextlib
import json
import pickle
import resource

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

from daskboost.model.model import Model, load


@pytest.fixture
def model(random_model):
    return random_model(
        (9, 0, 1, 30),
        levels=(None, (0, 3, 7), None),
        thresholds=np.array([-np.inf, 0.1, -0.0, 5e-324, 1 / 3, np.inf]),
        options={"missing": np.nan, "max_depth": 3},
        history={"valid_0": {"rmse": [0.1, np.inf], "auc": [np.nan, 0.5]}},
        best_iteration=1,
    )


def test_a_saved_model_comes_back_exactly(model, random_rows, tmp_path):
    X = random_rows(model, 50)
    for path in (tmp_path / "new" / "model.json", "memory://models/model.json"):
        model.save(path)
        model.save(path)
        for copy in (load(path), pickle.loads(pickle.dumps(model))):
            assert copy.to_bytes() == model.to_bytes()
            assert_array_equal(copy.rounds[3].trees[0].nodes, model.rounds[3].trees[0].nodes)
            assert_array_equal(copy.predict(X), model.predict(X))
            assert_equal([copy.options, copy.history, copy.best_iteration], [model.options, model.history, 1])
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model.json"]


def test_the_file_is_strict_json_in_any_formatting(model):
    document = json.loads(model.to_bytes(), parse_constant=pytest.fail)
    assert Model.from_bytes(json.dumps(document, indent=2).encode()).to_bytes() == model.to_bytes()


def test_a_failed_save_leaves_the_old_file(model, tmp_path):
    path = tmp_path / "model.json"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_folder_is_not_overwritten(model, tmp_path):
    with pytest.raises(IsADirectoryError):
        model.save(tmp_path)


def test_truncated_foreign_and_newer_files_are_refused_by_name(model, tmp_path):
    content, path = model.to_bytes(), tmp_path / "model.json"
    for changed, message in [
        (b"", "truncated"),
        (content[:-1], "truncated"),
        (pickle.dumps(model), "not JSON"),
        (b'{"learner": {}}', "from_xgboost"),
        (content.replace(b'"version":1', b'"version":3'), "newer"),
        (content.replace(b'"base_margin"', b'"other"'), "lacks the entry 'base_margin'"),
    ]:
        path.write_bytes(changed)
        with pytest.raises(ValueError, match=f"model.json .*{message}"):
            load(path)


def with_entry(model, name, position, value):
    document = json.loads(model.to_bytes())
    column = document["nodes"].get(name) or document[name]
    values = np.frombuffer(base64.b64decode(column["base64"]), column["type"]).copy()
    values[position % len(values)] = value
    column["base64"] = base64.b64encode(values).decode()
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("feature", 3, "feature index"),
        ("feature", -2, "feature index"),
        ("left", 0, "child index"),
        ("left", 16, "child index"),
        ("left", 3, "one parent"),
        ("category_stop", 100, "list of categories"),
        ("categories", 3, "category that its column lacks"),
        ("value", np.nan, "not finite"),
    ],
)
def test_bad_indices_are_refused(name, value, message, model):
    with pytest.raises(ValueError, match=f"inconsistent.*{message}"):
        Model.from_bytes(with_entry(model, name, 0, value))


def test_any_one_changed_entry_is_refused_or_harmless(model, random_rows):
    def places(container):
        for key in container if isinstance(container, dict) else range(len(container)):
            yield container, key
            if isinstance(container[key], dict | list):
                yield from places(container[key])

    document, X, files = json.loads(model.to_bytes()), random_rows(model, 300), []
    for container, key in places(document):
        original = container[key]
        for container[key] in (None, -1, 2, 2**40, 0.5, "int64", [], [0], {}):
            files.append(json.dumps(document).encode())
        container[key] = original
    rng = np.random.default_rng(0)
    files += [with_entry(model, name, *rng.integers(-3, 60, 2)) for name in [*document["nodes"]] * 20]
    for content in files:
        with contextlib.suppress(ValueError):
            Model.from_bytes(content).predict(X)
