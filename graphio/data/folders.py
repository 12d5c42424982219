"""Finds the pictures, sounds or texts below a folder, or those that a table's column names."""

from __future__ import annotations

import os
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import TflError, announce, counted, listed, suggest
from tfl.graphio.files import reading
from tfl.graphio.input_watch import changed_error, stamp_of
from tfl.graphio.syntax.classes import Classes

KINDS = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff"), "picture"),
    **dict.fromkeys((".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3"), "sound"),
    ".txt": "text",
}
_LEFT_BY_SYSTEMS = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")  # And whatever begins with a dot.
_FILES_IN_CHECKSUM = 1000  # Asking for this many sizes takes a few milliseconds.

Guard = Callable[[str], object]  # Refuses a path that a graph may not read.


def kind_of(name: str) -> str | None:
    return KINDS.get(os.path.splitext(name)[1].lower())


@dataclass
class FileList:
    folder: str
    names: Sequence[str]  # As seen from the folder, with `/` between their parts.
    kind: str
    _stamps: dict[int, int] = field(default_factory=dict)  # Of each file, as it was when it was first used.

    def __len__(self) -> int:
        return len(self.names)

    def path(self, row: int) -> str:
        return os.path.join(self.folder, self.names[row])

    def unchanged_path(self, row: int) -> str:
        """Each epoch reads the file again, and must find the same one."""
        with reading(path := self.path(row)):
            stamp = hash(stamp_of(os.stat(path)))
        if self._stamps.setdefault(row, stamp) != stamp:
            raise changed_error(path)
        return path

    def checksum(self) -> int:
        """Of all the names, and of the sizes of files spread among them."""
        checksum = 0
        for name in self.names:
            checksum = zlib.crc32(os.fsencode(name), checksum)
        for row in range(0, len(self), len(self) // _FILES_IN_CHECKSUM + 1):
            with reading(path := self.path(row)):
                checksum = zlib.crc32(b"%d" % os.path.getsize(path), checksum)
        return checksum


def list_folder(folder: str, guard: Guard) -> FileList:
    """The files of the commonest kind, in an order that no file system changes."""
    names = sorted(_walk(folder, "", guard, ()), key=lambda name: unicodedata.normalize("NFC", name))
    kinds = Counter(filter(None, map(kind_of, names)))
    if not kinds:
        help = "it needs pictures such as .png and .jpg, sounds such as .wav and .flac, or .txt files"
        raise TflError(f"{folder} holds nothing that tfl reads", help=help, code="data")
    # Pictures and sounds often come with a note each.
    kind = max(kinds, key=lambda kind: kinds[kind] * (1 if kind == "text" else 2))
    if others := [name for name in names if kind_of(name) != kind]:
        announce(f"passed over {counted(len(others), 'file')} in {folder}, as no {kind}: {listed(others, most=3)}")
    return FileList(folder, [name for name in names if kind_of(name) == kind], kind)


def _walk(folder: str, prefix: str, guard: Guard, above: tuple[str, ...]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:  # A link leads back up.
        return
    with reading(folder), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _LEFT_BY_SYSTEMS:
                continue
            if entry.is_symlink():
                guard(entry.path)
            if entry.is_dir():
                yield from _walk(entry.path, f"{prefix}{entry.name}/", guard, (*above, real))
            elif entry.is_file() or not os.path.exists(entry.path):  # A broken link is named when its turn comes.
                yield prefix + entry.name


def folder_labels(files: FileList, classes: Classes) -> Array:
    """For each file, the number of the class that its first sub-folder names."""
    if stray := next((name for name in files.names if "/" not in name), None):
        help = "put each file into a folder that is named for its class"
        raise TflError(
            f"{Path(files.folder, stray)} has no class, since it lies in no sub-folder", help=help, code="data"
        )
    labels = [name.partition("/")[0] for name in files.names]
    # A Mac keeps accents apart from their letters, and a name need not be Unicode at all.
    names = {label: unicodedata.normalize("NFC", os.fsencode(label).decode(errors="replace")) for label in set(labels)}
    number = {name: i for i, name in enumerate(classes.setdefault("0", in_class_order(set(names.values()))))}
    number = {name.casefold(): i for name, i in number.items()} | number
    for label, name in sorted(names.items()):
        if name not in number and name.casefold() not in number:
            message = f"{Path(files.folder, label)} is a class that training did not see"
            raise TflError(message, help=suggest(name, classes["0"]), code="data")
    numbers = {label: number[name if name in number else name.casefold()] for label, name in names.items()}
    return np.array([numbers[label] for label in labels], np.int64)


def in_class_order(names: set[str]) -> list[str]:
    """Sorted, and by value if all are numbers, so that the classes 0 to 11 are their own numbers."""
    try:
        return sorted(names, key=lambda name: (int(name), name))
    except ValueError:
        return sorted(names)
