"""One block's codes, and the state of its rows: margins, gradients and the nodes that they are in."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import BinLayout, Block, SparseCodes
from daskboost.histograms.bundling import Bundling, bundle_codes, unbundle_codes
from daskboost.runtime.jit import as_writable_contiguous
from daskboost.shards.partition import (
    CodeFormat,
    Partition,
    PartitionScratch,
    RowSampling,
    Splits,
    add_to_leaves,
    apply_splits,
    fill_roots,
    sample_roots,
)
from daskboost.shards.transposing import sparse_by_column, transposed

TRAINING_SET = 0  # Evaluation sets follow, from 1.

_NO_WEIGHTS = np.empty(0)


class ShardArrays(NamedTuple):
    """All of a shard's large arrays, which a pager may move between steps. Those that it has no use for are None."""

    codes: np.ndarray  # Dense: (n_rows, n_bundles). Sparse: the bins of `SparseCodes`.
    labels: np.ndarray
    margins: np.ndarray  # float64 (n_outputs, n_rows)
    order: np.ndarray  # uint32 (n_outputs * n_rows,)
    optimizer_state: np.ndarray  # float64 (as many as the optimiser needs, n_outputs, n_rows)
    gradients: Any = None  # float32 (n_outputs, n_rows, 2), with the hessians. Building may pack them in place.
    by_column: Any = None  # Dense: (n_bundles, n_rows), unless memory is tight. Sparse: the codes in CSC order.
    weights: Any = None
    base_margin: Any = None
    query_starts: Any = None
    row_starts: Any = None  # The rest are for sparse codes.
    column_starts: Any = None
    column_rows: Any = None

    @property
    def n_bytes(self) -> int:
        return sum(array.nbytes for array in self if array is not None)

    def present(self) -> dict[str, np.ndarray]:
        """Return the arrays that are not None, by name. The codes come last, since bundling may shorten them."""
        return {name: array for name, array in reversed(self._asdict().items()) if array is not None}


@dataclass(frozen=True)
class ShardLayout:
    """What decides the sizes of a shard's arrays."""

    bins: BinLayout
    n_outputs: int
    n_optimizer_arrays: int

    @cached_property
    def unbundled(self) -> Bundling:
        return Bundling.none(self.bins)

    @cached_property
    def column_of_bin(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.bins.absent_codes), dtype=np.uint32), np.diff(self.bins.offsets))

    @property
    def state_bytes_per_row(self) -> int:
        """Margins, gradients, the row order and the optimiser's own arrays take this much in a training shard."""
        return (8 + 8 + 4 + 8 * self.n_optimizer_arrays) * self.n_outputs

    def shard_bytes(self, block: Block, data_set: int, is_tight: bool) -> int:
        """Return the bytes that a shard of this block will hold."""
        if isinstance(block.codes, SparseCodes):
            by_column = 6 * len(block.codes.bins) + self.bins.offsets.nbytes + 8
        else:
            by_column = 0 if is_tight else block.codes.nbytes
        unused_gradients = 0 if data_set == TRAINING_SET else 8 * self.n_outputs
        return block.nbytes + by_column + (self.state_bytes_per_row - unused_gradients) * block.n_rows


