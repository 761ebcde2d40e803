"""Starting from an earlier model: adding its margins, and fitting rows that are binned already to its schema."""

import dataclasses
from typing import Any, NamedTuple, Protocol, Self, cast

import numpy as np

from daskboost.data.binning.binner import Binning
from daskboost.data.block import FIRST_LEVEL_CODE, MISSING_CODE, Block, SparseCodes
from daskboost.data.columns.inference import HasSchema
from daskboost.data.columns.kinds import CODE, EMPTY, KIND_NAMES, NUMBER, TEXT
from daskboost.data.columns.levels import MAX_LEVELS, UNSEEN
from daskboost.data.columns.schema import Encoded, Schema

_PIECE_CELLS = 2**19
_WAY_OUT = (
    "Pass X and y themselves to train(), or make the Dataset with reference= the one that the model was trained on."
)


class InitialModel(HasSchema, Protocol):
    """What the data layer needs of `init_model`, whose class is in the layer above."""

    @property
    def n_outputs(self) -> int: ...

    def predict(self, X: Any, *, output: str) -> Any: ...

    def thresholds(self) -> tuple[np.ndarray, np.ndarray]: ...


def add_margins(base_margin: np.ndarray | None, predicted: np.ndarray) -> np.ndarray:
    """Add a model's margins, (n_rows,) or (n_rows, n_outputs), to a base margin of shape (n_outputs, n_rows)."""
    margins = np.ascontiguousarray(np.atleast_2d(predicted.T), np.float64)
    if base_margin is not None and len(base_margin) != len(margins):
        raise ValueError(f"base_margin has {len(base_margin)} columns, but init_model has {len(margins)} outputs.")
    return margins if base_margin is None else margins + base_margin


