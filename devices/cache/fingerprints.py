"""Digests of files, of arrays and of tfl's own code. They go by content, since times and sizes can miss an edit."""

from __future__ import annotations

import functools
import hashlib
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tfl.devices.host.cores import usable_cores

_PIECE = 16 * 2**20  # What one thread digests at a time. A multiple of every system's page size.
_PACKAGES = ("cli", "devices", "engine", "graphio")


def start_file_digest(path: Path) -> Callable[[], bytes]:
    """Gives a function that waits for the digest. Other threads compute that of a large file meanwhile."""
    size = path.stat().st_size
    if size <= _PIECE:
        return hashlib.sha256(path.read_bytes()).digest

    def digest_from(start: int) -> bytes:
        with open(path, "rb") as file:
            piece = mmap.mmap(file.fileno(), min(_PIECE, size - start), access=mmap.ACCESS_READ, offset=start)
        with piece:
            return _digest(piece)

    threads = ThreadPoolExecutor(usable_cores())
    pieces = threads.map(digest_from, range(0, size, _PIECE))
    threads.shutdown(wait=False)
    return lambda: _digest(b"".join(pieces))


def digest_of_parts(parts: Sequence[Any]) -> bytes:
    with ThreadPoolExecutor(usable_cores()) as threads:
        return _digest(b"".join(threads.map(_digest, parts)))


def _digest(data: Any) -> bytes:
    return hashlib.sha256(data).digest()


@functools.cache
def code_version() -> str:
    digest = hashlib.sha256(f"{sys.version} {np.__version__}".encode())
    for package in _PACKAGES:
        for folder, folders, names in os.walk(Path(__file__).parents[2] / package):
            folders[:] = sorted(set(folders) - {"__pycache__"})
            for name in sorted(name for name in names if name.endswith((".py", ".yaml"))):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(name.encode() + file.read())
    return digest.hexdigest()
