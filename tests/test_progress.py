"""The progress bar, on a real terminal and off it."""

import contextlib
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest

import daskboost
from tests.reference import PLAIN

termios = pytest.importorskip("termios")

X = np.random.default_rng(0).random((400, 3))


def fit(features=X, **options):
    daskboost.train(features, X[:, 0], eval_set=[(X, X[:, 0])], n_estimators=3, **PLAIN | options)


def slow_fit(**options):
    """Reading outlasts the quiet seconds, and each round the bar's least interval."""

    def slowly(chunk):
        time.sleep(2.1)
        return chunk

    features = da.from_array(X).map_blocks(slowly, meta=X[:0])
    fit(features, callbacks=[lambda progress: time.sleep(0.15)], **options)


def shown_on_a_terminal(function, **options):
    reading, writing = os.openpty()
    termios.tcsetwinsize(writing, (24, 120))

    def read_all():
        parts = []
        with contextlib.suppress(OSError), open(reading, "rb", buffering=0) as screen:  # Linux raises at the end.
            while part := screen.read(4096):
                parts.append(part)
        return b"".join(parts).decode()

    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(read_all)
        with open(writing, "w", encoding="utf-8") as terminal, contextlib.redirect_stderr(terminal):
            function(**options)
        return shown.result()


def test_a_long_fit_shows_each_phase_and_the_metric():
    shown = shown_on_a_terminal(slow_fit)
    assert re.search(r"Reading: 100%.*400/400.*Binning.*Boosting.*3/3.*valid_0 rmse: 0\.\d+", shown, re.DOTALL)


def test_the_exact_method_counts_the_rows_it_reads_and_does_not_claim_to_bin():
    shown = shown_on_a_terminal(slow_fit, tree_method="exact")
    assert re.search(r"Reading: 100%.*400/400.*Boosting", shown, re.DOTALL)
    assert "Binning" not in shown


def test_a_short_fit_shows_nothing(monkeypatch):
    monkeypatch.setattr("daskboost.boosting.progress._QUIET_SECONDS", 300)  # short on however busy a machine
    assert shown_on_a_terminal(fit) == ""


def test_the_bar_is_for_terminals_and_notebooks_unless_it_is_turned_off(monkeypatch, capfd):
    monkeypatch.setattr("daskboost.boosting.progress._QUIET_SECONDS", 0)
    assert "Boosting" in shown_on_a_terminal(fit)
    assert shown_on_a_terminal(fit, verbose=False) == ""
    fit()
    assert capfd.readouterr() == ("", "")
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    fit()
    assert "Boosting" in capfd.readouterr().err
