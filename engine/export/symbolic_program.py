"""From a Graph to a Program whose named dimensions stay symbolic, or to the list of what ONNX cannot say."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

from tfl.engine.export.assertions import EXPORTED_CHECKS, after, all_passed
from tfl.engine.export.layers import recognized
from tfl.engine.export.onnx_primitives import applied, simplified
from tfl.engine.graph.nodes import UNKNOWN, Node, Ref, in_order, needed_by, unfed
from tfl.engine.graph.tracer import Tracer, dependencies
from tfl.engine.ops.arguments import to_tensor
from tfl.engine.ops.step import Step
from tfl.engine.program.checks import Checks, collecting_checks
from tfl.engine.program.dims import NotKnownYet, is_symbolic, resolve
from tfl.engine.program.dtypes import STRING, Array
from tfl.engine.program.elementwise import settle
from tfl.engine.program.ir import (
    Instr,
    Known,
    Origin,
    Program,
    Tensor,
    all_instrs,
    behind,
    constant,
    on_behalf_of,
    replay,
)
from tfl.engine.program.registry import Kind
from tfl.engine.runtime.session import Session
from tfl.graphio.diagnostics import TflError, announce, listed

_WRITES = ("assign", "assign_add", "assign_sub", "minimize")
Refused = dict[str, list[Origin]]  # The nodes, by what they do.
_COUNTING = "count steps"
_UNSIZED = "need a size or a value that is known only once they are fed"


class Traced(NamedTuple):
    program: Program  # It takes every placeholder that was traced, even those that give only a size.
    inputs: list[str]
    outputs: list[str]
    defaults: dict[str, Array]  # Of the inputs that need not be fed.


def trace_graph(session: Session, fetches: Sequence[str], sizes: Mapping[str, int]) -> Traced:
    """The variables become constants, with the values that the session has for them."""
    refs = {name: session.graph.require(name, "--fetch") for name in fetches}
    if defaults := _defaults(session, list(refs.values()), sizes):
        with contextlib.suppress(TflError):
            return _trace(session, refs, sizes, defaults)
    traced, optional = _trace(session, refs, sizes, {}), dict[Ref, Array]()
    for ref, value in defaults.items():  # Some of them decide a shape, which they can do only as constants.
        try:
            traced, optional[ref] = _trace(session, refs, sizes, optional | {ref: value}), value
        except TflError:
            announce(f"{ref.name} decides a shape, so it is no input of the model, and keeps its default")
    return traced


def _defaults(session: Session, fetches: list[Ref], sizes: Mapping[str, int]) -> dict[Ref, Array]:
    """The placeholders that have a shape, and a default that needs no feed."""
    defaults = {}
    for node in needed_by(fetches):
        if node.op.name == "placeholder" and node.args.get("default") is not None and isinstance(node.result, Tensor):
            try:
                (value,) = session.evaluate([Ref(node)], {}, commit=False)
            except TflError:
                continue
            if not sizes or value.shape == resolve(node.result.shape, sizes):
                defaults[Ref(node)] = value
    return defaults


def _trace(session: Session, refs: dict[str, Ref], sizes: Mapping[str, int], defaults: dict[Ref, Array]) -> Traced:
    tracer = Tracer(session.graph, training=False, sizes=dict(sizes))
    optional = {
        ref: Tensor(ref.checked.dtype, resolve(ref.checked.shape, sizes), known=Known.WHEN_FED) for ref in defaults
    }
    tracer.fed, step = optional, tracer.step
    refused: Refused = defaultdict(list)
    results: dict[str, Tensor] = {}
    checks = Checks(codes=EXPORTED_CHECKS)
    with tracer.active():
        statuses = _trace_nodes(tracer, list(refs.values()), checks, refused)
        # A dimension may be used where the placeholder that names it is not.
        sources = [session.graph.dimensions[name] for name in sorted(step.unsized)]
        _trace_nodes(tracer, [Ref(node) for node in sources], checks, refused)
        for name, ref in refs.items():
            with on_behalf_of(ref.node):
                results |= _named_results(tracer, name, ref, refused)
    if undecided := [node for node in step.inquiry.undecided if not _is_ruled_out(node)]:
        raise refusal(refused | {"have a size that the data decides": undecided})
    placeholders = {tensor: node for tensor, node in step.unfed.items() if isinstance(node, Node)}
    placeholders |= {tensor: ref.node for ref, tensor in optional.items()}
    inputs = sorted(placeholders, key=lambda tensor: placeholders[tensor].order)
    program = _for_inference(session, step, inputs, [*results.values(), *statuses], refused)
    if refused:
        raise refusal(refused)
    names = [placeholders[tensor].name for tensor in inputs]
    outputs, simple = program.outputs[: len(results)], program.outputs[len(results) :]
    if zero := all_passed(list(zip(simple, statuses.values(), strict=True)), checks.described):
        outputs = [x if name in names else after(zero, x) for name, x in zip(results, outputs, strict=True)]
    return Traced(
        Program(program.inputs, outputs), names, list(results), {ref.name: value for ref, value in defaults.items()}
    )


def _for_inference(
    session: Session, step: Step, inputs: list[Tensor], outputs: list[Tensor], refused: Refused
) -> Program:
    """Puts in the weights and simplifies, so that what only training uses is gone before anything is refused."""
    variables, changing = list(step.variables.values()), [step.number, step.seed, step.share]
    whole = Program([*inputs, *changing, *(variable.start for variable in variables)], outputs)
    values = session.values() if any(whole.used_inputs()[len(inputs) + len(changing) :]) else {}
    weights = []
    for variable in variables:
        with on_behalf_of(variable.start.origin):
            weights.append(constant(values[variable.name]) if variable.name in values else variable.start)
    program = simplified(applied(Program(whole.inputs, replay(whole, [*inputs, *changing, *weights])), recognized))
    used = set(compress(whole.inputs, program.used_inputs()))
    if step.number not in used:
        refused.pop(_COUNTING, None)
    for variable in variables:
        if variable.start in used and variable.start.origin:
            refused["have no value without --restore"].append(variable.start.origin)
    _find_refusals(program, refused)
    del program.inputs[len(inputs) :]
    return program


def _trace_nodes(tracer: Tracer, fetches: list[Ref], checks: Checks, refused: Refused) -> dict[Tensor, str]:
    """Gives the status of each node that has checks, with their messages. A loop has those of its body."""
    statuses = {}
    running = tracer.running = set(needed_by(fetches, tracer.fed))
    for node in in_order(unfed(fetches, tracer.fed), lambda node: dependencies(node, tracer.fed)):
        if node in tracer.values:
            continue
        tracer.step.types_only = node not in running or node.body is not None
        first, checks.statuses = len(checks.described), []
        with collecting_checks(None if tracer.step.types_only else checks):
            is_unknown = tracer.trace(node) is UNKNOWN
        if status := checks.status():
            messages = dict.fromkeys(check.message for check in checks.described[first:])
            statuses[status] = f"{node.owner}: {', or '.join(messages)}"
        is_first_unknown = is_unknown and all(tracer.values[x] is not UNKNOWN for x in dependencies(node, tracer.fed))
        if _is_ruled_out(node):
            continue
        if is_first_unknown:
            refused["have no shape" if node.op.name == "placeholder" else _UNSIZED].append(node)
        elif node in running and node.op.name in _WRITES:
            refused["write a variable"].append(node)
        elif node in running and node.op.name == "global_step":
            refused[_COUNTING].append(node)
    return statuses


def _is_ruled_out(node: Origin) -> bool:
    return isinstance(node, Node) and node.body is not None and node.body.is_dead


def _flattened(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, list):
        return {name: value}
    return {key: leaf for i, item in enumerate(value) for key, leaf in _flattened(f"{name}:{i}", item).items()}


def _named_results(tracer: Tracer, name: str, ref: Ref, refused: Refused) -> dict[str, Tensor]:
    try:
        value = tracer.resolve(ref)
    except NotKnownYet:
        return {}  # The node at which that began is refused.
    named = _flattened(name, value)
    if not named or any(item is None for item in named.values()):
        refused["give no tensor"].append(ref.node)
        return {}
    tensors = {key: settle(to_tensor(item)) for key, item in named.items()}
    if any(tensor.dtype == STRING and not _is_looked_up(tensor) for tensor in tensors.values()):
        refused["work on strings"].append(ref.node)
    return tensors


def _is_looked_up(texts: Tensor) -> bool:
    """Whether they are only chosen from a constant, as the names of classes are."""
    return behind(texts, "take", "reshape", "identity").prim == "constant"


def _find_refusals(program: Program, refused: Refused) -> None:
    for instr in all_instrs(program):
        if instr.origin is None:
            continue
        if any(tensor.dtype == STRING and not _is_looked_up(tensor) for tensor in (*instr.inputs, *instr.outputs)):
            refused["work on strings"].append(instr.origin)
        elif instr.prim.is_convolution and _has_open_form(instr):
            refused[_UNSIZED].append(instr.origin)
        elif instr.prim == "threefry":
            refused["draw random numbers"].append(instr.origin)
        elif instr.prim == "call":
            refused["call a plugin"].append(instr.origin)
        elif instr.prim.kind is Kind.DECOMPOSITION and instr.prim != "det":
            refused["need a matrix decomposition"].append(instr.origin)


def _has_open_form(convolution: Instr) -> bool:
    """Whether its strides, dilations or number of groups, which ONNX takes as attributes, depend on a size."""
    (a, b), out, sliding = convolution.inputs, convolution.output, convolution.attrs["sliding"]
    images, filters = {"conv": (a, b), "conv_input_grad": (out, b), "conv_filter_grad": (a, out)}[convolution.prim]
    ungrouped = images.shape[-1] - filters.shape[-2] * sliding.groups
    return any(map(is_symbolic, (ungrouped, *sliding.strides, *sliding.dilations)))


def refusal(refused: Refused) -> TflError:
    def described(origin: Origin) -> str:
        return f"{origin.owner} ({origin.op.name})" if isinstance(origin, Node) else origin.name

    lines = [
        f"those that {reason}: {listed(dict.fromkeys(map(described, nodes)), most=100)}"
        for reason, nodes in refused.items()
    ]
    help = "choose other results with --fetch"
    if _UNSIZED in refused or "have no shape" in refused:
        help += ", fix a dimension with --dim NAME=N, or give a placeholder a shape or a value with --set"
    return TflError("\n  ".join(["ONNX cannot express some nodes:", *lines]), help=help, code="unsupported")
