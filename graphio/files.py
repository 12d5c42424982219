"""Reading text in any common encoding, writing files whole, and keeping graphs inside their folders."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import shlex
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from tfl.graphio.diagnostics import TflError, did_you_mean

PARTIAL_SUFFIX = ".partial"

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FENCE = re.compile(r"(\s*)```\w* *(?=\n)")
_PADDING = re.compile(r"""(?<!\0)\0++(?=[,;|\t\n"])""")


def decode_text(data: bytes, name: str) -> str:
    """Decodes as editors and spreadsheets save, and makes every line end a line feed."""
    encodings = next(([encoding] for mark, encoding in _MARKS if data.startswith(mark)), None)
    if encodings is None and b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        with contextlib.suppress(UnicodeDecodeError):
            text = data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")
            if "\0" in text:  # Exports of fixed width pad their cells with it.
                text = _PADDING.sub("", text) if text.count("\0") < len(text) / 2 else text
            if "\0" not in text:
                return _without_fence(text)
    raise TflError(
        f"{name} is not a text file", help="save it as UTF-8 text, and a spreadsheet as CSV", code="encoding"
    )


def _without_fence(text: str) -> str:
    """Empties the lines of ``` around text that was copied from a Markdown page."""
    if opening := _FENCE.match(text):
        return opening[1] + text[opening.end() :].rstrip().removesuffix("```")
    return text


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
        return sys.stdin.buffer.read(most)
    with reading(path), open(path, "rb") as file:
        fits = os.path.isfile(path) and 0 < os.path.getsize(path) <= most
        return file.read(-1 if fits else most)  # Python sets aside all that it is asked for.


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


@contextlib.contextmanager
def atomic_file(path: str | Path) -> Iterator[BinaryIO]:
    """A file that appears under `path` only once it is whole and on disk. `-` is standard output."""
    if str(path) == "-":
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    with writing(path):
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as stream:  # A pipe or device is written to, not replaced.
                yield stream
            return
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{target.name[:50]}.{os.getpid()}{PARTIAL_SUFFIX}")
        try:
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def require_writable(path: str | Path | None) -> None:
    """Finds out before the work, and not after it, that its result has nowhere to go."""
    if path is None or str(path) == "-":
        return
    with writing(path):
        if os.path.isdir(path):
            raise IsADirectoryError("it is a folder")
        is_replaced = os.path.isfile(path) or not os.path.exists(path)
        if is_replaced and not os.access(Path(os.path.realpath(path)).parent, os.W_OK):
            raise PermissionError("its folder is missing or read-only")


def write_text(path: str | Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # A file's name in it need not be Unicode.


def _find_file(name: str, folder: Path) -> Path:
    """A name from a graph file, which may have been typed on Windows, or on a Mac with its accents apart."""
    _check_file_name(name)
    spellings = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
    return folder / next((spelling for spelling in spellings if os.path.exists(folder / spelling)), name)


def confined_path(name: str, folder: Path, roots: Sequence[Path]) -> Path:
    """Finds `name` from `folder`, refusing whatever lies outside it, the working directory and `roots`."""
    path = _find_file(name, folder)
    real = Path(os.path.realpath(path))
    if not any(real.is_relative_to(os.path.realpath(root)) for root in (folder, Path.cwd(), *roots)):
        raise TflError(
            f"{name} lies outside the graph's folder and the working directory",
            help=f"allow it with --root {shlex.quote(str(real.parent))}",
            code="path",
        )
    if os.path.exists(real) and not os.path.isfile(real):  # A pipe or a device might never end.
        raise TflError(f"{name} is not a regular file", help="name a file, not a folder, pipe or device", code="path")
    return real if str(path) == "-" else path  # A graph cannot ask for standard input.
