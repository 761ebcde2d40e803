"""A binned Dataset as a zarr group.

The group's attributes hold the version, the schema and the list of blocks. The cuts, and each block, are a group of
their own, so every chunk has one writer. Those groups have their checksum in their name, so a new Dataset is written
beside the old one. Replacing the root's one file then switches between them, on a disk or in an object store.
"""

import contextlib
import re
import socket
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson
from dask.task_spec import DataNode, Task, TaskRef
from zarr.abc.store import Store
from zarr.storage import LocalStore

from daskboost.data.binning.binner import Binning
from daskboost.data.block import MAX_BLOCK_ROWS, Block, SparseCodes, slice_queries
from daskboost.data.columns.levels import MAX_LEVELS
from daskboost.data.columns.schema import Schema
from daskboost.data.info import DatasetInfo, binning_options
from daskboost.data.inputs.chunks import new_name
from daskboost.data.inputs.targets import Summary, Targets
from daskboost.data.providers import CachedBlocks
from daskboost.data.ragged import Ragged, starts_of
from daskboost.data.zarr_groups import METADATA, read_arrays, read_attributes, write_arrays, write_attributes
from daskboost.runtime.locations import DRAFT_NAME, Location, StorageOptions, check_storage_options, locate
from daskboost.runtime.zarr_location import ZarrLocation

FORMAT, VERSION = "daskboost.Dataset", 2
# Version 1 has the arrays of the cuts and queries in the root, and no checksum in the name of a block.
_BINS_NAME = re.compile(r"bins-[0-9a-f]{8}|cuts|cut_starts|query_starts")
_BLOCK_NAME = re.compile(r"\d+(-[0-9a-f]{8})?")
_MUST_BE_SHARED = (
    "A store must be in a place that this process and all workers share, such as a network file system or an "
    "object store."
)


class BlockEntry(NamedTuple):
    """One block, as the store lists it."""

    n_rows: int
    n_entries: int
    checksum: int


WriteBlocks = Callable[
    [Callable[[Block], BlockEntry]], list[BlockEntry]
]  # It calls a function on every block, in row order.


def _block_name(first_row: int, checksum: int, n_first_rows: int = 0) -> str:
    return str(first_row) if first_row < n_first_rows else f"{first_row}-{checksum:08x}"


def _first_version_rows(attributes: Mapping[str, Any]) -> int:
    """Return how many rows are in blocks of version 1. They keep their names when others are appended."""
    contents = attributes["contents"]
    if attributes["version"] == 1:
        return sum(n_rows for n_rows, _, _ in contents["blocks"])
    return contents.get("first_version_rows", 0)


def _bins_name(checksum: int) -> str:
    return f"bins-{checksum:08x}"


def _groups_of(attributes: Mapping[str, Any]) -> set[str]:
    """Return the paths in a store that the Dataset with these attributes is made of."""
    if "contents" not in attributes:
        return set()
    contents, version = attributes["contents"], attributes["version"]
    entries = [BlockEntry(*entry) for entry in contents["blocks"]]
    blocks = zip(_edges_of(entries).tolist(), entries, strict=False)
    bins = set(contents["lengths"]) if version == 1 else {_bins_name(attributes["checksum"])}
    n_first_rows = _first_version_rows(attributes)
    return bins | {f"blocks/{_block_name(first_row, entry.checksum, n_first_rows)}" for first_row, entry in blocks}


def _edges_of(entries: list[BlockEntry]) -> np.ndarray:
    return starts_of([entry.n_rows for entry in entries])


