"""Seeded random graphs, with state, randomness, loops and gradients, and the feeds of their steps."""

import json
import math
import random
from typing import NamedTuple

import numpy as np

from support import graph_of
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
    "normalize(state, item)": {"return": "state * 0.5 + batch_norm(item, epsilon=0.1)"},
    "tally(state, item)": {
        "total": "variable(zeros_like(item), trainable=false)",
        "return": "state * 0.5 + assign(total, total * 0.5 + item)",
    },
    "smooth(x)": {"return": "sigmoid(x) - x"},
}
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
_SUMS = _EXACT[-2:]  # Exact only on the eighths that ordinary feeds hold.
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


# These need more than ONNX has, or types other than float32. {type} is any type, and {integer} any integer type.
_EXACT_WIDE = [
    "cast({a}, {type})",
    "cast({a}, {type})",
    "cast(cast({a}, {type}), {own})",
    "{a} * ones_like({b})",
    "{a} + zeros_like({b})",
    "broadcast_to({a}, broadcast_dynamic_shape(shape({a}), shape({b})))",
    "{a} + cast(size({b}), {own})",
    "tile({a}, shape({a}) * 0 + 1)",
    "pad({a}, {padding}, WRAP)",
    "bitwise_xor({a}, {b})",
    "bitwise_and(invert({a}), {b})",
    "left_shift({a}, {b})",
    "right_shift({a}, {n})",
    "({a} & {b}) | ~{a}",
    "gather_nd({a}, [[0], [0]])",
    "tensor_scatter_nd_update({a}, [[0]], {a}[-1:])",
]
_JUMPING_WIDE = [
    "cast({a}, {integer}) // 7",
    "cast({a}, {integer}) % maximum(cast({b}, {integer}), 1)",
    "cast({a}, {integer}) * cast({b}, {integer})",
    "matmul(cast({a}, {integer}), cast({b}, {integer}), transpose_b=true)",
    "reduce_prod(cast({a}, {integer}), {axis})",
    "{a} <= {b}",
    "{a} != {b}",
    "where({a} == {b}, {b}, {a})",
    "is_finite({a})",
    "sign({a})",
    "round({a})",
    "argsort({a}, {axis})",
    "top_k({a})[0]",
    "string_length(as_string(cast({a}, int32)))",
]
_ROUNDED_WIDE = [
    "cast(tanh({a}), {float})",
    "norm({a}, axis={axis})",
    "l2_normalize({a}, {axis})",
    "reduce_logsumexp({a}, {axes})",
    "softplus({a})",
    "silu({a})",
    "atan({a})",
    "sin({a})",
    "cos({a})",
    "scan(tally, {a}, {a}[0])",
    "scan(normalize, {a}, zeros_like({a}[0]))",
]
# These tell -0 from 0 or have poles, so only feeds go into them.
_OF_FEEDS = [
    "x / y",
    "x // y",
    "x % y",
    "abs(x) ** y",
    "x ** 1.5",
    "atan2(x, y)",
    *(f"{name}(x)" for name in ("log", "log1p", "sqrt", "rsqrt", "exp", "expm1", "tan", "asin", "sinh", "cosh")),
]
_FLOATS = ["float16", "float32", "float64"]
_INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_TYPES = [*_FLOATS, *_INTEGERS, "bool"]
_SMALL_SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17]


class Variety(NamedTuple):
    """What the graphs are drawn from."""

    templates: list  # Lists of templates. A list is drawn first, and then one of its items.
    types: list  # Of the feeds.
    long_sizes: list  # One or two axes have such a size.
    most_elements: int
    special_share: float = 0  # Of the graphs, those whose feeds hold infinities, NaN and the ends of their type.
    open_share: float = 0  # Of the feeds' axes, those whose size the graph leaves open.
    later_steps: int = 0


PLAIN = Variety([_EXACT, _ROUNDED, _JUMPING], ["float32"], _SMALL_SIZES, 40_000)
WIDE = Variety(
    templates=[*PLAIN.templates, _ROUNDED, _EXACT_WIDE, _JUMPING_WIDE, _ROUNDED_WIDE + _OF_FEEDS],
    types=["float32"] * 12 + _FLOATS * 4 + _TYPES,
    long_sizes=[17, 31, 33, 64, 100, 129, 257, 1025],
    most_elements=150_000,
    special_share=0.4,
    open_share=0.3,
    later_steps=2,
)


class Case(NamedTuple):
    text: str
    feeds: dict
    later_feeds: list  # Other values, and in the last step perhaps another size.
    exact: set  # The nodes that must have the same bits on every device.


