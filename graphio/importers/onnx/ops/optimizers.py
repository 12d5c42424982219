"""The updates of ONNX's training domain. Each takes its tensors in groups: all the weights, all the gradients, ..."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tfl.graphio.importers.onnx.rules import Node, chosen, rule
from tfl.graphio.importers.onnx.values import Value

_DOMAIN = "ai.onnx.preview.training"


def _updated(tensors: Sequence[Value], groups: int, update: Callable[..., list[str]]) -> list[Value]:
    count = len(tensors) // groups
    rows = [
        [Value(text, x.dtype, x.shape) for text in update(*tensors[i::count])] for i, x in enumerate(tensors[:count])
    ]
    return [result for group in zip(*rows, strict=True) for result in group]


@rule(f"{_DOMAIN}.Momentum", typed=True)
def _momentum(
    n: Node, rate: Value, step: Value, *tensors: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Value]:
    looks_ahead = chosen("the mode", mode, {"standard": False, "nesterov": True})

    def update(x: Value, gradient: Value, velocity: Value) -> list[str]:
        slope = n.let("slope", f"{gradient} + {norm_coefficient} * {x}")
        moved = n.let("velocity", f"{alpha} * {velocity} + where({step} > 0, {beta} * {slope}, {slope})")
        direction = f"({slope} + {alpha} * {moved})" if looks_ahead else moved
        return [f"{x} - cast({rate}, {x.dtype}) * {direction}", moved]

    return _updated(tensors, 3, update)


@rule(f"{_DOMAIN}.Adagrad", typed=True)
def _adagrad(
    n: Node, rate: Value, step: Value, *tensors: Value, decay_factor: float, epsilon: float, norm_coefficient: float
) -> list[Value]:
    def update(x: Value, gradient: Value, squares: Value) -> list[str]:
        slope = n.let("slope", f"{gradient} + {norm_coefficient} * {x}")
        total = n.let("squares", f"{squares} + square({slope})")
        decayed = f"cast({rate}, {x.dtype}) / (1 + cast({step}, {x.dtype}) * {decay_factor})"
        return [f"{x} - {decayed} * {slope} / (sqrt({total}) + {epsilon})", total]

    return _updated(tensors, 3, update)


@rule(f"{_DOMAIN}.Adam", typed=True)
def _adam(
    n: Node, rate: Value, step: Value, *tensors: Value, alpha: float, beta: float, epsilon: float,
    norm_coefficient: float, norm_coefficient_post: float,
) -> list[Value]:  # fmt: skip
    def update(x: Value, gradient: Value, mean: Value, squares: Value) -> list[str]:
        slope, time = n.let("slope", f"{gradient} + {norm_coefficient} * {x}"), f"cast({step}, {x.dtype})"
        first = n.let("mean", f"{alpha} * {mean} + (1 - {alpha}) * {slope}")
        second = n.let("squares", f"{beta} * {squares} + (1 - {beta}) * square({slope})")
        correction = f"where({step} > 0, sqrt(1 - {beta} ** {time}) / (1 - {alpha} ** {time}), 1)"
        moved = f"{x} - cast({rate}, {x.dtype}) * {correction} * {first} / (sqrt({second}) + {epsilon})"
        return [f"(1 - {norm_coefficient_post}) * ({moved})", first, second]

    return _updated(tensors, 4, update)
