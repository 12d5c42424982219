"""Steps that are compiled once for open sizes, against steps that are traced for each size."""

import itertools
import operator
import pickle
import re

import numpy as np
import pytest

from support import DEVICES, SCHEDULES, assert_close, graph_of, placeholders, run, session_of
from support.op_runs import differentiable, tolerance
from support.op_table import ROWS
from tfl.engine.program import open_sizes as o
from tfl.engine.program.dims import NotKnownYet, never_negative, symbol
from tfl.engine.program.sizes import value_of
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.graphio.diagnostics import TflError


def open_session(graph, device, opening=Opening.ALL):
    """With `compiled`, the plans that it has made."""
    session = session_of(graph, device)
    session.opening, session.compiled = opening, []
    session.on_compile = session.compiled.append
    return session


def random_formula(random, depth):
    """A function of the two dimensions."""
    if depth == 0:
        choice, number = random.integers(3), int(random.integers(-4, 9))
        return lambda m, n: (m, n, number)[choice]
    left, right = random_formula(random, depth - 1), random_formula(random, depth - 1)
    function = random.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
    if function in (operator.floordiv, operator.mod):
        divisor, choice = int(random.integers(2, 7)), random.integers(4)
        return lambda m, n: function(left(m, n), (divisor, -divisor, n, m * divisor + 1)[choice])
    return lambda m, n: function(left(m, n), right(m, n))


@pytest.mark.parametrize("seed", range(10))
def test_formulas_and_proofs_agree_with_integers(seed):
    random = np.random.default_rng(seed)
    for _ in range(30):
        first, second = (random_formula(random, int(random.integers(4))) for _ in range(2))
        with o.assuming(assumptions := o.Assumptions({"m": 5, "n": 8})):
            a, b = (formula(o.dimension("m"), o.dimension("n")) for formula in (first, second))
            is_less, is_surely_at_most, is_multiple = a < b, o.surely_at_most(a, b), o.divides(3, a)
        for m, n in itertools.product((1, 2, 3, 5, 8, 13, 60), repeat=2):
            assert value_of(a, {"m": m, "n": n}) == first(m, n)
            assert not is_surely_at_most or first(m, n) <= second(m, n)
            assert not is_multiple or first(m, n) % 3 == 0
            assert not assumptions.hold_for({"m": m, "n": n}) or is_less == (first(m, n) < second(m, n))


@pytest.mark.parametrize("seed", range(3))
def test_symbolic_sizes_do_the_same_arithmetic_and_survive_pickling(seed):
    random = np.random.default_rng(seed)
    for _ in range(50):
        formula = random_formula(random, int(random.integers(4)))
        size = formula(symbol("m"), symbol("n"))
        assert pickle.loads(pickle.dumps(size)) == size
        for m, n in itertools.product((0, 1, 2, 5, 60), (1, 3, 8)):
            assert value_of(size, {"m": m, "n": n}) == formula(m, n)
            assert not never_negative(size) or formula(m, n) >= 0


@pytest.mark.parametrize("question", [lambda n: n < 3, lambda n: n * 0.5, lambda n: 6 / n, bool, int], ids=range(5))
def test_what_checking_puts_off_is_answered_for_the_feeds_when_compiling(question):
    with o.assuming(assumptions := o.Assumptions({"n": 5})):
        assert question(o.dimension("n") - 1) == question(4)
        for unfed in (symbol("n"), o.dimension("n") + symbol("m")):
            with pytest.raises(NotKnownYet):
                question(unfed)
    assert assumptions.hold_for({"n": 5}) and not assumptions.hold_for({"n": 1})


def outcome(session, fetches, feeds):
    session.state.step = 0
    try:
        return list(session.run(fetches, feeds).values())
    except TflError as error:
        return str(error)


