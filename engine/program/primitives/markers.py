"""The primitives that give their first operand unchanged, and matter only to differentiation and the exporter."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfl.engine.program.ir import Gradients, Tensor, emit_like
from tfl.engine.program.registry import Kind, Primitive, keeps_shape


def composite(
    name: str,
    result: Tensor,
    inputs: Sequence[Tensor],
    rule: Callable[..., Sequence[Tensor | None]] | None = None,
    **settings: Any,
) -> Tensor:
    """`result`, marked as the function `name` of `inputs` and `settings`, for a stage that has that function whole.

    `rule(gradient, result, *inputs)` takes the place of the gradient that its own steps would give. It may be applied
    to a copy of the program, so it must use no tensors but those passed to it.
    """
    return emit_like("composite", result, result.shape, *inputs, name=name, settings=settings, rule=rule)


def standing_for(value: Tensor, original: Tensor) -> Tensor:
    """`value`, whose gradient goes to `original`."""
    return composite("stand_in", value, [original], lambda gradient, *_: [gradient])


def _composite_gradient(g: Tensor, out: Tensor, result: Tensor, *inputs: Tensor, rule: Any, **_: Any) -> Gradients:
    return [None, *rule(g, out, *inputs)] if rule else [g]


_marker = functools.partial(
    Primitive,
    kind=Kind.MARKER,
    reference=lambda out, x, *_, **__: x,
    shapes_fit=keeps_shape,
    types_fit=lambda out, x, *_: out == x,
)
_marker("identity", gradient=lambda g, out, x: [g])
_marker("stop_gradient", gradient=lambda *_: [])
_marker(
    "composite", attributes={"name": str, "settings": Mapping, "rule": Callable | None}, gradient=_composite_gradient
)
