"""Write options.md from the declarations in daskboost/options.py. Run as ``python docs/generate_options.py``."""

import itertools
from dataclasses import fields
from pathlib import Path

from daskboost.options import Options

PAGE = Path(__file__).with_name("options.md")

_INTRODUCTION = """\
<!-- Generated from daskboost/options.py by `python docs/generate_options.py`. Do not edit. -->
# Options

`train`, `cv` and the estimators take these as keyword arguments. [Training](training.md) says which to set first.
An unknown name is an error, and so is a value other than the default for an option whose needs are not met.
`model.options` holds the learning options that a fit used, with defaults filled in.
"""


def _row(option):
    about = option.metadata
    meaning = about["doc"] + (f" Needs {about['needs'].text}." if about["needs"] else "")
    cells = f"`{option.name}`", f"`{option.default!r}`", about["range"].text, meaning
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def page_text():
    lines = [_INTRODUCTION]
    for group, options in itertools.groupby(fields(Options), lambda option: option.metadata["group"]):
        lines += [f"## {group}\n", "| Option | Default | Values | Meaning |", "| --- | --- | --- | --- |"]
        lines += [*map(_row, options), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page_text(), encoding="utf-8")
