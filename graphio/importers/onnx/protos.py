"""Reads a model file, and the tensors, types and attributes in it. No size that the file states is trusted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.files import confined_path, read_bytes, reading
from tfl.graphio.importers.onnx.values import Shape, Unsupported
from tfl.graphio.limits import MAX_RANK

TYPE_CODES: dict[str, int] = {
    **{name: getattr(TensorProto, name.upper()) for name in ("float16", "bfloat16", "bool", "string")},
    **{
        f"{kind}{bits}": getattr(TensorProto, f"{kind.upper()}{bits}")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    "float32": TensorProto.FLOAT,
    "float64": TensorProto.DOUBLE,
}
_TYPE_NAMES = {code: name for name, code in TYPE_CODES.items()}
FIRST_WITH_DEFAULTS = 4  # In an older IR version, every initializer must be listed as an input, and cannot be fed.


class Damaged(Exception):
    """The file breaks ONNX's own rules."""


def read_model(path: Path) -> onnx.ModelProto:
    data = read_bytes(path)
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        raise Damaged("it cannot be decoded") from None
    if not model.graph.output or not model.opset_import:
        raise Damaged("it is empty" if not data else "it lacks outputs or an opset")
    return model


def dtype_name(code: int) -> str:
    if code in _TYPE_NAMES:
        return _TYPE_NAMES[code]
    name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"number {code}"
    raise Unsupported(f"of the type {name}")


def read_type(proto: onnx.TypeProto) -> tuple[str, Shape | None]:
    if (kind := proto.WhichOneof("value")) != "tensor_type":
        raise Unsupported(f"of the type {(kind or 'undefined').removesuffix('_type')}")
    tensor = proto.tensor_type
    sizes = (
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else None for size in tensor.shape.dim
    )
    return dtype_name(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else None


def type_proto(dtype: str, shape: Shape | None) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(TYPE_CODES[dtype], shape)


class TensorReader:
    def __init__(self, folder: Path, roots: Sequence[Path]) -> None:
        self.folder, self.roots = folder, roots

    def dense(self, tensor: TensorProto) -> Array:
        dtype, shape = dtype_name(tensor.data_type), _checked_shape(tensor.name, tensor.dims)
        try:
            if dtype == "string":
                return np.array([text.decode() for text in tensor.string_data], "T").reshape(shape)
            if tensor.data_location == TensorProto.EXTERNAL:
                kind = np.dtype(dtype)
                array = self._external(tensor, math.prod(shape) * kind.itemsize).view(kind).reshape(shape)
            else:
                array = numpy_helper.to_array(tensor)
        except (ValueError, TypeError, OverflowError) as error:
            raise Damaged(f"the data of the tensor {tensor.name} is not {dtype} {list(shape)} ({error})") from None
        return np.asarray(array.view(np.uint8) != 0) if dtype == "bool" else array

    def _external(self, tensor: TensorProto, needed: int) -> Array:
        """Its bytes."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path = confined_path(str(entries.get("location", "")), self.folder, self.roots)
        start = int(entries.get("offset", 0))
        with reading(path):
            held = path.stat().st_size - start
            if start < 0 or not path.is_file() or min(held, int(entries.get("length", needed))) < needed:
                raise Damaged(f"the tensor {tensor.name} needs {needed:,} bytes of {path}, which does not hold them")
            return np.fromfile(path, np.uint8, needed, offset=start)

    def take_in(self, tensor: TensorProto) -> None:
        """Moves data that lies in another file into the tensor."""
        if tensor.data_location == TensorProto.EXTERNAL:
            lengths = [int(x.value) for x in tensor.external_data if x.key == "length" and x.value.isdecimal()]
            is_known = tensor.data_type in _TYPE_NAMES  # Others may pack several elements into a byte.
            tensor.raw_data = (self.dense(tensor) if is_known else self._external(tensor, sum(lengths))).tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        try:
            array = np.zeros(_checked_shape(tensor.values.name, tensor.dims), values.dtype)
            array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = values
        except (ValueError, TypeError, IndexError, MemoryError) as error:
            raise Damaged(f"the sparse tensor {tensor.values.name} cannot be filled in ({error})") from None
        return array

    def attribute(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        return [self._plain(item) for item in value] if isinstance(value, list) else self._plain(value)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, TensorProto):
            return self.dense(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self.sparse(value)
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return float(str(np.float32(value))) if isinstance(value, float) else value


def _checked_shape(name: str, dims: Sequence[int]) -> tuple[int, ...]:
    if len(dims) > MAX_RANK or min(dims, default=0) < 0:
        raise Damaged(f"the tensor {name} has the shape {list(dims)[:20]}")
    return tuple(dims)
