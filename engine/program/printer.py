"""A Program as text, one instruction a line, for people to read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tfl.engine.program.calls import Callee
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Instr, Program, Tensor, bodies

_MOST_SHOWN = 8  # Elements of a constant.
_INDENT = "  "
_BODY_TITLES = {"scan": ["body"], "while": ["body"], "cond": ["if_true", "if_false"]}


def program_text(program: Program) -> str:
    """Tensors are numbered as they appear. A comment names the node that an instruction or input comes from."""
    return "".join(f"{line}\n" for line in _Printer().lines(program, "program"))


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Tensor, str] = {}
        self.count = 0

    def lines(self, program: Program, title: str) -> Iterator[str]:
        outer, self.names = self.names, {}  # A body may use its loop's tensors as its own parameters.
        yield f"{title} {{"
        for tensor in program.inputs:
            yield f"{_INDENT}{self._declared([tensor])} = input" + _comment(tensor)
        for instr in program.instrs:
            yield from (_INDENT + line for line in self._instr_lines(instr))
        yield f"{_INDENT}return {', '.join(self.names[tensor] for tensor in program.outputs)}".rstrip()
        yield "}"
        self.names = outer

    def _declared(self, tensors: Iterable[Tensor]) -> str:
        declarations = []
        for tensor in tensors:
            self.names[tensor] = f"%{self.count}"
            self.count += 1
            declarations.append(f"{self.names[tensor]}: {tensor!r}")
        return ", ".join(declarations)

    def _instr_lines(self, instr: Instr) -> Iterator[str]:
        arguments = [self.names[tensor] for tensor in instr.inputs]
        if instr.prim == "constant" and instr.output.value is not None:
            arguments.append(_constant_text(instr.output.value))
        shown = {key: value for key, value in instr.attrs.items() if key not in ("bodies", "rule", "settings")}
        arguments += [f"{key}={_attribute_text(value)}" for key, value in shown.items()]
        yield f"{self._declared(instr.outputs)} = {instr.prim}({', '.join(arguments)})" + _comment(instr)
        for body, title in zip(bodies(instr), _BODY_TITLES.get(instr.prim, ()), strict=True):
            yield from (_INDENT + line for line in self.lines(body, title))


def _comment(item: Tensor | Instr) -> str:
    return f"  # {item.origin.name}" if item.origin else ""


def _constant_text(value: Array) -> str:
    shown = [repr(str(x)) if value.dtype.kind == "T" else str(x) for x in value.flat[:_MOST_SHOWN]]
    return shown[0] if value.ndim == 0 else f"[{', '.join(shown + ['...'] * (value.size > _MOST_SHOWN))}]"


def _attribute_text(value: Any) -> str:
    if isinstance(value, Callee):
        return repr(value.name)
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return f"[{', '.join(map(_attribute_text, value))}]"
    return str(value.item() if isinstance(value, np.generic) else value) or "''"
