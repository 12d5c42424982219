"""Runs the exporter's stages, and writes the file."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx import ModelProto, TensorProto, defs, helper
from onnx.external_data_helper import set_external_data

from tfl.engine.export.expansions import expanded, widened, without_windows
from tfl.engine.export.layouts import laid_out
from tfl.engine.export.onnx_primitives import applied, simplified
from tfl.engine.export.onnx_writer import GraphWriter, onnx_type
from tfl.engine.export.operators import as_onnx
from tfl.engine.export.symbolic_program import refusal, trace_graph
from tfl.engine.model.portable_inputs import portable_inputs
from tfl.engine.program.dims import NotKnownYet
from tfl.engine.program.ir import Instr, Program, all_instrs, bodies
from tfl.engine.runtime.session import Session
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.classes import ONNX_KEYS
from tfl.graphio.writer import atomic_file, in_the_way, together

OPSET, _IR_VERSION = 18, 8
_MOST_BYTES = 2**31 - 2**26  # A protobuf message holds 2 GiB, and the nodes need some of it.
_LEAST_EXTERNAL_BYTES = 1024


def export_model(session: Session, fetches: Sequence[str], sizes: Mapping[str, int]) -> ModelProto:
    """`sizes` fixes some named dimensions. The others stay symbolic."""
    document = session.graph.document
    try:
        traced = trace_graph(session, fetches, sizes)
        writer = GraphWriter(traced._replace(program=_translated(traced.program)))
        graph = writer.graph(document.name or "graph")
    except NotKnownYet:
        message = "ONNX cannot express this graph while its dimensions are open"
        raise TflError(message, help="fix them with --dim NAME=N", code="unsupported") from None
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=_IR_VERSION)
    model.producer_name, model.doc_string = "tfl", document.description
    inputs = {name: source.settings() for name, source in portable_inputs(document).items()}
    sections = {"classes": document.classes, "inputs": inputs}
    helper.set_model_props(model, {ONNX_KEYS[key]: json.dumps(data) for key, data in sections.items() if data})
    for tensor in writer.tensors():
        model.graph.initializer.add().CopyFrom(tensor)
    return model


def _translated(program: Program) -> Program:
    # An expanded convolution may hold an `overlap_add`, which the second pass takes.
    for rule in (without_windows, without_windows, widened, expanded):
        program = applied(program, rule)
    program = simplified(laid_out(simplified(program)))
    for _ in range(2):  # A rule may use other primitives, whose own rules use only `reshape`.
        program = simplified(applied(program, as_onnx))
    program = applied(program, as_onnx)
    if lacking := [instr.origin for instr in all_instrs(program) if not _is_valid(instr)]:
        raise refusal({"need an operator that ONNX lacks, or lacks in their type": list(filter(None, lacking))})
    return program


def _is_valid(instr: Instr) -> bool:
    if instr.prim != "onnx":
        return instr.prim in ("constant", "sizes") or bool(bodies(instr))
    operands = zip(instr.inputs, defs.get_schema(instr.attrs["op"], OPSET).inputs, strict=False)
    return all(f"tensor({TensorProto.DataType.Name(onnx_type(x)).lower()})" in formal.types for x, formal in operands)


@together()
def write_model(model: ModelProto, path: Path, most_bytes: int = _MOST_BYTES) -> Path | None:
    """Weights that do not fit in the file go to one beside it, which it gives."""
    beside = None
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > most_bytes:
        beside = path.with_name(f"{path.name}.data")
        if beside.exists() and not path.exists():  # A model that was renamed still looks for this name.
            raise in_the_way(beside)
        with atomic_file(beside) as file:
            for tensor in model.graph.initializer:
                if len(data := tensor.raw_data) >= _LEAST_EXTERNAL_BYTES:
                    set_external_data(tensor, beside.name, file.tell(), len(data))
                    file.write(data)
                    tensor.ClearField("raw_data")
    with atomic_file(path) as file:
        file.write(model.SerializeToString())
    return beside
