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
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfl.devices.cache.private_folder import private_folder
from tfl.graphio.diagnostics import TflError

_DIGEST_BYTES = 32
_STALE_SECONDS = 30 * 24 * 3600
_DEFAULT_LIMIT = "2GiB"
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_ENTRY = re.compile(r"([a-z]+)-[0-9a-f]{32}(\.\d+-\d+)?")
# Listing the folder is slow, so evicting leaves this share of the limit free, and waits until it has been filled.
_SLACK = 0.2
_TALLY_MARKS = 4096  # In a tally of all of the slack.
_ROOM_BYTES = 32 * 2**20  # What compilers need for their temporary files. Entries leave this much of the disk free.


class Entry(NamedTuple):
    last_used: float
    nbytes: int
    kind: str
    path: Path


@functools.cache
def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("TFL_CACHE_DIR") or platformdirs.user_cache_dir("tfl")).absolute()


def _entries_folder() -> Path | None:
    """It is checked at each use, since it may be deleted or replaced at any time."""
    return private_folder(cache_folder(), is_shared=bool(os.environ.get("TFL_CACHE_DIR")))


def outlasts_process() -> bool:
    return (folder := _entries_folder()) is not None and os.access(folder, os.W_OK)


def _until_exit(folder: str) -> Path:
    owner = os.getpid()

    def remove() -> None:
        if os.getpid() == owner:  # Not a forked child.
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
    return Path(folder)


def scratch_folder() -> Path:
    """A folder for this process alone, in which a compiler can build and from which its output can be loaded."""
    return _until_exit(tempfile.mkdtemp(prefix="scratch-", dir=_place_to_build()))


def workshop() -> tempfile.TemporaryDirectory[str]:
    """Like `scratch_folder`, for the length of a `with` block."""
    return tempfile.TemporaryDirectory(prefix="scratch-", dir=_place_to_build(), ignore_cleanup_errors=True)


def _place_to_build() -> str:
    """The first that has room, or else the one that has most."""
    named = (os.environ.get(name) for name in ("TMPDIR", "TEMP", "XDG_RUNTIME_DIR"))
    rooms = {}
    for place in map(os.path.abspath, filter(None, (_entries_folder(), *named, "/tmp", "/var/tmp", "/dev/shm"))):
        rooms[place] = _room_to_build(place)
        if rooms[place] >= _ROOM_BYTES:
            break
    if not any(rooms.values()):
        help = "free some space, set TMPDIR to a folder that has some, or use --device numpy"
        raise TflError("neither the cache nor a temporary folder has room to compile in", help=help, code="device")
    return max(rooms, key=rooms.__getitem__)


def _room_to_build(place: str) -> int:
    try:
        if hasattr(os, "ST_NOEXEC") and os.statvfs(place).f_flag & os.ST_NOEXEC:
            return 0
        with tempfile.TemporaryFile(dir=place) as file:  # A quota that is used up shows only in writing.
            file.write(bytes(mmap.PAGESIZE))
        return shutil.disk_usage(place).free
    except OSError:
        return 0


def size_limit() -> int:
    text = os.environ.get("TFL_CACHE_SIZE") or _DEFAULT_LIMIT
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", text.strip().lower())
    if match is None:
        raise TflError(f"TFL_CACHE_SIZE is {text}, which is no size", help="write it as 500MiB or 2G", code="format")
    return int(float(match[1]) * _UNITS[match[2]])


def _path(kind: str, key: str) -> Path:
    """Without a cache it raises the error of a missing file."""
    if (folder := _entries_folder()) is None:
        raise FileNotFoundError(cache_folder())
    return folder / f"{kind}-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:32]}"


def recall(kind: str, key: str) -> bytes | None:
    """What was remembered under `key`, unless it is missing or damaged."""
    try:
        stored = (path := _path(kind, key)).read_bytes()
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
    with contextlib.suppress(OSError, ValueError), open(_path(kind, key), "rb") as file:
        with contextlib.suppress(OSError):
            os.utime(file.name)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return None


def write_entry(kind: str, key: str, parts: Sequence[Any]) -> None:
    """It does not wait for the disk, since a checksum tells if a crash has cut an entry short."""
    nbytes = sum(map(len, parts))
    with contextlib.suppress(OSError):
        path = _path(kind, key)
        if shutil.disk_usage(path.parent).free < nbytes + _ROOM_BYTES:
            return
        partial = path.with_name(f"{path.name}.{os.getpid()}-{threading.get_ident()}")
        try:
            with open(partial, "wb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.writelines(parts)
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
        tally.touch(0o600)


def _contents() -> list[Path]:
    return list(folder.iterdir()) if (folder := _entries_folder()) else []


def entries() -> list[Entry]:
    found = []
    for path in _contents():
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
    for left in _contents():  # By processes that were killed.
        with contextlib.suppress(OSError):
            if left.name.startswith("scratch-") and time.time() - left.stat().st_mtime > _STALE_SECONDS:
                shutil.rmtree(left)
