"""RNN, GRU and LSTM, each direction as one `scan`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tfl.graphio.importers.onnx.rules import Node, chosen, rule
from tfl.graphio.importers.onnx.values import (
    Value,
    along,
    call,
    moved_axis,
)

# Each with the defaults of the parameters that it takes, alpha and then beta.
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "relu": ("relu({0})", ()),
    "tanh": ("tanh({0})", ()),
    "sigmoid": ("sigmoid({0})", ()),
    "softplus": ("softplus({0})", ()),
    "softsign": ("{0} / (1 + abs({0}))", ()),
    "leakyrelu": ("leaky_relu({0}, {1})", (0.01,)),
    "thresholdedrelu": ("where({0} > {1}, {0}, 0)", (1.0,)),
    "elu": ("where({0} < 0, {1} * elu({0}), {0})", (1.0,)),
    "affine": ("{1} * {0} + {2}", (1.0, 0.0)),
    "scaledtanh": ("{1} * tanh({2} * {0})", (1.0, 1.0)),
    "hardsigmoid": ("clip_by_value({1} * {0} + {2}, 0, 1)", (0.2, 0.5)),
}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Cell(NamedTuple):
    """One step in one direction. The fields are expressions."""

    n: Node
    state: list[str]
    inputs: str  # The step's input, times its weights, plus its bias.
    weights: str  # For the state, as [hidden, gates * hidden].
    bias: str
    direction: int
    functions: list[str]
    clip: float | None

    def gates(self, text: str, count: int) -> list[str]:
        parts = self.n.let("gates", call("split", text, count, -1))
        return [f"{parts}[{i}]" for i in range(count)]

    def activated(self, which: int, text: str, clips: bool = True) -> str:
        text = call("clip_by_value", text, -self.clip, self.clip) if clips and self.clip else f"({text})"
        return self.n.let("activated", self.functions[which].replace("{0}", text))


def _rnn_step(c: _Cell) -> list[str]:
    return [c.activated(0, f"{c.inputs} + {c.state[0]} @ {c.weights} + {c.bias}")]


def _gru_step(c: _Cell, linear_before_reset: int) -> list[str]:
    (h,), given = c.state, c.gates(c.inputs, 3)
    if linear_before_reset:
        held = c.gates(f"{h} @ {c.weights} + {c.bias}", 3)
    else:
        weights, biases = c.gates(c.weights, 3), c.gates(c.bias, 3)
        held = [f"{h} @ {w} + {b}" for w, b in zip(weights, biases, strict=True)]
    update, reset = (c.activated(0, f"{given[i]} + {held[i]}") for i in (0, 1))
    recalled = f"{reset} * {held[2]}" if linear_before_reset else f"({reset} * {h}) @ {weights[2]} + {biases[2]}"
    return [f"(1 - {update}) * {c.activated(1, f'{given[2]} + {recalled}')} + {update} * {h}"]


def _lstm_step(c: _Cell, peepholes: Value | None, input_forget: int) -> list[str]:
    h, memory = c.state
    gates = c.gates(f"{c.inputs} + {h} @ {c.weights} + {c.bias}", 4)  # Input, output, forget and candidate.
    peeping = c.gates(f"{peepholes}[{c.direction}]", 3) if peepholes else None

    def gate(i: int, memory: str) -> str:
        return c.activated(0, f"{gates[i]} + {peeping[i]} * {memory}" if peeping else gates[i])

    admitted = gate(0, memory)
    kept = f"(1 - {admitted})" if input_forget else gate(2, memory)
    memory = c.n.let("memory", f"{kept} * {memory} + {admitted} * {c.activated(1, gates[3])}")
    return [f"{gate(1, memory)} * {c.activated(2, memory, clips=False)}", memory]


def _functions(names: Sequence[str], alphas: Any, betas: Any) -> list[str]:
    supplies = [iter(alphas or ()), iter(betas or ())]
    entries = [chosen("the activation", name.lower(), _ACTIVATIONS) for name in names]
    return [template.format("{0}", *map(next, supplies, usual)) for template, usual in entries]


def _recurrence(
    n: Node,
    step: Callable[[_Cell], list[str]],
    usual: list[str],
    operands: Sequence[Any],
    initial: Sequence[Value | None],
    attributes: tuple[Any, ...],
) -> list[str]:
    (x, w, r, bias, lengths), (direction, layout, clip, names, alphas, betas) = operands, attributes
    backwards = chosen("the direction", direction, _BACKWARDS)
    functions = _functions(names or usual * len(backwards), alphas, betas)
    steps = n.let("steps", moved_axis(x, 3, layout, 0))
    running = lengths and n.let("running", f"(range(shape({steps})[0])[:, None] < {lengths})[..., None]")
    zeros = call("zeros", [f"shape({steps})[1]", r.size(2)], x.dtype)
    outputs, finals = [], []
    for d, is_backward in enumerate(backwards):
        order = "[::-1]" * is_backward
        biases = n.let("biases", f"split({bias}[{d}], 2)" if bias else f"split(zeros([2 * {r.size(1)}], {x.dtype}), 2)")
        xs = [
            f"(matmul({steps}, {w}[{d}], transpose_b=true) + {biases}[0]){order}",
            *[f"{running}{order}"] * bool(lengths),
        ]
        weights = n.let("weights", f"transpose({r}[{d}])")
        with n.writer.block("cell", "state", "step") as block:
            state, item = [f"{block.parameters[0]}[{i}]" for i in range(len(initial))], block.parameters[1]
            new = step(_Cell(n, state, f"{item}[0]", weights, f"{biases}[1]", d, functions[d * len(usual) :], clip))
            block.returns([f"where({item}[1], {a}, {b})" for a, b in zip(new, state, strict=True)] if lengths else new)
        first = [along(given, layout, str(d)) if given else zeros for given in initial]
        states = n.let("states", call("scan", block.name, xs, first, **block.passed))
        outputs.append(f"where({running}, {states}[0]{order}, 0)" if lengths else f"{states}[0]{order}")
        finals.append([f"{states}[{i}][-1]" for i in range(len(initial))])
    every_step = moved_axis(call("stack", outputs, 1), 4, 2, 0 if layout else 2)
    return [every_step, *(call("stack", parts, layout) for parts in zip(*finals, strict=True))]


@rule("RNN")
def _rnn(
    n: Node, x: Value, w: Value, r: Value, bias: Any = None, lengths: Any = None, h: Any = None, *,
    direction: str, layout: int = 0, hidden_size: int = 0, clip: Any = None,
    activations: Any = None, activation_alpha: Any = None, activation_beta: Any = None,
) -> list[str]:  # fmt: skip
    attributes = (direction, layout, clip, activations, activation_alpha, activation_beta)
    return _recurrence(n, _rnn_step, ["tanh"], (x, w, r, bias, lengths), [h], attributes)


@rule("GRU")
def _gru(
    n: Node, x: Value, w: Value, r: Value, bias: Any = None, lengths: Any = None, h: Any = None, *,
    direction: str, linear_before_reset: int, layout: int = 0, hidden_size: int = 0, clip: Any = None,
    activations: Any = None, activation_alpha: Any = None, activation_beta: Any = None,
) -> list[str]:  # fmt: skip
    attributes = (direction, layout, clip, activations, activation_alpha, activation_beta)
    step = functools.partial(_gru_step, linear_before_reset=linear_before_reset)
    return _recurrence(n, step, ["sigmoid", "tanh"], (x, w, r, bias, lengths), [h], attributes)


@rule("LSTM")
def _lstm(
    n: Node, x: Value, w: Value, r: Value, bias: Any = None, lengths: Any = None, h: Any = None, c: Any = None,
    peepholes: Any = None, *,
    direction: str, input_forget: int, layout: int = 0, hidden_size: int = 0, clip: Any = None,
    activations: Any = None, activation_alpha: Any = None, activation_beta: Any = None,
) -> list[str]:  # fmt: skip
    attributes = (direction, layout, clip, activations, activation_alpha, activation_beta)
    step = functools.partial(_lstm_step, peepholes=peepholes, input_forget=input_forget)
    return _recurrence(n, step, ["sigmoid", "tanh", "tanh"], (x, w, r, bias, lengths), [h, c], attributes)
