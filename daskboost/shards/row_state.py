"""One block's codes, and the state of its rows: margins, gradients and the nodes that they are in."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import BinLayout, Block, SparseCodes
from daskboost.histograms.bundling import Bundling, bundle_codes, unbundle_codes
from daskboost.histograms.shard_view import ADDRESSES
from daskboost.runtime.jit import as_writable_contiguous
from daskboost.runtime.scratch import scratch_floats
from daskboost.shards.partition import (
    CodeFormat,
    Partition,
    PartitionScratch,
    RowSampling,
    Splits,
    add_to_leaves,
    fill_roots,
    sample_roots,
)
from daskboost.shards.transposing import sparse_by_column, transposed

TRAINING_SET = 0  # Evaluation sets follow, from 1.

_NO_WEIGHTS, _NO_GAPS = np.empty(0), np.empty((0, 0))


class ShardArrays(NamedTuple):
    """All of a shard's large arrays, which a pager may move between steps. Those that it has no use for are None.

    Rows that are only scored, and that no tree is grown on, have no `order`, and keep dense codes only by column.
    """

    labels: Any = None  # float64 (n_rows,), or (n_targets, n_rows)
    margins: Any = None  # float64 (n_outputs, n_rows)
    codes: Any = None  # Dense: (n_rows, n_bundles). Sparse: the bins of `SparseCodes`.
    by_column: Any = None  # Dense: (n_bundles, n_rows). Sparse: the codes in CSC order.
    order: Any = None  # uint32 (n_outputs * n_rows,)
    gradients: Any = None  # float32 (n_outputs, n_rows, 2), with the hessians. Building may pack them in place.
    optimizer_state: Any = None  # float64 (as many as the optimiser needs, n_outputs, n_rows)
    weights: Any = None
    base_margin: Any = None
    query_starts: Any = None
    rarities: Any = None  # uint8: factors on the rows' chances of being drawn.
    row_ids: Any = None  # In a sample, uint32: the low bits of the rows' indexes in the data set.
    inverse_chances: Any = None  # In a sample whose rows had weights of their own. `weights` include these.
    row_starts: Any = None  # The rest are for sparse codes.
    column_starts: Any = None
    column_rows: Any = None

    @property
    def n_bytes(self) -> int:
        return sum(array.nbytes for array in self if array is not None)

    def present(self) -> dict[str, np.ndarray]:
        """Return the arrays that are not None, by name."""
        return {name: array for name, array in self._asdict().items() if array is not None}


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

    def state_bytes_per_row(self, grows_trees: bool) -> int:
        """Return what margins and the optimiser's arrays take, with the gradients and row order of growing trees."""
        return (8 + 8 * self.n_optimizer_arrays + (8 + 4) * grows_trees) * self.n_outputs

    def arrays_of(self, block: Block, grows_trees: bool, keeps_gradients: bool, has_room: bool) -> ShardArrays:
        """Return a new shard's arrays. The first two flags are as `with_state` takes them."""
        given = {name: as_writable_contiguous(array) for name, array in block.to_arrays().items()}
        margins = np.zeros((self.n_outputs, block.n_rows))
        arrays = ShardArrays(
            labels=given["labels"],
            margins=margins + given["base_margin"] if "base_margin" in given else margins,
            codes=given["codes" if "codes" in given else "bins"],
            weights=given.get("weights"),
            base_margin=given.get("base_margin"),
            query_starts=given.get("query_starts"),
            row_starts=given.get("starts"),
        )
        return self.with_state(arrays, grows_trees, keeps_gradients, has_room)

    def with_state(self, arrays: ShardArrays, grows_trees: bool, keeps_gradients: bool, has_room: bool) -> ShardArrays:
        """Complete arrays that have margins, and their codes in one form.

        Dense rows that trees are grown on are kept by column too if the shard `has_room`. Partitions are then quicker.
        """
        shape, codes, by_column = arrays.margins.shape, arrays.codes, arrays.by_column
        if arrays.row_starts is not None:
            csc = sparse_by_column(SparseCodes(arrays.row_starts, codes), self.bins, self.column_of_bin)
            arrays = arrays._replace(by_column=csc.codes, column_starts=csc.starts, column_rows=csc.rows)
        else:
            arrays = _in_forms(arrays, codes, by_column, grows_trees, has_room or not grows_trees)
        if keeps_gradients and arrays.gradients is None:
            arrays = arrays._replace(gradients=np.zeros((*shape, 2), np.float32))
        return arrays._replace(
            order=np.zeros(arrays.margins.size, np.uint32) if grows_trees else None,
            optimizer_state=np.zeros((self.n_optimizer_arrays, *shape)) if self.n_optimizer_arrays else None,
        )


def _in_forms(arrays: ShardArrays, codes: Any, by_column: Any, wants_rows: bool, wants_columns: bool) -> ShardArrays:
    """Return the arrays with dense codes in the wanted forms, given one of them."""
    return arrays._replace(
        codes=(transposed(by_column) if codes is None else codes) if wants_rows else None,
        by_column=(transposed(codes) if by_column is None else by_column) if wants_columns else None,
    )


