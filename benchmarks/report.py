"""Keep results between runs, and show them as a Markdown table and a chart."""

import dataclasses
import importlib.metadata
import json
import platform
import re
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.harness import Outcome, best_loss, fastest_peer, is_as_accurate

RESULTS = Path(__file__).with_name("results.json")
_VERSION = 1
_PACKAGES = re.compile("daskboost|numba|dask|xgboost.*|lightgbm|catboost|scikit-learn|hessboost|daal")
_START, _END = "<!-- training table -->", "<!-- end of training table -->"


def load(path):
    if not path.exists():
        return {}
    stored = json.loads(path.read_text())
    if stored["version"] != _VERSION:
        raise ValueError(f"{path} is from another version of the benchmarks. Remove it, or pass --results.")
    return stored["rows"]


def record(path, name, settings, outcomes):
    """Store one row. Contenders that did not run this time are kept, and marked, if the settings are the same."""
    rows = load(path)
    kept = rows[name]["outcomes"] if name in rows and rows[name]["settings"] == settings else {}
    rows[name] = {
        "settings": settings,
        "machine": describe_machine(),
        "together": list(outcomes),
        "outcomes": kept | {who: dataclasses.asdict(outcome) for who, outcome in outcomes.items()},
    }
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({"version": _VERSION, "rows": rows}, indent=1))
    draft.replace(path)


def describe_machine():
    processor = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1] or platform.machine()
    installed = {f"{d.name} {d.version}" for d in importlib.metadata.distributions() if _PACKAGES.fullmatch(d.name)}
    return f"{processor}; Python {platform.python_version()}, {', '.join(sorted(installed))}"


class _Line(NamedTuple):
    """One way of running daskboost on one row, beside that row's fastest accurate peer."""

    label: str
    row: dict
    ours: Outcome
    peer_name: str
    peer: Outcome | None
    lightgbm: Outcome | None
    best_loss: float | None

    @property
    def counts(self):
        """Whether our own loss is low enough for the ratio to count."""
        return is_as_accurate(self.ours.loss, self.best_loss)

    @property
    def ratio(self):
        return self.peer.median / self.ours.median if self.peer and self.ours.seconds else None


def _outcomes(row):
    return {who: Outcome(**stored) for who, stored in row["outcomes"].items()}


def _lines(rows):
    for name, row in rows.items():
        outcomes = _outcomes(row)
        peer = fastest_peer(outcomes)
        lightgbms = (outcome for who, outcome in outcomes.items() if "lightgbm" in who.lower() and not outcome.error)
        lightgbm = min(lightgbms, key=lambda outcome: (not outcome.seconds, outcome.peak_bytes), default=None)
        for who, ours in outcomes.items():
            if ours.is_ours:
                mark = "" if not peer or {who, peer} <= set(row["together"]) else " †"
                label = name + who.removeprefix("daskboost")
                yield _Line(label, row, ours, (peer or "") + mark, outcomes.get(peer), lightgbm, best_loss(outcomes))


def _seconds(outcome):
    if outcome.seconds:
        return f"{outcome.median:.3g}"
    return "failed" if outcome.error else f"> {outcome.slower_than:.3g}"


def _megabytes(outcome):
    return "–" if outcome is None else f"{'' if outcome.seconds else '≥ '}{outcome.peak_bytes / 1e6:.0f}"


def markdown(header, body):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *body])


def _cells(line):
    ours, peer, settings = line.ours, line.peer, line.row["settings"]
    label = f"{line.label} ({ours.note})" if ours.note else line.label
    cells = [label, settings.get("size", ""), _seconds(ours)]
    if not line.ratio:
        return cells + [""] * 5
    memory = map(_megabytes, (ours, peer, line.lightgbm))
    return [
        *cells,
        line.peer_name,
        _seconds(peer),
        f"**{line.ratio:.2f}**" if line.counts else f"({line.ratio:.2f}) ‡",
        f"{(ours.loss - line.best_loss) / abs(line.best_loss):+.2%}",
        " / ".join(memory),
    ]


def summary_table(rows):
    header = [
        "Workload",
        "Rows × columns, rounds",
        "Seconds",
        "Fastest accurate peer",
        "Its seconds",
        "Speed-up",
    ]
    header += ["Loss against the best peer's", "Peak MB: ours / peer / LightGBM"]
    table = markdown(header, map(_cells, _lines(rows)))
    notes = {
        "†": "Not timed in the same run.",
        "‡": "Our loss is more than 0.5% above the best peer's, so the ratio does not count.",
    }
    machines = sorted({f"{row['settings']['threads']} threads of {row['machine']}." for row in rows.values()})
    return "\n\n".join([table, *(f"{mark} {text}" for mark, text in notes.items() if mark in table), *machines])


def peer_table(rows):
    """Every peer's seconds and loss. A blank means that it lacks the feature, and > that it was stopped."""
    peers = {name: {who: o for who, o in _outcomes(row).items() if not o.is_ours} for name, row in rows.items()}
    names = list(dict.fromkeys(who for outcomes in peers.values() for who in outcomes))

    def cell(outcome):
        return "" if outcome is None else _seconds(outcome) + (f" ({outcome.loss:.4g})" if outcome.seconds else "")

    body = [[name, *(cell(outcomes.get(who)) for who in names)] for name, outcomes in peers.items() if outcomes]
    return markdown(["Seconds (loss)", *names], body)


def draw_chart(rows, path):
    lines = [line for line in _lines(rows) if line.ratio and line.counts]
    figure = Figure(figsize=(8, 1 + 0.22 * len(lines)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6fb0" if line.ratio >= 2 else "#9dbfdd" if line.ratio >= 1 else "#c8553d" for line in lines]
    bars = axes.barh([line.label for line in lines], [line.ratio for line in lines], color=colours)
    axes.bar_label(bars, [f"{line.ratio:.1f}× {line.peer_name}" for line in lines], padding=3, fontsize=7)
    axes.axvline(1, color="0.3", linewidth=0.8, zorder=0)
    axes.axvline(2, color="0.3", linewidth=0.8, linestyle=":", zorder=0)
    axes.set_xlabel("Training speed relative to the fastest accurate peer")
    axes.margins(x=0.3, y=0.01)
    axes.invert_yaxis()
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def write_page(rows, page):
    """Replace the marked part of a Markdown page, or add it at the end. The chart goes beside the page."""
    chart = page.with_suffix(".png")
    draw_chart(rows, chart)
    parts = [_START, f"![Speed-up by workload]({chart.name})", summary_table(rows), _END]
    before, _, rest = (page.read_text() if page.exists() else "").partition(_START)
    page.write_text(before + "\n\n".join(parts) + (rest.partition(_END)[2] or "\n"))
