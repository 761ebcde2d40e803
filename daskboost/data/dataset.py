"""`Dataset`: rows that are binned once, to be trained on many times."""

import copy
import dataclasses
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
from daskboost.data.containers import is_cube, is_instance
from daskboost.data.continuation import Continuation, InitialModel
from daskboost.data.info import DatasetInfo, binning_options
from daskboost.data.inputs.chunks import Graph, is_lazy, new_name
from daskboost.data.inputs.cubes import open_cubes
from daskboost.data.inputs.execution import Executor, active_client
from daskboost.data.inputs.keeping import KeptChunks
from daskboost.data.inputs.opening import open_source, prepared
from daskboost.data.inputs.source import RawRows, Source
from daskboost.data.inputs.target_names import in_target_order
from daskboost.data.inputs.targets import Summary, join_columns
from daskboost.data.providers import (
    Binner,
    BlockProvider,
    CachedBlocks,
    Part,
    StreamedBlocks,
    for_each_block,
    make_loads,
    persist_locally,
    persist_on_cluster,
)
from daskboost.data.ranges import part_edges
from daskboost.data.views import ByMask, Ranges, Select
from daskboost.options import FLAG, Options, check_argument, instance, is_default
from daskboost.runtime.locations import StorageOptions, check_storage_options
from daskboost.runtime.memory import Budget

BIN_LIMITS = "max_bin", "max_categories"
_PERSISTED_BLOCK_BYTES = 2**25  # No block is larger, so that a fit with less memory can still read one.


