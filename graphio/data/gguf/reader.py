"""The gguf package's reader, made quick on a large vocabulary and strict about where the file ends."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

_LENGTH = struct.Struct("<Q")
_TEXT, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY


class Reader(gguf.GGUFReader):
    """The package makes two numpy arrays for each item of a list, which takes ten seconds for Llama 3's tokenizer.
    Here a list is one part: its numbers, or the bytes of its texts."""

    def __init__(self, path: Path, contents: Any) -> None:
        self._contents = contents
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if self.byte_order != "I":
            raise ValueError("its numbers are in another processor's byte order")
        if (end := offset + int(count) * np.dtype(dtype).itemsize) > len(self._contents):
            raise ValueError(f"its header promises {end:,} bytes or more, and it holds {len(self._contents):,}")
        return np.frombuffer(self._contents, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != _ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == _TEXT:
            items = self._get(start, np.uint8, self._end_of_texts(start, count) - start)
        elif kind == _ARRAY:
            raise ValueError("it has a list of lists")
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
        return 12 + items.nbytes, [items], [0], [_ARRAY, kind]

    def _end_of_texts(self, at: int, count: int) -> int:
        self._get(at, np.uint64, count)  # Each has a length.
        length_at, contents = _LENGTH.unpack_from, self._contents
        for _ in range(count):
            at += 8 + length_at(contents, at)[0]
        return at


def value_of(field: gguf.ReaderField) -> Any:
    if field.types[0] != _ARRAY:
        return field.contents()
    if field.types[1] != _TEXT:
        return field.parts[-1].tolist()
    data, at, texts = field.parts[-1].tobytes(), 0, []
    while at < len(data):
        start = at + 8
        at = start + _LENGTH.unpack_from(data, at)[0]
        texts.append(data[start:at].decode())
    return texts
