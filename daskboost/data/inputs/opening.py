"""From the row arguments as users give them to a `Source`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from daskboost.data.columns.schema import Schema
from daskboost.data.containers import frame_column_names, is_cube
from daskboost.data.inputs.chunks import Opened, is_dask_frame
from daskboost.data.inputs.cubes import open_cubes
from daskboost.data.inputs.execution import Executor
from daskboost.data.inputs.labelled import without_unlabelled
from daskboost.data.inputs.source import Source
from daskboost.data.inputs.spooling import Arguments, spooled
from daskboost.data.inputs.target_names import in_target_order, target_names_of
from daskboost.data.inputs.targets import EncodedLabels
from daskboost.options import Options


def prepared(sets: Sequence[Arguments], executor: Executor, options: Options, schema: Schema | None) -> list[Arguments]:
    """Return the arguments of some data sets, with cubes as rows, and with what must be computed once computed.

    Cubes get the columns of `schema`, and y its targets, or else those of the first set.
    """
    plain: list[Arguments] = []
    encoders, target_names = [], schema.target_names if schema else None
    for arguments in sets:
        y, encoder = arguments["y"] if isinstance(arguments["y"], EncodedLabels) else (arguments["y"], None)
        if plain and schema is None and is_cube(arguments["X"]) and (names := _names_of(plain[0]["X"], options)):
            schema = Schema.of(len(names), names)
        y = in_target_order(y, arguments["X"], target_names)
        target_names = target_names or target_names_of(y)
        plain.append(open_cubes(arguments | {"y": y}, schema))
        encoders.append(encoder)
    return [
        arguments | {"y": EncodedLabels(arguments["y"], encoder)} if encoder else arguments
        for arguments, encoder in zip(spooled(plain, executor, options), encoders, strict=True)
    ]


def _names_of(X: Any, options: Options) -> Any:
    names = X.names if isinstance(X, Opened) else None
    names = names or (frame_column_names(X._meta if is_dask_frame(X) else X))
    return names if options.feature_names is None else tuple(map(str, options.feature_names))


def open_source(executor: Executor, options: Options, X: Any, y: Any, **optional: Any) -> Source:
    """Return the rows of arguments that `prepared` has given."""
    source = Source.open(executor, X, y, **optional)
    if options.missing_labels == "drop":
        return without_unlabelled(replace(source, allows_gaps=True), executor)
    return source
