"""One block of rows and its state during a fit."""

import numpy as np

from daskboost.data.block import Block, SparseCodes
from daskboost.histograms.bundling import Bundling, bundled_codes
from daskboost.histograms.fixed_point import FixedPointScale, pack_rows
from daskboost.jit import as_writable_contiguous
from daskboost.losses.rows import Rows
from daskboost.randomness import ROW_SAMPLE, stream, uniforms
from daskboost.shards.columns import dense_by_column, sparse_by_column
from daskboost.shards.journal import RoundStart
from daskboost.shards.partition import Columns, Partition, SparseIndex, Splits, sampled_partitions, whole_partition
from daskboost.shards.plan import FitConfig
from daskboost.shards.step import TRAINING_SET

_OPTIONAL = ("weights", "base_margin", "query_starts")
_NO_WEIGHTS = np.empty(0)
_RANDOM_START_RANGE = 10.0


class Shard:
    """Immutable codes, and row state that is only a cache of the journal: a fresh shard is always valid.

    Every large array is in `arrays` and is looked up afresh, so that a pager can swap them between steps.
    """

    def __init__(self, block: Block, data_set: int, config: FitConfig, paged: bool) -> None:
        self.first_row, self.n_rows = block.first_row, block.n_rows
        self.data_set, self.config = data_set, config
        self.is_sparse = isinstance(block.codes, SparseCodes)
        self.arrays = _fixed_arrays(block, config, paged)
        self.arrays.update(_row_state(block, data_set, config))
        self._n_replayed = 0
        # The last round that was opened, that has gradients, that has them packed, and that has rows in its roots.
        self._opened = self._differentiated = self._packed = self._rooted = -1
        self._partitions: list[Partition] = []
        self._has_zero_weights = block.weights is not None and not block.weights.all()

    @staticmethod
    def size(block: Block, data_set: int, config: FitConfig, paged: bool) -> int:
        """The bytes that `arrays` will hold."""
        if isinstance(block.codes, SparseCodes):
            by_column = 6 * len(block.codes.bins) + config.layout.offsets.nbytes + 8
        else:
            by_column = 0 if paged else block.codes.nbytes
        unused_gradients = 0 if data_set == TRAINING_SET else 8 * config.n_outputs
        return block.nbytes + by_column + (config.bytes_per_row - unused_gradients) * block.n_rows

    def block(self) -> Block:
        arrays = self.arrays
        codes = SparseCodes(arrays["row_starts"], arrays["codes"]) if self.is_sparse else arrays["codes"]
        return Block(self.first_row, codes, arrays["labels"], *(arrays.get(name) for name in _OPTIONAL))

    @property
    def weights(self) -> np.ndarray:
        """Empty if there are none, which spares the kernels a second signature."""
        return self.arrays.get("weights", _NO_WEIGHTS)

    @property
    def pairs(self) -> np.ndarray:
        """The gradients as the histogram kernels take them, once `grow` has run."""
        return self.arrays["gradients"].reshape(-1, 2 * self.n_rows).view(np.int64)

    def rows(self, start: RoundStart | None = None) -> Rows:
        """What a loss sees: the present margins, as the round of `start` is to see them."""
        arrays = self.arrays
        margins = arrays["margins"]
        if start and start.noise_key is not None:
            noise = uniforms(start.noise_key, self.first_row * len(margins), margins.size)
            margins = margins + _RANDOM_START_RANGE * noise.reshape(self.n_rows, -1).T
        return Rows(self.first_row, arrays["labels"], arrays.get("weights"), arrays.get("query_starts"), margins)

    def catch_up(self, journal: list, start: RoundStart | None = None) -> None:
        """Replay what is new in the journal, then open the round in progress, if any."""
        while self._n_replayed < len(journal):
            journal[self._n_replayed].replay(self, journal)
            self._n_replayed += 1
        if start:
            if start.number + 1 != self._n_replayed:  # Dask ran a task again after the driver had moved on.
                raise RuntimeError(f"A step of round {start.number} reached a shard at round {self._n_replayed - 1}.")
            self.open_round(start, journal)

    def open_round(self, start: RoundStart, journal: list) -> None:
        if self._opened < start.number:
            self.config.margin_update.open(self, start, journal)
            self._opened = start.number

    def take_gradients(self, start: RoundStart) -> None:
        if self._differentiated < start.number:
            self.config.objective.gradients(self.rows(start), start.loss_constant, self.arrays["gradients"])
            self.config.margin_update.redirect(self, start)
            self._differentiated = start.number

    def grow(self, journal: list, start: RoundStart, splits: Splits, scale: FixedPointScale) -> Partition:
        """Bring the rows that this round learns from into the nodes that `splits` have made, ready to be summed."""
        partition = self.plant(journal, start)
        if self.claim_packing(start, scale):
            pack_rows(self.pairs, self.first_row, scale)
        if len(splits.table):
            self.split(partition, splits)
        return partition

    def plant(self, journal: list, start: RoundStart) -> Partition:
        """The partition of the rows that this round learns from, which begin in the roots."""
        if self._rooted != start.number:
            self.catch_up(journal, start)
            self.take_gradients(start)
            self._partitions, self._rooted = self._sample(start.number), start.number
        return self._partitions[0]

    def claim_packing(self, start: RoundStart, scale: FixedPointScale) -> bool:
        """Whether the caller has to `pack_rows` before the gradients are summed. That is true at most once a round."""
        is_due, self._packed = scale.packed_gradient_shift > 0 and self._packed < start.number, start.number
        return is_due

    @property
    def takes_all_rows(self) -> bool:
        return self.config.subsample == 1 and not self.config.filter_zero_gradients and not self._has_zero_weights

    def _sample(self, number: int) -> list[Partition]:
        config, order = self.config, self.arrays["order"]
        if self.takes_all_rows:
            return [whole_partition(order, config.n_outputs)]
        key = stream(config.seed, ROW_SAMPLE, number)
        return sampled_partitions(
            order,
            self.arrays["gradients"],
            self.weights,
            self.first_row,
            key,
            config.subsample,
            config.filter_zero_gradients,
        )

    def partitions_of(self, number: int) -> list[Partition]:
        """The partitions that grew round `number` here, if they still stand. If not, the caller may reuse the order."""
        if self._rooted != number:
            self._rooted, self._partitions = -1, []
        return self._partitions

    def split(self, partition: Partition, splits: Splits) -> None:
        partition.apply(splits, self.columns, self.index, self.arrays["order"])

    @property
    def index(self) -> SparseIndex | None:
        if not self.is_sparse:
            return None
        return SparseIndex(self.arrays["column_starts"], self.arrays["column_rows"], self.config.layout.absent_codes)

    def merge_columns(self, bundling: Bundling) -> None:
        """Replace the row-major codes with those of the groups. From then on only a crew can sum this shard."""
        self.arrays["codes"] = bundled_codes(self.arrays["by_column"], bundling)

    def addresses(self) -> np.ndarray:
        """A table of addresses with one row, once `plant` has run. It holds while the arrays and partition stay put."""
        columns, ranges = self.columns, self._partitions[0].ranges
        sizes = (
            self.first_row,
            self.n_rows,
            self.config.n_outputs,
            len(ranges),
            columns.row_stride,
            columns.column_stride,
        )
        arrays = self.arrays["codes"], columns.codes, self.pairs, self.weights, self.arrays["order"], ranges
        return np.array([[*sizes, *(array.ctypes.data for array in arrays)]], np.int64)

    @property
    def columns(self) -> Columns:
        if "by_column" in self.arrays:
            return Columns(self.arrays["by_column"].reshape(-1), 1, self.n_rows)
        return Columns(self.arrays["codes"].reshape(-1), self.arrays["codes"].shape[1], 1)