def check_row(row, device):
    """Each distinct size of the row's inputs is a dimension, and takes other values in its turn."""
    named = r"(?<=[\[ ])([2-9]|\d\d+)(?=[,\]])"
    nodes = {name: re.sub(named, r"n\1", text) for name, text in placeholders(row.inputs).items()}
    nodes["out"] = row.expression
    fetches = ["out"]
    try:
        results = run(nodes, row.inputs, fetch=fetches)["out"]
    except TflError:  # The graph's own checks need a size to be a number.
        return
    parts = [f"out[{i}]" for i in range(len(results))] if isinstance(results, list) else ["out"]
    results = results if isinstance(results, list) else [results]
    if differentiable(row) and (
        terms := [x for x, value in zip(parts, results, strict=True) if value.dtype.kind == "f"]
    ):
        total = " + ".join(f"cast(reduce_sum(sin({term})), float32)" for term in terms)
        nodes["slopes"], fetches = f"gradients({total}, [{', '.join(differentiable(row))}])", ["out", "slopes"]
    graph = graph_of(nodes)
    ours, theirs = open_session(graph, device), session_of(graph)
    sizes = sorted({size for array in row.inputs.values() for size in array.shape if size > 1})
    # Repeated to 19 x 19, a matrix is singular, and rounding then decides the gradient of its QR factors.
    others = (1,) if "qr" in row.ops else (1, 19)
    for old, new in [(0, 0), *((size, new) for size in sizes for new in (size + 1, *others) if size < 200)]:
        feeds = {
            name: np.resize(a, [new if size == old else size for size in a.shape]) for name, a in row.inputs.items()
        }
        actual, expected = outcome(ours, fetches, feeds), outcome(theirs, fetches, feeds)
        if isinstance(expected, str) or isinstance(actual, str):
            assert actual == expected, f"{old} -> {new}"
        else:
            assert_close(actual, expected, 30 * max(tolerance(row, result) for result in results), f"{old} -> {new}")


SIZED_ROWS = [row for row in ROWS if any(size > 1 for array in row.inputs.values() for size in array.shape)]


@pytest.mark.parametrize("row", SIZED_ROWS[::4], ids=str)
def test_some_rows_of_the_op_table(row):
    check_row(row, "numpy")


@pytest.mark.slow
@pytest.mark.parametrize("row", SIZED_ROWS, ids=str)
@pytest.mark.parametrize("device", ["numpy", *SCHEDULES])
def test_every_row_of_the_op_table(device, row):
    check_row(row, device)


def test_a_strided_convolution_whose_filter_has_an_open_size():
    check_row(next(row for row in SIZED_ROWS if row.expression == "conv2d(x, y, 2, VALID)"), "cpu")


SLOW_TO_BUILD = [pytest.param(device, marks=pytest.mark.slow) for device in ("opencl", "gpu-schedule")]
TEXT = """
blocks:
  cell(state, row):
    return: tanh(state * 0.5 + row)
nodes:
  ids: placeholder(int32, [batch, length])
  x: embedding(ids, 50, 24) + embedding(range(shape(ids)[1]), 1200, 24)
  mixed: layer_norm(x + attention(x, 2, causal=true))
  memory: scan(cell, transpose(mixed, [1, 0, 2]), mixed[:, -1])
  logits: dense(concat([memory, cumsum(memory)[::-1]], 0), 50)
  loss: reduce_mean(logsumexp(logits, -1)) + reduce_max(reshape(logits, [-1, 10]) * 0.1)
  slopes: gradients(loss, [x, logits.w])
outputs: [logits, loss, slopes]
""".replace("logsumexp", "reduce_logsumexp")
IMAGES = """
nodes:
  image: placeholder(float32, [2, height, width, 3])
  first: max_pool(relu(conv(image, 16, 5, 2)), 3, 2, SAME)
  second: conv(first, 20, 3) + conv(first, 20, 1)
  third: avg_pool(conv(second, 8, 3, 2), 2, 1, SAME)
  loss: reduce_mean(square(third))
  slopes: gradients(loss, [image, second])
outputs: [third, slopes]
"""


@pytest.mark.parametrize("device", ["numpy", "cpu", *SLOW_TO_BUILD])
def test_one_compilation_serves_every_batch_and_length(device):
    ours, theirs, random = open_session(TEXT, device), session_of(TEXT), np.random.default_rng(0)
    for shape in [(3, 21), (1, 1), (2, 2), (1, 15), (2, 16), (5, 17), (1, 33), (7, 7), (1, 385), (3, 21)]:
        feeds = {"ids": random.integers(0, 50, shape)}
        assert_close(*(outcome(session, ours.graph.outputs, feeds) for session in (ours, theirs)), 2e-4, str(shape))
    assert len(ours.compiled) == 1
    feeds = {"ids": np.zeros((0, 5), int)}
    assert ours.run(["logits"], feeds)["logits"].shape == (10, 0, 50)