class RowState:
    """The arrays of a shard, and the operations on them that need to know nothing of boosting."""

    arrays: ShardArrays

    def __init__(self, block: Block, data_set: int, layout: ShardLayout, is_tight: bool) -> None:
        """With `is_tight`, dense codes are not copied by column, which saves memory and slows partitions."""
        self.first_row, self.n_rows, self.data_set = block.first_row, block.n_rows, data_set
        self.is_sparse = isinstance(block.codes, SparseCodes)
        self.bundling: Bundling | None = None
        self._sampled, self._others = Partition(layout.n_outputs), Partition(layout.n_outputs)
        self._partitions: tuple[Partition, ...] = ()
        self.partitioned_round = -1  # The round whose trees the partitions follow.
        self.attach(_arrays_of(block, data_set, layout, is_tight))
        self.n_bytes = self.arrays.n_bytes
        if self.is_sparse:
            self.code_format = CodeFormat(np.empty(0, np.uint16), None, layout.bins.absent_codes)
        else:
            self.code_format = CodeFormat(np.empty(0, self.arrays.codes.dtype), layout.unbundled.digits, None)

    def attach(self, arrays: ShardArrays) -> None:
        """Take these arrays in place of the last ones, and point the views of the partitions at them."""
        self.arrays, codes = arrays, arrays.codes
        row_width, has_copy = codes.shape[-1], arrays.by_column is not None
        fields = {
            "first_row": self.first_row,
            "n_rows": self.n_rows,
            "n_outputs": len(arrays.margins),
            "n_codes": codes.size,
            "row_width": row_width,
            "row_stride": 1 if has_copy else row_width,
            "column_stride": self.n_rows if has_copy else 1,
            "by_column": codes.ctypes.data,
        }
        for name in (
            "codes",
            "by_column",
            "gradients",
            "weights",
            "order",
            "row_starts",
            "column_starts",
            "column_rows",
        ):
            if (array := getattr(arrays, name)) is not None:
                fields[name] = array.ctypes.data
        for name, value in fields.items():
            self._sampled.view[name] = self._others.view[name] = value

    def detach(self) -> ShardArrays:
        """Give up the arrays. Nothing may use the shard until it has others."""
        return vars(self).pop("arrays")

    def block(self) -> Block:
        """Return the rows as they came, without their state."""
        arrays = self.arrays
        codes: np.ndarray | SparseCodes = arrays.codes
        if self.is_sparse:
            codes = SparseCodes(arrays.row_starts, arrays.codes)
        elif self.bundling:
            codes = unbundle_codes(arrays.codes, self.bundling)
        return Block(self.first_row, codes, arrays.labels, arrays.weights, arrays.base_margin, arrays.query_starts)

    @property
    def weights(self) -> np.ndarray:
        """The weights, or an empty array if there are none, which spares the kernels a second signature."""
        return _NO_WEIGHTS if self.arrays.weights is None else self.arrays.weights

    def dense_by_column(self) -> np.ndarray:
        return transposed(self.arrays.codes) if self.arrays.by_column is None else self.arrays.by_column

    def bundle(self, bundling: Bundling) -> None:
        """Replace the dense codes of the columns with those of their bundles."""
        joint = bundle_codes(self.dense_by_column(), bundling)
        by_column = None if self.arrays.by_column is None else joint
        self.attach(self.arrays._replace(codes=transposed(joint), by_column=by_column))
        self.n_bytes = self.arrays.n_bytes
        self.bundling, self.code_format = bundling, self.code_format._replace(digits=bundling.digits)

    def start_partitions(self, number: int, sampling: RowSampling | None = None) -> None:
        """Put the rows in the roots of round `number`. With `sampling`, the trees learn from only some of them."""
        if sampling is None:
            fill_roots(self._sampled.address)
            self._partitions = (self._sampled,)
        else:
            spare = PartitionScratch.of_thread(self.n_rows).rows
            sample_roots(
                self._sampled.address, self._others.address, self.arrays.gradients, self.weights, sampling, spare
            )
            self._partitions = self._sampled, self._others
        self.partitioned_round = number

    @property
    def partition(self) -> Partition:
        """The partition of the rows that the round's trees learn from."""
        return self._sampled

    def add_leaf_values(
        self, number: int, splits: Splits, leaves: np.ndarray, values: np.ndarray, margins: np.ndarray
    ) -> None:
        """Add ``values[i]`` to the `margins` of the rows that the splits of round `number` take to ``leaves[i]``."""
        if self.partitioned_round != number:  # The trees were not grown here, or their partitions have been reused.
            self.start_partitions(-1)
        code_type, digits, absent_codes = self.code_format
        for partition in self._partitions:
            partition.reserve(splits)
            apply_splits(
                partition.address, splits, code_type, digits, absent_codes, PartitionScratch.of_thread(self.n_rows)
            )
            add_to_leaves(partition.address, leaves, values, margins)


def _arrays_of(block: Block, data_set: int, layout: ShardLayout, is_tight: bool) -> ShardArrays:
    given = {name: as_writable_contiguous(array) for name, array in block.to_arrays().items()}
    shape = layout.n_outputs, block.n_rows
    arrays = ShardArrays(
        codes=given["codes" if "codes" in given else "bins"],
        labels=given["labels"],
        margins=np.zeros(shape) + given["base_margin"] if "base_margin" in given else np.zeros(shape),
        order=np.zeros(layout.n_outputs * block.n_rows, np.uint32),
        optimizer_state=np.zeros((layout.n_optimizer_arrays, *shape)),
        gradients=np.zeros((*shape, 2), np.float32) if data_set == TRAINING_SET else None,
        weights=given.get("weights"),
        base_margin=given.get("base_margin"),
        query_starts=given.get("query_starts"),
        row_starts=given.get("starts"),
    )
    if arrays.row_starts is not None:
        csc = sparse_by_column(SparseCodes(arrays.row_starts, arrays.codes), layout.bins, layout.column_of_bin)
        return arrays._replace(by_column=csc.codes, column_starts=csc.starts, column_rows=csc.rows)
    return arrays if is_tight else arrays._replace(by_column=transposed(arrays.codes))
