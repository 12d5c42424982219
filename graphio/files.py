"""Reading files, and keeping graphs inside their folders."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from tfl.graphio.diagnostics import TflError, did_you_mean
from tfl.graphio.input_watch import note_input

GGUF_MAGIC = b"GGUF"


def _check_file_name(name: str) -> None:
    with contextlib.suppress(UnicodeError):
        if b"\0" not in os.fsencode(name):
            return
    help = None if "\0" in name else "use a UTF-8 locale"
    raise TflError(f"{name!r} is not a file name on this system", help=help, code="path")


@contextlib.contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turns the system's refusal to read `path` into an error for users."""
    _check_file_name(str(path))
    note_input(path)
    try:
        yield
    except FileNotFoundError:
        missing = Path(path)
        neighbours = os.listdir(missing.parent) if os.access(missing.parent, os.R_OK | os.X_OK) else []
        help = did_you_mean(missing.name, neighbours) or "check the path"
        raise TflError(f"{path} does not exist", help=help, code="file") from None
    except OSError as error:
        raise TflError(f"cannot read {path}: {error.strerror or error}", code="file") from None


def read_bytes(path: str | Path, most: int = -1) -> bytes:
    """The first `most` bytes of a file, or of standard input for `-`."""
    if str(path) == "-":
        note_input(path)
        return sys.stdin.buffer.read(most)
    with reading(path), open(path, "rb") as file:
        fits = os.path.isfile(path) and 0 < os.path.getsize(path) <= most
        return file.read(-1 if fits else most)  # Python sets aside all that it is asked for.


def is_gguf(path: str | Path) -> bool:
    """By its suffix, or by how it begins: Ollama names its files by their digests."""
    if not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = file.read(8)
        return Path(path).suffix.lower() == ".gguf" or (start.startswith(GGUF_MAGIC) and b"\0" in start)
    return False


def _find_file(name: str, folder: Path) -> Path:
    """A name from a graph file, which may have been typed on Windows, or on a Mac with its accents apart."""
    _check_file_name(name)
    spellings = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
    return folder / next((spelling for spelling in spellings if os.path.exists(folder / spelling)), name)


class Lookup(NamedTuple):
    """The arguments of `confined_path`, through which a graph reaches every file but its own."""

    name: str
    folder: Path
    roots: tuple[Path, ...]


_watcher: ContextVar[Callable[[Lookup], None] | None] = ContextVar("lookup_watcher", default=None)


@contextlib.contextmanager
def watching_lookups(watcher: Callable[[Lookup], None] | None) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def _is_hub_blob(real: Path, folder: Path) -> bool:
    """Each file in a snapshot of the Hugging Face cache is a link into the `blobs` folder of the same model."""
    model = real.parent.parent
    is_blob = real.parent.name == "blobs" and model.name.startswith("models--")
    return is_blob and Path(os.path.realpath(folder)).is_relative_to(model / "snapshots")


def require_inside(name: str, path: Path, folder: Path, roots: Sequence[Path]) -> Path:
    """Gives the real path, unless it lies outside `folder`, the working directory and `roots`."""
    _check_file_name(name)
    real = Path(os.path.realpath(path))
    is_inside = any(real.is_relative_to(os.path.realpath(root)) for root in (folder, Path.cwd(), *roots))
    if not is_inside and not _is_hub_blob(real, folder):
        raise TflError(
            f"{name} lies outside the graph's folder and the working directory",
            help=f"allow it with --root {shlex.quote(str(real if real.is_dir() else real.parent))}",
            code="path",
        )
    return real


def confined_path(name: str, folder: Path, roots: Sequence[Path]) -> Path:
    """Finds `name` from `folder`, refusing whatever lies outside it, the working directory and `roots`."""
    if watcher := _watcher.get():
        watcher(Lookup(name, folder, tuple(roots)))
    path = _find_file(name, folder)
    real = require_inside(name, path, folder, roots)
    if os.path.exists(real) and not os.path.isfile(real):  # A pipe or a device might never end.
        raise TflError(f"{name} is not a regular file", help="name a file, not a folder, pipe or device", code="path")
    return real if str(path) == "-" else path  # A graph cannot ask for standard input.
