"""Plugins' kernels for ops that exist already. The op still checks its arguments and gives the gradient.

Where a node runs is known only after its step is lowered, so lowering marks the result and a later pass replaces it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfl.engine.ops.registry import OPS, Op
from tfl.engine.program import primitives as p
from tfl.engine.program.calls import HOST, Callee, call
from tfl.engine.program.dims import format_shape
from tfl.engine.program.elementwise import adapt
from tfl.engine.program.ir import Instr, Origin, Program, Tensor, bodies, current_origin, rewritten, with_bodies
from tfl.graphio.diagnostics import TflError


def guarded(name: str, function: Callable[..., Any], like: Tensor, gives_array: bool) -> Callable[..., list[Any]]:
    """A plugin's kernel, whose faults become errors that name the node."""
    origin, dtype, shape = current_origin.get(), like.dtype, like.shape

    def failure(problem: str) -> TflError:
        message = f"{origin.name + ': ' if origin else ''}the plugin's kernel for {name} {problem}"
        return TflError(message, origin.location if origin else None, code="plugin")

    def kernel(*operands: Any) -> list[Any]:
        try:
            result = function(*operands)
            result = np.asarray(result, dtype) if gives_array else result
        except Exception as error:
            raise failure(f"failed: {type(error).__name__}: {error}") from error
        if gives_array and result.shape != shape:
            raise failure(f"gave the shape {format_shape(result.shape)}, and should give {format_shape(shape)}")
        return [result]

    return kernel


@dataclass
class _Mark:
    """The rule of a `composite` whose operands are the op's own result, again, and its tensor arguments."""

    op: Op
    names: Sequence[str]
    settings: Mapping[str, Any]

    def __call__(self, gradient: Tensor, *_: Tensor) -> list[Tensor]:
        return [gradient]

    def kernel(self, kind: str, like: Tensor) -> Callable[..., list[Any]] | None:
        """None if the plugin's function does not take these arguments."""
        if (function := self.op.kernels.get(kind)) is None:
            return None
        leading = [parameter.name for parameter in self.op.positional]

        def arguments(operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
            named = {**self.settings, **dict(zip(self.names, operands, strict=True))}
            count = next((i for i, name in enumerate(leading) if name not in self.names), len(leading))
            return [named.pop(name) for name in leading[:count]], named

        def apply(*operands: Any) -> Any:
            positional, keywords = arguments(operands)
            return function(*positional, **keywords)

        positional, keywords = arguments(self.names)
        try:
            inspect.signature(function).bind(*positional, **keywords)
        except TypeError:
            return None
        return guarded(self.op.name, apply, like, kind == HOST)


def mark_kernels(op: Op, arguments: Mapping[str, Any], result: Tensor) -> Tensor:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    settings = {name: value for name, value in arguments.items() if name not in tensors}
    if result.weak or any(isinstance(value, list) for value in settings.values()):
        return result
    dtype = next((x.dtype for x in tensors.values() if not x.weak and x.dtype.kind != "b"), result.dtype)
    operands = [adapt(x, dtype) if x.weak else x for x in tensors.values()]
    return p.composite("kernel", result, [result, *operands], _Mark(op, list(tensors), settings))


def has_kernels(program: Program) -> bool:
    return any(op.kernels for op in OPS.values()) and any(_mark_of(instr) for instr in program.instrs)


def _mark_of(instr: Instr) -> _Mark | None:
    return rule if isinstance(rule := instr.attrs.get("rule"), _Mark) else None


def use_kernels(program: Program, kinds: Mapping[Origin | None, str]) -> Program:
    """Calls the plugins' kernels where the nodes' kinds of device have them. Loops and branches keep tfl's own."""

    def rewrite(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
        mark, kind = _mark_of(instr), kinds[instr.origin]
        if mark and (kernel := mark.kernel(kind, instr.output)):
            return call(Callee(mark.op.name, {kind: kernel}), inputs[2:], instr.outputs)
        return with_bodies(instr, inputs, bodies(instr))

    return rewritten(program, rewrite)
