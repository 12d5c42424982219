"""Decides which tensors get memory. The others are computed inside the kernels that use them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from tfl.devices.compiler.loops.attention_nests import ATTENTION, has_few_queries
from tfl.engine.program.ir import Instr, Program, Tensor, behind, users_in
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
    sources: frozenset[Tensor]


def _size(tensor: Tensor) -> int:
    return typical(tensor.size)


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
    return instr.prim.kind in (Kind.SOURCE, Kind.ELEMENTWISE, Kind.VIEW, Kind.COPY)


def choose_stored(program: Program) -> set[Tensor]:
    users, on_grid = users_in(program), _on_grid(program)
    outputs = set(program.outputs)
    reads, masks = _count_reads(program, users, outputs), _only_for(on_grid, program, users) - outputs
    stored: set[Tensor] = set()
    inlined: dict[Tensor, _Inlined] = {}
    for instr in program.instrs:
        parts = [inlined.get(tensor) or _Inlined(0, frozenset([tensor])) for tensor in dict.fromkeys(instr.inputs)]
        own = (
            0 if instr.prim in VIEWS or instr.prim == "decode" or not parts else 1 if instr.prim in _CHEAP else _COSTLY
        )
        whole = _Inlined(own + sum(part.cost for part in parts), frozenset().union(*(part.sources for part in parts)))
        for tensor in instr.outputs:
            too_large = whole.cost > _MOST_INLINED or len(whole.sources) > _MOST_SOURCES
            if tensor in on_grid or (tensor in masks and _is_cheap_outer_form(tensor, whole)):
                inlined[tensor] = whole
            elif (
                tensor in outputs or not _can_inline(instr) or too_large or _pays_to_store(tensor, whole, reads, users)
            ):
                stored.add(tensor)
            else:
                inlined[tensor] = whole
    return stored


def _on_grid(program: Program) -> set[Tensor]:
    """Attention's scores, and all that is elementwise of them."""
    found: set[Tensor] = set()
    for instr in program.instrs:
        if instr.prim == "scores" or (instr.prim not in ATTENTION and not found.isdisjoint(instr.inputs)):
            found.add(instr.output)
    return found


def _only_for(on_grid: set[Tensor], program: Program, users: _Users) -> set[Tensor]:
    """The tensors, such as a mask, that reach only those, and only through elementwise steps."""
    found: set[Tensor] = set()
    for instr in reversed(program.instrs if on_grid else []):
        later = [user.output for user in users[instr.output] if user.prim != "scores"]
        is_elementwise = instr.prim in ELEMENTWISE or instr.prim in VIEWS
        if is_elementwise and len(later) == len(users[instr.output]) and all(x in on_grid or x in found for x in later):
            found.add(instr.output)
    return found


def _is_cheap_outer_form(tensor: Tensor, inlined: _Inlined) -> bool:
    """Storing one, such as a causal mask, would make memory grow with the square of the length."""
    return inlined.cost <= 2 * _COSTLY and all(4 * _size(source) <= _size(tensor) for source in inlined.sources)


def _count_reads(program: Program, users: _Users, outputs: set[Tensor]) -> dict[Tensor, float]:
    """How often each element of each tensor is read, seen through views."""
    reads: dict[Tensor, float] = defaultdict(float, dict.fromkeys(outputs, 1.0))
    part_of: dict[Instr, Instr] = {}  # The last instruction of the one elementwise expression that uses it.
    for instr in reversed(program.instrs):
        result = instr.output
        wholes = {
            part_of[user] if user.prim in ELEMENTWISE and same(user.output.shape, result.shape) else None
            for user in users[result]
        }
        part_of[instr] = instr
        if instr.prim in ELEMENTWISE and result not in outputs and len(wholes) == 1 and (whole := wholes.pop()):
            part_of[instr], reads[result] = whole, 1.0  # An expression computes each of its parts once.
        for position, tensor in enumerate(instr.inputs):
            if tensor in instr.inputs[:position]:
                continue
            if instr.prim in VIEWS:
                count = sum(reads[output] * _size(output) for output in instr.outputs)
            elif instr.prim in ELEMENTWISE or instr.prim == "take":
                count = _size(instr.output)
            elif instr.prim in ATTENTION:  # Each block of queries reads the keys and the values again.
                count = _size(tensor) * (1 if has_few_queries(instr) else 2)
            elif instr.prim in (*PRODUCTS, "scan", "while", "cond"):
                count = 1000 * _size(tensor)
            else:
                count = _size(tensor)
            reads[tensor] += count / max(_size(tensor), 1)
    return reads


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
