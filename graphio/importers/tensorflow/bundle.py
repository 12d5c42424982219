"""Reads a TensorFlow checkpoint: an index in LevelDB's table format, and shards that hold the tensors' bytes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import empty_pb2, message, unknown_fields
from numpy.typing import NDArray
from tensorboard.compat.proto import tensor_shape_pb2

from tfl.graphio.files import confined_path, read_bytes, reading
from tfl.graphio.importers.tensorflow.nodes import Unsupported, damaged
from tfl.graphio.importers.tensorflow.parser import ELEMENT_FIELDS, dtype_name

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
# The fields of a BundleEntryProto, of which tensorboard has no definition.
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _SLICES = 1, 2, 3, 4, 5, 7
_SHARD_COUNT = 1  # In the header, which is the entry without a name.


def fields_of(data: bytes) -> dict[int, list[Any]]:
    """Any protobuf message's fields by number: integers, or bytes."""
    fields: dict[int, list[Any]] = defaultdict(list)
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data)):
        fields[field.field_number].append(field.data)
    return fields


def _varints(data: bytes, at: int, count: int) -> list[int]:
    """So many numbers, and then the position after them."""
    numbers = []
    for _ in range(count):
        end = next(i for i in range(at, at + 10) if data[i] < 128) + 1
        numbers.append(sum((byte & 127) << 7 * i for i, byte in enumerate(data[at:end])))
        at = end
    return [*numbers, at]


def _rows(table: bytes, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """A block's keys and values. Each key says how much of the one before it repeats."""
    if table[start + size]:
        raise ValueError("it is compressed")
    block, at, key = table[start : start + size], 0, b""
    end = size - 4 - 4 * int.from_bytes(block[-4:], "little")
    while at < end:
        shared, own, length, at = _varints(block, at, 3)
        key = key[:shared] + block[at : at + own]
        at += own + length
        yield key, block[at - length : at]


def _entries(table: bytes) -> dict[str, dict[int, list[Any]]]:
    if not table.endswith(_MAGIC):
        raise ValueError("it is cut short")
    _, _, start, size, _ = _varints(table[-_FOOTER_BYTES:], 0, 4)
    blocks = {tuple(_varints(handle, 0, 2)[:2]): None for _, handle in _rows(table, start, size)}
    return {key.decode(errors="replace"): fields_of(value) for block in blocks for key, value in _rows(table, *block)}


def _last(entry: dict[int, list[Any]], field: int, default: Any = 0) -> Any:
    return entry[field][-1] if entry[field] else default


class Bundle:
    def __init__(self, prefix: str, folder: Path, roots: Sequence[Path]) -> None:
        self._prefix, self._place = prefix, (folder, roots)
        index = confined_path(f"{prefix}.index", folder, roots)
        try:
            self._entries = _entries(read_bytes(index))
            self._shards = _last(self._entries[""], _SHARD_COUNT)
        except (ValueError, LookupError, StopIteration, RuntimeError, message.DecodeError):
            raise damaged(f"{index} cannot be read") from None

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def _bytes(self, key: str) -> bytes:
        if key not in self._entries:
            raise damaged(f"its checkpoint lacks {key}")
        entry = self._entries[key]
        if entry[_SLICES]:
            raise Unsupported("that is saved in slices")
        path = confined_path(f"{self._prefix}.data-{_last(entry, _SHARD):05}-of-{self._shards:05}", *self._place)
        start, size = _last(entry, _OFFSET), _last(entry, _SIZE)
        with reading(path), open(path, "rb") as file:
            if start + size > path.stat().st_size:
                raise damaged(f"{key} needs {size:,} bytes of {path}, which does not hold them")
            file.seek(start)
            return file.read(size)

    def text(self, key: str) -> bytes:
        """A scalar string, which follows its length and a checksum of that."""
        data = self._bytes(key)
        return data[_varints(data, 0, 1)[1] + 4 :]

    def tensor(self, key: str) -> NDArray[Any]:
        data, entry = self._bytes(key), self._entries[key]
        dtype = dtype_name(_last(entry, _DTYPE))
        if dtype not in ELEMENT_FIELDS or dtype == "string":
            raise Unsupported(f"of type {dtype}")
        shape = [dim.size for dim in tensor_shape_pb2.TensorShapeProto.FromString(_last(entry, _SHAPE, b"")).dim]
        if math.prod(shape) * np.dtype(dtype).itemsize != len(data):
            raise damaged(f"the data of {key} is not {dtype} {shape}")
        return np.frombuffer(data, dtype).reshape(shape)
