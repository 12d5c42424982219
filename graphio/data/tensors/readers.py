"""Reads tensors from .npy, .npz, .safetensors, IDX and JSON files. Large ones are mapped, not loaded.

No header is trusted: each is checked against the size of its file before anything is allocated.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import json
import math
import os
import re
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.data.tensors.file_bytes import (
    IDX_TYPES,
    IN_MEMORY,
    Contents,
    binary_format,
    check_compression,
    file_contents,
    parsing,
    stream_of,
    unpacked,
)
from tfl.graphio.data.tensors.floats import bfloat16, without_bfloat16
from tfl.graphio.data.tensors.literals import array_of, parse_json
from tfl.graphio.diagnostics import Location, SourceFile, TflError, byte_size, listed, suggest
from tfl.graphio.files import read_bytes
from tfl.graphio.limits import MAX_EMPTY_ROWS, MAX_FILE_BYTES, MAX_RANK
from tfl.graphio.text import decode_text

Array = NDArray[Any]
BINARY_SUFFIXES = (".npy", ".npz", ".safetensors")
SHARD_INDEX = ".safetensors.index.json"
_LONGEST_NPY_HEADER = 2**14
_SAVE_AGAIN = "get or save it again"
_SAFETENSORS_TYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
}


class Archive(NamedTuple):
    """Named tensors, each read when it is asked for."""

    name: str
    entries: dict[str, Callable[[], Array]]
    metadata: dict[str, Any]

    def get(self, key: str | None) -> Array:
        return without_bfloat16(self.as_stored(key))

    def as_stored(self, key: str | None) -> Array:
        if key is None and len(self.entries) != 1:
            help = f"name one, as {self.name}:KEY; it has {listed(self.entries) or 'none'}"
            raise TflError(f"{self.name} holds {len(self.entries)} tensors", help=help, code="data")
        if key is not None and key not in self.entries:
            raise TflError(f"{self.name} has no entry called {key}", help=suggest(key, self.entries), code="data")
        with parsing(self.name):
            return self.entries[next(iter(self.entries)) if key is None else key]()


def format_suffix(name: str | Path) -> str:
    return Path(str(name).lower().removesuffix(".gz")).suffix


def looks_like_json(data: Contents) -> bool:
    """In any encoding."""
    return bool(re.match(rb"[\s\0\xef\xbb\xbf\xfe\xff]*[\[{]", bytes(data[:64])))


def parse_tensors(data: Contents, name: str) -> Array | Archive:
    """The tensor, or the named tensors, in a binary or JSON file."""
    kind, suffix = binary_format(data), format_suffix(name)
    if kind is None and data[:1] == b"\x80":
        help = "save the arrays as .npz or .safetensors"
        raise TflError(f"{name} holds pickled Python objects, which tfl never loads", help=help, code="data")
    if kind is None and suffix in BINARY_SUFFIXES:
        help = "fetch it with git lfs pull" if data[:23] == b"version https://git-lfs" else _SAVE_AGAIN
        raise TflError(f"{name} is not a {suffix} file, or is damaged", help=help, code="damaged")
    if kind is None and suffix != ".json" and not looks_like_json(data):
        help = "name an .npz, .safetensors or .json file; feed a table as NAME=@FILE"
        raise TflError(f"{name} holds no named tensors", help=help, code="data")
    with parsing(name):
        return _READERS[kind or "json"](data, name)


def holds_tensors(path: Path) -> bool:
    """Whether a file is one of tensors, and not a graph. JSON can be either."""
    if path.name.endswith(SHARD_INDEX):
        return True
    if path.suffix.lower() == ".json" and os.path.isfile(path) and os.path.getsize(path) <= MAX_FILE_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(decode_text(read_bytes(path), str(path)))
            return (
                isinstance(value, dict) and bool(value) and not any(isinstance(item, dict) for item in value.values())
            )
    if format_suffix(path) in BINARY_SUFFIXES or path.suffix.lower() == ".gz":
        return True
    return os.path.isfile(path) and binary_format(read_bytes(path, 9)) is not None


def read_archive(path: str | Path, may_map: bool = True) -> Archive:
    found = parse_tensors(file_contents(path, may_map), str(path))
    if not isinstance(found, Archive):
        raise TflError(
            f"{path} holds one tensor with no name", help="use .npz, .safetensors or a JSON mapping", code="data"
        )
    return found


def pick(found: Array | Archive, name: str, key: str | None) -> Array:
    if isinstance(found, Archive):
        return found.get(key)
    if key is not None:
        raise TflError(f"{name} holds one tensor, so it has no entry called {key}", code="data")
    return found


def read_constant(path: Path, key: str | None) -> Array:
    data = file_contents(path)
    if binary_format(data) is None and path.suffix.lower() not in BINARY_SUFFIXES:
        raise TflError(f"load reads .npy, .npz and .safetensors files, and {path} is none of them", code="data")
    return native(pick(parse_tensors(data, str(path)), str(path), key))


def native(array: Array) -> Array:
    """In this machine's byte order, with text as the one string type."""
    if array.dtype.kind == "S":
        return np.array([item.decode(errors="replace") for item in array.flat], "T").reshape(array.shape)
    if array.dtype.kind == "U":
        return array.astype(array.dtype.newbyteorder("=")).astype("T")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _view(data: Contents, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], end: int | None = None) -> Array:
    if len(shape) > MAX_RANK or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"its header gives the shape {list(shape)[:20]}")
    promised, held = math.prod(shape) * dtype.itemsize, min(len(data), len(data) if end is None else end) - offset
    if promised > held or (end is not None and promised != end - offset):
        raise ValueError(f"its header promises {promised:,} bytes of data, and it holds {max(held, 0):,}")
    if not promised and math.prod(filter(None, shape)) > MAX_EMPTY_ROWS:
        raise ValueError(f"its header gives the shape {list(shape)}, and it holds no data")
    array = np.frombuffer(data, dtype, math.prod(shape), offset)
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:  # Kernels count on a boolean being 0 or 1.
        array = array.view(np.uint8) != 0
    if dtype.kind == "U":
        codes = array.view(f"{dtype.byteorder}u4")
        if ((codes > 0x10FFFF) | (codes >> 11 == 0xD800 >> 11)).any():
            raise ValueError("its text is not valid Unicode")
    return array.reshape(shape)


