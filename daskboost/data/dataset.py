"""`Dataset`: rows that are binned once, to be trained on many times."""

import copy
import functools
import itertools
import math
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from daskboost.data.binning.binner import Binning
from daskboost.data.binning.cuts import count_bins
from daskboost.data.binning.sketch import SketchSpec, find_fingerprint, sketch_source
from daskboost.data.block import MAX_BLOCK_ROWS, Block
from daskboost.data.columns.inference import check_agreement, infer_schema
from daskboost.data.columns.schema import Schema
from daskboost.data.continuation import Continuation, InitialModel
from daskboost.data.info import DatasetInfo, binning_options
from daskboost.data.inputs.chunks import Graph, is_lazy, new_name
from daskboost.data.inputs.execution import Executor, active_client
from daskboost.data.inputs.keeping import KeptChunks
from daskboost.data.inputs.source import Source
from daskboost.data.inputs.targets import Summary
from daskboost.data.providers import (
    Binner,
    BlockProvider,
    Part,
    StreamedBlocks,
    for_each_block,
    make_loads,
    persist_locally,
    persist_on_cluster,
)
from daskboost.data.ranges import part_edges
from daskboost.data.views import Change, Ranges
from daskboost.options import FLAG, PATH, Options, check_argument, instance, is_default
from daskboost.runtime.memory import Budget

BIN_LIMITS = "max_bin", "max_categories"
_PERSISTED_BLOCK_BYTES = 2**25  # No block is larger, so that a fit with less memory can still read one.


