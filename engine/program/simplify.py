"""Simplifies a Program after it has been differentiated: folds constants, merges equal instructions, and
drops those that do nothing. No rule here changes where a NaN or an infinity appears."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from tfl.engine.program.adjustable import adjustable_constant, is_adjustable
from tfl.engine.program.channel_scales import fold_scales
from tfl.engine.program.dead_results import prune_loops
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array, can_skip_cast
from tfl.engine.program.elementwise import broadcast_shape
from tfl.engine.program.ir import (
    Instr,
    Program,
    Tensor,
    bodies,
    constant,
    copy_instr,
    current_origin,
    kernel_for,
    operand,
    replay,
    rewritten,
    rewritten_throughout,
    with_bodies,
)
from tfl.engine.program.layout import defer_transposes, has_channels_first
from tfl.engine.program.narrowing import narrow_to_used_positions
from tfl.engine.program.open_sizes import same
from tfl.engine.program.primitives import slice_axis, starts_of
from tfl.engine.program.registry import primitive
from tfl.graphio.data.tensors.floats import kind_of

_SMALL = 64  # Folding may make a constant this large out of smaller ones.
_LEAST_NARROW = 256  # Elements.


def simplify(program: Program, optimize: bool = True) -> Program:
    """Without `optimize`, only the marks of differentiation go."""
    if not optimize:
        return prune_loops(rewritten_throughout(program, _unmark))
    if has_channels_first(program):
        program = defer_transposes(rewritten_throughout(program, _unmark_and_slice))
    program = rewritten(program, Simplifier().rewrite)
    if (narrowed := narrow_to_used_positions(program)) is not program:
        program = rewritten(narrowed, Simplifier().rewrite)
    return prune_loops(fold_scales(program))


def _unmark_and_slice(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
    if instr.prim != "split":
        return _unmark(instr, inputs)
    axis = instr.attrs["axis"]
    return [slice_axis(inputs[0], axis, start, part.shape[axis]) for part, start in _parts(instr)]


def _parts(split: Instr) -> Iterable[tuple[Tensor, int]]:
    return zip(split.outputs, starts_of(split.outputs, split.attrs["axis"]), strict=True)


def _unmark(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
    return inputs[:1] if instr.prim.is_marker else copy_instr(instr, inputs)


def _value(tensor: Tensor) -> Array | None:
    return tensor.value if tensor.prim == "constant" else None


def _is(tensor: Tensor, number: float) -> bool:
    value = tensor.value
    if value is None or tensor.prim != "constant" or is_adjustable(tensor):
        return False
    return value.size == 1 and value.dtype.kind != "T" and value.item() == number


class Simplifier:
    def __init__(self) -> None:
        self.seen: dict[Hashable, Sequence[Tensor]] = {}

    def rewrite(self, instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
        prim, result = instr.prim, instr.outputs[0]
        if prim.is_marker:
            return inputs[:1]
        if prim == "constant":
            return [(adjustable_constant if is_adjustable(result) else self.constant)(result.value)]
        if "bodies" in instr.attrs:
            return self._structure(instr, inputs)
        if prim == "split":
            axis = instr.attrs["axis"]
            return [self.make("slice", inputs, part, axis=axis, start=start, step=1) for part, start in _parts(instr)]
        if len(instr.outputs) > 1:
            return self._shared(prim, inputs, instr.outputs, instr.attrs)
        return [self.make(prim, inputs, result, **instr.attrs)]

    def _structure(self, instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Simplifies the bodies, which get their own copies of the scalar constants that they capture."""
        operands = inputs[len(inputs) - len(instr.body_operands) :]
        fixed = instr.carried + instr.sliced
        new_bodies = []
        for body in bodies(instr):
            inner = Simplifier()
            parameters = [tensor.like() for tensor in body.inputs]
            arguments = [
                inner.constant(given.value)
                if i >= fixed and _value(given) is not None and given.size == 1
                else parameter
                for i, (given, parameter) in enumerate(zip(operands, parameters, strict=True))
            ]
            new_bodies.append(Program(parameters, replay(body, arguments, inner.rewrite)))
        return with_bodies(instr, inputs, new_bodies)

    def constant(self, value: Any) -> Tensor:
        # Compared by their bytes, since Python equates 0.0 with -0.0.
        by_content = value.size <= _SMALL and value.dtype.kind != "T"
        key = (value.dtype, value.shape, value.tobytes()) if by_content else id(value)
        if key not in self.seen:
            self.seen[key] = [constant(value)]
        return self.seen[key][0]

    def make(self, prim: str, inputs: Sequence[Tensor], like: Tensor, **attrs: Any) -> Tensor:
        """The simplest tensor that equals `prim` of `inputs`, which has the type and shape of `like`."""
        prim, makers = primitive(prim), [tensor.producer.prim if tensor.producer else "" for tensor in inputs]
        if prim.is_elementwise and "broadcast" in makers:
            # Work on the few distinct values, and repeat the result instead.
            inputs = [operand(tensor) if tensor.prim == "broadcast" else tensor for tensor in inputs]
            return self.grown(self.make(prim, inputs, Tensor(like.dtype, broadcast_shape(inputs))), like.shape)
        if prim.is_view and makers[0] == "broadcast" and (source := operand(inputs[0])).size == 1:
            return self.grown(self.make("reshape", [source], Tensor(like.dtype, ())), like.shape)
        if (rule := _RULES.get(prim)) and (simpler := rule(self, inputs, like, **attrs)):
            return self.grown(simpler, like.shape)
        if inputs and prim.folds and makers.count("constant") == len(makers):
            instr = Instr(prim, inputs, [like.like()], attrs)
            # Large weights of 8 or 16 bits stay that narrow.
            widens = (
                prim == "cast"
                and inputs[0].size >= _LEAST_NARROW
                and inputs[0].dtype.itemsize < min(4, like.dtype.itemsize)
            )
            fits = not instr.open_dimensions and like.size <= max(_SMALL, sum(tensor.size for tensor in set(inputs)))
            if fits and not widens:
                return self._folded(instr)
        return self._shared(prim, inputs, [like], attrs)[0]

    def _folded(self, instr: Instr) -> Tensor:
        with np.errstate(all="ignore"):
            value = np.asarray(kernel_for(instr)(*map(_value, instr.inputs)))
        if not any(map(is_adjustable, instr.inputs)):
            return self.constant(value)
        # It is shared by how it is computed, since another constant may equal it today and not tomorrow.
        key = ("adjustable", instr.prim, instr.inputs, value.dtype, value.shape, repr(instr.attrs))
        if key not in self.seen:
            self.seen[key] = [adjustable_constant(value)]
        return self.seen[key][0]

    def grown(self, tensor: Tensor, shape: Shape) -> Tensor:
        return tensor if same(tensor.shape, shape) else self.make("broadcast", [tensor], Tensor(tensor.dtype, shape))

    def _shared(
        self, prim: str, inputs: Sequence[Tensor], like: Sequence[Tensor], attrs: dict[str, Any]
    ) -> Sequence[Tensor]:
        origin = current_origin.get()
        operands = frozenset(inputs) if primitive(prim).commutes and like[0].dtype.kind != "T" else tuple(inputs)
        key = (
            prim,
            operands,
            like[0].dtype,
            like[-1].shape,
            like[0].shape,
            repr(attrs) if attrs else "",
            origin and origin.device,
        )
        if (found := self.seen.get(key)) is None:
            found = self.seen[key] = Instr(prim, inputs, [Tensor(x.dtype, x.shape) for x in like], attrs).outputs
        return found