@pytest.mark.parametrize("device", ["numpy", "cpu", *SLOW_TO_BUILD])
def test_one_compilation_serves_every_height_and_width(device):
    ours, theirs, random = open_session(IMAGES, device), session_of(IMAGES), np.random.default_rng(0)
    for shape in [(40, 50), (41, 37), (64, 64), (9, 130), (1, 1), (18, 3), (40, 50)]:
        feeds = {"image": random.normal(size=(2, *shape, 3))}
        assert_close(*(outcome(session, ours.graph.outputs, feeds) for session in (ours, theirs)), 2e-4, str(shape))
    assert len(ours.compiled) == 1


@pytest.mark.parametrize("device", SCHEDULES)
def test_a_sum_of_open_length_does_not_drift(device):
    nodes = {"x": "placeholder(float32, [n, 2])", "all": "reduce_sum(x)", "columns": "reduce_sum(x, 0)"}
    session = open_session(nodes, device)
    for count in (3, 2_000_001):
        results = session.run(["all", "columns"], {"x": np.full((count, 2), 0.1)})
        np.testing.assert_allclose([results["all"] / 2, *results["columns"]], count / 10, 5e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_errors_name_the_sizes_that_were_fed(device):
    nodes = {"x": "placeholder(float32, [n])", "y": "placeholder(float32, [null])", "at": "placeholder(int32, [])"}
    session = open_session(nodes | {"out": "gather(x + y, at)"}, device)
    assert session.run(["out"], {"x": [1, 2, 3], "y": [1, 1, 1], "at": 2})["out"] == 4
    assert "index 4 is out of range [0, 4)" in outcome(session, ["out"], {"x": [1] * 4, "y": [1] * 4, "at": 4})
    assert len(session.compiled) == 1
    assert "x is [4], y is [5]" in outcome(session, ["out"], {"x": [1] * 4, "y": [1] * 5, "at": 0})
    assert session.run(["out"], {"x": [1, 2, 3], "y": [5], "at": 2})["out"] == 8


def test_a_size_too_large_for_memory_is_refused_at_any_time():
    session = open_session({"x": "placeholder(float32, [n])", "y": "cumsum(x[:, None, None] * x[:, None] * x)"}, "cpu")
    assert session.run(["y"], {"x": [1, 1]})["y"].sum() == 12
    assert "of memory" in outcome(session, ["y"], {"x": np.ones(100_000)})
    assert session.run(["y"], {"x": [1, 1]})["y"].sum() == 12


def test_the_batch_is_opened_only_once_it_varies():
    session = open_session({"x": "placeholder(float32, [batch, length])", "y": "x * 2"}, "numpy", Opening.LENGTHS)
    counts = []
    for shape in [(4, 5), (4, 9), (3, 9), (8, 2), (4, 7)]:
        assert session.run(["y"], {"x": np.ones(shape)})["y"].sum() == 2 * np.prod(shape)
        counts.append(len(session.compiled))
    assert counts == [1, 1, 2, 2, 2]


def check_one_compilation(graph, shapes, device="numpy"):
    ours, theirs, random = open_session(graph, device), session_of(graph), np.random.default_rng(0)
    for shape in shapes:
        feeds = {"x": random.normal(size=(1, *shape, 3))}
        assert_close(*(outcome(session, ours.graph.outputs, feeds) for session in (ours, theirs)), 2e-5, str(shape))
    assert len(ours.compiled) == 1


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_one_compilation_resizes_every_image(device):
    nodes = {
        "x": "placeholder(float32, [1, height, width, 3])",
        "half": "cast(floor(cast(shape(x), float32) * [1, 0.5, 0.75, 1]), int32)[1:3]",
        "third": "cast(ceil(cast(height, float32) / 3), int32)",
        "small": "resize(x, half, bicubic, antialias=true)",
        "back": "resize(small, [height, width], nearest) + resize(small, [height, width], coordinates=align_corners)",
        "out": "[back, resize(x, [third, 5], area), resize(x, [7, 9], nearest), dropout(x, 0.5)]",
        "slope": "gradients(square(back), x)",
    }
    check_one_compilation(nodes, [(20, 30), (21, 9), (8, 47), (14, 18), (35, 6)], device)


@pytest.mark.parametrize("factor", [0.7, 1.1, 1 / 3])
def test_float_arithmetic_on_a_size_rounds_as_floats_do(factor):
    nodes = {"x": "placeholder(float32, [n])", "y": f"zeros([cast(cast(n, float32) * {factor}, int32)])"}
    session = open_session(nodes, "numpy")
    for n in (10, 3, 30, 90):
        assert len(session.run(["y"], {"x": np.ones(n)})["y"]) == int(np.float32(n) * np.float32(factor))
