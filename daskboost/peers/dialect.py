"""The table of one peer's names, which serves `translate_options`, error messages and the manual alike."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

Values = dict[str, Any]


class Parameter(NamedTuple):
    """One of a peer's parameters."""

    names: tuple[str, ...]  # Its own, and then its aliases.
    treatment: str  # One of the four below.
    option: str = ""  # Ours, which it becomes or bears on.
    default: Any = None  # The peer's, if it has to be stated here or recognised.
    note: str = ""


RENAMED = "renamed"  # Its value is that of our option.
ADAPTED = "adapted"  # The dialect's `adapt` reads it.
DROPPED = "dropped"  # It has no bearing on the model.
LACKING = "lacking"  # Only its default is accepted.


def renamed(names: str, option: str = "", default: Any = None, note: str = "") -> Parameter:
    return Parameter(tuple(names.split()), RENAMED, option or names.split()[0], default, note)


def adapted(names: str, option: str, default: Any = None, note: str = "") -> Parameter:
    return Parameter(tuple(names.split()), ADAPTED, option, default, note)


def lacking(names: str, default: Any = None, note: str = "") -> Parameter:
    return Parameter(tuple(names.split()), LACKING, "", default, note)


def dropped(listed: str) -> Iterator[Parameter]:
    """Commas part the parameters, and spaces the names of one."""
    return (Parameter(tuple(names.split()), DROPPED) for names in listed.split(","))


def by_each_name(listed: Mapping[str, str]) -> dict[str, str]:
    """Spread a table whose keys are several names, parted by spaces."""
    return {name: ours for names, ours in listed.items() for name in names.split()}


class Translation:
    """A peer's values by their main names, with its defaults, and the options and refusals that they have led to."""

    def __init__(self, values: Values) -> None:
        self.values, self.options, self.refusals = values, Values(defaults="plain"), list[str]()

    def refuse(self, name: str, way_out: str = "", value: Any = None) -> None:
        shown = self.values[name] if value is None else value
        self.refusals.append(f"{name}={shown!r:.80} has no counterpart. {way_out}".rstrip())

    def choose(self, name: str, choices: Mapping[str, Any], way_out: str = "", value: Any = None) -> Any:
        """Return what a parameter's value, or one entry of it, stands for, or refuse it and return None."""
        value = self.values[name] if value is None else value
        if isinstance(value, str) and value.lower() in choices:
            return choices[value.lower()]
        self.refuse(name, way_out, value)
        return None


def as_list(value: Any) -> list[Any]:
    """Return the entries of a list, or of text that commas part, or a lone value."""
    if isinstance(value, str):
        return [entry.strip() for entry in value.split(",") if entry.strip()]
    return sorted(value) if isinstance(value, set) else list(value) if hasattr(value, "__iter__") else [value]


class Dialect(NamedTuple):
    library: str
    parameters: list[Parameter]
    objectives: dict[str, str]  # Ours, by each of the peer's names.
    metrics: dict[str, str]
    adapt: Callable[[Translation], None]  # It completes the options, once those that are only renamed are there.

    def find(self, name: str) -> Parameter | None:
        return next((parameter for parameter in self.parameters if name in parameter.names), None)