class DatasetStore:
    """The place where one Dataset is stored, which need not exist yet."""

    def __init__(self, place: Any, storage_options: StorageOptions = None) -> None:
        """`place` is a path, a URL or a zarr store."""
        place = place.root if isinstance(place, LocalStore) and not place.read_only else place
        if isinstance(place, Store):
            check_storage_options(storage_options)
            self.root: Location = ZarrLocation("", f"<{type(place).__name__}>", place)
        else:
            self.root = locate(place, storage_options)
        self._opened = None  # The checksum of the Dataset that was last read here.

    def _attributes(self) -> dict[str, Any] | None:
        """Return the root's attributes, or None if this is not a Dataset's store."""
        attributes = read_attributes(self.root)
        return attributes if attributes.get("format") == FORMAT else None

    def check_replaceable(self) -> dict[str, Any] | None:
        """Refuse a place that holds anything but a Dataset. Return its attributes, or None if the place is empty."""
        if not self.root.is_file():
            children = {name for name in self.root.children() if not DRAFT_NAME.fullmatch(name)}
            if not children:
                return None
            are_own = all(map(_BINS_NAME.fullmatch, children - {METADATA, "blocks"}))
            if are_own and (attributes := self._attributes()) is not None:
                return attributes
        raise FileExistsError(
            f"store='{self.root}' already holds something other than a Dataset, and is not overwritten. "
            "Choose another path, or remove it."
        )

    def write(self, info: DatasetInfo, fingerprint: int, write_blocks: WriteBlocks, overwrite: bool) -> None:
        """Write a Dataset. Whatever stops that, the store holds the earlier one or this one, whole."""
        earlier = self.check_replaceable()
        if earlier is None:
            write_attributes(self.root, {"format": FORMAT, "version": VERSION})
        elif not overwrite and not _holds_no_other_rows(earlier, fingerprint):
            raise FileExistsError(
                f"store='{self.root}' already holds a Dataset of other rows. Pass overwrite=True to replace it, "
                "or choose another path."
            )
        with self._tidying():
            write_attributes(self.root / "blocks", {})
            self._commit(info, fingerprint, write_blocks(self._write_block))

    def append(self, info: DatasetInfo, fingerprint: int, write_blocks: WriteBlocks) -> None:
        """Add blocks to the Dataset that was read, which `info` then describes. Until the end it stays as it was."""
        earlier = self._as_opened()
        with self._tidying():
            entries = [
                *(BlockEntry(*entry) for entry in earlier["contents"]["blocks"]),
                *write_blocks(self._write_block),
            ]
            self._as_opened()
            self._commit(info, fingerprint, entries, _first_version_rows(earlier))

    def _as_opened(self) -> dict[str, Any]:
        attributes = self._attributes()
        if attributes is None or attributes.get("checksum") != self._opened:
            raise ValueError(f"The Dataset at '{self.root}' has changed since it was opened. Open it again to append.")
        return attributes

    @contextlib.contextmanager
    def _tidying(self) -> Iterator[None]:
        try:
            yield
        finally:
            # The root says which Dataset is there now. What cannot be removed goes after the next write.
            with contextlib.suppress(OSError, LookupError, TypeError):
                self._remove_unused()

    def _write_block(self, block: Block) -> BlockEntry:
        self._check_visible()
        checksum = block.checksum
        write_arrays(self.root / "blocks" / _block_name(block.first_row, checksum), block.to_arrays())
        return BlockEntry(block.n_rows, block.n_entries, checksum)

    def _commit(self, info: DatasetInfo, fingerprint: int, entries: list[BlockEntry], n_first_rows: int = 0) -> None:
        """Write the cuts, and then the root's attributes, which switch the store to the new Dataset."""
        arrays = {"cuts": info.binning.cuts.values, "cut_starts": info.binning.cuts.starts}
        arrays |= {} if info.query_starts is None else {"query_starts": info.query_starts}
        contents = {
            "schema": info.schema.to_json(),
            "max_bin": info.binning_options["max_bin"],
            "max_categories": info.binning_options["max_categories"],
            "summary": info.summary.to_json(),
            "is_sparse": info.is_sparse,
            "fingerprint": fingerprint,
            "lengths": {name: len(array) for name, array in arrays.items()},
            "blocks": list(map(list, entries)),
        } | ({"first_version_rows": n_first_rows} if n_first_rows else {})
        checksum = _checksum(contents, arrays)
        attributes = {"format": FORMAT, "version": VERSION, "contents": contents, "checksum": checksum}
        write_arrays(self.root / _bins_name(checksum), arrays)
        if not _groups_of(attributes) <= self._present_groups():
            raise OSError(f"Blocks that workers wrote are not at store='{self.root}'. {_MUST_BE_SHARED}")
        write_attributes(self.root, attributes)

    def _present_groups(self) -> set[str]:
        """Return the paths of all that writers have put in the store, including the drafts of killed ones."""
        return {
            folder + name
            for folder, pattern in (("", _BINS_NAME), ("blocks/", _BLOCK_NAME))
            for name in (self.root / folder).children()
            if pattern.fullmatch(name) or DRAFT_NAME.fullmatch(name)
        }

    def _remove_unused(self) -> None:
        attributes = self._attributes()
        if attributes is not None and attributes["version"] <= VERSION:
            for path in self._present_groups() - _groups_of(attributes):
                (self.root / path).remove()

    def _check_visible(self) -> None:
        if not (self.root / METADATA).is_file():
            raise FileNotFoundError(
                f"The store '{self.root}' cannot be seen from a process on {socket.gethostname()}: it is not shared "
                f"with that process, or has been moved or removed. {_MUST_BE_SHARED}"
            )

    def read(self) -> tuple[DatasetInfo, int, CachedBlocks]:
        """Return the Dataset's info, its fingerprint and its blocks. The blocks themselves are read later, by tasks."""
        attributes = self._attributes()
        if attributes is None:
            raise FileNotFoundError(f"There is no Dataset at '{self.root}'. Dataset(X, y, store=...) writes one.")
        version, checksum = attributes.get("version"), attributes.get("checksum")
        if version not in range(1, VERSION + 1):
            raise ValueError(
                f"The Dataset at '{self.root}' has format version {version!r}, and this daskboost reads up to "
                f"version {VERSION}. Upgrade daskboost, or write the Dataset again."
            )
        if "contents" not in attributes:
            raise ValueError(f"The Dataset at '{self.root}' is incomplete: writing it never finished. Write it again.")
        with self._refusing_damage("its description", checksum):
            contents = attributes["contents"]
            kinds = {"cuts": np.float64, "cut_starts": np.int64, "query_starts": np.int64}
            expected = {name: ((n,), kinds[name]) for name, n in contents["lengths"].items()}
            group = self.root if version == 1 else self.root / _bins_name(attributes["checksum"])
            arrays = read_arrays(group, expected)
            _require(_checksum(contents, arrays) == checksum, "the checksum differs")
            entries = [BlockEntry(*map(int, entry)) for entry in contents["blocks"]]
            info, edges = _read_info(contents, arrays, entries), _edges_of(entries)
            _require(info.query_starts is None or np.isin(edges, info.query_starts).all(), "a block splits a query")
            fingerprint, n_first_rows = int(contents["fingerprint"]), int(_first_version_rows(attributes))
        key, self._opened = new_name("info"), checksum
        reads = [
            Task(None, self._read_block, TaskRef(key), first_row, entry, n_first_rows, checksum)
            for first_row, entry in zip(edges.tolist(), entries, strict=False)
        ]
        return info, fingerprint, CachedBlocks(reads, edges, info.query_starts, {key: DataNode(key, info)})

    def _read_block(
        self, info: DatasetInfo, first_row: int, entry: BlockEntry, n_first_rows: int, opened: int
    ) -> list[Block]:
        with self._refusing_damage(f"the block at row {first_row:,}", opened):
            queries = slice_queries(info.query_starts, first_row, first_row + entry.n_rows)
            group = self.root / "blocks" / _block_name(first_row, entry.checksum, n_first_rows)
            arrays = read_arrays(group, _expected_arrays(info, entry, queries))
            block = Block.from_arrays(first_row, arrays)
            _require(block.checksum == entry.checksum, "the checksum differs")
            _require(queries is None or np.array_equal(queries, arrays["query_starts"]), "the queries differ")
            _check_codes(block.codes, info.binning)
            _check_targets(Targets(block.labels, block.weights, block.base_margin), info.summary)
        return [block]

    @contextlib.contextmanager
    def _refusing_damage(self, part: str, opened: Any) -> Iterator[None]:
        """Explain an error in reading. `opened`, the checksum that the root had, tells damage from replacement."""
        try:
            yield
        except (FileNotFoundError, ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            self._check_visible()
            if (now := self._attributes()) is not None and now.get("checksum") != opened:
                raise ValueError(
                    f"The Dataset at '{self.root}' was replaced after it was opened, or a process on "
                    f"{socket.gethostname()} has another one at that path. Open it again. {_MUST_BE_SHARED}"
                ) from error
            raise ValueError(
                f"The Dataset at '{self.root}' is damaged: {part} cannot be read ({error}). Write it again."
            ) from error


def _holds_no_other_rows(attributes: dict[str, Any], fingerprint: int) -> bool:
    """Return whether a store is unfinished or has the rows with this fingerprint, so replacing it loses nothing."""
    if attributes.get("version") not in range(1, VERSION + 1):
        return False
    contents = attributes.get("contents", {"fingerprint": fingerprint})
    return isinstance(contents, dict) and contents.get("fingerprint") == fingerprint


def _checksum(contents: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> int:
    checksum = zlib.crc32(orjson.dumps(contents, option=orjson.OPT_SORT_KEYS))
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, checksum)
    return checksum


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _are_starts(starts: np.ndarray, total: int, least_step: int) -> bool:
    return starts[0] == 0 and starts[-1] == total and starts.min() >= 0 and bool((np.diff(starts) >= least_step).all())


def _read_info(contents: dict[str, Any], arrays: dict[str, np.ndarray], entries: list[BlockEntry]) -> DatasetInfo:
    schema = Schema.from_json(contents["schema"])
    cuts, queries = Ragged(arrays["cut_starts"], arrays["cuts"]), arrays.get("query_starts")
    n_rows = sum(entry.n_rows for entry in entries)
    summary = Summary.from_json(contents["summary"], n_rows)
    longest = MAX_BLOCK_ROWS if queries is None else n_rows
    _require(entries and all(0 < entry.n_rows <= longest for entry in entries), "a block has no rows or too many")
    _require(len(cuts) == schema.n_columns and _are_starts(cuts.starts, len(cuts.values), 0), "cuts are misplaced")
    _require(np.isfinite(cuts.values).all() and _ascend_within(cuts.values, cuts.starts), "cuts are out of order")
    _require(len(schema.target_names or ()) in (0, summary.n_targets), "targets are misnamed")
    _require(
        np.isfinite(summary.label_min) and (np.isfinite(summary.label_max) or summary.n_targets == 2),
        "a label is not finite",
    )
    _require(summary.has_queries == (queries is not None), "queries are missing")
    _require(queries is None or _are_starts(queries, n_rows, 1), "queries are out of order")
    binning = Binning.of(schema, cuts)
    _require(binning.most_cuts <= MAX_LEVELS, "a column has too many bins")
    options = binning_options(schema, int(contents["max_bin"]), int(contents["max_categories"]))
    n_entries = sum(entry.n_entries for entry in entries)
    return DatasetInfo(n_rows, n_entries, bool(contents["is_sparse"]), schema, binning, options, summary, queries)


def _ascend_within(values: np.ndarray, starts: np.ndarray) -> bool:
    """Return whether the values ascend strictly within each of the lists that `starts` bounds."""
    is_fine = np.concatenate([[True], values[1:] > values[:-1], [True]])
    is_fine[starts] = True
    return bool(is_fine.all())


def _expected_arrays(info: DatasetInfo, entry: BlockEntry, queries: np.ndarray | None) -> dict[str, Any]:
    """Return the shape and type of each array that a block must have."""
    n_rows, summary = entry.n_rows, info.summary
    arrays = [
        ("codes", not info.is_sparse, (n_rows, info.schema.n_columns), info.binning.dtype),
        ("starts", info.is_sparse, (n_rows + 1,), np.int64),
        ("bins", info.is_sparse, (entry.n_entries,), np.uint32),
        ("labels", True, (summary.n_targets, n_rows) if summary.target_ranges else (n_rows,), np.float64),
        ("weights", summary.has_weights, (n_rows,), np.float64),
        ("base_margin", summary.base_margin_outputs, (summary.base_margin_outputs, n_rows), np.float64),
        ("query_starts", queries is not None, () if queries is None else queries.shape, np.int64),
    ]
    return {name: (shape, dtype) for name, is_there, shape, dtype in arrays if is_there}


def _check_codes(codes: np.ndarray | SparseCodes, binning: Binning) -> None:
    """Refuse codes that would lead the kernels, which check no index, out of bounds."""
    offsets = binning.layout.offsets
    if not isinstance(codes, SparseCodes):
        _require((codes.max(axis=0) < np.diff(offsets)).all(), "a code is out of range")
        return
    _require(_are_starts(codes.starts, len(codes.bins), 0), "rows are misplaced")
    _require(codes.bins.max(initial=0) < offsets[-1], "a code is out of range")
    columns = offsets.searchsorted(codes.bins, "right") - 1
    _require(_ascend_within(columns, codes.starts), "entries are out of order")
    _require((codes.bins != binning.absent_bins[columns]).all(), "an absent entry is stored")


def _check_targets(targets: Targets, summary: Summary) -> None:
    """Refuse targets that contradict the summary. Objectives rely on it, for instance to use labels as indices."""
    _require(all(target is None or np.isfinite(target).all() for target in targets[1:]), "a value is not finite")
    _require(targets.weights is None or targets.weights.min() >= 0, "a weight is negative")
    _require(summary.covers(targets), "labels or weights are out of range")
