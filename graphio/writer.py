"""The one writer of output files. A file, or a set of them, appears whole or not at all, and replaces no input."""

from __future__ import annotations

import contextlib
import glob
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tfl.graphio.diagnostics import TflError
from tfl.graphio.input_watch import is_input, require_unchanged

_PARTIAL, _REPLACED = ".partial", ".replaced"  # How the hidden files beside an output end.


class _Staged(NamedTuple):
    file: BinaryIO  # It stays open and locked, which tells it from the leftover of a process that was killed.
    partial: Path
    target: Path
    name: str


class _Set(NamedTuple):
    files: list[_Staged]
    tidy: contextlib.ExitStack  # Each removal is added before what it removes is made, since a signal may come between.


_current: ContextVar[_Set | None] = ContextVar("staged_files", default=None)


@contextlib.contextmanager
def writing(path: str | Path) -> Iterator[None]:
    """Turns the system's refusal to write `path` into an error for users."""
    try:
        yield
    except BrokenPipeError:  # The reader has had enough, which is no fault.
        raise
    except OSError as error:
        help = "check that its folder exists, can be written to and has free space"
        raise TflError(f"cannot write {path}: {error.strerror or error}", help=help, code="file") from None


def require_writable(path: str | Path | None, may_be_input: bool = False) -> None:
    """Finds out before the work, and not after it, that its result has nowhere to go."""
    if path is None or str(path) == "-":
        return
    with writing(path):
        if os.path.isdir(path):
            raise IsADirectoryError("it is a folder")
        is_replaced = os.path.isfile(path) or not os.path.exists(path)
        if is_replaced and not os.access(Path(os.path.realpath(path)).parent, os.W_OK):
            raise PermissionError("its folder is missing or read-only")
    if not may_be_input:
        _require_no_input(path)


def _require_no_input(path: str | Path) -> None:
    if is_input(path):
        message = f"writing {path} would replace a file that this command or its model reads"
        raise TflError(message, help="choose another name for the output", code="file")


def in_the_way(path: Path) -> TflError:
    """For a file that would go beside the output, under a name that the user has not chosen."""
    return TflError(f"{path} exists, and belongs to something else", help="choose another name for -o", code="file")


def _quietly(action: Callable[..., object], *arguments: object) -> None:
    with contextlib.suppress(OSError):
        action(*arguments)


@contextlib.contextmanager
def together() -> Iterator[_Set]:
    """The files that are written inside get their names only once all are on disk. Write the main one last."""
    if outer := _current.get():
        yield outer
        return
    with contextlib.ExitStack() as tidy:
        tidy.callback(_current.reset, _current.set(staged := _Set([], tidy)))
        yield staged
        _publish(staged.files)


def make_folder(folder: Path) -> None:
    """Inside `together`. The folders that it makes go again if they stay empty."""
    with together() as staged, writing(folder):
        for missing in (one for one in (*reversed(folder.parents), folder) if not one.is_dir()):
            staged.tidy.callback(_quietly, missing.rmdir)
            missing.mkdir(exist_ok=True)


@contextlib.contextmanager
def atomic_file(path: str | Path, is_update: bool = False, mode: int | None = None) -> Iterator[BinaryIO]:
    """A file that appears under `path` only once it is whole and on disk. `-` is standard output.

    `is_update` says that it is meant to take the place of what was read from there, as a run's checkpoints are.
    A file that it replaces passes on its permissions, unless there is a `mode`.
    """
    if str(path) == "-":
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif os.path.exists(path) and not os.path.isfile(path):  # A pipe or device is written to, not replaced.
        with writing(path), open(path, "wb") as stream:
            yield stream
    else:
        with together() as staged, writing(path):
            if not is_update:
                clear_leftovers_of(path)
            yield (file := _stage(staged, path, mode))
            file.flush()
            os.fsync(file.fileno())
            if not is_update:
                _require_no_input(path)
                require_unchanged()


def write_text(path: str | Path, text: str, is_update: bool = False) -> None:
    with atomic_file(path, is_update) as file:
        file.write(text.encode(errors="backslashreplace"))  # A file's name in it need not be Unicode.


def _hidden_stem(path: str | Path) -> str:
    return Path(os.path.realpath(path)).name[:50]


def _stage(staged: _Set, path: str | Path, mode: int | None) -> BinaryIO:
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{_hidden_stem(path)}.{int.from_bytes(os.urandom(4))}{_PARTIAL}")
    old = target.stat() if target.exists() else None
    mode = stat.S_IMODE(old.st_mode) if old and mode is None else mode
    staged.tidy.callback(_quietly, partial.unlink)
    file = open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o666 if mode is None else 0o600))  # noqa: SIM115
    staged.tidy.callback(_quietly, file.close)
    staged.files.append(_Staged(file, partial, target, str(path)))
    _try_to_lock(file)
    if old and hasattr(os, "chown"):
        # Only root may give a file away, and others only to their own groups.
        _quietly(os.chown, partial, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
    if mode is not None:
        _quietly(partial.chmod, mode)  # Some file systems have no permissions.
    return file


def _try_to_lock(file: BinaryIO) -> bool:
    """False if another writer has it. Windows needs no lock, since it deletes no file that is open."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):  # A file system may have no locks.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
    return True


def clear_leftovers(folder: Path, stem: str | None = None) -> None:
    """Removes what killed writers left there, for the file `stem` or for any."""
    pattern = f".{'*' if stem is None else glob.escape(stem)}.*"
    for left in (*folder.glob(pattern + _PARTIAL), *folder.glob(pattern + _REPLACED)):
        if left.stem.rpartition(".")[2].isdecimal():
            with contextlib.suppress(OSError):
                with open(left, "rb") as file:
                    is_abandoned = _try_to_lock(file)
                if is_abandoned:
                    left.unlink()


def clear_leftovers_of(path: str | Path) -> None:
    clear_leftovers(Path(os.path.realpath(path)).parent, _hidden_stem(path))


def _publish(staged: list[_Staged]) -> None:
    """In a set, the old files are first moved aside, the main one first. So no moment has a mix of old and new."""
    with contextlib.ExitStack() as done, contextlib.ExitStack() as undo:
        old = {one: one.partial.with_suffix(_REPLACED) for one in staged if len(staged) > 1 and one.target.exists()}
        for one, aside in reversed(old.items()):
            undo.callback(_quietly, os.replace, aside, one.target)
            with writing(one.name):
                os.replace(one.target, aside)
        for one in staged:
            if len(staged) > 1:
                undo.callback(_quietly, one.target.unlink)
            with writing(one.name):
                if sys.platform == "win32":  # It renames no file that is open.
                    one.file.close()
                os.replace(one.partial, one.target)
        undo.pop_all()
        for aside in old.values():
            done.callback(_quietly, aside.unlink)
    for folder in {one.target.parent for one in staged}:
        with contextlib.suppress(OSError):  # Windows and some network file systems cannot.
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
