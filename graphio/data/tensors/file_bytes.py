"""A file's bytes: mapped if they are many, and unpacked if they are compressed."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.diagnostics import TflError, byte_size
from tfl.graphio.files import read_bytes, reading
from tfl.graphio.input_watch import map_file
from tfl.graphio.limits import MAX_COMPRESSION, UNCHECKED_TENSOR_BYTES, UNCHECKED_TEXT_BYTES
from tfl.graphio.writer import writing

Contents = bytes | memoryview | mmap.mmap
IN_MEMORY = 128 * 2**20  # What is unpacked beyond this goes to a temporary file.
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_PIECE = 4 * 2**20


@contextlib.contextmanager
def parsing(name: str) -> Iterator[None]:
    """Turns whatever a library raises about a malformed file into an error for users."""
    import tokenize
    import zipfile

    try:
        yield
    except (
        *(ValueError, TypeError, KeyError, IndexError, EOFError, OSError, OverflowError, RuntimeError, SyntaxError),
        *(struct.error, zlib.error, zipfile.BadZipFile, tokenize.TokenError),
    ) as error:
        raise TflError(
            f"{name} is damaged or cut short: {str(error)[:200]}", help="get or save it again", code="damaged"
        ) from None


def binary_format(data: Contents) -> str | None:
    head = bytes(data[:9])
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "npz"
    if head[8:] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    return "idx" if len(head) >= 4 and head[:2] == bytes(2) and head[2] in IDX_TYPES else None


def raw_contents(path: str | Path, may_map: bool = True) -> Contents:
    if not may_map or str(path) == "-" or not os.path.isfile(path) or os.path.getsize(path) < 2**20:
        return read_bytes(path)
    with reading(path), open(path, "rb") as file:
        return map_file(file, str(path))


def file_contents(path: str | Path, may_map: bool = True) -> Contents:
    """A file's bytes, with any gzip undone."""
    data = raw_contents(path, may_map)
    if data[:2] != b"\x1f\x8b":
        return data
    import gzip

    packed = stream_of(data)
    with parsing(str(path)), gzip.GzipFile(fileobj=packed) as stream:
        return unpacked(stream, str(path), packed.tell)


def mapping_of(array: NDArray[Any]) -> mmap.mmap | None:
    """The file that it is a view of."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner.obj if isinstance(owner, memoryview) and owner.readonly and isinstance(owner.obj, mmap.mmap) else None


def page_out(array: NDArray[Any]) -> None:
    """If it is mapped from a file, gives back its memory until it is read again."""
    mapping = mapping_of(array)
    if mapping and hasattr(mmap, "MADV_DONTNEED") and array.flags.c_contiguous and array.nbytes >= mmap.PAGESIZE:
        offset = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
        mapping.madvise(mmap.MADV_DONTNEED, offset - offset % mmap.PAGESIZE, array.nbytes)


def check_compression(name: str, packed: int, size: int, is_text: bool = False) -> None:
    """Refuses a small file that would fill the memory or the disk."""
    if size > (most := max(MAX_COMPRESSION * packed, UNCHECKED_TEXT_BYTES if is_text else UNCHECKED_TENSOR_BYTES)):
        message = (
            f"{name} unpacks to more than {byte_size(most)}, past the limit of {MAX_COMPRESSION} times its own size"
        )
        raise TflError(message, help="if you trust it, save it without compression", code="limit")


def unpacked(stream: Any, name: str, packed: Callable[[], int]) -> Contents:
    """`packed` says how much of the file has been used, so that a bomb is found out near its start."""
    pieces: list[bytes] = []
    size, is_text, file = 0, False, None
    with contextlib.ExitStack() as stack:
        while piece := stream.read(_PIECE):
            is_text = is_text if size else binary_format(piece) is None
            size += len(piece)
            check_compression(name, packed(), size, is_text)
            pieces.append(piece)
            if size > IN_MEMORY:
                with writing(f"{name}, unpacked, to {tempfile.gettempdir()}"):
                    file = file or stack.enter_context(tempfile.TemporaryFile())
                    file.writelines(pieces)
                    file.flush()
                pieces.clear()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file else b"".join(pieces)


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


def stream_of(data: Contents) -> IO[bytes]:
    return io.BufferedReader(_Window(data))
