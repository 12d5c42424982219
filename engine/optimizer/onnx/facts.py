"""What tfl's own checking finds out about an ONNX model's tensors: their types, symbolic shapes and fixed values."""

from __future__ import annotations

import contextlib
from pathlib import Path

import numpy as np
from google.protobuf.message import EncodeError
from onnx import ModelProto, helper, shape_inference

from tfl.engine.graph.build import build_graph
from tfl.engine.graph.nodes import Ref
from tfl.engine.program.dims import NotKnownYet, Shape, is_symbolic
from tfl.engine.program.dtypes import Array, DType
from tfl.engine.program.ir import Known, Tensor
from tfl.engine.program.static_values import evaluate
from tfl.engine.runtime.device import Devices
from tfl.engine.runtime.session import Session
from tfl.engine.tools.loose_dimensions import untied
from tfl.graphio.diagnostics import TflError
from tfl.graphio.importers.onnx.functions import defined_in
from tfl.graphio.importers.onnx.model import translated
from tfl.graphio.models import imported_document


def _inferred_types(model: ModelProto) -> dict[str, DType]:
    """ONNX knows the types behind an op that tfl lacks. It cannot take a model of more than 2 GiB."""
    with contextlib.suppress(ValueError, EncodeError, shape_inference.InferenceError):
        codes = {x.name: x.type.tensor_type.elem_type for x in shape_inference.infer_shapes(model).graph.value_info}
        return {name: np.dtype(helper.tensor_dtype_to_np_dtype(code)) for name, code in codes.items() if code}
    return {}


class Facts:
    """Only of the model's own graph, and not of its loops and branches. A rewrite keeps a name's meaning."""

    def __init__(self, model: ModelProto, path: Path, host: Devices) -> None:
        self._graph = build_graph(untied(imported_document(translated(model, path, keeps_all=True), path)))
        self.path, self._host = path, host
        self._refs = {name: ref for name in defined_in(model.graph) if (ref := self._graph.names.get(name))}
        self._types = _inferred_types(model) if not all(map(self._tensor, self._refs)) else {}

    def _tensor(self, name: str) -> Tensor | None:
        result = self._refs[name].checked if name in self._refs else None
        return result if isinstance(result, Tensor) else None

    def is_unsupported(self, name: str) -> bool:
        return name in self._refs and self._refs[name].node.op.name == "unsupported"

    def shape(self, name: str) -> Shape | None:
        return tensor.shape if (tensor := self._tensor(name)) else None

    def dtype(self, name: str) -> DType | None:
        return tensor.dtype if (tensor := self._tensor(name)) and not tensor.weak else self._types.get(name)

    def value(self, name: str) -> Array | None:
        """If constants and shapes decide it. An array of objects holds symbolic sizes."""
        tensor = self._tensor(name)
        if tensor is None or tensor.weak or tensor.known != Known.ALWAYS or any(map(is_symbolic, tensor.shape)):
            return None
        with contextlib.suppress(NotKnownYet):
            return evaluate(tensor)
        return None

    def computed(self, name: str) -> Array | None:
        """By running it, as a large constant needs. What fails is left to fail when the model runs."""
        ref: Ref | None = self._refs.get(name)
        with contextlib.suppress(TflError):
            return ref and np.asarray(Session(self._graph, self._host).evaluate([ref], {})[0])
        return None