def _fields(rng, shape):
    rank = len(shape)
    axis = rng.randrange(rank) if rank else 0
    keys = [rng.choice([":", ":", "1:", "::2", "::-1", ":-1", "0", "-1", "None, :"]) for _ in shape]
    return {
        "axis": axis - rng.choice([0, rank]),
        "size": shape[axis] if rank else 1,
        "type": rng.choice(_TYPES),
        "float": rng.choice(_FLOATS),
        "integer": rng.choice(_INTEGERS),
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


def _feed_shapes(rng, variety):
    while True:
        shape = [
            rng.choice(_SMALL_SIZES if rng.random() > 0.01 else [0]) for _ in range(rng.choice([1, 2, 2, 3, 4, 4]))
        ]
        for _ in range(rng.randint(1, 2)):
            shape[rng.randrange(len(shape))] = rng.choice(variety.long_sizes)
        if math.prod(shape) <= variety.most_elements // 3:  # So that a concat of three still fits.
            return {"x": shape, "y": [rng.choice([1, n, n]) for n in shape][rng.randrange(len(shape)) :]}


def _special_values(dtype):
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        huge = math.sqrt(limits.max)
        return [np.nan, np.inf, -np.inf, -0.0, limits.smallest_subnormal, limits.eps, huge / 8, -huge * 8, 1e4]
    return [np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max // 2 + 1] if dtype.kind in "iu" else [False]


def _values(values, shape, dtype, has_specials):
    whole = values.integers(-16, 17, shape)
    array = np.array(whole / 8 if dtype.kind == "f" else whole > 0 if dtype.kind == "b" else whole).astype(dtype)
    if has_specials and array.size:  # A few, or every sum would be NaN.
        places = values.integers(array.size, size=min(1 + array.size // 16, 4))
        array.flat[places] = values.choice(np.array(_special_values(dtype), dtype), len(places))
    return array


def _declared(rng, shapes, open_share):
    """The feeds' shapes with some sizes left open. Axes of one name must have one size."""

    def size(axis, length):
        return length if rng.random() >= open_share else rng.choice(["null", f"d{-axis}_{length}"])

    return {name: [size(i - len(shape), n) for i, n in enumerate(shape)] for name, shape in shapes.items()}


def _placeholders(shapes, dtype):
    return {name: f"placeholder({dtype}, [{', '.join(map(str, shape))}])" for name, shape in shapes.items()}


def _grow(rng, nodes, tensors, size, variety, has_specials):
    """Adds `size` nodes that are sound, and their checked results. Gives the names of the exact ones."""
    exact, end = set(nodes), len(nodes) + size
    rounding = [*_ROUNDED, *_ROUNDED_WIDE, *_OF_FEEDS, *(_SUMS if has_specials else ())]
    while len(nodes) < end:
        a, b = list(tensors)[-1] if rng.random() < 0.5 else rng.choice(list(tensors)), rng.choice(list(tensors))
        template = rng.choice(rng.choice(variety.templates))
        operands_exact = a in exact and (b in exact or "{b}" not in template)
        has_seams = template not in rounding and any(word in template for word in ("max", "abs", "cast("))
        if not operands_exact and (template in _JUMPING + _JUMPING_WIDE or has_seams):
            continue
        if template in _OF_FEEDS and tensors["x"].dtype.kind != "f":  # An integer would be divided by zero.
            continue
        if "[[0]" in template and not tensors[a].size:  # The index would be out of range.
            continue
        fields = _fields(rng, list(tensors[a].shape))
        name, expression = f"n{len(nodes)}", template.format(a=a, b=b, own=tensors[a].dtype, **fields)
        try:
            result = graph_of(json.dumps({"blocks": BLOCKS, "nodes": nodes | {name: expression}})).names[name].checked
        except TflError:
            continue
        if result.dtype.kind != "f" and not operands_exact:
            continue
        if result.size <= variety.most_elements and result.rank <= 5 and (result.size or rng.random() < 0.1):
            nodes[name], tensors[name] = expression, result
            exact |= {name} if operands_exact and (template not in rounding or result.dtype.kind != "f") else set()
    return exact


def _add_gradients(rng, nodes, tensors, outputs, trains):
    floats = [name for name in outputs if tensors[name].dtype.kind == "f"]
    if not floats:
        return
    widest = max(tensors[name].dtype for name in floats)
    terms = [name if tensors[name].dtype == widest else f"cast({name}, {widest})" for name in floats]
    nodes["loss"] = " + ".join(f"reduce_sum(tanh({term} * 0.25))" for term in terms)
    if tensors["x"].dtype.kind == "f":
        nodes["dx, dy"] = "gradients(loss, [x, y])"
        outputs += ["dx", "dy"]
    if any(word in "".join(nodes.values()) for word in ("dense", "conv(", "_norm(", "recur", "normalize,")):
        nodes["slopes"] = "gradients(loss, collection(trainable_variables))"
        outputs.append("slopes")
    if trains and any(word in nodes[name] for name in floats for word in ("dense", "conv(", "_norm(")):
        nodes["update"] = f"minimize(loss, {rng.choice(['sgd', 'momentum'])}, learning_rate=1e-4)"
        outputs.append("update")


def random_graph(seed, size=8, variety=PLAIN):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    shapes, dtype = _feed_shapes(rng, variety), np.dtype(rng.choice(variety.types))
    has_specials = rng.random() < variety.special_share
    steps = [shapes] * (1 + variety.later_steps)
    declared = _declared(rng, shapes, variety.open_share)
    if isinstance(declared["x"][0], str) and rng.random() < 0.5:
        longer = [shapes["x"][0] + 1, *shapes["x"][1:]]
        follows = len(shapes["y"]) == len(longer) and shapes["y"][0] > 1
        steps[-1] = {"x": longer, "y": [longer[0], *shapes["y"][1:]] if follows else shapes["y"]}
    feeds = [{name: _values(values, shape, dtype, has_specials) for name, shape in step.items()} for step in steps]

    nodes, tensors = _placeholders(shapes, dtype), dict(feeds[0])
    exact = _grow(rng, nodes, tensors, size, variety, has_specials)
    outputs = list(dict.fromkeys([list(tensors)[-1], *rng.sample(list(tensors), 2)]))
    if rng.random() < 0.7:
        _add_gradients(rng, nodes, tensors, outputs, trains=variety.later_steps > 0)
    nodes |= _placeholders(declared, dtype)
    text = json.dumps({"blocks": BLOCKS, "nodes": nodes, "outputs": outputs}, indent=1)
    return Case(text, feeds[0], feeds[1:], exact)
