"""All that is known about a Dataset apart from its rows."""

from typing import Any, NamedTuple

import numpy as np

from daskboost.data.binning.binner import Binning
from daskboost.data.columns.schema import Schema
from daskboost.data.inputs.targets import Summary


class DatasetInfo(NamedTuple):
    n_rows: int
    n_entries: int  # the stored ones, if the data is sparse
    is_sparse: bool
    schema: Schema
    binning: Binning
    binning_options: dict[str, Any]
    summary: Summary
    query_starts: np.ndarray | None


def binning_options(schema: Schema, max_bin: int, max_categories: int) -> dict[str, Any]:
    """Return the options that would give these bins again."""
    return {
        "max_bin": max_bin,
        "missing": schema.missing,
        "categorical_features": list(map(schema.column_key, schema.categorical)) or None,
        "max_categories": max_categories,
    }