class Dataset:
    """Rows that are binned once, to be trained on many times.

    Parameters
    ----------
    X, y, sample_weight, base_margin, qid
        As for `train`.
    store : path, URL or zarr store, optional
        Write the binned rows to a zarr store here, which `Dataset.open` reads. Without one, Dask and zarr inputs are
        kept on the cluster, if there is one; anything else is kept in this process, in a scratch file past the
        memory limit.
    storage_options : dict, optional
        Passed to fsspec for a `store` that is a URL, on the workers too. It is never saved or shown.
    overwrite : bool
        Replace a store that holds other rows. It stays whole until the new one is complete.
    reference : Dataset, optional
        Use the columns, categories and bins of this Dataset, as an evaluation set must.
    max_bin, missing, missing_labels, feature_names, categorical_features, max_categories
    client, n_jobs, memory_limit, cache_dir, worker_timeout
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
    _source: Source | None = None  # until the rows are persisted
    _store: Any = None  # the `DatasetStore` that `append` writes to
    _options = Options()  # for the passes that its methods make

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        qid: Any = None,
        store: Any = None,
        storage_options: StorageOptions = None,
        overwrite: bool = False,
        reference: Dataset | None = None,
        max_bin: int = Options.max_bin,
        missing: float = Options.missing,
        missing_labels: str = Options.missing_labels,
        feature_names: Any = None,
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
            | {"missing_labels": missing_labels, "feature_names": feature_names}
            | {"max_categories": max_categories, "client": client, "n_jobs": n_jobs}
            | {"memory_limit": memory_limit, "cache_dir": cache_dir, "worker_timeout": worker_timeout}
        )
        if reference is not None:
            check_argument("reference", reference, instance("a Dataset", Dataset))
            reference.check_options(options)
        check_argument("overwrite", overwrite, FLAG)
        target = None if store is None else _store_at(store, "store", storage_options)
        if target is not None:
            target.check_replaceable()
        elif overwrite:
            raise ValueError("overwrite=True would be ignored: it needs store=.")
        check_storage_options(storage_options, store)
        self._options = dataclasses.replace(options, client=None)
        executor = Executor.of(options, client or active_client())._replace(kept=KeptChunks(memory_limit))
        arguments = {"X": X, "y": y, "sample_weight": sample_weight, "base_margin": base_margin, "qid": qid}
        with executor.watching(is_lazy(X) or is_cube(X)):
            (arguments,) = prepared([arguments], executor, options, reference.schema if reference else None)
            source = open_source(executor, options, **arguments)
            self._sketch(source, options, executor, reference, hashes=True)
            self._persist(target, overwrite, options, executor if source.is_lazy else executor._replace(client=None))

    @classmethod
    def open(cls, path: Any, *, storage_options: StorageOptions = None) -> Self:
        """Open the Dataset that was written to a path, a URL or a zarr store. Its source is not needed."""
        dataset = cls.__new__(cls)
        dataset._store = _store_at(path, "path", storage_options)
        dataset._info, fingerprint, dataset._provider = dataset._store.read()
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
        reference: Dataset | None = None,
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
        source = open_source(executor, options, X, y, **row_arguments)
        if on_total:
            on_total(source.n_rows)
        dataset._sketch(source, options, executor, reference, source.is_lazy, initial, on_progress)
        return dataset

    def _sketch(
        self,
        source: Source,
        options: Options,
        executor: Executor,
        reference: Dataset | None,
        hashes: bool,
        initial: InitialModel | None = None,
        on_progress: Callable[[int], None] | None = None,
    ) -> None:
        """Find the schema and the cuts, or take those of `reference`. `hashes` says whether to hash the rows too."""
        schema = infer_schema(
            source.example, source.profiles, options, reference, initial, source.names, source.target_names
        )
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
        self._initial_outputs, self._source = initial.n_outputs if initial else 0, source

    def _persist(self, store: Any, overwrite: bool, options: Options, executor: Executor, held_bytes: int = 0) -> None:
        """Bin all rows once, and serve them from then on from the store, the cluster or this process."""
        parts, queries = self.parts(*_division(options, executor)), self._info.query_starts
        self._store, self._source = store, None
        if store is not None:
            store.write(self._info, self.fingerprint, lambda write: for_each_block(parts, write, executor), overwrite)
            self._provider = store.read()[2]
        elif executor.client:
            self._provider = persist_on_cluster(parts, queries, executor)
        else:
            ram_bytes = Budget.of(options.memory_limit).row_bytes - held_bytes
            self._provider = persist_locally(parts, queries, executor, ram_bytes, options.cache_dir)

    def persisted(self, options: Options, client: Any) -> Self:
        """Return the same rows, binned once and kept if they are not yet, for several fits."""
        dataset = copy.copy(self)
        if isinstance(self._provider, StreamedBlocks):
            dataset._persist(None, False, options, Executor.of(options, client if self.is_lazy else None))
            self.release_chunks()
        return dataset

    def append(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        qid: Any = None,
        missing_labels: str | None = None,
    ) -> None:
        """Bin more rows with the cuts and levels that there are, and add them. A store grows in place, atomically.

        A new level counts as unseen, and a value past the cuts joins the first or last bin. `missing_labels` is by
        default what this Dataset was made with.
        """
        options = dataclasses.replace(self._options, client=self.client or active_client())
        if missing_labels is not None:
            options.missing_labels = Options.checked({"missing_labels": missing_labels}).missing_labels
        executor = Executor.of(options, options.client)
        arguments = {"X": X, "y": y, "sample_weight": sample_weight, "base_margin": base_margin, "qid": qid}
        with executor.watching(is_lazy(X) or is_cube(X)):
            (arguments,) = prepared([arguments], executor, options, self.schema)
            new = Dataset.streamed(**arguments, options=options, client=executor.client, reference=self)
            info, new._changes = self._info.followed_by(new._info), (functools.partial(_moved, self.n_rows),)
            fingerprint = _derived_fingerprint(self._find_fingerprint, new.fingerprint)
            executor = executor if new.is_lazy and self.is_lazy else executor._replace(client=None)
            if self._store is not None:
                parts = new.parts(*_division(options, executor))
                self._store.append(info, fingerprint, lambda write: for_each_block(parts, write, executor))
                self._provider = self._store.read()[2]
            else:
                new._persist(None, False, options, executor, self.binned_bytes)
                assert isinstance(self._provider, CachedBlocks) and isinstance(new._provider, CachedBlocks)
                self._provider = self._provider.followed_by(new._provider, info.query_starts)
        self._info, self._find_fingerprint = info, functools.partial(int, fingerprint)
        vars(self).pop("fingerprint", None)

    def subset(self, mask: Any) -> Self:
        """Return a Dataset of the rows at which a boolean array is true. Nothing is binned again, or copied."""
        ranges = self.ranges(self._options, self.client or active_client())
        mask = np.asarray(self.gather("mask", mask, ranges.executor))
        if mask.dtype != bool:
            raise ValueError(f"mask must be boolean, with an entry for each row, but has dtype {mask.dtype}.")
        return self.views(ranges, [ByMask.of(mask)])[0]

    def with_targets(self, y: Any, *, sample_weight: Any = None, base_margin: Any = None) -> Self:
        """Return a Dataset of the same bins and queries under other labels, and only these weights and margins."""
        if y is None:
            raise ValueError("with_targets requires y to be passed, but the target y is None.")
        ranges = self.ranges(self._options, self.client or active_client())
        y = in_target_order(y, None, None)
        arguments = open_cubes({"y": y, "sample_weight": sample_weight, "base_margin": base_margin})
        targets = Source.beside(ranges.executor, self.n_rows, **arguments)
        targets = dataclasses.replace(targets, allows_gaps=self._options.missing_labels == "drop")
        return self.views(ranges.with_targets(targets), [None])[0]

    def gather(self, argument: str, value: Any, executor: Executor, convert: Callable[[Any], Any] = np.asarray) -> Any:
        """Bring one converted entry for each row here, from an argument that was read with X or else from `value`."""
        source = self._source or Source.beside(executor, self.n_rows, **{argument: open_cubes({"y": value})["y"]})
        parts = source.only(argument).scan(executor, functools.partial(_read_column, argument, convert))
        return join_columns(parts, argument)

    def margins_by(self, model: InitialModel) -> Callable[[Block, np.ndarray], np.ndarray]:
        """Return what adds a model's margins to the base margin of some rows of a block. It splits at these cuts."""
        return Continuation.of(model, self.schema, self.binning).margins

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
        return codes + 8 * self.n_rows * (
            self.summary.n_targets + self.is_sparse + self.summary.has_weights + n_margins
        )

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
        return Ranges(self._info, np.array([0, *(stop for _, stop in ends)]), graph, tasks, executor)

    def views(self, ranges: Ranges, selections: Sequence[Select | None]) -> list[Self]:
        """Return a Dataset for each selection from this one's `ranges`."""
        views = []
        for info, provider, checksum in ranges.views(selections):
            views.append(view := copy.copy(self))
            view._info, view._provider, view._changes, view._store = info, provider, (), None
            view._find_fingerprint = functools.partial(_derived_fingerprint, self._find_fingerprint, checksum)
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


def _derived_fingerprint(find_parents: Callable[[], int], checksum: int) -> int:
    return (find_parents() * 0x9E3779B97F4A7C15 + checksum) % 2**63


def _store_at(place: Any, argument: str, storage_options: StorageOptions) -> Any:
    from daskboost.data.store import DatasetStore  # It imports zarr, which most fits do not need.

    if not (isinstance(place, str | os.PathLike) or is_instance(place, "zarr.abc.store", "Store")):
        raise ValueError(f"{argument} must be a path, a URL or a zarr store, but is a {type(place).__name__}.")
    return DatasetStore(place, storage_options)


def _moved(n_rows: int, block: Block) -> Block:
    return dataclasses.replace(block, first_row=block.first_row + n_rows)


def _read_column(argument: str, convert: Callable[[Any], Any], rows: RawRows) -> Any:
    return convert(rows.column(argument))


def _change_blocks(changes: tuple[Callable[[Block], Block], ...], blocks: list[Block]) -> list[Block]:
    for change in changes:
        blocks = list(map(change, blocks))
    return blocks
