"""The `call` primitive: work that code outside the engine does, such as a plugin's op or a sum over ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tfl.engine.program.ir import Instr, Tensor
from tfl.engine.program.registry import Primitive, any_types

HOST = "numpy"


@dataclass(frozen=True, eq=False)
class Callee:
    name: str
    kernels: Mapping[str, Callable[..., Any]]  # By kind of device. Each takes the operands, and gives the results.
    opencl: str | None = None  # The source of a kernel, whose work-items each make one element.
    macros: Mapping[str, float] = field(default_factory=dict)
    is_collective: bool = False  # It talks to other ranks, so the host runs it whatever device was chosen.


def call(callee: Callee, operands: Sequence[Tensor], like: Sequence[Tensor]) -> Sequence[Tensor]:
    return Instr("call", operands, [Tensor(x.dtype, x.shape) for x in like], {"callee": callee}).outputs


Primitive(
    "call",
    attributes={"callee": Callee},
    specialize=lambda instr: instr.attrs["callee"].kernels[HOST],
    types_fit=any_types,
    folds=False,
    gives_list=True,
)


def callee_of(instr: Instr) -> Callee | None:
    return instr.attrs.get("callee")
