"""Zarr groups whose arrays have one chunk each.

zarr encodes and decodes in memory, and a `Location` moves the bytes. Given a path, zarr would read it as a URL, drop
what follows "#" or "?", and sync nothing.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
import zarr
from zarr.buffer.cpu import Buffer
from zarr.codecs import ZstdCodec
from zarr.storage import MemoryStore

from daskboost.runtime.locations import Location

METADATA = "zarr.json"
_COMPRESSOR = ZstdCodec(level=1)  # Its decoder, unlike Blosc's, is safe on damaged input.


def write_attributes(group: Location, attributes: Mapping[str, Any]) -> None:
    """Make `group` a zarr group with these attributes, by replacing one file."""
    document = {"attributes": attributes, "zarr_format": 3, "node_type": "group"}
    (group / METADATA).write(orjson.dumps(document, option=orjson.OPT_INDENT_2))


def read_attributes(group: Location) -> dict[str, Any]:
    """Return a group's attributes. There are none if it is not a zarr group."""
    try:
        return dict(orjson.loads((group / METADATA).read())["attributes"])
    except FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError, KeyError:
        return {}


def _array_in(files: dict[str, Any], shape: tuple[int, ...], dtype: Any) -> Any:
    """Return an array of one chunk, whose files are the entries of a dict."""
    layout: dict[str, Any] = {"shape": shape, "dtype": dtype, "chunks": tuple(max(size, 1) for size in shape)}
    return zarr.create_array(MemoryStore(files), **layout, compressors=_COMPRESSOR, zarr_format=3)


def write_arrays(group: Location, arrays: Mapping[str, np.ndarray]) -> None:
    write_attributes(group, {})
    for name, array in arrays.items():
        files: dict[str, Any] = {}
        _array_in(files, array.shape, array.dtype)[...] = array
        for key, content in files.items():
            (group / name / key).write(content.to_bytes())


def read_arrays(group: Location, expected: Mapping[str, tuple[tuple[int, ...], Any]]) -> dict[str, np.ndarray]:
    """Read the arrays with these names, shapes and types. A chunk of another size raises ValueError.

    Their stored metadata is for other readers. It would take a request, and could name a codec that runs code.
    """
    return {name: _read_array(group, name, shape, dtype) for name, (shape, dtype) in expected.items()}


def _read_array(group: Location, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    files: dict[str, Any] = {}
    stored, key = _array_in(files, shape, dtype), "c" + "/0" * len(shape)
    with contextlib.suppress(FileNotFoundError):  # zarr writes no chunk that is all zeros.
        files[key] = Buffer.from_bytes((group / name / key).read())
    return np.ascontiguousarray(stored[...])
