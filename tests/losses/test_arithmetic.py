import math
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, softmax

from daskboost.losses.links import Link, logarithms
from daskboost.losses.sums import ONE, exact_sum, ratio, total_to_float


@pytest.mark.parametrize("exponents", [(0, 1), (-40, 40), (-1074, -1000), (-1074, 1000)])
def test_sums_have_no_rounding(exponents):
    rng = np.random.default_rng(0)
    values = np.ldexp(rng.normal(size=2500), rng.integers(*exponents, size=2500))
    assert Fraction(exact_sum(values), ONE) == sum(map(Fraction, values))
    assert sum(map(exact_sum, np.array_split(values, 7))) == exact_sum(values)
    assert total_to_float(exact_sum(values)) == math.fsum(values)


def test_the_largest_digits_do_not_overflow():
    value = np.nextafter(2, 0)
    for sign in (1, -1):
        assert Fraction(exact_sum(np.full(5000, sign * value)), ONE) == sign * 5000 * Fraction(value)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_spoils_a_sum_unless_it_has_no_weight(bad):
    values = np.array([1.5, bad, -4])
    assert math.isnan(total_to_float(exact_sum(values) + exact_sum(np.array([-1e300]))))
    assert total_to_float(exact_sum(values, np.array([2.0, 0, 1]))) == -1
    assert math.isnan(ratio(ONE, 0))


def test_links_match_scipy():
    margins = np.concatenate([np.linspace(-700, 700, 5001), np.linspace(-3, 3, 5001)])
    np.testing.assert_allclose(Link.LOG.response(margins), np.exp(margins), rtol=1e-15)
    np.testing.assert_allclose(Link.LOGIT.response(margins), expit(margins), rtol=1e-15)
    np.testing.assert_allclose(logarithms(np.exp(margins)), np.log(np.exp(margins)), rtol=1e-15)
    table = np.random.default_rng(0).normal(1e3, 20, size=(50, 7))
    np.testing.assert_allclose(Link.SOFTMAX.response(table), softmax(table, axis=1), rtol=1e-14)
    np.testing.assert_allclose(Link.LOGIT.response(np.array([-np.inf, np.inf, np.nan])), [0, 1, np.nan], atol=1e-300)


DIGEST = Path(__file__).with_name("blocks.py").read_text()
DIGEST += """
import hashlib
rng = np.random.default_rng(0)
labels, margins = rng.integers(2, size=1000), rng.integers(-5000, 5000, size=1000) / 999
for name in ["binary:logistic", "reg:tweedie", "rank:ndcg"]:
    objective, blocks = objective_for(labels, objective=name), divide(labels, margins, starts=range(0, 1001, 50))
    print(hashlib.sha256(gradients_of(objective, blocks).tobytes()).hexdigest(), measure("logloss", objective, blocks))
"""


def test_a_processor_without_wide_vectors_gets_the_same_bits(capsys):
    exec(DIGEST, {})
    generic = subprocess.check_output([sys.executable, "-c", DIGEST], env=os.environ | {"NUMBA_CPU_NAME": "generic"})
    assert generic.decode().split() == capsys.readouterr().out.split()
