"""What to say about a name that daskboost does not know: a peer's name for something, or a misspelling."""

import difflib
from collections.abc import Collection, Iterable, Mapping

from daskboost.peers.dialect import DROPPED, LACKING, Dialect
from daskboost.peers.lightgbm import LIGHTGBM
from daskboost.peers.xgboost import XGBOOST

DIALECTS = {"lightgbm": LIGHTGBM, "xgboost": XGBOOST}
_LEAST_LIKENESS = 0.82
# Arguments of the peers' functions, and FastTree's names.
_OTHER_NAMES = {
    "evals": "eval_set",
    "valid_sets": "eval_set",
    "xgb_model": "init_model",
    "obj": "objective",
    "feval": "eval_metric",
    "custom_metric": "eval_metric",
    "weight": "sample_weight",
    "init_score": "base_margin",
    "verbose_eval": "verbose",
    "min_delta": "early_stopping_min_delta",
    "shrinkage": "learning_rate",
    "nfold": "n_folds",
}


def misspelt(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that this one is a slip for, if there is one. Swapped letters count as a slip."""
    spellings = {own.lower(): own for own in known}
    swapped = [own for own in spellings if sorted(own) == sorted(name.lower())]
    nearest = swapped or difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=_LEAST_LIKENESS)
    return spellings[nearest[0]] if nearest else None


def unknown_options(names: Iterable[str], known: Collection[str]) -> ValueError:
    """Return one error for all unknown names."""
    lines = [f"Unknown option {name!r}. {_option_hint(name, known)}".rstrip() for name in names]
    libraries = [key for key, dialect in DIALECTS.items() if any(dialect.library in line for line in lines)]
    if libraries:
        lines.append(f"daskboost.translate_options(params, {' or '.join(map(repr, libraries))}) converts a whole dict.")
    return ValueError("\n".join(lines))


def _option_hint(name: str, known: Collection[str]) -> str:
    if hints := [hint for dialect in DIALECTS.values() if (hint := _peer_hint(dialect, name))]:
        return " ".join(hints)
    if meant := _OTHER_NAMES.get(name) or misspelt(name, known):
        return f"Did you mean {meant!r}?"
    theirs = (own for dialect in DIALECTS.values() for parameter in dialect.parameters for own in parameter.names)
    return _option_hint(meant, known) if (meant := misspelt(name, theirs)) else ""


def _peer_hint(dialect: Dialect, name: str) -> str:
    if (parameter := dialect.find(name)) is None:
        return ""
    if parameter.treatment == DROPPED:
        return f"{dialect.library}'s {name} is not needed."
    if parameter.treatment == LACKING:
        return f"{dialect.library}'s {name} has no counterpart. {parameter.note}".rstrip()
    return f"Did you mean {parameter.option!r}, for {dialect.library}'s {name}? {parameter.note}".rstrip()


def unknown_name(argument: str, name: str, known: Collection[str], theirs: Iterable[Mapping[str, str]]) -> ValueError:
    """Return the error for an objective or a metric. `theirs` are the peers' tables of such names."""
    meant = next((table[name.lower()] for table in theirs if name.lower() in table), None) or misspelt(name, known)
    hint = f" Did you mean {meant!r}?" if meant else ""
    return ValueError(f"Unknown {argument} {name!r}.{hint} Known: {', '.join(known)}.")