class Dataset:
    """Rows that are binned once, to be trained on many times.

    Parameters
    ----------
    X, y, sample_weight, base_margin, qid
        As for `train`.
    store : path or URL, optional
        Write the binned rows to a zarr store here, which `Dataset.open` reads. Without one, Dask and zarr inputs are
        kept on the cluster, if there is one; anything else is kept in this process, in a scratch file past the
        memory limit.
    overwrite : bool
        Replace a store that holds other rows. It stays whole until the new one is complete.
    reference : Dataset, optional
        Use the columns, categories and bins of this Dataset, as an evaluation set must.
    max_bin, missing, categorical_features, max_categories, client, n_jobs, memory_limit, cache_dir, worker_timeout
        The options of these names.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> data = Dataset(rng.normal(size=(1000, 3)), rng.normal(size=1000), max_bin=64)
    >>> data.n_rows, len(data.binning.cuts[0])
    (1000, 63)
    """

    _info: DatasetInfo
    _provider: BlockProvider
    _find_fingerprint: Callable[[], int]
    _changes: tuple[Callable[[Block], Block], ...] = ()  # made to each block as it is loaded
    _initial_outputs = 0

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        qid: Any = None,
        store: str | os.PathLike | None = None,
        overwrite: bool = False,
        reference: "Dataset | None" = None,
        max_bin: int = Options.max_bin,
        missing: float = Options.missing,
        categorical_features: Any = None,
        max_categories: int = Options.max_categories,
        client: Any = None,
        n_jobs: int | None = None,
        memory_limit: int | str | None = None,
        cache_dir: str | os.PathLike | None = None,
        worker_timeout: float = Options.worker_timeout,
    ) -> None:
        options = Options.checked(
            {"max_bin": max_bin, "missing": missing, "categorical_features": categorical_features}
            | {"max_categories": max_categories, "client": client, "n_jobs": n_jobs}
            | {"memory_limit": memory_limit, "cache_dir": cache_dir, "worker_timeout": worker_timeout}
        )
        if reference is not None:
            check_argument("reference", reference, instance("a Dataset", Dataset))
            reference.check_options(options)
        check_argument("overwrite", overwrite, FLAG)
        target = None if store is None else _store_at(store, "store")
        if target is not None:
            target.check_replaceable()
        elif overwrite:
            raise ValueError("overwrite=True would be ignored: it needs store=.")
        executor = Executor.of(options, client or active_client())._replace(kept=KeptChunks(memory_limit))
        with executor.watching(is_lazy(X)):
            source = Source.open(executor, X, y, sample_weight=sample_weight, base_margin=base_margin, qid=qid)
            self._sketch(source, options, executor, reference, hashes=True)
            self._persist(target, overwrite, options, executor if source.is_lazy else executor._replace(client=None))

    @classmethod
    def open(cls, path: str | os.PathLike) -> Self:
        """Open the Dataset that was written to `path`. Its source is not needed."""
        dataset = cls.__new__(cls)
        dataset._info, fingerprint, dataset._provider = _store_at(path, "path").read()
        dataset._find_fingerprint = functools.partial(int, fingerprint)
        return dataset

    @classmethod
    def streamed(
        cls,
        X: Any,
        y: Any,
        *,
        options: Options,
        client: Any,
        reference: "Dataset | None" = None,
        initial: InitialModel | None = None,
        on_total: Callable[[int], None] | None = None,
        on_progress: Callable[[int], None] | None = None,
        **row_arguments: Any,
    ) -> Self:
        """Return a Dataset that stores no rows: it sketches the source now, and bins it whenever a part is loaded.

        The margins of `initial` are added to the base margin. `on_total` is given the number of rows once it is known,
        and `on_progress` the number in each step of the sketch, on any thread. `row_arguments` are `sample_weight`,
        `base_margin` and `qid`.
        """
        dataset, executor = cls.__new__(cls), Executor.of(options, client)
        executor = executor._replace(kept=KeptChunks(options.memory_limit) if reference is None else None)
        source = Source.open(executor, X, y, **row_arguments)
        if on_total:
            on_total(source.n_rows)
        dataset._sketch(source, options, executor, reference, source.is_lazy, initial, on_progress)
        return dataset

    def _sketch(
        self,
        source: Source,
        options: Options,
        executor: Executor,
        reference: "Dataset | None",
        hashes: bool,
        initial: InitialModel | None = None,
        on_progress: Callable[[int], None] | None = None,
    ) -> None:
        """Find the schema and the cuts, or take those of `reference`. `hashes` says whether to hash the rows too."""
        schema = infer_schema(source.example, source.profiles, options, reference, initial)
        limits = (count_bins(options.max_bin), options.max_categories) if reference is None else (0, 0)
        sketch = sketch_source(source, SketchSpec(schema, source.n_rows, *limits, hashes), executor, on_progress)
        if reference is None:
            assert sketch.cuts is not None
            binning = Binning.of(sketch.schema, sketch.cuts)
            settings = binning_options(schema, options.max_bin, options.max_categories)
        else:
            binning, settings = reference.binning, reference.binning_options
        size = source.n_rows, sketch.n_entries, sketch.is_sparse
        self._info = DatasetInfo(*size, sketch.schema, binning, settings, sketch.summary, source.query_starts)
        binner = Binner(sketch.schema, binning, sketch.is_sparse, initial, sketch.summary)
        self._provider = StreamedBlocks(source, binner, sketch.checksums, executor.kept)
        self._find_fingerprint = find_fingerprint(source, sketch, executor)
        self._initial_outputs = initial.n_outputs if initial else 0

    def _persist(self, store: Any, overwrite: bool, options: Options, executor: Executor) -> None:
        """Bin all rows once, and serve them from then on from the store, the cluster or this process."""
        parts, queries = self.parts(*_division(options, executor)), self._info.query_starts
        if store is not None:
            store.write(self._info, self.fingerprint, lambda write: for_each_block(parts, write, executor), overwrite)
            self._provider = store.read()[2]
        elif executor.client:
            self._provider = persist_on_cluster(parts, queries, executor)
        else:
            ram_bytes = Budget.of(options.memory_limit).row_bytes
            self._provider = persist_locally(parts, queries, executor, ram_bytes, options.cache_dir)

    def persisted(self, options: Options, client: Any) -> Self:
        """Return the same rows, binned once and kept if they are not yet, for several fits."""
        dataset = copy.copy(self)
        if isinstance(self._provider, StreamedBlocks):
            dataset._persist(None, False, options, Executor.of(options, client if self.is_lazy else None))
            self.release_chunks()
        return dataset

    @property
    def n_rows(self) -> int:
        return self._info.n_rows

    @property
    def n_entries(self) -> int:
        """Rows times columns, or the stored entries if the rows are sparse."""
        return self._info.n_entries

    @property
    def schema(self) -> Schema:
        """The columns: their number, names and categories."""
        return self._info.schema

    @property
    def binning(self) -> Binning:
        """``binning.cuts[j]`` holds the boundaries between the bins of column j."""
        return self._info.binning

    @property
    def binning_options(self) -> dict[str, Any]:
        """The options that made the bins. `categorical_features` lists every categorical column."""
        return self._info.binning_options

    @property
    def summary(self) -> Summary:
        """The range of the labels and of the weights."""
        return self._info.summary

    @property
    def query_starts(self) -> np.ndarray | None:
        """The first row of each query, and then the number of rows; None without `qid`."""
        return self._info.query_starts

    @functools.cached_property
    def fingerprint(self) -> int:
        """A hash of the rows as they were given, which does not depend on their chunks or container."""
        return self._find_fingerprint()

    @property
    def is_sparse(self) -> bool:
        return self._info.is_sparse

    @property
    def is_lazy(self) -> bool:
        """Whether the rows are loaded by Dask tasks."""
        return self._provider.graph is not None

    @property
    def client(self) -> Any:
        """The `distributed.Client` whose cluster keeps the rows, or None."""
        return self._provider.client

    @property
    def binned_bytes(self) -> int:
        """About how much memory all blocks take."""
        codes = self._info.n_entries * (4 if self.is_sparse else self.binning.dtype.itemsize)
        n_margins = max(self.summary.base_margin_outputs, self._initial_outputs)
        return codes + 8 * self.n_rows * (1 + self.is_sparse + self.summary.has_weights + n_margins)

    def __repr__(self) -> str:
        kind = "sparse " if self.is_sparse else ""
        return f"<Dataset of {self.n_rows:,} {kind}rows and {self.schema.n_columns:,} columns>"

    def check_options(self, options: Options, named: Collection[str] = ()) -> None:
        """Refuse binning options other than those that made this Dataset. A default counts only if it is `named`."""
        check_agreement(self.schema, options)
        for name in BIN_LIMITS:
            given, used = getattr(options, name), self.binning_options[name]
            if (name in named or not is_default(name, given)) and given != used:
                raise ValueError(f"{name}={given!r} would be ignored: the Dataset was binned with {name}={used!r}.")

    def parts(self, n_slots: int, max_block_bytes: int) -> list[Part]:
        """Divide the rows into consecutive parts, enough to occupy `n_slots` threads or workers evenly."""
        ranges, graph, tasks = self._divide(n_slots, max_block_bytes)
        loads = make_loads(tasks, graph, self._provider.throttle)
        return [Part(start, stop - start, load) for (start, stop), load in zip(ranges, loads, strict=True)]

    def _divide(self, n_slots: int, max_block_bytes: int) -> tuple[list[tuple[int, int]], Graph | None, list[Task]]:
        """Return the ranges of the parts, and a graph with the tasks that give their blocks."""
        provider = self._provider
        max_rows = int(min(max(max_block_bytes * self.n_rows // self.binned_bytes, 1), MAX_BLOCK_ROWS))
        part_rows = math.ceil(min(max_rows, provider.most_rows))
        edges = part_edges(self.n_rows, n_slots, part_rows, provider.chunk_edges, provider.allowed_edges).tolist()
        ranges = list(itertools.pairwise(edges))
        tasks, graph = [provider.task(start, stop, max_rows) for start, stop in ranges], provider.graph
        if graph is not None and provider.kept:
            graph = provider.kept.in_place_in(graph)
        if self._changes:
            changes: Any = self._changes
            if graph is not None:
                key = new_name("changes")
                graph, changes = graph | {key: DataNode(key, changes)}, TaskRef(key)
            tasks = [Task(None, _change_blocks, changes, task) for task in tasks]
        return ranges, graph, tasks

    def ranges(self, options: Options, client: Any) -> Ranges:
        """Return the rows as `views` takes them."""
        executor = Executor.of(options, client if self.is_lazy else None)
        ends, graph, tasks = self._divide(*_division(options, executor))
        return Ranges(self._info, graph, tasks, [None] * len(ends), executor)

    def views(self, ranges: Ranges, changes: Sequence[Change]) -> list[Self]:
        """Return a Dataset for each change to this one, whose `ranges` are given."""
        views = []
        for info, provider, checksum in ranges.views(changes):
            views.append(view := copy.copy(self))
            view._info, view._provider, view._changes = info, provider, ()
            view._find_fingerprint = functools.partial(_fingerprint_of_view, self, checksum)
            vars(view).pop("fingerprint", None)
        return views

    def release_chunks(self) -> None:
        """Free the raw chunks that were kept for the first loading. Any later one reads the source again."""
        if self._provider.kept:
            self._provider.kept.release()

    def continued(self, initial: InitialModel) -> Self:
        """Return the same rows, with the model's margins added to the base margin and its numbering of the levels."""
        continuation = Continuation.of(initial, self.schema, self.binning)
        dataset = copy.copy(self)
        dataset._info = self._info._replace(schema=continuation.schema, binning=continuation.new)
        dataset._changes, dataset._initial_outputs = (*self._changes, continuation.apply), initial.n_outputs
        return dataset

    def without_rows(self) -> Self:
        """Return a small object that describes these rows, but cannot give them."""
        dataset = type(self).__new__(type(self))
        dataset._info, dataset._initial_outputs = self._info._replace(query_starts=None), self._initial_outputs
        return dataset


def _division(options: Options, executor: Executor) -> tuple[int, int]:
    """Return the slots and the size of block for a pass that keeps no row state."""
    n_slots = max(sum(executor.client.nthreads().values()), 1) if executor.client else executor.n_threads
    return n_slots, min(Budget.of(options.memory_limit).total // (8 * executor.n_threads), _PERSISTED_BLOCK_BYTES)


def _fingerprint_of_view(parent: Dataset, checksum: int) -> int:
    return (parent.fingerprint * 0x9E3779B97F4A7C15 + checksum) % 2**63


def _store_at(path: Any, argument: str) -> Any:
    from daskboost.data.store import DatasetStore  # It imports zarr, which most fits do not need.

    check_argument(argument, path, PATH)
    return DatasetStore(path)


def _change_blocks(changes: tuple[Callable[[Block], Block], ...], blocks: list[Block]) -> list[Block]:
    for change in changes:
        blocks = list(map(change, blocks))
    return blocks
