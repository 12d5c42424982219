"""Reads tensors from .npy, .npz, .safetensors, IDX and JSON files. Large ones are mapped, not loaded.

No header is trusted: each is checked against the size of its file before anything is allocated.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import math
import mmap
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.diagnostics import TflError, byte_size, listed, suggest
from tfl.graphio.files import decode_text, read_bytes, reading
from tfl.graphio.limits import MAX_RANK
from tfl.graphio.literals import array_of

Array = NDArray[Any]
Contents = bytes | memoryview | mmap.mmap
_IN_MEMORY = 128 * 2**20  # What is unpacked beyond this goes to a temporary file.
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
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
        if key is None and len(self.entries) != 1:
            help = f"name one, as {self.name}:KEY; it has {listed(self.entries) or 'none'}"
            raise TflError(f"{self.name} holds {len(self.entries)} tensors", help=help, code="data")
        if key is not None and key not in self.entries:
            raise TflError(f"{self.name} has no entry called {key}", help=suggest(key, self.entries), code="data")
        with _parsing(self.name):
            return self.entries[next(iter(self.entries)) if key is None else key]()


@contextlib.contextmanager
def _parsing(name: str) -> Iterator[None]:
    import tokenize
    import zipfile

    try:
        yield
    except (
        *(ValueError, TypeError, KeyError, IndexError, EOFError, OSError, OverflowError, RuntimeError, SyntaxError),
        *(struct.error, zlib.error, zipfile.BadZipFile, tokenize.TokenError),
    ) as error:
        raise TflError(
            f"{name} is damaged or cut short: {error}", help="get or save it again", code="damaged"
        ) from None


def file_contents(path: str | Path) -> Contents:
    """A file's bytes, with any gzip undone."""
    if str(path) == "-" or not Path(path).is_file() or Path(path).stat().st_size < 2**20:
        data: Contents = read_bytes(path)
    else:
        with reading(path), open(path, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if data[:2] != b"\x1f\x8b":
        return data
    import gzip

    with _parsing(str(path)), gzip.GzipFile(fileobj=_stream(data)) as unpacked:
        return _unpacked(unpacked)


class _Window(io.RawIOBase):
    """A file object over bytes that are not copied."""

    def __init__(self, data: Contents) -> None:
        self.data, self.position = memoryview(data), 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def readinto(self, buffer: Any) -> int:
        piece = self.data[self.position : self.position + len(buffer)]
        buffer[: len(piece)] = piece
        self.position += len(piece)
        return len(piece)

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max(0, offset + (0, self.position, len(self.data))[whence])
        return self.position


def _stream(data: Contents) -> IO[bytes]:
    return io.BufferedReader(_Window(data))


def _unpacked(stream: Any) -> Contents:
    start: bytes = stream.read(_IN_MEMORY)
    if len(start) < _IN_MEMORY:
        return start
    with tempfile.TemporaryFile() as file:
        file.write(start)
        shutil.copyfileobj(stream, file)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def binary_format(data: Contents) -> str | None:
    head = bytes(data[:9])
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "npz"
    if head[8:] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    return "idx" if len(head) >= 4 and head[:2] == bytes(2) and head[2] in _IDX_TYPES else None


def parse_tensors(data: Contents, name: str) -> Array | Archive:
    """The tensor, or the named tensors, in a binary or JSON file."""
    kind = binary_format(data)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if kind is None and suffix in (".npy", ".npz", ".safetensors"):
        raise TflError(f"{name} is not a {suffix} file, or is damaged", help="get or save it again", code="damaged")
    with _parsing(name):
        return _READERS[kind or "json"](data, name)


def holds_tensors(path: Path) -> bool:
    """Whether a file is one of tensors, and not a graph. JSON can be either."""
    if path.suffix.lower() == ".json" and path.is_file():
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(decode_text(read_bytes(path), str(path)))
            return (
                isinstance(value, dict) and bool(value) and not any(isinstance(item, dict) for item in value.values())
            )
    return path.suffix.lower() in (".npy", ".npz", ".safetensors")


def read_archive(path: str | Path) -> Archive:
    found = parse_tensors(file_contents(path), str(path))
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
    if binary_format(data) is None and path.suffix.lower() not in (".npy", ".npz", ".safetensors"):
        raise TflError(f"load reads .npy, .npz and .safetensors files, and {path} is none of them", code="data")
    return native(pick(parse_tensors(data, str(path)), str(path), key))


def native(array: Array) -> Array:
    """In this machine's byte order, with text as the one string type."""
    if array.dtype.kind in "US":
        return (np.strings.decode(array, errors="replace") if array.dtype.kind == "S" else array).astype("T")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _view(data: Contents, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], end: int | None = None) -> Array:
    if len(shape) > MAX_RANK or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"its header gives the shape {list(shape)[:20]}")
    promised, held = math.prod(shape) * dtype.itemsize, min(len(data), len(data) if end is None else end) - offset
    if promised > held or (end is not None and promised != end - offset):
        raise ValueError(f"its header promises {byte_size(promised)} of data, and it holds {byte_size(max(held, 0))}")
    return np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)


