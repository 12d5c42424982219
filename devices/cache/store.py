"""The folder of checked graphs, compiled kernels, driver checks and tuning results. Losing it costs only time."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import mmap
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tfl.graphio.diagnostics import TflError

_DIGEST_BYTES = 32
_STALE_SECONDS = 30 * 24 * 3600
_DEFAULT_LIMIT = "2GiB"
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
# The folder may hold other things of the user's, so only files that are named like this are ever deleted.
_ENTRY = re.compile(r"([a-z]+)-[0-9a-f]{32}(\.\d+-\d+)?")
# Listing the folder is slow, so evicting leaves this share of the limit free, and waits until it has been filled.
_SLACK = 0.2
_TALLY_MARKS = 4096  # In a tally of all of the slack.


class Entry(NamedTuple):
    last_used: float
    nbytes: int
    kind: str
    path: Path


def _users_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("TFL_CACHE_DIR") or platformdirs.user_cache_dir("tfl")).absolute()


def outlasts_process() -> bool:
    return cache_folder() == _users_folder()


@functools.cache
def cache_folder() -> Path:
    """The user's cache, or a temporary folder if that cannot be written."""
    folder = _users_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = _until_exit(tempfile.mkdtemp(prefix="tfl-"))
    return folder


def _until_exit(folder: str) -> Path:
    owner = os.getpid()

    def remove() -> None:
        if os.getpid() == owner:  # Not a forked child.
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
    return Path(folder)


def scratch_folder() -> Path:
    """A folder for this process alone. It lies in the cache, since the system's may forbid running what it holds."""
    return _until_exit(tempfile.mkdtemp(prefix="scratch-", dir=cache_folder()))


def workshop() -> tempfile.TemporaryDirectory[str]:
    """Like `scratch_folder`, for the length of a `with` block."""
    cache_folder().mkdir(parents=True, exist_ok=True)  # It may be deleted at any time.
    return tempfile.TemporaryDirectory(prefix="scratch-", dir=cache_folder(), ignore_cleanup_errors=True)


def size_limit() -> int:
    text = os.environ.get("TFL_CACHE_SIZE") or _DEFAULT_LIMIT
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", text.strip().lower())
    if match is None:
        raise TflError(f"TFL_CACHE_SIZE is {text}, which is no size", help="write it as 500MiB or 2G", code="format")
    return int(float(match[1]) * _UNITS[match[2]])


def _path(kind: str, key: str) -> Path:
    return cache_folder() / f"{kind}-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:32]}"


def recall(kind: str, key: str) -> bytes | None:
    """What was remembered under `key`, unless it is missing or damaged."""
    path = _path(kind, key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return data if hashlib.sha256(data).digest() == digest else None


def remember(kind: str, key: str, data: bytes) -> None:
    write_entry(kind, key, [hashlib.sha256(data).digest(), data])


def map_entry(kind: str, key: str) -> mmap.mmap | None:
    """What `write_entry` wrote. The caller must check it for damage."""
    path = _path(kind, key)
    with contextlib.suppress(OSError):
        os.utime(path)
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return None


def write_entry(kind: str, key: str, parts: Iterable[Any]) -> None:
    """It does not wait for the disk, since a checksum tells if a crash has cut an entry short."""
    path = _path(kind, key)
    partial = path.with_name(f"{path.name}.{os.getpid()}-{threading.get_ident()}")
    with contextlib.suppress(OSError):
        try:
            with open(partial, "wb") as file:
                nbytes = sum(map(file.write, parts))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)  # The disk may be full.
        _keep_within_limit(nbytes)


def _keep_within_limit(added_bytes: int) -> None:
    """All processes add marks to one tally, in proportion to what they write."""
    limit = size_limit()
    tally = _path("tally", str(limit))
    marks = min(_TALLY_MARKS, int(_TALLY_MARKS * added_bytes / max(limit * _SLACK, 1)) + 1)
    if tally.exists() and tally.stat().st_size + marks < _TALLY_MARKS:
        with open(tally, "ab") as file:
            file.write(b"|" * marks)
    else:
        evict(int(limit * (1 - _SLACK)) - _TALLY_MARKS)
        tally.write_bytes(b"")


def entries() -> list[Entry]:
    found = []
    for path in cache_folder().iterdir():
        if match := _ENTRY.fullmatch(path.name):
            with contextlib.suppress(OSError):  # Another process may have evicted it.
                status = path.stat()
                found.append(Entry(status.st_mtime, status.st_size, match[1], path))
    return found


def evict(most_bytes: int) -> None:
    """Deletes entries, the longest unused first, until no more than `most_bytes` are left."""
    kept = 0
    for entry in sorted(entries(), reverse=True):
        kept += entry.nbytes
        if kept > most_bytes or entry.kind == "tally":
            with contextlib.suppress(OSError):
                entry.path.unlink()
    for left in cache_folder().glob("scratch-" + "?" * 8):  # By processes that were killed.
        with contextlib.suppress(OSError):
            if time.time() - left.stat().st_mtime > _STALE_SECONDS:
                shutil.rmtree(left)