def _cast(s: Simplifier, inputs: Sequence[Tensor], like: Tensor) -> Tensor | None:
    (x,) = inputs
    if x.prim == "cast" and can_skip_cast(operand(x).dtype, x.dtype, like.dtype):
        return s.make("cast", [operand(x)], like)
    return x if x.dtype == like.dtype else None


def _reshape(s: Simplifier, inputs: Sequence[Tensor], like: Tensor) -> Tensor | None:
    (x,) = inputs
    return x if same(x.shape, like.shape) else s.make("reshape", [operand(x)], like) if x.prim == "reshape" else None


def _transpose(s: Simplifier, inputs: Sequence[Tensor], like: Tensor, order: tuple[int, ...]) -> Tensor | None:
    (x,) = inputs
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return s.make("reshape", inputs, like)
    if x.producer and x.prim == "transpose":
        return s.make("transpose", [operand(x)], like, order=tuple(x.producer.attrs["order"][axis] for axis in order))
    return None


def _broadcast(s: Simplifier, inputs: Sequence[Tensor], like: Tensor) -> Tensor | None:
    (x,) = inputs
    return x if same(x.shape, like.shape) else operand(x) if x.prim == "broadcast" else None


def _slice(s: Simplifier, inputs: Sequence[Tensor], like: Tensor, axis: int, start: int, step: int) -> Tensor | None:
    """It may be all of its operand, or one part of a concatenation. That makes `shape(x)[-1]` a constant even where
    other sizes of `x` are open."""
    (x,) = inputs
    if step != 1:
        return None
    if same(x.shape, like.shape):
        return x
    if x.producer and x.prim == "concat" and x.producer.attrs["axis"] == axis:
        parts = zip(x.producer.inputs, starts_of(x.producer.inputs, axis), strict=True)
        return next((part for part, at in parts if same(at, start) and same(part.shape, like.shape)), None)
    return None


def _select(s: Simplifier, inputs: Sequence[Tensor], like: Tensor) -> Tensor | None:
    condition, if_true, if_false = inputs
    return if_true if if_true is if_false or _is(condition, True) else if_false if _is(condition, False) else None


def _pow(s: Simplifier, inputs: Sequence[Tensor], like: Tensor) -> Tensor | None:
    x, exponent = inputs
    if _is(exponent, 2):
        return s.make("multiply", [x, x], x)
    if _is(exponent, 3) and x.dtype.itemsize > 2:
        return s.make("multiply", [s.make("multiply", [x, x], x), x], x)
    return x if _is(exponent, 1) else None


def _neutral(number: float, kinds: str = "fiub") -> Callable[..., Tensor | None]:
    """The rule of a commutative function that leaves its operand alone when the other is `number`."""

    def rule(s: Simplifier, inputs: Sequence[Tensor], like: Tensor) -> Tensor | None:
        a, b = inputs
        return None if kind_of(like.dtype) not in kinds else a if _is(b, number) else b if _is(a, number) else None

    return rule


# A rule gives something simpler, which may still need broadcasting, or None.
_RULES: dict[str, Callable[..., Tensor | None]] = {
    "cast": _cast,
    "negative": lambda s, inputs, like: operand(inputs[0]) if inputs[0].prim == "negative" else None,
    "not": lambda s, inputs, like: operand(inputs[0]) if inputs[0].prim == "not" else None,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "slice": _slice,
    "reduce": lambda s, inputs, like, **_: (
        s.make("reshape", inputs, like) if same(inputs[0].size, like.size) and like.size != 0 else None
    ),
    "select": _select,
    "add": _neutral(0, "iu"),  # With floats, -0.0 + 0.0 is 0.0.
    "multiply": _neutral(1),
    "and": _neutral(True),
    "or": _neutral(False),
    "divide": lambda s, inputs, like: inputs[0] if _is(inputs[1], 1) else None,
    "pow": _pow,
}
