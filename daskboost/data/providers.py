"""Where a Dataset's blocks come from.

`StreamedBlocks` bins the source whenever rows are asked for. `CachedBlocks` serves blocks that were binned once and
persisted: on a cluster, in memory and a scratch file, or in a store.
"""

import functools
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef

from daskboost.data.binning.binner import Binning
from daskboost.data.binning.hashing import hash_rows
from daskboost.data.binning.sketch import Checksums, check_same_reading
from daskboost.data.block import Block, SparseCodes, join_blocks, join_starts
from daskboost.data.columns.schema import Schema
from daskboost.data.containers import as_csr, is_sparse
from daskboost.data.continuation import InitialModel, add_margins
from daskboost.data.inputs.chunks import Graph, new_name, overlaps
from daskboost.data.inputs.execution import Executor, add_tasks
from daskboost.data.inputs.keeping import KeptChunks
from daskboost.data.inputs.source import RawRows, Source
from daskboost.data.inputs.targets import Summary
from daskboost.data.inputs.throttling import Throttle
from daskboost.data.ragged import starts_of
from daskboost.data.ranges import block_edges
from daskboost.runtime.spilling import SpillFile
from daskboost.runtime.threads import run_in_threads

_JOINED_ENTRIES = 2**23  # The most raw values that are gathered from several chunks for one task.


class BlockProvider(ABC):
    """A maker of tasks that give any range of a Dataset's rows as blocks."""

    graph: Graph | None  # what tasks refer to; None if they can simply be called
    chunk_edges: np.ndarray | None = None  # ranges of rows that are best read whole
    allowed_edges: np.ndarray | None  # where a task's rows may begin and end; None: anywhere
    most_rows: float = np.inf  # the most rows that are worth joining for one task
    throttle = Throttle()  # for tasks that read raw chunks
    kept: KeptChunks | None = None  # those that need not be read again

    @property
    def client(self) -> Any:
        """The client whose futures hold the blocks, or None."""
        return None

    @abstractmethod
    def task(self, start: int, stop: int, max_rows: int) -> Task:
        """Return a task that gives these rows as a list of blocks, each of about `max_rows` rows at most."""


class Binner(NamedTuple):
    """All that it takes to bin raw rows."""

    schema: Schema
    binning: Binning
    is_sparse: bool
    initial: InitialModel | None
    summary: Summary

    def bin(self, rows: RawRows, max_rows: int, checksum: int | None) -> list[Block]:
        """Return the blocks of these rows. If `checksum` is given, the rows' hashes must add up to it."""
        ranges = itertools.pairwise(block_edges(rows.n_rows, max_rows, rows.query_starts))
        blocks, sums = zip(*(self._block(rows.take(*ends), checksum is not None) for ends in ranges), strict=True)
        if checksum is not None:
            check_same_reading(sum(sums), checksum, rows.first_row, rows.n_rows)
        return list(blocks)

    def _block(self, rows: RawRows, hashes: bool) -> tuple[Block, int]:
        """Return one block, and the sum of its rows' hashes if `hashes` asks for it."""
        codes = np.empty((rows.n_rows, 0 if self.is_sparse else self.schema.n_columns), self.binning.dtype)
        targets = rows.targets()
        sparse, margins, checksum = [], [], 0
        for piece in rows.pieces():
            table = self.schema.read(as_csr(piece.X) if self.is_sparse and not is_sparse(piece.X) else piece.X)
            own = slice(piece.first_row - rows.first_row, piece.first_row - rows.first_row + piece.n_rows)
            if hashes:
                checksum += int(hash_rows(piece.first_row, table, targets.take(own), self.schema.absent).sum())
            values = self.schema.encode_table(table)
            if is_sparse(values):
                sparse.append(self.binning.bin_sparse(values))
            else:
                self.binning.bin_dense(values, codes[own])
            if self.initial is not None:
                margins.append(self.initial.predict(piece.X, output="margin"))
        targets = targets.filled(self.summary)
        base_margin = add_margins(targets.base_margin, np.concatenate(margins)) if margins else targets.base_margin
        binned = _join_sparse(sparse) if self.is_sparse else codes
        return Block(rows.first_row, binned, targets.labels, targets.weights, base_margin, rows.query_starts), checksum


def _join_sparse(parts: list[SparseCodes]) -> SparseCodes:
    return SparseCodes(join_starts([part.starts for part in parts]), np.concatenate([part.bins for part in parts]))


class StreamedBlocks(BlockProvider):
    """Blocks that are binned from the source each time, and never stored."""

    def __init__(self, source: Source, binner: Binner, checksums: Checksums | None, kept: KeptChunks | None) -> None:
        self._source, self.kept = source, kept
        self._binner: Any = binner
        self._checksums = None
        self.graph, self.allowed_edges = None, source.query_starts
        if source.is_lazy:
            assert checksums is not None
            key = new_name("binner")
            self._binner, self._checksums = TaskRef(key), checksums
            self.graph = source.graph | {key: DataNode(key, binner)}
            self.chunk_edges, self.allowed_edges = source.edges["X"], checksums.edges
            self.most_rows = _JOINED_ENTRIES / source.entries_per_row
            self.throttle = source.throttle

    def task(self, start: int, stop: int, max_rows: int) -> Task:
        checksum = self._checksums and self._checksums.total(start, stop)
        return Task(None, Binner.bin, self._binner, self._source.take(start, stop), max_rows, checksum)