def _read_npy(data: Contents, name: str) -> Array:
    stream, formats = _stream(data), np.lib.format
    read_header: Any = (
        formats.read_array_header_1_0 if formats.read_magic(stream) == (1, 0) else formats.read_array_header_2_0
    )
    shape, column_major, dtype = read_header(stream)
    if dtype.kind not in "fiubUS" or (dtype.kind == "f" and dtype.itemsize > 8):
        what = "pickled Python objects, which tfl never loads" if dtype.hasobject else f"values of type {dtype}"
        raise TflError(f"{name} holds {what}", help="save it as an array of numbers or text", code="data")
    return (
        _view(data, stream.tell(), dtype, shape[::-1]).T if column_major else _view(data, stream.tell(), dtype, shape)
    )


def _read_npz(data: Contents, name: str) -> Archive:
    import zipfile

    archive = zipfile.ZipFile(_stream(data))

    def read(entry: zipfile.ZipInfo) -> Array:
        if entry.compress_type == zipfile.ZIP_STORED and entry.file_size > _IN_MEMORY:
            start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", data, entry.header_offset + 26))
            return _read_npy(memoryview(data)[start : start + entry.file_size], name)
        with archive.open(entry) as member:
            return _read_npy(_unpacked(member), name)

    arrays = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
    if archive.infolist() and not arrays:
        help = "save a spreadsheet as CSV, and PyTorch weights as .safetensors"
        raise TflError(f"{name} is a zip file with no arrays in it", help=help, code="data")
    return Archive(name, {entry.filename.removesuffix(".npy"): functools.partial(read, entry) for entry in arrays}, {})


def _read_safetensors(data: Contents, name: str) -> Archive:
    """By hand, because the library's numpy reader copies each tensor and refuses bfloat16."""
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = dict(json.loads(bytes(data[8:start])))
    metadata = dict(header.pop("__metadata__", None) or {})

    def read(entry: dict[str, Any]) -> Array:
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise TflError(f"{name} holds values of type {entry['dtype']}, which tfl lacks", code="data")
        first, last = (start + offset for offset in entry["data_offsets"])
        array = _view(
            data, max(first, start), np.dtype(_SAFETENSORS_TYPES[entry["dtype"]]), tuple(entry["shape"]), last
        )
        return (array.astype(np.uint32) << 16).view(np.float32) if entry["dtype"] == "BF16" else array

    return Archive(name, {key: functools.partial(read, entry) for key, entry in header.items()}, metadata)


def _read_idx(data: Contents, name: str) -> Array:
    code, rank = data[2], data[3]
    return _view(data, 4 + 4 * rank, np.dtype(_IDX_TYPES[code]), struct.unpack_from(f">{rank}I", data, 4))


def _read_json(data: Contents, name: str) -> Array | Archive:
    try:
        value = json.loads(decode_text(bytes(data), name))
    except json.JSONDecodeError as error:
        raise TflError(
            f"{name} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}", code="data"
        ) from None
    if isinstance(value, dict):
        return Archive(
            name, {key: functools.partial(array_of, item, f"{name}:{key}") for key, item in value.items()}, {}
        )
    return array_of(value, name)


_READERS: dict[str, Callable[[Contents, str], Array | Archive]] = {
    "npy": _read_npy,
    "npz": _read_npz,
    "safetensors": _read_safetensors,
    "idx": _read_idx,
    "json": _read_json,
}
