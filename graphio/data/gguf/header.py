"""What a GGUF file says of itself: its keys, and where each tensor lies, also in the further files of a split model."""

from __future__ import annotations

import itertools
import os
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from tfl.graphio.diagnostics import TflError
from tfl.graphio.extras import needing_extra
from tfl.graphio.files import GGUF_MAGIC, reading
from tfl.graphio.input_watch import map_file

_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")
_MALFORMED = (ValueError, KeyError, IndexError, OverflowError, ZeroDivisionError, struct.error)
_KINDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false", list: "a list"}
_MOST_REMEMBERED = 8


class TensorPlace(NamedTuple):
    file: Path
    type: str
    shape: tuple[int, ...]  # The outermost axis first, as in numpy.
    offset: int
    nbytes: int


class _Part(NamedTuple):
    """One file."""

    fields: dict[str, Any]
    tensors: dict[str, TensorPlace]
    size: int
    header: bytes


class Header:
    def __init__(self, path: Path) -> None:
        self.path, first = path, _part(path)
        self._fields, self.tensors, self.bytes = first.fields, dict(first.tensors), first.header
        self.files = [path, *self._further_files()]
        for number, file in enumerate(self.files[1:], 1):
            part = _part(file)
            if "split.no" not in part.fields or part.fields["split.no"].contents() != number:
                raise damaged(file, f"it is not part {number + 1} of {path.name}")
            self.tensors |= part.tensors
        if (count := self.get("split.tensors.count", int, len(self.tensors))) != len(self.tensors):
            raise damaged(path, f"it promises {count} tensors, and its parts hold {len(self.tensors)}")

    @property
    def keys(self) -> list[str]:
        return list(self._fields)

    def get(self, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
        from tfl.graphio.data.gguf.reader import value_of

        try:
            value = value_of(self._fields[key]) if key in self._fields else default
        except UnicodeDecodeError:
            raise damaged(self.path, f"its {key} is not UTF-8") from None
        kinds = kind if isinstance(kind, tuple) else (kind,)
        if key in self._fields and type(value) not in kinds and not (float in kinds and type(value) is int):
            message = f"{self.path} has {key}: {str(value)[:60]}, and tfl needs {_KINDS[kinds[0]]} there"
            raise TflError(message, code="unsupported")
        return value

    def require(self, key: str, kind: type) -> Any:
        if key not in self._fields:
            raise TflError(f"{self.path} has no {key}", help="get or convert it again", code="format")
        return self.get(key, kind)

    def _further_files(self) -> list[Path]:
        if (count := self.get("split.count", int, 1)) <= 1:
            return []
        found = _FIRST_PART.fullmatch(self.path.name)
        if (number := self.get("split.no", int, 0)) or not found or int(found[2]) != count:
            help = f"name the first, whose name must end in -00001-of-{count:05}.gguf"
            raise TflError(f"{self.path} is part {number + 1} of a model in {count} files", help=help, code="file")
        return [self.path.with_name(name) for name in parts_named_by(self.path.name)[1:]]


def parts_named_by(name: str) -> list[str]:
    """All of a model's files, given the first."""
    if not (found := _FIRST_PART.fullmatch(name)):
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[2]}.gguf" for number in range(1, int(found[2]) + 1)]


def damaged(path: Path, cause: str) -> TflError:
    return TflError(f"{path} is damaged or cut short: {cause}", help="get or convert it again", code="damaged")


def contents_of(path: Path) -> Any:
    with reading(path), open(path, "rb") as file:
        start = file.read(32)
        if not start.startswith(GGUF_MAGIC):
            help = "fetch it with git lfs pull" if start.startswith(b"version https://git-lfs") else "get it again"
            raise TflError(f"{path} is not a GGUF file, or is damaged", help=help, code="damaged")
        return map_file(file, str(path))


_remembered: dict[tuple[Path, str], _Part] = {}


def _part(path: Path) -> _Part:
    """A model is asked for many things as it is opened. Its header is parsed again only if its bytes have changed."""
    contents, key = contents_of(path), (path, os.path.realpath(path))
    known = _remembered.pop(key, None)
    if not known or known.size != len(contents) or known.header != contents[: len(known.header)]:
        known = _parsed(path, contents)
    _remembered[key] = known
    for old in list(_remembered)[:-_MOST_REMEMBERED]:
        del _remembered[old]
    return known


def _parsed(path: Path, contents: Any) -> _Part:
    with needing_extra(f"reading {path}", "text"):
        from tfl.graphio.data.gguf.reader import Reader

    try:
        reader = Reader(path, contents)
    except _MALFORMED as error:
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            help = "use a file that is quantized in another way, such as Q4_K_M or Q8_0"
            message = f"{path} holds tensors of type {unknown[1]}, which tfl lacks"
            raise TflError(message, help=help, code="unsupported") from None
        raise damaged(path, str(error)[:200]) from None
    tensors = {
        one.name: TensorPlace(path, one.tensor_type.name, tuple(one.shape.tolist()[::-1]), one.data_offset, one.n_bytes)
        for one in reader.tensors
    }
    start = int(reader.data_offset)
    spans = [(0, start), *sorted((place.offset, place.offset + place.nbytes) for place in tensors.values())]
    if any(earlier[1] > later[0] for earlier, later in itertools.pairwise(spans)):
        raise damaged(path, "its tensors overlap")
    # The fields must outlast the file, which may be replaced.
    fields = {key: one._replace(parts=[part.copy() for part in one.parts]) for key, one in reader.fields.items()}
    return _Part(fields, tensors, len(contents), contents[:start])