def _read_npy(data: Contents, name: str) -> Array:
    stream, formats = io.BytesIO(data[:_LONGEST_NPY_HEADER]), np.lib.format
    read_header: Any = (
        formats.read_array_header_1_0 if formats.read_magic(stream) == (1, 0) else formats.read_array_header_2_0
    )
    with warnings.catch_warnings(action="ignore"):  # numpy remarks on the headers of Python 2.
        shape, column_major, dtype = read_header(stream)
    if dtype.kind not in "fiubUS" or (dtype.kind == "f" and dtype.itemsize > 8):
        what = "pickled Python objects, which tfl never loads" if dtype.hasobject else f"values of type {dtype}"
        raise TflError(f"{name} holds {what}", help="save it as an array of numbers or text", code="data")
    return (
        _view(data, stream.tell(), dtype, shape[::-1]).T if column_major else _view(data, stream.tell(), dtype, shape)
    )


def _read_npz(data: Contents, name: str) -> Archive:
    import zipfile

    archive = zipfile.ZipFile(stream_of(data))
    packed = os.path.getsize(name) if os.path.isfile(name) else len(data)  # Before any gzip around it was undone.
    check_compression(name, packed, sum(entry.file_size for entry in archive.infolist()))

    def read(entry: zipfile.ZipInfo) -> Array:
        if entry.compress_type == zipfile.ZIP_STORED and entry.file_size > IN_MEMORY:
            start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", data, entry.header_offset + 26))
            return _read_npy(memoryview(data)[start : start + entry.file_size], name)
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # Others unpack with no bound.
            raise TflError(f"{name} is compressed in a way that numpy never uses", help=_SAVE_AGAIN, code="data")
        with archive.open(entry) as member:
            return _read_npy(unpacked(member, name, lambda: packed), name)

    arrays = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
    if archive.infolist() and not arrays:
        help = "give a workbook a name that ends in .xlsx, and save PyTorch weights as .safetensors"
        raise TflError(f"{name} is a zip file with no arrays in it", help=help, code="data")
    return Archive(name, {entry.filename.removesuffix(".npy"): functools.partial(read, entry) for entry in arrays}, {})


