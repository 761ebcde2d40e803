"""The examples and the manual's code run, its links lead somewhere, and its reference is current."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import daskboost

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks/README.md"]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose_of(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in FENCED.finditer(text):
        if block[1] == "python":
            padding = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback shows the page's own lines
            exec(compile(padding + block[2], page, "exec"), names)


@each_page
def test_relative_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = prose_of(ROOT / "README.md")
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


def test_the_generated_files_are_current():
    files = runpy.run_path(ROOT / "docs/generate_options.py")["FILES"]
    stale = [file.name for file, text_of in files.items() if file.read_text(encoding="utf-8") != text_of()]
    assert not stale, "Run: python docs/generate_options.py"


def run_example(name, *arguments):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name, *arguments], text=True)


def test_the_quick_start_prints_a_good_score():
    assert float(re.search(r"Held-out accuracy: (\S+)", run_example("quickstart.py"))[1]) > 0.85


def test_the_cube_example_prints_a_good_score():
    score, without_model = map(float, re.findall(r"\d\.\d+", run_example("map_a_cube.py")))
    assert score < 0.5 * without_model


def test_the_parquet_example_stops_early_and_saves_its_model(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.normal(size=5000), "town": rng.choice(["Oslo", "Lima", None], 5000)})
    table["sold"] = table["size"] + 2 * table["town"].isna() + rng.normal(size=5000) > 1
    table.to_parquet(tmp_path / "sales.parquet")
    run_example("train_on_parquet.py", tmp_path / "sales.parquet", "--target=sold", "--save", tmp_path / "model.json")

    model = daskboost.load(tmp_path / "model.json")
    assert len(model.history["valid_0"]["logloss"]) == model.n_rounds + 20
    assert np.mean((model.predict(table) > 0.5) == table["sold"]) > 0.75
