"""Shortens chains of ops that only move elements, and spells a reshape's sizes without computing them."""

from __future__ import annotations

from tfl.engine.optimizer.onnx.model import Model, Node
from tfl.engine.optimizer.onnx.rules import Rules
from tfl.engine.program.dims import Shape, is_symbolic

MOVEMENTS = Rules()
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_REDUCTIONS = tuple(
    f"Reduce{kind}" for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
)


def _spelled(source: Shape, target: Shape, inferred: int | None = None) -> list[int] | None:
    """Constants that reshape `source` to `target`: 0 copies a size, and -1 stands for one other.

    -1 fails beside a size of 0, which a batch, a detector's count or a decoder's cache may well be. So it is used only
    where the model had it at the axis `inferred`, or beside numbers.
    """
    if 0 in target:
        return None
    sizes = [
        size if not is_symbolic(size) else 0 if (size,) == source[i : i + 1] else -1 for i, size in enumerate(target)
    ]
    if -1 not in sizes:
        return sizes
    axis = sizes.index(-1)
    is_safe = axis == inferred or 0 not in sizes
    return sizes if sizes.count(-1) == 1 and is_safe else None


def _inferred_axis(m: Model, node: Node) -> int | None:
    """That of a Reshape's -1, unless it works beside a size of 0, as it does in onnxruntime under `allowzero`."""
    sizes = m.constant(node.input(1)) if node.input(1) in m.constants else m.facts.value(node.input(1))
    listed = [] if node.op != "Reshape" or node.get("allowzero") or sizes is None else sizes.tolist()
    own = m.shape(node.inputs[0]) or ()
    # A computed size that is 0 copies the input's, which need not be 0.
    stays_zero = all((size,) == own[i : i + 1] for i, size in enumerate(listed) if is_symbolic(size))
    return listed.index(-1) if -1 in listed and stays_zero else None


def _reshape_from(m: Model, node: Node, name: str) -> bool:
    source, target = m.shape(name), m.shape(node.output)
    if source is None or target is None:
        return False
    if source == target:
        m.replace(node, name)
    elif (sizes := _spelled(source, target, _inferred_axis(m, node))) is not None:
        m.become(node, "Reshape", [name, m.add_constant(f"{node.output}/shape", sizes)])
    else:
        return False
    return True


def _moves_only_ones(m: Model, node: Node) -> bool:
    shape = m.shape(node.inputs[0])
    long = [axis for axis in node.get("perm", ()) if shape and shape[axis] != 1]
    return shape is not None and node.get("perm") is not None and long == sorted(long)


@MOVEMENTS.on(*_RESHAPES, "Transpose")
def _reshape_once(m: Model, node: Node) -> None:
    first = m.source(node, 0, *_RESHAPES, "Transpose")
    if not first or not all(one.op != "Transpose" or _moves_only_ones(m, one) for one in (first, node)):
        return
    is_alone = len(m.users[first.output]) == 1
    if (is_alone or node.op == "Reshape" or m.shape(first.inputs[0]) == m.shape(node.output)) and _reshape_from(
        m, node, first.inputs[0]
    ):
        return
    sizes = m.constant(node.input(1))
    if node.op == "Reshape" and (node.get("allowzero") or (sizes is not None and sizes.all())):
        m.rewire(node, [first.inputs[0], node.inputs[1]])


@MOVEMENTS.on("Reshape")
def _constant_sizes(m: Model, node: Node) -> None:
    if node.inputs[1] not in m.constants:
        _reshape_from(m, node, node.inputs[0])


def _axes(m: Model, node: Node) -> list[int] | None:
    """Those of a Squeeze, an Unsqueeze or a reduction, counted from the start of the larger shape."""
    axes, shape = m.numbers(node, 1, "axes"), m.shape(node.output if node.op == "Unsqueeze" else node.inputs[0])
    if not axes or (shape is None and min(axes) < 0):
        return None
    return sorted(axis + len(shape or ()) if axis < 0 else axis for axis in axes)


@MOVEMENTS.on("Squeeze", "Unsqueeze")
def _squeeze_once(m: Model, node: Node) -> None:
    first = m.source(node, 0, "Squeeze", "Unsqueeze")
    if not first or not (earlier := _axes(m, first)) or not (later := _axes(m, node)):
        return
    if first.op == node.op:
        outer, inner = (earlier, later) if node.op == "Squeeze" else (later, earlier)
        others = [axis for axis in range(max(inner) + len(outer) + 1) if axis not in outer]
        m.set_numbers(node, 1, "axes", sorted([*outer, *(others[axis] for axis in inner)]))
        m.rewire(node, [first.inputs[0], *node.inputs[1:]])
    elif earlier == later:
        m.replace(node, first.inputs[0])


@MOVEMENTS.on("Unsqueeze")
def _keep_axes(m: Model, node: Node) -> None:
    reduction = m.source(node, 0, *_REDUCTIONS, alone=True)
    if reduction and not reduction.get("keepdims", 1) and (axes := _axes(m, node)) and axes == _axes(m, reduction):
        reduction.set(keepdims=1)
        m.absorb(reduction, node)


@MOVEMENTS.on("Transpose")
def _transpose_once(m: Model, node: Node) -> None:
    order, first = node.get("perm"), m.source(node, 0, "Transpose")
    if order is not None and order == sorted(order):
        m.replace(node, node.inputs[0])
    elif order is not None and first and (earlier := first.get("perm")):
        m.become(node, "Transpose", first.inputs, perm=[earlier[axis] for axis in order])


@MOVEMENTS.on("Concat")
def _concat_once(m: Model, node: Node) -> None:
    axis, inputs = node.get("axis"), []
    for i, name in enumerate(node.inputs):
        inner, shape = m.source(node, i, "Concat", alone=True), m.shape(name)
        if not shape or shape[axis] != 0:
            inputs += inner.inputs if inner and inner.get("axis") == axis else [name]
    if inputs and inputs != node.inputs:
        m.rewire(node, inputs)


def _bounds(m: Model, node: Node) -> dict[int, tuple[int, int, int]] | None:
    """A Slice's start, end and step for each axis."""
    starts, ends, axes, steps = (
        m.numbers(node, i, key) for i, key in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    if starts is None or ends is None or axes is None or steps is None or (shape := m.shape(node.inputs[0])) is None:
        return None
    bounds = zip(starts, ends, steps or [1] * len(starts), strict=True)
    return {axis % len(shape): bound for axis, bound in zip(axes or range(len(starts)), bounds, strict=True)}


@MOVEMENTS.on("Slice")
def _slice_once(m: Model, node: Node) -> None:
    first = m.source(node, 0, "Slice", alone=True) if node.input(1) else None
    if first and (earlier := _bounds(m, first)) and (later := _bounds(m, node)) and not earlier.keys() & later.keys():
        starts, ends, steps = zip(*(both := earlier | later).values(), strict=True)
        lists = {"starts": starts, "ends": ends, "axes": list(both), "steps": steps}
        m.rewire(node, [first.inputs[0], *(m.add_constant(f"{node.output}/{key}", x) for key, x in lists.items())])
