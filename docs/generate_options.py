"""Write what is drawn from the declarations of options, and of the peers' names. Run as a script."""

import itertools
from dataclasses import fields
from pathlib import Path

from daskboost.options import Options, describe_option
from daskboost.peers.dialect import ADAPTED, DROPPED, LACKING, RENAMED
from daskboost.peers.hints import DIALECTS

DOCS = Path(__file__).parent
_MARK = "<!-- The rest is generated from daskboost/peers/ by `python docs/generate_options.py`. Do not edit it. -->\n"

_INTRODUCTION = """\
<!-- Generated from daskboost/options.py by `python docs/generate_options.py`. Do not edit. -->
# Options

`train`, `cv` and the estimators take these as keyword arguments. [Training](training.md) says which to set first.
An unknown name is an error, and so is a value other than the default for an option whose needs are not met.
`model.options` holds the learning options that a fit used, with defaults filled in.
"""


def _row(option):
    about = option.metadata
    cells = f"`{option.name}`", f"`{option.default!r}`", about["range"].text, describe_option(option)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def page_text():
    lines = [_INTRODUCTION]
    for group, options in itertools.groupby(fields(Options), lambda option: option.metadata["group"]):
        lines += [f"## {group}\n", "| Option | Default | Values | Meaning |", "| --- | --- | --- | --- |"]
        lines += [*map(_row, options), ""]
    return "\n".join(lines)


def types_text():
    lines = [f"    {option.name}: {option.type.__name__}\n" for option in fields(Options)]
    return (
        '"""The options as keywords, for editors to complete. docs/generate_options.py writes this file."""\n\n'
        "from typing import Any, TypedDict\n\n\nclass OptionTypes(TypedDict, total=False):\n" + "".join(lines)
    )


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _dialect_lines(dialect):
    def having(*treatments):
        return [parameter for parameter in dialect.parameters if parameter.treatment in treatments]

    same = [p for p in having(RENAMED, ADAPTED) if p.names == (p.option,) and not p.note]
    yield from [
        f"## {dialect.library}'s parameters",
        "",
        f"These keep their names: {_code(p.option for p in same)}.",
        "",
    ]
    yield from [f"| {dialect.library} | daskboost | Note |", "| --- | --- | --- |"]
    yield from (f"| {_code(p.names)} | `{p.option}` | {p.note} |" for p in having(RENAMED, ADAPTED) if p not in same)
    for kind, table in ("Objective", dialect.objectives), ("Metric", dialect.metrics):
        if others := [(theirs, ours) for theirs, ours in table.items() if theirs != ours]:
            yield from ["", f"| {kind} | daskboost |", "| --- | --- |"]
            for ours, pairs in itertools.groupby(others, lambda pair: pair[1]):
                yield f"| {_code(theirs for theirs, _ in pairs)} | `{ours}` |"
    yield from ["", f"These are dropped: {_code(p.names[0] for p in having(DROPPED))}.", ""]
    yield from ["| Refused | Unless it is | Note |", "| --- | --- | --- |"]
    yield from (f"| `{p.names[0]}` | `{p.default!r}` | {p.note} |" for p in having(LACKING))
    yield ""


def migrating_text():
    written = (DOCS / "migrating.md").read_text(encoding="utf-8").partition(_MARK)[0]
    return written + _MARK + "\n" + "\n".join(line for dialect in DIALECTS.values() for line in _dialect_lines(dialect))


FILES = {
    DOCS / "options.md": page_text,
    DOCS / "migrating.md": migrating_text,
    DOCS.parent / "daskboost/option_types.py": types_text,
}

if __name__ == "__main__":
    for file, text_of in FILES.items():
        file.write_text(text_of(), encoding="utf-8")
