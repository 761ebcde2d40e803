"""`translate_options`: from a LightGBM or XGBoost parameter dict to daskboost's options."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from daskboost.options import BINNING, OBJECTIVE, PARALLELISM, Options, check_argument, instance, is_default, one_of
from daskboost.peers.dialect import LACKING, RENAMED, Dialect, Translation, Values
from daskboost.peers.hints import DIALECTS, misspelt


def translate_options(params: Mapping[str, Any], library: str) -> dict[str, Any]:
    """Return the options that mean what a LightGBM or XGBoost parameter dict does, with that library's defaults.

    Parameters
    ----------
    params : dict
        As for the library's `train`, or from an estimator's `get_params`. A value of None counts as not given.
    library : {"lightgbm", "xgboost"}

    What cannot bear on the model is dropped. All else that has no counterpart is named in one ValueError.

    Examples
    --------
    >>> options = translate_options({"objective": "binary", "lambda_l1": 0.5, "verbose": -1}, "lightgbm")
    >>> options["objective"], options["reg_alpha"], options["max_leaves"]
    ('binary:logistic', 0.5, 31)
    """
    check_argument("params", params, instance("a dict", Mapping))
    library = library.lower() if isinstance(library, str) else library
    check_argument("library", library, one_of(*DIALECTS))
    dialect = DIALECTS[library]
    translation = _read(params, dialect)
    try:
        dialect.adapt(translation)
    except (TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(
            f"Some of these {dialect.library} parameters have values of the wrong type: {error}"
        ) from error
    if translation.refusals:
        raise ValueError(
            "\n- ".join([f"These {dialect.library} parameters cannot be translated:", *translation.refusals])
        )
    options = _in_effect(translation.options)
    Options.checked(options)
    return options


def _read(params: Mapping[str, Any], dialect: Dialect) -> Translation:
    """Return a translation that has the options which are only renamed, and the refusals that need no context."""
    translation = Translation({parameter.names[0]: parameter.default for parameter in dialect.parameters})
    values, given_as = translation.values, dict[str, str]()
    for name, value in params.items():
        if value is None:
            continue
        if (parameter := dialect.find(name)) is None:
            meant = misspelt(str(name), (own for parameter in dialect.parameters for own in parameter.names))
            translation.refusals.append(f"{name!r} is not known." + (f" Did you mean {meant!r}?" if meant else ""))
            continue
        main, value = parameter.names[0], _as_value(value)
        if given_as.setdefault(main, name) != name and not np.array_equal(values[main], value):
            translation.refusals.append(f"{given_as[main]} and {name} are the same parameter, with different values.")
        values[main] = value
        if parameter.treatment == LACKING and not np.array_equal(value, parameter.default):
            translation.refuse(name, parameter.note, value)
    for parameter in dialect.parameters:
        if parameter.treatment == RENAMED and values[parameter.names[0]] is not None:
            translation.options[parameter.option] = values[parameter.names[0]]
    return translation


def _as_value(value: Any) -> Any:
    """Both libraries take numbers and flags as text too, as they stand in a configuration file."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            if isinstance(parsed := json.loads(value.lower()), bool | int | float):
                return parsed
    return value.item() if isinstance(value, np.generic) else value


def _in_effect(options: Values) -> Values:
    """Leave out our own defaults, and what the peer too would ignore, such as another objective's parameters."""
    given = {name: value for name, value in options.items() if value is not None and not is_default(name, value)}
    whole = Options(**given)
    ignored = [
        option.name
        for option in fields(Options)
        if option.metadata["group"] in (OBJECTIVE, BINNING, PARALLELISM)
        and option.metadata["needs"]
        and not option.metadata["needs"].holds(whole)
    ]
    return {name: value for name, value in given.items() if name not in ignored}
