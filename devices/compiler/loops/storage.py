"""Decides which tensors get memory. The others are computed inside the kernels that use them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from tfl.devices.compiler.loops.attention_nests import ATTENTION, has_few_queries
from tfl.engine.program.ir import Instr, Program, Tensor, behind, bodies, users_in
from tfl.engine.program.open_sizes import (
    same,
    typical,
)
from tfl.engine.program.registry import Kind, names_of

ELEMENTWISE, VIEWS = names_of(Kind.ELEMENTWISE), names_of(Kind.VIEW)
PRODUCTS = ("dot", "dot4", "dot_groups")
_CHEAP = frozenset({
    "add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "select", "cast",
    "equal", "not_equal", "less", "less_equal", "and", "or", "not",
})  # fmt: skip
_COSTLY = 8
_MOST_RECOMPUTED = 4  # Operations that are cheaper to redo than a trip to memory.
_MOST_INLINED = 96  # Bounds a kernel's size, and the recursion that builds it.
_MOST_SOURCES = 24


_Users = Mapping[Tensor, list[Instr]]


class _Inlined(NamedTuple):
    cost: int
    sources: set[Tensor]


def _size(tensor: Tensor) -> int:
    size = math.prod(tensor.shape)
    return size if type(size) is int else typical(size)


def behind_views(tensor: Tensor) -> Tensor:
    return behind(tensor, *VIEWS)


def taps(instr: Instr) -> int:
    """How many windows can cover one element of an `overlap_add`."""
    size, stride = instr.inputs[0].shape[instr.attrs["axis"] + 1], instr.attrs["stride"]
    count: int = -(-size // stride) if instr.attrs["dilation"] == 1 else size
    return count


def is_padded_input(tensor: Tensor) -> bool:
    """No kernel could write it into a frame, and with whole channels, testing the borders is cheaper than a copy."""
    source = tensor.producer.inputs[0] if tensor.producer and tensor.prim == "pad" else None
    return (
        source is not None
        and source.producer is None
        and same(tensor.shape[-1], source.shape[-1])
        and typical(source.shape[-1]) >= 16
    )


def _can_inline(instr: Instr) -> bool:
    if instr.prim == "overlap_add":
        return same(taps(instr), 1)  # An open count leaves a sum, which cannot stand inside another.
    return instr.prim in ("short_dot", "again") or instr.prim.kind in (
        Kind.SOURCE,
        Kind.ELEMENTWISE,
        Kind.VIEW,
        Kind.COPY,
    )


def choose_stored(program: Program) -> set[Tensor]:
    users, on_grid = users_in(program), tensors_on_grid(program)
    outputs = set(program.outputs)
    reads, masks = _count_reads(program, users, outputs), _reaching(on_grid, program, users) - outputs
    stored: set[Tensor] = set()
    inlined: dict[Tensor, _Inlined] = {}
    for instr in program.instrs:
        whole = None  # It is worked out only for a result that may be inlined.
        for tensor in instr.outputs:
            must_store = tensor in outputs or not _can_inline(instr)
            if must_store and tensor not in on_grid and tensor not in masks:
                stored.add(tensor)
                continue
            whole = whole or _joined(instr, inlined)
            too_large = whole.cost > _MOST_INLINED or len(whole.sources) > _MOST_SOURCES
            if tensor in on_grid or (tensor in masks and _is_cheap_outer_form(tensor, whole)):
                inlined[tensor] = whole
            elif must_store or too_large or _pays_to_store(tensor, whole, reads, users):
                stored.add(tensor)
            else:
                inlined[tensor] = whole
    return stored


def operation_cost(instr: Instr) -> int:
    is_free = instr.prim in VIEWS or instr.prim in ("decode", "again") or not instr.inputs
    return 0 if is_free else 1 if instr.prim in _CHEAP else _COSTLY


def _joined(instr: Instr, inlined: Mapping[Tensor, _Inlined]) -> _Inlined:
    """The instruction together with those of its operands that are inlined."""
    cost, sources = operation_cost(instr), set()
    for operand in dict.fromkeys(instr.inputs):
        if part := inlined.get(operand):
            cost += part.cost
            sources |= part.sources
        else:
            sources.add(operand)
    return _Inlined(cost, sources)


def tensors_on_grid(program: Program) -> set[Tensor]:
    """Attention's scores, and all that is elementwise of them."""
    found: set[Tensor] = set()
    for instr in program.instrs:
        if instr.prim == "scores" or (instr.prim not in ATTENTION and not found.isdisjoint(instr.inputs)):
            found.add(instr.output)
    return found


