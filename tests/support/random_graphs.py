"""Seeded random graphs, with state, randomness, loops and gradients."""

import json
import random
from typing import NamedTuple

import numpy as np

from support import graph_of, placeholders
from tfl.graphio.diagnostics import TflError

BLOCKS = {
    "mix(state, item)": {"return": "tanh(state * 0.5 + item)"},
    "recur(state, item)": {
        "w": "variable(glorot_uniform([shape(item)[-1], shape(item)[-1]]))",
        "return": "tanh(state @ w + item)",
    },
    "going(state)": {"return": "state[0] < 3"},
    "shrink(state)": {"return": "state[0] + 1, sin(state[1]) + 0.25"},
    "double(x)": {"return": "x * 2"},
    "smooth(x)": {"return": "sigmoid(x) - x"},
}
_SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17]
# {a} and {b} are float tensors, {axis} and {size} describe one axis of {a}, and {n} is a small number.
# These give the same bits on every device when their operands do, so a comparison may follow them.
_EXACT = [
    "{a} + {b}",
    "{a} - {b}",
    "maximum({a}, {b})",
    "-{a}",
    "abs({a})",
    "{a} * 2",
    "{a} + 0",
    "{a} * 1",
    "identity({a})",
    "transpose({a}, {order})",
    "transpose({a})",
    "reshape({a}, {shape})",
    "reshape({a}, [-1, {size}])",
    "expand_dims({a}, {axis})",
    "concat([{a}, {b}, {a}], {axis})",
    "stack([{a}, {b}], {axis})",
    "{a}[{key}]",
    "{a}[{key}]",
    "pad({a}, {padding})",
    "pad({a}, {padding}, SYMMETRIC)",
    "reverse({a}, [{axis}])",
    "tile({a}, {multiples})",
    "gather({a}, {indices}, axis={axis})",
    "split({a}, [1, -1], {axis})[1]",
    "broadcast_to({a}, concat([[{n}], shape({a})], 0))",
    "{a} + reduce_max({a}, {axis}, true)",
    "cumsum({a}, {axis})",
    "reduce_sum({a}, {axes})",
]
# These jump, or their gradients do, so their operands must be exact.
_JUMPING = [
    "relu({a})",
    "where({a} > {b}, {a}, 0.5)",
    "floor({a})",
    "reduce_max({a}, {axes})",
    "reduce_min({a}, {axis}, true)",
    "sort({a}, {axis})",
    "cast(argmax({a}, {axis}), float32)",
    "cast(cast({a} * 4, int32) // 3 % 5, float32)",
    "cast(reduce_any({a} > 1, {axes}), float32)",
    "max_pool({a}, {n}, {m}, {mode})",
    "cast(cast({a}, float16) + 1, float32)",
    "cast(cast({a} * 8, int8) * 3, float32)",
    "cond(reduce_sum({a}) > 0, double, double, {b})",
    "one_hot(argmin({a}), {n})",
    "clip_by_value({a}, -1, 1)",
]
_ROUNDED = [
    "{a} * {b}",
    "{a} / (square({b}) + 1)",
    "tanh({a})",
    "sigmoid({a})",
    "exp(tanh({a}))",
    "log(square({a}) + 1)",
    "gelu({a})",
    "erf({a})",
    "softmax({a}, {axis})",
    "log_softmax({a})",
    "reduce_mean({a}, {axes})",
    "reduce_variance({a}, {axes}, true)",
    "{a} - reduce_mean({a}, {axes}, true)",
    "reduce_prod(tanh({a}), {axis})",
    "tanh(matmul({a}, {b}, transpose_b=true))",
    "tanh(matmul({a}, {b}, true))",
    "dense({a}, {width})",
    "dense({a}, {width})",
    "conv({a}, {width}, {n}, {m}, {mode})",
    "conv({a}, {width}, 3)",
    "avg_pool({a}, {n}, {m}, {mode})",
    "layer_norm({a}, 0.1)",
    "batch_norm({a}, epsilon=0.1)",
    "depthwise_conv2d({a}, random_normal([{n}, 2, shape({a})[-1], {m}]), 1, SAME)",
    "conv2d({a}, random_normal([2, {n}, 1, shape({a})[-1] * {m}]), 1, SAME, dilations={m})",
    "dropout({a}, 0.25)",
    "{a} + random_uniform(shape({a}))",
    "scan(mix, {a}, zeros_like({a}[0]))",
    "scan(recur, {a}, {a}[0])",
    "{a} + global_step()",
    "while_loop(going, shrink, [0, {a}], 5)[1]",
    "cond(global_step() % 2 == 0, double, smooth, {a})",
    "cast(cast({a}, float64) * 0.1, float32)",
    "assign_add(variable(zeros_like({a})), {a})",
    "gradients(reduce_sum(sin({a}) * {b}), {a})",
    "einsum('...i,...j->ij', tanh({a}), tanh({a}))",
]


