"""A binned Dataset as a zarr group.

The group's attributes hold the version, the schema and the list of blocks. Each block is a group of its own, so
every chunk has one writer. The list of blocks is written last: a store without it was never finished.
"""

import contextlib
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, get_type_hints

import fsspec
import numpy as np
import orjson
import zarr
from dask.task_spec import DataNode, Task, TaskRef
from fsspec.implementations.local import LocalFileSystem
from zarr.codecs import ZstdCodec

from daskboost.data.binning import Binning
from daskboost.data.block import MAX_BLOCK_ROWS, Block, SparseCodes, slice_queries
from daskboost.data.chunks import new_name
from daskboost.data.description import Description, binning_options
from daskboost.data.levels import MAX_LEVELS
from daskboost.data.ragged import Ragged
from daskboost.data.schema import Schema
from daskboost.data.supplies import KeptSupply
from daskboost.data.targets import Summary, Targets

FORMAT, VERSION = "daskboost.Dataset", 1
_CHILDREN = {"zarr.json", "blocks", "cuts", "cut_starts", "query_starts"}
_COMPRESSOR = ZstdCodec(level=1)  # Its decoder, unlike Blosc's, is safe on damaged input.


class Entry(NamedTuple):
    """One block, as the store lists it."""

    n_rows: int
    n_entries: int
    checksum: int