def _reaching(on_grid: set[Tensor], program: Program, users: _Users) -> set[Tensor]:
    """The tensors, such as a mask, that reach those through elementwise steps."""
    found: set[Tensor] = set()

    def leads_there(user: Instr) -> bool:
        return user.prim != "scores" and (user.outputs[0] in on_grid or user.outputs[0] in found)

    for instr in reversed(program.instrs if on_grid else []):
        if (instr.prim in ELEMENTWISE or instr.prim in VIEWS) and any(map(leads_there, users[instr.outputs[0]])):
            found.add(instr.outputs[0])
    return found


def _is_cheap_outer_form(tensor: Tensor, inlined: _Inlined) -> bool:
    """Storing one, such as a causal mask, would make memory grow with the square of the length."""
    return inlined.cost <= 2 * _COSTLY and all(4 * _size(source) <= _size(tensor) for source in inlined.sources)


def _count_reads(program: Program, users: _Users, outputs: set[Tensor]) -> dict[Tensor, float]:
    """How often each element of each tensor is read, seen through views."""
    reads: dict[Tensor, float] = defaultdict(float, dict.fromkeys(outputs, 1.0))
    part_of: dict[Instr, Instr] = {}  # The last instruction of the one elementwise expression that uses it.
    for instr in reversed(program.instrs):
        result, prim = instr.outputs[0], instr.prim
        part_of[instr] = instr
        if prim in ELEMENTWISE and result not in outputs and (whole := _expression_of(result, users, part_of)):
            part_of[instr], reads[result] = whole, 1.0  # An expression computes each of its parts once.
        if prim in VIEWS or prim in ELEMENTWISE or prim == "take":
            count = sum(reads[output] * _size(output) for output in instr.outputs) if prim in VIEWS else _size(result)
            for tensor in dict.fromkeys(instr.inputs):
                reads[tensor] += count / (_size(tensor) or 1)
        else:
            for tensor in dict.fromkeys(instr.inputs):
                reads[tensor] += _passes(instr) if _size(tensor) else 0
    return reads


def _expression_of(tensor: Tensor, users: _Users, part_of: Mapping[Instr, Instr]) -> Instr | None:
    """The last instruction of the elementwise expression that has all its users, if there is one."""
    whole = None
    for user in users[tensor]:
        is_alike = user.prim in ELEMENTWISE and same(user.outputs[0].shape, tensor.shape)
        if not is_alike or whole not in (None, part_of[user]):
            return None
        whole = part_of[user]
    return whole


def _passes(instr: Instr) -> int:
    """About how often it reads each element of its operands."""
    if instr.prim in ATTENTION:  # Each block of queries reads the keys and the values again.
        return 1 if has_few_queries(instr) else 2
    return 1000 if instr.prim in (*PRODUCTS, "short_dot") or bodies(instr) else 1


def _pays_to_store(tensor: Tensor, inlined: _Inlined, reads: dict[Tensor, float], users: _Users) -> bool:
    if reads[tensor] <= 1 or inlined.cost == 0 or tensor.prim in VIEWS:
        return False
    if reads[tensor] >= 1000:
        return True
    if is_padded_input(tensor):
        return False
    large = [source for source in inlined.sources if 4 * _size(source) > _size(tensor)]
    if reads[tensor] > 8:  # It is broadcast, so it is small beside its users.
        return inlined.cost > 1
    # A product's result is in registers anyway, so what is made of it alone is as cheap to store as it is.
    finishes_product = any(
        source.prim in PRODUCTS and len(users[source]) == 1 and reads[source] <= 1 for source in large
    )
    return inlined.cost > _MOST_RECOMPUTED or len(large) > 1 or finishes_product