class Case(NamedTuple):
    text: str
    feeds: dict


def _fields(rng, shape):
    rank = len(shape)
    axis = rng.randrange(rank) if rank else 0
    keys = [rng.choice([":", ":", "1:", "::2", "::-1", ":-1", "0", "-1", "None, :"]) for _ in shape]
    return {
        "axis": axis - rng.choice([0, rank]),
        "size": shape[axis] if rank else 1,
        "n": rng.randint(1, 3),
        "m": rng.randint(1, 2),
        "width": rng.choice([1, 3, 8, 10, 16, 24]),
        "mode": rng.choice(["SAME", "VALID"]),
        "key": ", ".join(keys) or "None",
        "axes": rng.sample(range(rank), rng.randint(min(1, rank), rank)),
        "order": rng.sample(range(rank), rank),
        "shape": rng.sample(shape, rank),
        "padding": [[rng.choice([0, 0, 1, 2]), rng.choice([0, 0, 1])] for _ in shape],
        "multiples": [rng.choice([1, 1, 2]) for _ in shape],
        "indices": [rng.randrange(shape[axis]) for _ in range(rng.randint(1, 9))] if rank and shape[axis] else [],
    }


def random_graph(seed, size=8):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    shape = [rng.choice(_SIZES if rng.random() > 0.01 else [0]) for _ in range(rng.choice([1, 2, 2, 3, 4, 4]))]
    shapes = {"x": shape, "y": [rng.choice([1, n, n]) for n in shape][rng.randrange(len(shape)) :]}
    feeds = {name: (values.integers(-16, 17, shape) / 8).astype(np.float32) for name, shape in shapes.items()}
    nodes, exact = placeholders(feeds), {"x", "y"}
    while len(nodes) < 2 + size:
        a, b = list(shapes)[-1] if rng.random() < 0.5 else rng.choice(list(shapes)), rng.choice(list(shapes))
        template = rng.choice(rng.choice([_EXACT, _ROUNDED, _JUMPING]))
        operands_exact = a in exact and (b in exact or "{b}" not in template)
        if (
            not operands_exact
            and (template in _JUMPING or any(word in template for word in ("max", "abs")))
            and "soft" not in template
        ):
            continue
        name, expression = f"n{len(nodes)}", template.format(a=a, b=b, **_fields(rng, shapes[a]))
        try:
            result = graph_of(json.dumps({"blocks": BLOCKS, "nodes": nodes | {name: expression}})).names[name].checked
        except TflError:
            continue
        if result.size <= 40_000 and result.rank <= 5 and (result.size or rng.random() < 0.1):
            nodes[name], shapes[name] = expression, list(result.shape)
            exact |= {name} if operands_exact and template not in _ROUNDED else set()
    outputs = list(dict.fromkeys([list(shapes)[-1], *rng.sample(list(shapes), 2)]))
    if rng.random() < 0.7:
        nodes["loss"] = " + ".join(f"reduce_sum(tanh({name} * 0.25))" for name in outputs)
        nodes["dx, dy"] = "gradients(loss, [x, y])"
        outputs += ["dx", "dy"]
        if any(word in "".join(nodes.values()) for word in ("dense", "conv(", "_norm(", "recur")):
            nodes["slopes"] = "gradients(loss, collection(trainable_variables))"
            outputs.append("slopes")
    return Case(json.dumps({"blocks": BLOCKS, "nodes": nodes, "outputs": outputs}, indent=1), feeds)
