"""Held-out loss against time: when each library first reaches a given loss, and a chart of that."""

import time
from typing import NamedTuple

import numpy as np

_EARLY, _STEP = 10, 5  # There is a point for each early round, and then for one in every few.


class Curve(NamedTuple):
    seconds: np.ndarray  # From the raw rows.
    losses: np.ndarray

    def seconds_to(self, loss):
        """The time at which it first reaches a loss, or infinity."""
        if self.losses.min() > loss:
            return np.inf
        stop = np.argmax(self.losses <= loss) + 1
        return float(np.interp(loss, self.losses[:stop][::-1][:2], self.seconds[:stop][::-1][:2]))


def curve_of(fit, loss_of):
    """``fit(on_round)`` returns a function that predicts the held-out rows from some number of rounds."""
    start, ends = time.perf_counter(), []
    predict = fit(lambda: ends.append(time.perf_counter() - start))
    rounds = sorted({*range(1, min(_EARLY, len(ends))), *range(_EARLY, len(ends), _STEP), len(ends)})
    return Curve(np.array([ends[n - 1] for n in rounds]), np.array([loss_of(predict(n)) for n in rounds]))


def print_table(curves):
    """Print the time that each takes to reach daskboost's last loss, and the worst last loss, which all reach."""
    targets = sorted({next(iter(curves.values())).losses[-1], max(curve.losses[-1] for curve in curves.values())})
    print("| Library | Seconds | Last loss | " + " | ".join(f"Seconds to {loss:.4f}" for loss in targets) + " |")
    print("| --- " + "| ---: " * (2 + len(targets)) + "|")
    for name, curve in curves.items():
        reached = [curve.seconds_to(loss) for loss in targets]
        cells = [f"{seconds:.1f}" if seconds < np.inf else "not reached" for seconds in reached]
        print(f"| {name} | {curve.seconds[-1]:.1f} | {curve.losses[-1]:.4f} | {' | '.join(cells)} |")


def plot(curves, title, path):
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="Seconds from the raw rows", ylabel="Held-out log loss", xscale="log")
    for name, curve in curves.items():
        axes.plot(*curve, label=name, linewidth=2.5 if name.startswith("daskboost") else 1.2)
    least, last = (bound(curve.losses.min() for curve in curves.values()) for bound in (min, max))
    axes.set_ylim(0.997 * least, 1.08 * last)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3, which="both")
    figure.legend(fontsize="small", loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)
