"""`optimize --quantize` for graph files: each large constant weight becomes a `dequantize` of its stored words."""

from __future__ import annotations

from collections.abc import Mapping

from tfl.engine.graph.nodes import Node, Ref, needed_by
from tfl.engine.optimizer.passes import Optimized
from tfl.engine.program.dtypes import FLOAT32, Array
from tfl.engine.program.ir import Tensor
from tfl.engine.program.simplify import simplify
from tfl.engine.program.storage_formats import Encoding
from tfl.engine.program.weight_uses import LEAST_QUANTIZED, choose_encodings
from tfl.engine.runtime.lowering.step_program import Mode, lower
from tfl.engine.runtime.state.encoded_weights import encoded
from tfl.engine.tools.synthetic_inputs import blank_inputs, dimension_sizes


def quantize(optimized: Optimized, format: str, dims: Mapping[str, int]) -> int:
    """Gives the number of weights that it stores in `format`."""
    r = optimized.rewriter
    outputs = [r.kept[name] for name in optimized.outputs]
    weights = {
        node: value
        for node in needed_by(outputs)
        if node.op.name in ("load", "constant") and node.body is None and node not in r.kept_nodes
        if isinstance(node.result, Tensor)
        and node.result.dtype == FLOAT32
        and (value := r.constant(Ref(node))) is not None
        if value.size >= LEAST_QUANTIZED
    }
    encodings = _encodings(optimized, outputs, weights, format, dims) if weights else {}
    stored = {node: words for node, how in encodings.items() if (words := encoded(weights[node], how)) is not None}
    with r.tracer.active():
        for node in (node for node in r.sweep() if node in stored):
            settings = encodings[node]._asdict() | {"shape": list(encodings[node].shape)}
            r.become(node, "dequantize", words=r.make(node, "constant", value=stored[node], dtype="int32"), **settings)
    return len(stored)


def _encodings(
    optimized: Optimized, outputs: list[Ref], weights: Mapping[Node, Array], format: str, dims: Mapping[str, int]
) -> dict[Node, Encoding]:
    """As `run --quantize` would choose. The weights are fed, so that each stays one tensor in the program."""
    graph, fed = optimized.rewriter.graph, {Ref(node): value for node, value in weights.items()}
    mode = Mode(sizes=tuple(dimension_sizes(graph, dims).items()))
    lowered, program = lower(graph, outputs, fed | blank_inputs(graph, outputs, {}, dims), mode)
    simple = simplify(program, optimize=False)
    inputs = dict(zip(program.inputs, simple.inputs, strict=True))
    tensors = {ref.node: inputs[lowered.feeds[ref]] for ref in fed}
    chosen = choose_encodings(simple, list(tensors.values()), format)
    encodings = {node: chosen[tensor] for node, tensor in tensors.items() if tensor in chosen}
    if lowered.interlude:  # The uses of a weight in a later stage are not known yet.
        used = {tensor for instr in simple.instrs for tensor in instr.inputs}
        later = {
            node: Encoding(format, x.shape, 1, False) for node, x in tensors.items() if x not in used and x.rank > 1
        }
        encodings |= {node: encoding for node, encoding in later.items() if encoding.nbytes < weights[node].nbytes}
    return encodings