def _read_safetensors(data: Contents, name: str) -> Archive:
    """By hand, because the library's numpy reader copies each tensor and refuses bfloat16."""
    start = 8 + struct.unpack_from("<Q", data)[0]
    if start > len(data):
        raise ValueError(f"it promises a header of {byte_size(start)}, and it holds {byte_size(len(data))}")
    header = dict(parse_json(bytes(data[8:start]).decode(), name))
    metadata = dict(header.pop("__metadata__", None) or {})
    spans = sorted(span for entry in header.values() if (span := list(entry["data_offsets"]))[0] != span[1])
    if any(earlier[1] > later[0] for earlier, later in itertools.pairwise([[0, 0], *spans])):
        raise ValueError("its tensors overlap")

    def read(entry: dict[str, Any]) -> Array:
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise TflError(f"{name} holds values of type {entry['dtype']}, which tfl lacks", code="data")
        first, last = (start + offset for offset in entry["data_offsets"])
        array = _view(
            data, max(first, start), np.dtype(_SAFETENSORS_TYPES[entry["dtype"]]), tuple(entry["shape"]), last
        )
        return array.view(bfloat16()) if entry["dtype"] == "BF16" else array

    return Archive(name, {key: functools.partial(read, entry) for key, entry in header.items()}, metadata)


def _read_idx(data: Contents, name: str) -> Array:
    code, rank = data[2], data[3]
    return _view(data, 4 + 4 * rank, np.dtype(IDX_TYPES[code]), struct.unpack_from(f">{rank}I", data, 4), len(data))


def json_in(data: Contents, name: str, encoding: str | None = None) -> Any:
    source = SourceFile(name, decode_text(bytes(data), name, encoding))
    try:
        return parse_json(source.text, name)
    except json.JSONDecodeError as error:
        if not source.text.strip():
            raise TflError(f"{name} is empty", help=_SAVE_AGAIN, code="data") from None
        help = "write one list or mapping, with double quotes, no comments and no comma after the last item"
        place = Location(source, error.lineno, error.colno)
        raise TflError(f"{name} is not valid JSON: {error.msg}", place, help, "data") from None


def _read_json(data: Contents, name: str) -> Array | Archive:
    value = json_in(data, name)
    if isinstance(value, dict) and isinstance(value.get("weight_map"), dict):
        return _read_shards(value["weight_map"], name)
    if isinstance(value, dict):
        return Archive(
            name, {key: functools.partial(array_of, item, f"{name}:{key}") for key, item in value.items()}, {}
        )
    return array_of(value, name)


def _read_shards(files: dict[str, str], name: str) -> Archive:
    """The tensors that an index lists. A shard is opened only when one of its tensors is asked for."""

    @functools.cache
    def shard(file: str) -> Archive:
        # Not `confined_path`, since a hub's cache holds each shard as a link to another folder.
        if Path(file).name != file or format_suffix(file) != ".safetensors":
            raise TflError(f"{name} lists {file}, which is no .safetensors file beside it", code="data")
        return read_archive(Path(name).with_name(file))

    def read(key: str) -> Array:
        return shard(files[key]).as_stored(key)

    return Archive(name, {key: functools.partial(read, key) for key in files}, {})


_READERS: dict[str, Callable[[Contents, str], Array | Archive]] = {
    "npy": _read_npy,
    "npz": _read_npz,
    "safetensors": _read_safetensors,
    "idx": _read_idx,
    "json": _read_json,
}