class Store:
    def __init__(self, path: str | os.PathLike) -> None:
        files, inner = fsspec.url_to_fs(os.fspath(path))
        self.url = inner if isinstance(files, LocalFileSystem) else os.fspath(path)  # Workers have other directories.

    def _attributes(self) -> dict[str, Any] | None:
        """The root's attributes, if this is a Dataset's store."""
        try:
            attributes = zarr.open_group(self.url, mode="r", zarr_format=3).attrs.asdict()
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError):
            return None
        return attributes if attributes.get("format") == FORMAT else None

    def check_replaceable(self) -> None:
        """Only nothing, an empty folder or an earlier Dataset's store may be written over."""
        files, path = fsspec.url_to_fs(self.url)
        files.invalidate_cache()
        if not files.exists(path):
            return
        if files.isdir(path):
            children = _children(files, path)
            if not children or (children <= _CHILDREN and self._attributes() is not None):
                return
        raise FileExistsError(
            f"store={self.url!r} already holds something other than a Dataset, and is not overwritten. "
            "Choose another path, or remove it."
        )

    def begin(self) -> None:
        self.check_replaceable()
        group = zarr.open_group(self.url, mode="a", zarr_format=3, attributes={"format": FORMAT, "version": VERSION})
        group.attrs.put({"format": FORMAT, "version": VERSION})
        for name in _CHILDREN - {"zarr.json"}:
            del group[name]
        group.create_group("blocks")

    def write_block(self, block: Block) -> Entry:
        group = zarr.open_group(f"{self.url}/blocks/{block.first_row}", mode="w", zarr_format=3)
        _write_arrays(group, block.to_arrays())
        n_entries = len(block.codes.bins) if isinstance(block.codes, SparseCodes) else block.codes.size
        return Entry(block.n_rows, n_entries, block.checksum)

    def finish(self, about: Description, fingerprint: int, entries: list[Entry]) -> None:
        files, path = fsspec.url_to_fs(self.url)
        if len(_children(files, f"{path}/blocks") - {"zarr.json"}) < len(entries):
            raise OSError(
                f"Blocks that workers wrote are not at store={self.url!r}. It must be a place that this process and "
                "all workers share, such as a network file system or an object store."
            )
        group = zarr.open_group(self.url, mode="r+")
        arrays = {"cuts": about.binning.cuts.values, "cut_starts": about.binning.cuts.starts}
        arrays |= {} if about.query_starts is None else {"query_starts": about.query_starts}
        _write_arrays(group, arrays)
        contents = {
            "schema": about.schema.to_json(),
            "max_bin": about.binning_options["max_bin"],
            "max_categories": about.binning_options["max_categories"],
            "summary": about.summary._asdict(),
            "is_sparse": about.is_sparse,
            "fingerprint": fingerprint,
            "lengths": {name: len(array) for name, array in arrays.items()},
            "blocks": list(map(list, entries)),
        }
        group.attrs.update({"contents": contents, "checksum": _checksum(contents, arrays)})

    def read(self) -> tuple[Description, int, KeptSupply]:
        """The description, the fingerprint and the blocks. The blocks themselves are read by tasks."""
        attributes = self._attributes()
        if attributes is None:
            raise FileNotFoundError(f"There is no Dataset at {self.url!r}. Dataset(X, y, store=...) writes one.")
        if attributes.get("version") != VERSION:
            raise ValueError(
                f"The Dataset at {self.url!r} has format version {attributes.get('version')!r}, and this daskboost "
                f"reads version {VERSION}. Upgrade daskboost, or write the Dataset again."
            )
        if "contents" not in attributes:
            raise ValueError(f"The Dataset at {self.url!r} is incomplete: writing it never finished. Write it again.")
        with self._refusing_damage("its description"):
            contents = attributes["contents"]
            kinds = {"cuts": np.float64, "cut_starts": np.int64, "query_starts": np.int64}
            arrays = self._read_arrays("", {name: ((n,), kinds[name]) for name, n in contents["lengths"].items()})
            _require(_checksum(contents, arrays) == attributes["checksum"], "the checksum differs")
            entries = [Entry(*map(int, entry)) for entry in contents["blocks"]]
            about = _describe(contents, arrays, entries)
            edges = np.cumsum([0, *(entry.n_rows for entry in entries)])
            _require(about.query_starts is None or np.isin(edges, about.query_starts).all(), "a block splits a query")
            fingerprint = int(contents["fingerprint"])
        key = new_name("description")
        reads = [
            Task(None, self._read_block, TaskRef(key), *each) for each in zip(edges.tolist(), entries, strict=False)
        ]
        return about, fingerprint, KeptSupply(reads, edges, about.query_starts, {key: DataNode(key, about)})

    def _read_block(self, about: Description, first_row: int, entry: Entry) -> list[Block]:
        with self._refusing_damage(f"the block at row {first_row:,}"):
            queries = slice_queries(about.query_starts, first_row, first_row + entry.n_rows)
            arrays = self._read_arrays(f"/blocks/{first_row}", _expected_arrays(about, entry, queries))
            block = Block.from_arrays(first_row, arrays)
            _require(block.checksum == entry.checksum, "the checksum differs")
            _require(queries is None or np.array_equal(queries, arrays["query_starts"]), "the queries differ")
            _check_codes(block.codes, about.binning)
            _check_targets(Targets(block.labels, block.weights, block.base_margin), about.summary)
        return [block]

    def _read_arrays(self, folder: str, expected: Mapping[str, tuple[tuple[int, ...], Any]]) -> dict[str, np.ndarray]:
        arrays = {}
        for name, (shape, dtype) in expected.items():
            stored: Any = zarr.open_array(f"{self.url}{folder}/{name}", mode="r", zarr_format=3)
            _require(stored.shape == shape and stored.dtype == dtype, f"{name} has the wrong shape or type")
            _require(stored.chunks == _one_chunk(shape), f"{name} has other chunks")
            # A store could name any codec that is installed, and some of those run code.
            codecs = [codec.to_dict()["name"] for codec in (*stored.filters, stored.serializer, *stored.compressors)]
            _require(codecs == ["bytes", "zstd"] and stored.shards is None, f"{name} has other codecs")
            arrays[name] = np.ascontiguousarray(stored[...])
        return arrays

    @contextlib.contextmanager
    def _refusing_damage(self, part: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise ValueError(
                f"The Dataset at {self.url!r} is damaged, or was replaced after it was opened: {part} cannot be read "
                f"({error}). Open or write it again."
            ) from error


def _children(files: Any, folder: str) -> set[str]:
    files.invalidate_cache()
    return {child.rstrip("/").rpartition("/")[2] for child in files.ls(folder, detail=False)}


def _one_chunk(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(max(size, 1) for size in shape)


def _write_arrays(group: Any, arrays: Mapping[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        chunks = _one_chunk(array.shape)
        group.create_array(name, shape=array.shape, dtype=array.dtype, chunks=chunks, compressors=_COMPRESSOR)[...] = (
            array
        )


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


def _describe(contents: dict[str, Any], arrays: dict[str, np.ndarray], entries: list[Entry]) -> Description:
    schema = Schema.from_json(contents["schema"])
    summary = Summary._make(kind(contents["summary"][name]) for name, kind in get_type_hints(Summary).items())
    cuts, queries = Ragged(arrays["cut_starts"], arrays["cuts"]), arrays.get("query_starts")
    n_rows = sum(entry.n_rows for entry in entries)
    longest = MAX_BLOCK_ROWS if queries is None else n_rows
    _require(entries and all(0 < entry.n_rows <= longest for entry in entries), "a block has no rows or too many")
    _require(len(cuts) == schema.n_columns and _are_starts(cuts.starts, len(cuts.values), 0), "cuts are misplaced")
    _require(np.isfinite(cuts.values).all() and _ascend_within(cuts.values, cuts.starts), "cuts are out of order")
    _require(summary.has_queries == (queries is not None), "queries are missing")
    _require(queries is None or _are_starts(queries, n_rows, 1), "queries are out of order")
    binning = Binning.of(schema, cuts)
    _require(binning.most_cuts <= MAX_LEVELS, "a column has too many bins")
    options = binning_options(schema, int(contents["max_bin"]), int(contents["max_categories"]))
    n_entries = sum(entry.n_entries for entry in entries)
    return Description(n_rows, n_entries, bool(contents["is_sparse"]), schema, binning, options, summary, queries)


def _ascend_within(values: np.ndarray, starts: np.ndarray) -> bool:
    is_fine = np.concatenate([[True], values[1:] > values[:-1], [True]])
    is_fine[starts] = True
    return bool(is_fine.all())


def _expected_arrays(about: Description, entry: Entry, queries: np.ndarray | None) -> dict[str, Any]:
    n_rows, summary = entry.n_rows, about.summary
    arrays = [
        ("codes", not about.is_sparse, (n_rows, about.schema.n_columns), about.binning.dtype),
        ("starts", about.is_sparse, (n_rows + 1,), np.int64),
        ("bins", about.is_sparse, (entry.n_entries,), np.uint32),
        ("labels", True, (n_rows,), np.float64),
        ("weights", summary.has_weights, (n_rows,), np.float64),
        ("base_margin", summary.base_margin_outputs, (summary.base_margin_outputs, n_rows), np.float64),
        ("query_starts", queries is not None, () if queries is None else queries.shape, np.int64),
    ]
    return {name: (shape, dtype) for name, is_there, shape, dtype in arrays if is_there}


def _check_codes(codes: np.ndarray | SparseCodes, binning: Binning) -> None:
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
    """Objectives rely on the summary, for instance to use labels as indices."""
    _require(all(target is None or np.isfinite(target).all() for target in targets), "a value is not finite")
    _require(targets.weights is None or targets.weights.min() >= 0, "a weight is negative")
    merged = Summary.merge([summary, Summary.of(targets, summary.has_queries)])
    _require(merged == summary, "labels or weights are out of range")
