"""The cheapest order in which to multiply a chain of matrices."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from tfl.engine.program import primitives as p
from tfl.engine.program.ir import Instr, Program, Tensor, copy_instr, rewritten
from tfl.engine.program.open_sizes import typical

_T = TypeVar("_T")
LONGEST_CHAIN = 24  # The search is cubic, so a longer chain is ordered a stretch at a time.
_PLAIN = ((0, 1), (1, 2), (0, 2))


def cheaper_product(
    factors: Sequence[_T], sizes: Sequence[int], cost: int, multiply: Callable[[_T, _T], _T]
) -> _T | None:
    """The product in its best order, if that beats `cost` multiplications. Factor i is sizes[i] x sizes[i + 1]."""

    @functools.cache
    def best(first: int, end: int) -> tuple[int, int]:
        cuts = [
            (best(first, cut)[0] + best(cut, end)[0] + sizes[first] * sizes[cut] * sizes[end], cut)
            for cut in range(first + 1, end)
        ]
        return min(cuts, default=(0, first))

    def build(first: int, end: int) -> _T:
        cut = best(first, end)[1]
        return factors[first] if end - first == 1 else multiply(build(first, cut), build(cut, end))

    return build(0, len(factors)) if best(0, len(factors))[0] < cost else None


def order_products(program: Program) -> Program:
    """Reorders the chains whose inner products have no other use."""
    products = {
        instr.output: instr for instr in program.instrs if instr.prim == "dot" and instr.attrs["labels"] == _PLAIN
    }
    if not any(operand in products for instr in products.values() for operand in instr.inputs):
        return program
    uses = Counter([*(tensor for instr in program.instrs for tensor in instr.inputs), *program.outputs])
    chains: dict[Tensor, tuple[list[Tensor], int]] = {}

    def rewrite(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
        if instr.output not in products:
            return copy_instr(instr, inputs)
        parts = [
            chains[old] if old in chains and uses[old] == 1 else ([new], 0)
            for old, new in zip(instr.inputs, inputs, strict=True)
        ]
        factors, cost = (
            parts[0][0] + parts[1][0],
            parts[0][1] + parts[1][1] + typical(inputs[0].size * inputs[1].shape[1]),
        )
        if len(factors) < LONGEST_CHAIN // 2:
            chains[instr.output] = (factors, cost)
        sizes = [typical(size) for size in (factors[0].shape[0], *(factor.shape[1] for factor in factors))]
        return [cheaper_product(factors, sizes, cost, p.matmul) or copy_instr(instr, inputs)[0]]

    return rewritten(program, rewrite)
