"""Runs the passes on an ONNX model to a fixed point."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
from onnx import ModelProto, helper

from tfl.engine.optimizer.onnx.constants import fold
from tfl.engine.optimizer.onnx.facts import Facts
from tfl.engine.optimizer.onnx.identities import FAST_MATH, IDENTITIES
from tfl.engine.optimizer.onnx.layers import LAYERS
from tfl.engine.optimizer.onnx.model import Model
from tfl.engine.optimizer.onnx.movements import MOVEMENTS
from tfl.engine.optimizer.onnx.narrow_weights import quantize
from tfl.engine.optimizer.onnx.redundancy import merge_common, prune
from tfl.engine.program.dims import dimension_name, is_symbolic
from tfl.engine.runtime.device import Devices
from tfl.graphio.diagnostics import TflError, announce, did_you_mean, listed
from tfl.graphio.importers.onnx.functions import all_nodes, defined_in, in_order
from tfl.graphio.importers.onnx.protos import FIRST_WITH_DEFAULTS, TYPE_CODES

_MOST_ROUNDS = 50
_MOST_READINGS = 4  # Each further one is for the branches inside a branch that was chosen.


def _simplify(m: Model) -> None:
    IDENTITIES.apply(m)
    MOVEMENTS.apply(m)


# Under the names of the passes on graphs. The others have nothing to do here.
_PASSES: dict[str, Callable[[Model], None]] = {
    "prune": prune,
    "fold": fold,
    "simplify": _simplify,
    "cse": merge_common,
    "batch-norm": LAYERS.apply,
    "fast-math": FAST_MATH.apply,
}


def count_nodes(model: ModelProto) -> int:
    return sum(1 for _ in all_nodes(model.graph.node))


def optimize_model(
    model: ModelProto, path: Path, passes: Sequence[str], fetches: Sequence[str], host: Devices
) -> tuple[ModelProto, dict[str, int]]:
    """The new model, and how many changes each pass made. `model` is used up."""
    changes = Counter(dict.fromkeys((name for name in passes if name in _PASSES), 0))
    _settle_inputs(model)
    for reading in range(_MOST_READINGS):
        facts = _facts_of(model, path, host)
        if fetches and not reading:
            _choose_outputs(model, facts, fetches)
        m = Model(model, facts)
        for _ in range(_MOST_ROUNDS):
            before = m.changes
            for name in (name for name in _PASSES if name in changes):
                start = m.changes
                _PASSES[name](m)
                changes[name] += (middle := m.changes) - start
                if middle > start and "prune" in changes:  # Dead users would make nodes look shared to the next pass.
                    prune(m)
                    changes["prune"] += m.changes - middle
            if m.changes == before:
                break
        if fetches:
            _drop_unused_inputs(m)
        model = m.written()
        if not m.has_new_nodes:
            break
    return model, dict(changes)


def quantize_model(model: ModelProto, path: Path, format: str, in_bytes: bool, host: Devices) -> tuple[ModelProto, int]:
    """The new model, and how many weights it stores in `format`."""
    count = quantize(m := Model(model, _facts_of(model, path, host)), format, in_bytes)
    return m.written(), count


def _facts_of(model: ModelProto, path: Path, host: Devices) -> Facts:
    """An input's default is no fact, so it is set aside meanwhile. Afterwards the nodes are in order."""
    graph, given = model.graph, {value.name for value in model.graph.input}
    defaults = [graph.initializer.pop(i) for i, x in reversed(list(enumerate(graph.initializer))) if x.name in given]
    facts = Facts(model, path, host)
    graph.initializer.extend(reversed(defaults))
    ready, nodes = defined_in(graph) - {name for node in graph.node for name in node.output}, []
    for node in in_order(graph.node, ready):
        nodes.append(node)
        ready.update(node.output)
    if any(a is not b for a, b in zip(nodes, graph.node, strict=True)):
        places = {id(node): i for i, node in enumerate(nodes)}
        graph.node.sort(key=lambda node: places[id(node)])
    return facts


def _settle_inputs(model: ModelProto) -> None:
    """The oldest models must list every weight as an input. In the others, such an input has a default."""
    graph = model.graph
    if model.ir_version < FIRST_WITH_DEFAULTS:
        stored = {tensor.name for tensor in graph.initializer}
        for i in reversed([i for i, value in enumerate(graph.input) if value.name in stored]):
            del graph.input[i]
    given = {value.name for value in graph.input}
    if weights := [tensor.name for tensor in graph.initializer if tensor.name in given and len(tensor.dims) > 1]:
        message = f"the model lists weights as inputs, so they are not folded or quantized: {listed(weights, most=3)}"
        announce(message, "if no caller feeds them, export it without keep_initializers_as_inputs")


def _choose_outputs(model: ModelProto, facts: Facts, names: Sequence[str]) -> None:
    declared, outputs = {value.name: value for value in model.graph.output}, []
    for name in dict.fromkeys(names):
        dtype, shape = facts.dtype(name), facts.shape(name)
        if name not in (known := defined_in(model.graph)):
            raise TflError(
                f"--fetch names {name}, and there is no such tensor",
                help=did_you_mean(name, known),
                code="unknown-name",
            )
        if name not in declared and (dtype is None or shape is None):
            raise TflError(f"{name} cannot be an output, since its type and rank are not known", code="unsupported")
        sizes = [dimension_name(size) if is_symbolic(size) else size for size in shape or ()]
        code = TYPE_CODES.get(str(dtype), onnx.TensorProto.STRING)
        outputs.append(declared.get(name) or helper.make_tensor_value_info(name, code, sizes))
    del model.graph.output[:]
    model.graph.output.extend(outputs)


def _drop_unused_inputs(m: Model) -> None:
    inputs = m.top.proto.input
    for i in reversed([i for i, value in enumerate(inputs) if not m.users[value.name]]):
        del inputs[i]
