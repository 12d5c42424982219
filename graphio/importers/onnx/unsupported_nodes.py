"""Writes an `unsupported` node for what is refused, so that the rest of the model can still be read and run."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Sequence

from onnx import GraphProto, NodeProto

from tfl.graphio.importers.onnx.collector import Writer
from tfl.graphio.importers.onnx.protos import read_type
from tfl.graphio.importers.onnx.values import Unsupported, Value, call, quoted


class Gaps:
    def __init__(self, graph: GraphProto, writer: Writer) -> None:
        self._writer = writer
        self._declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}

    def source(self, name: str, what: str, used: Sequence[Value] = ()) -> Value:
        """An input, a constant or an output of a type that tfl lacks."""
        text = call("unsupported", quoted(what), _tensors(used), fed_as=quoted("nothing"))
        return Value(self._writer.define(name, text, reserved=True), "float32", is_guess=True)

    def in_place_of(
        self, node: NodeProto, reasons: Sequence[str], used: Sequence[Value], inferred: Sequence[Value]
    ) -> list[Value]:
        """A gap for each output. The first has the reasons, and the others need it."""
        what, inputs, outputs = "; ".join(reasons), _tensors(used), []
        given = b"".join(sorted(attribute.SerializeToString() for attribute in node.attribute))
        digest = quoted(hashlib.sha256(given).hexdigest()[:12]) if given else None  # For `tfl diff`.
        for i, name in enumerate(node.output):
            known = self._type(name, inferred[i] if i < len(inferred) else Value(""))
            guess = None if known.dtype else next((x.dtype for x in used if x.dtype), "float32")
            settings = {"attributes": digest, "fed_as": guess and quoted(guess)}
            text = call("unsupported", quoted(what), inputs, known.dtype or None, known.shape, **settings)
            if name:
                text = self._writer.define(name, text, reserved=True)
                what, inputs = "", [Value(text)]
            outputs.append(Value(text, guess or known.dtype, known.shape, is_guess=known.shape is None))
        return outputs

    def _type(self, name: str, inferred: Value) -> Value:
        if inferred.shape is None and name in self._declared:
            with contextlib.suppress(Unsupported):
                return Value("", *read_type(self._declared[name]))
        return inferred


def _tensors(values: Sequence[Value]) -> list[Value]:
    return [x for value in values for x in (value.items or [value]) if x.text]
