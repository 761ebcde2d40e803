"""A custom function is recognised by what it computes with, in any process, whatever it has logged."""

import os
import subprocess
import sys

import pytest

from daskboost.boosting.code_digests import digest_code, unchanged

PRELUDE = (
    "import collections, dataclasses, functools, itertools, logging, threading, types\nimport numba, numpy as np\n"
)
# Each source defines f, and holds the number 11 in a place that decides what f computes.
SOURCES = {
    "constant": "def f(x): return 11 * x",
    "nested constant": "def f(x): return sum(11 * v for v in [x])",
    "keyword": "def f(x): return dict(a11=x).get('a' + str(5 + 6), 0)",
    "default": "def f(x, k=11): return k * x",
    "keyword default": "def f(x, *, k=11): return k * x",
    "closure": "f = (lambda k: lambda x: k * x)(11)",
    "global": "K = 11\ndef f(x): return K * x",
    "helper": "def g(x): return 11 * x if x < 5 else f(x - 1)\ndef f(x): return g(x)",
    "module": "m = types.ModuleType('settings'); m.K = 11\ndef f(x): return m.K * x",
    "array": "W = np.r_[np.zeros(5000), 11, np.zeros(5000)]\ndef f(x): return W.sum() * x",
    "long list": "W = [0] * 100 + [11]\ndef f(x): return sum(W) * x",
    "set": "def f(x): return str(x) in {'a', 'b', 'c', '11'}",
    "series": "import pandas\nW = pandas.Series({'a': 11.0})\ndef f(x): return W['a'] * x",
    "partial": "f = functools.partial(lambda x, k: k * x, k=11)",
    "function attribute": "def f(x): return f.k * x\nf.k = 11",
    "decorated": "def g(x): return 11 * x\nf = functools.wraps(g)(lambda x: g(x))",
    "cached": "@functools.cache\ndef f(x): return 11 * x",
    "compiled": "g = numba.njit(lambda x: 11 * x)\ndef f(x): return g.py_func(x)",
    "namespace": "S = types.SimpleNamespace(k=11, n=0)\ndef f(x):\n S.n += 1\n return S.k * x",
    "dict with a counter": "S = {'k': 11, 'n': 0}\ndef f(x):\n S['n'] += 1\n return S['k'] * x",
    "global counter": "n = 0\ndef f(x):\n global n\n n += 1\n return 11 * x",
    "log kept by a helper": "L = {}\ndef put(d, x): d[len(d)] = x\ndef f(x):\n put(L, x)\n return 11 * x",
    "lock, logger and generator": """
lock, log, rng, n = threading.Lock(), logging.getLogger('mine'), np.random.default_rng(), itertools.count()
def f(x):
    with lock:
        log.debug(next(n), rng.random())
    return 11 * x""",
    "object": """
@dataclasses.dataclass
class F:
    k: int
    calls: int = 0
    def note(self):
        self.calls += 1
        self.last = object()
    def __call__(self, x):
        self.note()
        return self.k * x
f = F(11)""",
    "slots": """
class F:
    __slots__ = 'k', 'n'
    def __call__(self, x):
        self.n += 1
        return self.k * x
f = F(); f.k, f.n = 11, 0""",
    "inherited method": """
class Base:
    @staticmethod
    def scale(): return 11
class F(Base):
    def loss(self, x): return self.scale() * x
f = F().loss""",
}


def define(source):
    namespace = {"__name__": "__main__"}
    exec(PRELUDE + source, namespace)
    return namespace["f"]


def recorded(function):
    """What a checkpoint keeps of a function that has been called during the fit."""
    before = digest_code({"f": function})
    function(1)
    return unchanged(before, digest_code({"f": function})).items()


@pytest.mark.parametrize("name", SOURCES)
def test_a_changed_value_is_noticed_but_not_a_moved_line_or_a_call(name):
    source = SOURCES[name]
    used = define(source)
    used(2)
    kept = recorded(used)
    used(3)
    assert kept <= digest_code({"f": used}).items()
    assert kept <= digest_code({"f": define(f"\n\n# A comment.\n{source}")}).items()
    assert not kept <= digest_code({"f": define(source.replace("11", "12"))}).items()


def test_a_docstring_is_no_change_but_an_operator_is():
    plain, documented, other = (
        digest_code({"f": define(f"def f(x):\n {body}")})
        for body in ("return 2 * x", "'Twice x.'\n return 2 * x", "return 2 + x")
    )
    assert plain == documented != other


def test_a_log_is_left_out_even_if_only_workers_have_added_to_it_during_the_fit():
    function = define("log = []\ndef f(x):\n log.append(x)\n return x")
    before = digest_code({"f": function})
    function(1)
    assert digest_code({"f": function}) == before


def test_digests_are_the_same_in_other_processes():
    code = """
from sklearn.metrics import f1_score
from test_code_digests import SOURCES, define, digest_code
print(digest_code({name: define(source) for name, source in SOURCES.items()} | {"library": f1_score}))
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", code], cwd=os.path.dirname(__file__), env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second