class Continuation(NamedTuple):
    """A change to each block that renumbers its levels as the model has them, and adds the model's margins."""

    initial: InitialModel
    schema: Schema  # the model's, extended by the data's other levels
    old: Binning
    new: Binning
    new_bins: np.ndarray  # for each bin of `old`
    values: np.ndarray  # for each bin of `new`, an encoded value that the model treats like all others in the bin

    @classmethod
    def of(cls, initial: InitialModel, schema: Schema, binning: Binning) -> Self:
        known = initial.schema
        _check_columns(known, schema)
        _check_thresholds(initial, schema, binning)
        extended = _extended(known, schema)
        new = Binning.of(extended, binning.cuts)
        offsets, new_offsets = binning.layout.offsets, new.layout.offsets
        new_bins = np.arange(offsets[-1]) + np.repeat((new_offsets - offsets)[:-1], np.diff(offsets))
        values = _representatives(new)
        for j in schema.categorical:
            positions = np.array(extended.find_levels(j, schema.levels[j] or (), schema.kind(j) in (TEXT, None)))
            codes = np.nan_to_num(FIRST_LEVEL_CODE + positions, nan=MISSING_CODE)
            new_bins[offsets[j] + FIRST_LEVEL_CODE : offsets[j + 1]] = new_offsets[j] + codes
            values[new_offsets[j] + FIRST_LEVEL_CODE + len(known.levels[j] or ()) : new_offsets[j + 1]] = UNSEEN
        return cls(initial, extended, binning, new, new_bins, values)

    def apply(self, block: Block) -> Block:
        codes, margins = self._sparse(block.codes) if isinstance(block.codes, SparseCodes) else self._dense(block.codes)
        return dataclasses.replace(block, codes=codes, base_margin=add_margins(block.base_margin, margins))

    def margins(self, block: Block, rows: np.ndarray) -> np.ndarray:
        return cast(np.ndarray, self.apply(block.take(rows)).base_margin)

    def _dense(self, codes: np.ndarray) -> tuple[Any, np.ndarray]:
        new_codes, margins = np.empty(codes.shape, self.new.dtype), []
        step = max(_PIECE_CELLS // codes.shape[1], 1)
        for start in range(0, len(codes), step):
            bins = self.new_bins[codes[start : start + step] + self.old.layout.offsets[:-1]]
            new_codes[start : start + step] = bins - self.new.layout.offsets[:-1]
            margins.append(self.initial.predict(Encoded(self.values[bins]), output="margin"))
        return new_codes, np.concatenate(margins)

    def _sparse(self, codes: SparseCodes) -> tuple[Any, np.ndarray]:
        import scipy.sparse

        bins, offsets = self.new_bins[codes.bins], self.new.layout.offsets
        entries = self.values[bins], offsets.searchsorted(bins, "right") - 1, codes.starts
        matrix = scipy.sparse.csr_array(entries, shape=(len(codes.starts) - 1, len(offsets) - 1))
        return SparseCodes(codes.starts, bins.astype(np.uint32)), self.initial.predict(Encoded(matrix), output="margin")


def _representatives(binning: Binning) -> np.ndarray:
    """Return, for each bin of the layout, an encoded value that falls in it."""
    offsets, is_categorical = binning.layout.offsets, binning.layout.is_categorical
    columns = np.repeat(np.arange(len(binning.cuts)), binning.cuts.lengths)
    values = np.full(offsets[-1], np.nan)
    values[np.arange(len(columns)) + 2 * columns + 1] = binning.cuts.values - 0.5 * is_categorical[columns]
    values[offsets[1:] - 1] = np.where(is_categorical, binning.cuts.lengths - 1, np.inf)
    return values


def _extended(known: Schema, schema: Schema) -> Schema:
    """Return the Dataset's schema, with the model's levels first and the model's types where it has any."""
    others = {j: column for j, column in known.types.others.items() if column.kind != EMPTY}
    filled = {j: schema.types.of(j) for j in known.types.others.keys() - others.keys()}
    others |= {j: column for j, column in filled.items() if column.kind and column != known.types.usual}
    levels = {j: known.levels[j] or () for j in schema.categorical}
    merged = dataclasses.replace(schema.with_levels(levels), types=known.types._replace(others=others))
    return merged.extended({j: dict.fromkeys(schema.levels[j] or (), 1) for j in schema.categorical}, MAX_LEVELS)


def _check_columns(known: Schema, schema: Schema) -> None:
    known.check_width(schema.n_columns)
    for what, differs in [
        ("column names, or their order", known.names and schema.names and known.names != schema.names),
        ("categorical columns", known.categorical != schema.categorical),
        ("ordered columns", known.orders != schema.orders),
        ("values of `missing`", repr(known.missing) != repr(schema.missing)),
    ]:
        if differs:
            raise ValueError(f"init_model and the Dataset differ in their {what}. {_WAY_OUT}")
    for j in sorted(known.types.others.keys() | schema.types.others.keys()):
        was, now = NUMBER if known.kind(j) == CODE else known.kind(j), schema.kind(j)
        if was and now and was != now and EMPTY not in (was, now):
            raise ValueError(
                f"Column {schema.label(j)} held {KIND_NAMES[was]} for init_model, but holds {KIND_NAMES[now]} in the "
                f"Dataset. {_WAY_OUT}"
            )


def _check_thresholds(initial: InitialModel, schema: Schema, binning: Binning) -> None:
    """Refuse a model that splits inside a bin, since the codes could not tell which way a row goes."""
    features, thresholds = initial.thresholds()
    order = np.argsort(features, kind="stable")
    columns, starts = np.unique(features[order], return_index=True)
    for column, used in zip(columns.tolist(), np.split(thresholds[order], starts[1:]), strict=False):
        inside = used[~np.isin(used, binning.cuts[column]) & (used != np.inf)]
        if len(inside):
            raise ValueError(
                f"init_model splits column {schema.label(column)} at {inside[0]}, which is inside one of the "
                f"Dataset's bins. {_WAY_OUT}"
            )
