"""The folder of compiled kernels, driver checks and tuning results. Losing any of it costs only time."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import time
from pathlib import Path

from tfl.graphio.diagnostics import TflError
from tfl.graphio.files import atomic_file

_DIGEST_BYTES = 32
_STALE_SECONDS = 30 * 24 * 3600


@functools.cache
def cache_folder() -> Path:
    """The user's cache, or a temporary folder if that cannot be written."""
    import platformdirs

    folder = Path(os.environ.get("TFL_CACHE_DIR") or platformdirs.user_cache_dir("tfl")).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="tfl-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def scratch_folder() -> Path:
    """A folder for this process alone. It lies in the cache, since the system's may forbid running what it holds."""
    for left in cache_folder().glob("scratch-*"):  # By processes that were killed.
        with contextlib.suppress(OSError):
            if time.time() - left.stat().st_mtime > _STALE_SECONDS:
                shutil.rmtree(left)
    folder = Path(tempfile.mkdtemp(prefix="scratch-", dir=cache_folder()))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _path(kind: str, key: str) -> Path:
    return cache_folder() / f"{kind}-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:32]}"


def recall(kind: str, key: str) -> bytes | None:
    """What was remembered under `key`, unless it is missing or damaged."""
    try:
        stored = _path(kind, key).read_bytes()
    except OSError:
        return None
    digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return data if hashlib.sha256(data).digest() == digest else None


def remember(kind: str, key: str, data: bytes) -> None:
    with contextlib.suppress(TflError), atomic_file(_path(kind, key)) as file:
        file.write(hashlib.sha256(data).digest() + data)
