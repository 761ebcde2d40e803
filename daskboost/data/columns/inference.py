"""The schema that training starts from: decided from the data and the options, or an earlier one, checked."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from daskboost.data.columns.constraints import given_directions
from daskboost.data.columns.kinds import EMPTY, NUMBER, ColumnType, ColumnTypes
from daskboost.data.columns.levels import MAX_LEVELS, Level, level_of
from daskboost.data.columns.schema import Schema
from daskboost.data.containers import frame_column_names, integer_labels, is_frame
from daskboost.options import Options

Profiles = dict[int, Any]  # A `Profile` for each column that holds anything but numbers.


_UNKNOWN_TO_DASK = "__UNKNOWN_CATEGORIES__"


class HasSchema(Protocol):
    """A training set or a model."""

    @property
    def schema(self) -> Schema: ...


def profile_columns(X: Any) -> Profiles:
    """Profile the columns of a container that hold anything but numbers."""
    if not is_frame(X):
        return {}
    from daskboost.data.columns.profiles import profile_frame

    return profile_frame(X)


def merge_profiles(parts: Sequence[Profiles]) -> Profiles:
    """Return the profiles of all rows, given those of each chunk."""
    if not any(parts):
        return {}
    from daskboost.data.columns.profiles import NUMBERS, Profile

    return {j: Profile.merge([part.get(j, NUMBERS) for part in parts]) for j in sorted(set().union(*parts))}


def infer_schema(
    example: Any,
    profiles: Profiles,
    options: Options,
    reference: HasSchema | None,
    initial: HasSchema | None,
    names: tuple[str, ...] | None = None,
    target_names: tuple[str, ...] | None = None,
) -> Schema:
    """Return the schema of X, with no new levels yet. `example` is X or an empty chunk of it, perhaps with `names`.

    `reference`, a training set, or else `initial`, a model, brings a schema with which X and the options must agree.
    """
    if (earlier := reference or initial) is None:
        schema = Schema.of(example.shape[1], _column_names(example, names, options), None, options.missing)
        schema = replace(
            schema,
            types=ColumnTypes(ColumnType(NUMBER), {}),
            integer_labels=integer_labels(example),
            target_names=target_names,
            listed_levels=_listed_levels(example),
        )
        return _with_types(schema, profiles, _marked_columns(schema, options), options)
    known = earlier.schema
    places = known.locate(example)
    if reference is None:
        _check_nothing_is_new(example, places)
        known = _with_filled_columns(known, profiles, places, options)
    check_agreement(known, options)
    return known


def _listed_levels(example: Any) -> dict[int, tuple[Level, ...]]:
    """Return the categories of each column of that dtype. A Dask DataFrame may not know them."""
    dtypes = enumerate(example.dtypes if is_frame(example) else ())
    listed = {j: dtype.categories for j, dtype in dtypes if dtype.name == "category"}
    return {
        j: tuple(map(level_of, own.tolist()))
        for j, own in listed.items()
        if len(own) <= MAX_LEVELS and _UNKNOWN_TO_DASK not in own
    }


def _column_names(example: Any, names: tuple[str, ...] | None, options: Options) -> tuple[str, ...] | None:
    own = names or frame_column_names(example)
    if options.feature_names is None:
        return own
    given = tuple(map(str, options.feature_names))
    if own not in (None, given):
        raise ValueError("feature_names is for an array, but X has other names of its own. Rename its columns instead.")
    if not len(given) == len(set(given)) == example.shape[1]:
        raise ValueError(f"feature_names must have a distinct name for each of the {example.shape[1]} columns of X.")
    return given


def _with_types(schema: Schema, profiles: Profiles, marked: set[int], options: Options) -> Schema:
    """Give each profiled column its type. Those that are categorical or `marked` get an empty tuple of levels."""
    types, levels = dict(schema.types.others), dict.fromkeys(marked, ())
    for j, profile in profiles.items():
        subject = f"Column {schema.label(j)}"
        column, is_categorical = profile.decide(j in marked, subject)
        if column.kind == EMPTY and schema.names is None and not is_categorical:
            continue  # An array is not searched for empty columns, and its equal as a frame gives the same model.
        if profile.orders and j not in marked and given_directions(options.monotone_constraints, schema).get(j):
            column, is_categorical = column._replace(order=profile.order(subject)), False
        types[j] = column
        if is_categorical:
            levels[j] = ()
    others = {j: column for j, column in types.items() if column != schema.types.usual}
    return replace(schema.with_levels(levels), types=schema.types._replace(others=others), verbatim=frozenset(marked))


def _with_filled_columns(known: Schema, profiles: Profiles, places: Sequence[int] | None, options: Options) -> Schema:
    """Give each column that was empty when the earlier model was trained its type from the new rows."""
    if not known.empty:
        return known
    from daskboost.data.columns.profiles import NUMBERS

    found = {j: profiles.get(j if places is None else places[j], NUMBERS) for j in known.empty}
    filled = {j: profile for j, profile in found.items() if profile.kinds}
    marked = _marked_columns(known, options) & filled.keys()
    return _with_types(known.with_levels(dict.fromkeys(filled)), filled, marked, options)


def _check_nothing_is_new(example: Any, places: Sequence[int] | None) -> None:
    if places is not None and len(places) < example.shape[1]:
        raise ValueError(
            f"X has columns that init_model was not trained on: {example.columns.delete(places)[:10].tolist()}. "
            "Training on from a model cannot add columns: drop them, or train a new model."
        )


def check_agreement(known: Schema, options: Options) -> None:
    """Refuse options that would give other columns than a model or a Dataset already has."""
    if not math.isnan(options.missing) and options.missing != known.missing:
        raise ValueError(f"missing={options.missing!r} differs from the {known.missing!r} that training began with.")
    if options.feature_names is not None and tuple(map(str, options.feature_names)) != known.names:
        raise ValueError(f"feature_names differs from the names that training began with, {known.names!r:.200}.")
    if numeric := _marked_columns(known, options) - set(known.categorical):
        raise ValueError(
            f"categorical_features has column {known.label(min(numeric))}, which was numeric when training began."
        )


def _marked_columns(schema: Schema, options: Options) -> set[int]:
    """Return the positions of the columns that `categorical_features` names or flags."""
    marked = [] if options.categorical_features is None else list(options.categorical_features)
    if len(marked) == schema.n_columns and all(isinstance(flag, bool | np.bool_) for flag in marked):
        return set(np.flatnonzero(marked).tolist())
    return {schema.column_index(column, "categorical_features") for column in marked}
