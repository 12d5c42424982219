"""Keeps channels-first images channels-last between convolutions.

A convolution of channels-first images is a transpose, a convolution and a transpose back. This pass puts the second
transpose off: what follows works on the tensor as it lies, until the next convolution's own transpose cancels it.
The exporter uses it the other way round, since ONNX's convolutions are channels-first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tfl.engine.program import primitives as p
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.ir import Instr, Program, Tensor, copy_instr, emit, rewritten
from tfl.engine.program.open_sizes import same

Order = tuple[int, ...]


class _Deferred(NamedTuple):
    """The tensor `transpose(base, order)`."""

    base: Tensor
    order: Order


def has_channels_first(program: Program) -> bool:
    """Whether a convolution's result is transposed straight away, or only rounded to float16 first."""
    moved = [instr.inputs[0].producer for instr in program.instrs if instr.prim == "transpose"]
    makers = [by.inputs[0].prim if by.prim == "cast" else by.prim for by in moved if by]
    return any(prim and prim.is_convolution for prim in makers)


def to_channels_first(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1))


def defer_transposes(
    program: Program,
    unwanted: Callable[[int], Order] = to_channels_first,
    is_elementwise: Callable[[Instr], bool] = lambda instr: instr.prim.is_elementwise,
) -> Program:
    """Puts off the transposes whose order is `unwanted` for their rank. `simplify` cancels those that then meet."""
    deferred: dict[Tensor, _Deferred] = {}

    def rewrite(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
        rule = _again if is_elementwise(instr) else _RULES.get(instr.prim)
        lead = next((deferred[x] for x in _deciding(instr, inputs) if x in deferred), None)
        moved = None
        if lead and instr.prim == "take":
            moved = _take(lead, inputs[1])
        elif lead and rule:
            moved = rule(instr, [_lying_like(x, lead.order, deferred) for x in inputs], lead.order)
        elif instr.prim == "transpose" and instr.attrs["order"] == unwanted(instr.output.rank):
            moved = _Deferred(inputs[0], instr.attrs["order"])
        if moved is None:
            return copy_instr(instr, inputs)
        result = p.transpose(*moved)
        if result is not moved.base:
            deferred[result] = moved
        return [result]

    return rewritten(program, rewrite)


def _deciding(instr: Instr, inputs: list[Tensor]) -> list[Tensor]:
    """The inputs whose layout the result may take."""
    if instr.prim.is_elementwise:
        return [x for x in inputs if same(x.shape, instr.output.shape)]
    return inputs if instr.prim == "concat" else inputs[:1]


def _lying_like(x: Tensor, order: Order, deferred: dict[Tensor, _Deferred]) -> Tensor:
    """What gives `x` when it is transposed by `order`."""
    if x in deferred and deferred[x].order == order:
        return deferred[x].base
    return p.transpose(p.reshape(x, (1,) * (len(order) - x.rank) + x.shape), p.inverse_order(order)) if x.rank else x


def _again(instr: Instr, bases: list[Tensor], order: Order, /, **attrs: Any) -> _Deferred:
    shape = tuple(instr.output.shape[axis] for axis in p.inverse_order(order))
    return _Deferred(emit(instr.prim, bases, instr.output.dtype, shape, **(instr.attrs | attrs)), order)


def _along_axis(instr: Instr, bases: list[Tensor], order: Order) -> _Deferred | None:
    return _again(instr, bases, order, axis=order[instr.attrs["axis"]])


def _pad(instr: Instr, bases: list[Tensor], order: Order) -> _Deferred | None:
    return _again(instr, bases, order, before=tuple(instr.attrs["before"][axis] for axis in p.inverse_order(order)))


def _reduce(instr: Instr, bases: list[Tensor], order: Order) -> _Deferred | None:
    kept = [source for axis, source in enumerate(order) if axis not in instr.attrs["axes"]]
    base = p.reduce(bases[0], instr.attrs["kind"], [order[axis] for axis in instr.attrs["axes"]])
    return _Deferred(base, tuple(map(sorted(kept).index, kept)))


def _transpose(instr: Instr, bases: list[Tensor], order: Order) -> _Deferred | None:
    return _Deferred(bases[0], tuple(order[axis] for axis in instr.attrs["order"]))


def _take(x: _Deferred, indices: Tensor) -> _Deferred | None:
    if indices.rank != 1:
        return None
    return _Deferred(p.move_axis(p.take(p.move_axis(x.base, x.order[0], 0), indices), 0, x.order[0]), x.order)


def _reshape(instr: Instr, bases: list[Tensor], order: Order) -> _Deferred | None:
    """Possible where each run of axes that is cut anew lies together in the base, as in a shuffle of channels."""
    old, new = instr.inputs[0].shape, instr.output.shape
    if 0 in old or any(map(is_symbolic, old + new)):
        return None
    long = [axis for axis, size in enumerate(old) if size > 1]
    place = {axis: i for i, axis in enumerate(sorted(long, key=order.__getitem__))}
    keys: list[int] = []  # For each new axis, the place of its run.
    run: list[int] = []
    for axis in range(len(new)):
        while math.prod(old[: run[-1] + 1] if run else ()) < math.prod(new[: axis + 1]):
            starts = not run or math.prod(old[: run[-1] + 1]) == math.prod(new[:axis])
            run = [long.pop(0)] if starts else [*run, long.pop(0)]
            if len(run) > 1 and place[run[-1]] != place[run[-2]] + 1:
                return None
        keys.append(place[run[0]] if run else -1)
    lying = sorted(range(len(new)), key=keys.__getitem__)
    return _Deferred(p.reshape(bases[0], [new[axis] for axis in lying]), p.inverse_order(lying))


_RULES: dict[str, Callable[[Instr, list[Tensor], Order], _Deferred | None]] = {
    **dict.fromkeys(("concat", "slice", "cumsum"), _along_axis),
    "pad": _pad,
    "reduce": _reduce,
    "reshape": _reshape,
    "transpose": _transpose,
}