@dataclass
class CachedBlocks(BlockProvider):
    """Blocks that exist already: in memory, in files, or on a cluster."""

    sources: Sequence[Any]  # for each range of rows, a list of blocks or a task argument that gives one
    edges: np.ndarray  # of those ranges
    allowed_edges: np.ndarray | None
    graph: Graph | None

    def __post_init__(self) -> None:
        self.chunk_edges = None if self.graph is None else self.edges

    @property
    def client(self) -> Any:
        return getattr(next(iter(self.graph.values())), "client", None) if self.graph else None

    def task(self, start: int, stop: int, max_rows: int) -> Task:
        held = [self.sources[index] for index, _, _ in overlaps(self.edges, start, stop)]
        if self.graph is None:  # The task may be sent elsewhere, and should carry no other rows.
            held = [_trim(blocks, start, stop) if isinstance(blocks, list) else blocks for blocks in held]
        return Task(None, _recut, start, stop, max_rows, *held)

    def followed_by(self, other: CachedBlocks, query_starts: np.ndarray | None) -> CachedBlocks:
        graph = (self.graph or {}) | (other.graph or {})
        return CachedBlocks(
            [*self.sources, *other.sources], join_starts([self.edges, other.edges]), query_starts, graph or None
        )


def _trim(blocks: list[Block], start: int, stop: int) -> list[Block]:
    """Return what consecutive blocks hold of the rows from `start` to `stop`."""
    edges = np.array([blocks[0].first_row, *(block.first_row + block.n_rows for block in blocks)])
    return [blocks[i].slice(low, high) for i, low, high in overlaps(edges, max(start, edges[0]), min(stop, edges[-1]))]


def _recut(start: int, stop: int, max_rows: int, *held: Any) -> list[Block]:
    """Cut the rows from `start` to `stop` out of some lists of blocks, as even blocks."""
    blocks = _trim(list(itertools.chain.from_iterable(held)), start, stop)
    queries = [block.query_starts for block in blocks if block.query_starts is not None]
    edges = block_edges(stop - start, max_rows, join_starts(queries) if queries else None)
    return [join_blocks(_trim(blocks, start + low, start + high)) for low, high in itertools.pairwise(edges)]


class SpilledBlock:
    """A list of one block, held in a scratch file. The file goes when the last of its blocks does."""

    def __init__(self, block: Block, file: SpillFile) -> None:
        self._first_row, self._file, self._page = block.first_row, file, file.write(block.to_arrays())

    def __iter__(self) -> Any:
        arrays = self._file.map(self._page)  # Copied, since every mapping holds a file descriptor.
        yield Block.from_arrays(self._first_row, {name: array.copy() for name, array in arrays.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # Another machine cannot read the file.


class Part(NamedTuple):
    """Consecutive rows that are loaded together."""

    first_row: int
    n_rows: int
    load: Any  # gives a list of blocks: a Delayed if the Dataset is lazy, else a function without arguments


def make_loads(tasks: list[Task], graph: Graph | None, throttle: Throttle) -> list[Any]:
    """Return each part's `load`. A Delayed gets only the tasks that it needs, so it does not send the whole graph."""
    if graph is None:
        return [functools.partial(Task.__call__, task) for task in tasks]
    graph = dict(graph)
    loads = []
    for key in add_tasks(graph, "bin", throttle.apply(graph, tasks)):
        layer = f"{key[0]}-{key[1]}"
        loads.append(Delayed(key, HighLevelGraph({layer: cull(graph, [key])[0]}, {layer: set()}), layer=layer))
    return loads


def _merged_graph(parts: Sequence[Part]) -> Graph:
    return {key: task for part in parts for key, task in part.load.dask.items()}


def for_each_block(parts: Sequence[Part], function: Callable[[Block], Any], executor: Executor) -> list[Any]:
    """Return the results of `function` on every block, in row order. Each block is freed once it has been seen."""
    if isinstance(parts[0].load, Delayed):
        tasks = [Task(None, _each, function, TaskRef(part.load.key)) for part in parts]
        results = executor.compute_all(_merged_graph(parts), "persist", tasks)
    else:
        results = run_in_threads(lambda part: _each(function, part.load()), parts, executor.n_threads)
    return [result for of_part in results for result in of_part]


def _each(function: Callable[[Block], Any], blocks: list[Block]) -> list[Any]:
    return [function(block) for block in blocks]


def persist_on_cluster(parts: Sequence[Part], query_starts: np.ndarray | None, executor: Executor) -> CachedBlocks:
    """Bin the parts on the workers. The scheduler makes a part again if its worker is lost."""
    futures = executor.persist(_merged_graph(parts), [part.load.key for part in parts])
    edges = starts_of([part.n_rows for part in parts])
    return CachedBlocks([TaskRef(f.key) for f in futures], edges, query_starts, {f.key: f for f in futures})


def persist_locally(
    parts: Sequence[Part], query_starts: np.ndarray | None, executor: Executor, ram_bytes: int, cache_dir: Any
) -> CachedBlocks:
    """Bin the parts in this process. Blocks stay in memory up to `ram_bytes`, and the rest go to a scratch file."""
    lock, file = threading.Lock(), None

    def keep(block: Block) -> tuple[int, Any]:
        nonlocal ram_bytes, file
        with lock:
            ram_bytes -= block.nbytes
            if ram_bytes >= 0:
                return block.n_rows, [block]
            file = file or SpillFile(cache_dir)
        return block.n_rows, SpilledBlock(block, file)

    try:
        lengths, sources = zip(*for_each_block(parts, keep, executor._replace(client=None)), strict=True)
    except BaseException:
        if file:
            file.close()
        raise
    return CachedBlocks(sources, starts_of(lengths), query_starts, None)
