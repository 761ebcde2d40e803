"""All that is known about a Dataset apart from its rows."""

from typing import Any, NamedTuple

import numpy as np

from daskboost.data.binning.binner import Binning
from daskboost.data.block import join_starts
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

    def followed_by(self, other: DatasetInfo) -> DatasetInfo:
        """Describe these rows and then others in the same bins, which must come with the same arguments."""
        own, new = self.summary, other.summary
        for what, before, now in [
            ("as many columns of y", own.n_targets, new.n_targets),
            ("sample_weight", own.has_weights, new.has_weights),
            ("qid", own.has_queries, new.has_queries),
            ("as many columns of base_margin", own.base_margin_outputs, new.base_margin_outputs),
            ("a sparse X", self.is_sparse, other.is_sparse),
        ]:
            if before != now:
                raise ValueError(f"Either both the Dataset's rows and the new ones must have {what}, or neither.")
        queries = [starts for starts in (self.query_starts, other.query_starts) if starts is not None]
        return self._replace(
            n_rows=self.n_rows + other.n_rows,
            n_entries=self.n_entries + other.n_entries,
            summary=Summary.merge([own, new]),
            query_starts=join_starts(queries) if queries else None,
        )


def binning_options(schema: Schema, max_bin: int, max_categories: int) -> dict[str, Any]:
    """Return the options that would give these bins again."""
    return {
        "max_bin": max_bin,
        "missing": schema.missing,
        "categorical_features": list(map(schema.column_key, schema.categorical)) or None,
        "max_categories": max_categories,
    }