def _fixed_arrays(block: Block, config: FitConfig, paged: bool) -> dict[str, np.ndarray]:
    given = {name: getattr(block, name) for name in ("labels", *_OPTIONAL)}
    if isinstance(block.codes, SparseCodes):
        given.update(row_starts=block.codes.starts, codes=block.codes.bins)
    else:
        given.update(codes=block.codes)
    arrays = {name: as_writable_contiguous(array) for name, array in given.items() if array is not None}
    if isinstance(block.codes, SparseCodes):
        arrays.update(sparse_by_column(SparseCodes(arrays["row_starts"], arrays["codes"]), config.layout))
    elif not paged:
        arrays["by_column"] = dense_by_column(arrays["codes"])
    return arrays


def _row_state(block: Block, data_set: int, config: FitConfig) -> dict[str, np.ndarray]:
    shape = (config.n_outputs, block.n_rows)
    arrays: dict[str, np.ndarray] = {name: np.zeros(shape) for name in ("margins", *config.margin_update.state)}
    if block.base_margin is not None:
        arrays["margins"] += block.base_margin
    arrays["order"] = np.zeros(config.n_outputs * block.n_rows, np.uint32)
    if data_set == TRAINING_SET:
        arrays["gradients"] = np.zeros((*shape, 2), np.float32)
    return arrays
