"""The package as a whole: its layers and its dependencies."""

import ast
import graphlib
import importlib.metadata
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import daskboost

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "daskboost"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# From the top down, as docs/architecture.md lists them.
LAYERS = [
    *(
        "__init__",
        "__main__",
        "estimators",
        "translation",
        "cross_validation",
        "training",
        "boosting",
        "growth",
        "splitting",
        "runners",
    ),
    *("shards", "histograms", "model", "data", "losses", "option_types", "options", "peers", "runtime"),
]


def imports():
    """Each source file with each module that it imports, anywhere."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path, node.module


def names_of(requirements):
    return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}


def test_imports_point_down_the_layers():
    def depth(name):
        return LAYERS.index(name)

    upward = [
        (path, module)
        for path, module in imports()
        if module.startswith("daskboost.")
        and depth(module.split(".")[1]) < depth(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    ]
    assert not upward


def test_own_imports_have_the_one_form_that_the_kernel_cache_follows():
    for path in PACKAGE.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        assert not re.search(r"^\s*(import daskboost|from daskboost import|from \.)", text, re.MULTILINE), path


def test_the_declared_dependencies_are_the_imported_libraries():
    libraries = {module.split(".")[0] for _, module in imports()} - sys.stdlib_module_names - {"daskboost"}
    extras = PROJECT["optional-dependencies"]
    declared = names_of(PROJECT["dependencies"] + extras["plot"] + extras["xarray"] + extras["explain"])
    assert {"scikit-learn" if name == "sklearn" else name for name in libraries} == declared


def test_the_conda_environment_has_our_python_and_installs_the_checkout():
    listed = re.findall(r"^ +- (.+)", (ROOT / "environment.yml").read_text(), re.MULTILINE)
    assert {f"python{PROJECT['requires-python']}", "-e .[plot,xarray]"} <= set(listed)


def test_the_version_is_the_same_everywhere():
    assert daskboost.__version__ == importlib.metadata.version("daskboost")
    assert f"## {daskboost.__version__}" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def test_a_small_fit_imports_no_heavy_library():
    code = """
import sys, daskboost, numpy
X = numpy.random.default_rng(0).random((500, 3))
daskboost.train(X, X[:, 0], n_estimators=2).predict(X)
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sklearn", "zarr", "pandas", "dask.array", "distributed", "matplotlib", "scipy.stats"} & set(loaded)


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = defaultdict(set)
    for path, module in imports():
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        graph[name].add(module)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(LAYERS)  # It raises for a cycle.