class RowState:
    """The arrays of a shard, and the operations on them that need to know nothing of boosting."""

    arrays: ShardArrays

    def __init__(
        self, arrays: ShardArrays, first_row: int, data_set: int, layout: ShardLayout, bundling: Bundling | None = None
    ) -> None:
        self.first_row, self.n_rows, self.data_set = first_row, arrays.margins.shape[1], data_set
        self.is_sparse, self._layout = arrays.row_starts is not None, layout
        self.has_gaps = arrays.labels.ndim == 2 and bool(np.isnan(arrays.labels).any())
        self._sampled, self._others = Partition(layout.n_outputs), Partition(layout.n_outputs)
        self._partitions: tuple[Partition, ...] = ()
        self.partitioned_round = -1  # The round whose trees the partitions follow.
        self._reshape(arrays, bundling)

    def _reshape(self, arrays: ShardArrays, bundling: Bundling | None) -> None:
        """Take arrays of new shapes."""
        self.bundling, self.n_bytes, layout = bundling, arrays.n_bytes, self._layout
        is_by_column = arrays.by_column is not None
        codes = arrays.by_column if is_by_column else arrays.codes
        if self.is_sparse:
            self.code_format = CodeFormat(np.empty(0, np.uint16), None, layout.bins.absent_codes)
        else:
            self.code_format = CodeFormat(np.empty(0, codes.dtype), (bundling or layout.unbundled).digits, None)
        self._describe(
            first_row=self.first_row,
            n_rows=self.n_rows,
            n_outputs=layout.n_outputs,
            n_codes=codes.size,
            row_width=codes.size // self.n_rows,
            row_stride=1 if is_by_column else codes.size // self.n_rows,
            column_stride=self.n_rows if is_by_column else 1,
        )
        self.attach(arrays)

    def _describe(self, **fields: int) -> None:
        for name, value in fields.items():
            self._sampled.view[name] = self._others.view[name] = value

    def attach(self, arrays: ShardArrays) -> None:
        """Take these arrays in place of ones of the same shapes, and point the views of the partitions at them."""
        self.arrays = arrays
        addresses = {name: array.ctypes.data for name in ADDRESSES if (array := getattr(arrays, name)) is not None}
        self._describe(**{"by_column": addresses.get("codes", 0)} | addresses)

    def detach(self) -> ShardArrays:
        """Give up the arrays. Nothing may use the shard until it has others."""
        return vars(self).pop("arrays")

    def block(self) -> Block:
        """Return the rows as they came, without their state."""
        arrays = self.arrays
        codes: np.ndarray | SparseCodes
        if self.is_sparse:
            codes = SparseCodes(arrays.row_starts, arrays.codes)
        else:
            codes = transposed(arrays.by_column) if arrays.codes is None else arrays.codes
            codes = unbundle_codes(codes, self.bundling) if self.bundling else codes
        return Block(self.first_row, codes, arrays.labels, arrays.weights, arrays.base_margin, arrays.query_starts)

    @property
    def weights(self) -> np.ndarray:
        """The weights, or an empty array if there are none, which spares the kernels a second signature."""
        return _NO_WEIGHTS if self.arrays.weights is None else self.arrays.weights

    def dense_by_column(self) -> np.ndarray:
        return transposed(self.arrays.codes) if self.arrays.by_column is None else self.arrays.by_column

    def bundle(self, bundling: Bundling) -> None:
        """Replace the dense codes of the columns with those of their bundles."""
        arrays, joint = self.arrays, bundle_codes(self.dense_by_column(), bundling)
        self._reshape(_in_forms(arrays, None, joint, arrays.codes is not None, arrays.by_column is not None), bundling)

    @property
    def order_version(self) -> tuple[int, ...]:
        """It changes whenever the row order does, while that follows a round's trees."""
        return self.partitioned_round, self._sampled.view["n_applied"], self._others.view["n_applied"]

    def start_partitions(self, number: int, sampling: RowSampling | None = None) -> None:
        """Put the rows in the roots of round `number`. With `sampling`, the trees learn from only some of them."""
        if sampling is None:
            fill_roots(self._sampled.address)
            self._partitions = (self._sampled,)
        else:
            spare = PartitionScratch.of_thread(self.n_rows).rows
            labels = self.arrays.labels if self.has_gaps else _NO_GAPS
            sample_roots(
                self._sampled.address,
                self._others.address,
                self.arrays.gradients,
                self.weights,
                labels,
                sampling,
                spare,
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
        if self.arrays.order is None:
            order = scratch_floats("order", margins.size // 2 + 1)
            self._describe(order=order.ctypes.data)
        if self.partitioned_round != number:  # The trees were not grown here, or their partitions have been reused.
            self.start_partitions(-1)
        scratch = PartitionScratch.of_thread(self.n_rows)
        for partition in self._partitions:
            partition.reserve(splits)
            add_to_leaves(partition.address, splits, self.code_format, scratch, leaves, values, margins)
