"""The folder that tfl makes for itself inside the user's cache folder.

It holds copies of weights, so no one else may read it, and pickles and machine code, so no one else may write to it.
Nothing of the user's lies in it, so it is also the only place where tfl evicts.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import stat
from pathlib import Path

from tfl.graphio.diagnostics import announce

_LOOSE_ENTRY = re.compile(r"([a-z]+)-[0-9a-f]{32}")


def private_folder(parent: Path, is_shared: bool) -> Path | None:
    """None if it cannot be made or trusted. A parent that `is_shared` with the user's own files keeps its mode."""
    if os.name != "posix":  # Access lists take the place of modes there, and keep a user's profile private.
        with contextlib.suppress(OSError):
            (parent / "tfl-private").mkdir(parents=True, exist_ok=True)
            return parent / "tfl-private"
        return None
    folder = parent / f"tfl-private-{os.geteuid()}"
    try:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        if not is_shared and parent.lstat().st_uid == os.geteuid() and not parent.is_symlink():
            _close_to_others(parent)
        if _is_open_to_others(status := parent.stat()) and not status.st_mode & stat.S_ISVTX:
            return _distrust(parent, "other users can write to it")
        if status.st_uid not in (0, os.geteuid()):
            return _distrust(parent, "another user owns it")
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700)
            _delete_loose_entries(parent)
        if (status := folder.lstat()).st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            return _distrust(folder, "it is no folder of yours")
        if _is_open_to_others(status):
            return _distrust(folder, "other users can write to it")
        _close_to_others(folder)
    except OSError:
        return None
    return folder


def _close_to_others(folder: Path) -> None:
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)


def _is_open_to_others(status: os.stat_result) -> bool:
    """Many systems give each user a group of their own, and let it write to every new folder."""
    return bool(status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid != _own_group()))


@functools.cache
def _own_group() -> int | None:
    import grp
    import pwd

    with contextlib.suppress(KeyError):
        name = pwd.getpwuid(os.geteuid()).pw_name
        if set((group := grp.getgrnam(name)).gr_mem) <= {name}:
            return group.gr_gid
    return None


@functools.cache  # So that it is said once.
def _distrust(folder: Path, cause: str) -> None:
    announce(f"{folder} is not used as a cache, since {cause}", "set TFL_CACHE_DIR to a folder that is yours alone")


def _delete_loose_entries(parent: Path) -> None:
    """Earlier releases wrote their entries into the parent, for all to read. A name does not show that a file is
    one, but its checksum does. Arrays and tallies had none, and count only beside an entry that has."""
    with contextlib.suppress(OSError):
        kinds = {path: found[1] for path in parent.iterdir() if (found := _LOOSE_ENTRY.fullmatch(path.name))}
        unchecked = [path for path, kind in kinds.items() if kind in ("arrays", "tally")]
        if proven := [path for path in kinds if path not in unchecked and _has_checksum(path)]:
            for path in proven + unchecked:
                path.unlink(missing_ok=True)


def _has_checksum(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(hashlib.sha256().digest_size) == hashlib.file_digest(file, "sha256").digest()
