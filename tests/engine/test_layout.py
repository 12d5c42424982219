"""The rewrites around convolutions change no value. The oracle is the same graph, run as written."""

import numpy as np
import pytest

from support import assert_close, placeholders, run, session_of


def _factors(random, count):
    sizes = []
    while count > 1:
        sizes.append(int(random.choice([size for size in range(1, count + 1) if count % size == 0])))
        count //= sizes[-1]
    return sizes


def _step(random, x, shape):
    """An expression that moves or combines the elements of `x`."""
    axis = int(random.integers(len(shape)))
    until = int(random.integers(axis, len(shape))) + 1
    cut = [*shape[:axis], *_factors(random, int(np.prod(shape[axis:until]))), *shape[until:]][:16]
    options = [
        f"reshape({x}, {[*cut[:-1], -1]})",
        f"transpose({x}, {random.permutation(len(shape)).tolist()})",
        f"pad({x}, {[[int(i == axis), 2 * int(i == until - 1)] for i in range(len(shape))]})",
        f"concat([sin({x}), ones({list(shape)}), {x}], {axis})",
        f"reverse({x}, {axis})",
        f"cumsum({x}, {axis})",
        f"gather({x}, [0, {shape[axis] - 1}, 0], axis={axis})",
        f"{x} - reduce_max({x}, {axis}, true)",
        f"{x} * range({shape[-1]}, dtype=float32)",
        f"expand_dims(reduce_sum({x}, {axis}), 0)",
        f"split({x}, [1, -1], {axis})[0]",
    ]
    return options[random.choice([0, 0, *range(len(options))])]


@pytest.mark.parametrize("seed", range(40))
def test_whatever_follows_a_channels_first_convolution(seed):
    random = np.random.default_rng(seed)
    feeds = {"x": random.random((1 + seed % 2, 3, 4, 2), np.float32), "w": random.random((1, 1, 3, 6), np.float32)}
    nodes = placeholders(feeds) | {"n0": "conv2d(x, w, 1, VALID, NCHW)"}
    for i in range(4):
        nodes[f"n{i + 1}"] = _step(random, f"n{i}", session_of(nodes).graph.names[f"n{i}"].checked.shape)
    nodes["slope"] = "gradients(reduce_sum(square(n4)), w)"
    ours, plain = (run(nodes, feeds, fetch=["n4", "slope"], optimize=optimize) for optimize in (True, False))
    assert_close(list(ours.values()), list(plain.values()), note=str(nodes))


@pytest.mark.parametrize(
    "result",
    ["(2 * c - s) / s + 1", "s - c * s", "c * s + c", "c * [[2], [3]]", "c * [inf, 1, 2]", "c / [0, 1, 2]"],
)
def test_scales_after_a_convolution(result):
    nodes = {
        "x": "placeholder(float32, [1, 2, 2, 2])",
        "c": "conv2d(x, constant([[[[1, -2, 3], [-4, 5, 6]]]], float32))",
        "s": "constant([0.5, -3, 7])",
        "y": result,
    }
    feeds = {"x": np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2)}
    assert_close(run(nodes, feeds)["y"], run(nodes, feeds, optimize=False)["y"])
