"""Values at the edges: of a type's range, of a function's domain, and of what a size may be."""

import json

import numpy as np
import pytest

from support import DEVICES, assert_close, error_of, finite_differences, graph_of, placeholders, run, session_of
from support.agreement import optimized_graph
from tfl.engine.program import dims
from tfl.engine.program.dtypes import INT32
from tfl.engine.program.ir import all_instrs
from tfl.engine.runtime.lowering.step_program import Mode, lower

BIG = 3_000_000_000
BLOCKS = """
    blocks:
      big(x): {return: 3000000000}
      one(x): {return: 1}
      thin(x): {return: "squeeze(x, [1])"}
      pair(state, t): {return: "state[0] * t, log(state[0])"}
      going(state): {return: "state[0] < 3"}
      doubling(state): {return: "state[0] + 1, state[1] * 2, log(state[1])"}
      both(x): {return: "x * 2, log(x)"}
    nodes:
"""


def value(expression, device="numpy", **feeds):
    feeds = {name: np.asarray(array) for name, array in feeds.items()}
    lines = [f"      {name}: '{text}'" for name, text in (placeholders(feeds) | {"out": expression}).items()]
    return run(BLOCKS + "\n".join(lines), feeds, device, ["out"])["out"]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (f"range(0, {4 * BIG}, {BIG})", [0, BIG, 2 * BIG, 3 * BIG]),
        (f"where(yes, {BIG}, 0)", BIG),
        (f"gather([1, {BIG}], cast(yes, int32))", BIG),
        (f"(global_step() + 1) * {BIG}", BIG),
        ("cond(yes, big, one, 0)", BIG),
        (f"scan(add, [1, {BIG}], 0)", [1, BIG + 1]),
        (f"one_hot([0], 2, 1, {BIG})", [[1, BIG]]),
        (f"[[2]] @ [[{BIG}]]", [[2 * BIG]]),
        (f"tensor_scatter_nd_update([1, 2], [[0]], [{BIG}])", [BIG, 2]),
        (f"cast(band_part(ones([2, 2]), {BIG}, {BIG}), int64)", [[1, 1], [1, 1]]),
    ],
)
def test_a_large_literal_keeps_its_value(expression, expected):
    result = value(expression, yes=True)
    assert (result.dtype.name, result.tolist()) == ("int64", expected)


@pytest.mark.parametrize(
    "expression",
    [
        f"where(yes, {BIG}, 0) + constant(1)",
        "where(yes, 100000, 0) * 100000",
        "(global_step() + 300) * constant(1, uint8)",
        f"range(0, {2 * BIG}, {BIG}, dtype=int32)",
        "argmax(range(300), 0, int8)",
        "shape(zeros([300]), int8)",
    ],
)
def test_an_integer_that_does_not_fit_is_an_error(expression):
    error = error_of({"yes": "placeholder(bool, [])", "out": expression}, {"yes": True})
    assert "does not fit" in error.message or "cannot hold" in error.message


@pytest.mark.parametrize(
    "expression",
    [
        "gather_nd(huge, at)",
        "gather(huge, zeros([50000], int32) + at[0], axis=1, batch_dims=1)",
        "gather_elements(huge, at[None], 0)",
        "tensor_scatter_nd_add(huge, at[None], [1])",
        "scatter_nd(at[None], [1], shape(huge))",
        "top_k(huge)[0]",
        "reshape(huge, [-1])[at[0]]",
        "slice(reshape(huge, [-1]), at[:1], [2])",
        "pad(reshape(huge, [-1]), [[1, 1]], WRAP)",
    ],
)
def test_rows_past_two_to_the_31_are_counted_in_64_bits(expression):
    graph = graph_of({"at": "placeholder(int32, [2])", "huge": "zeros([50000, 50000], uint8)", "out": expression})
    program = lower(graph, [graph.names["out"]], {graph.names["at"]: np.zeros(2, np.int32)}, Mode())[1]
    addressed = [instr for instr in all_instrs(program) if instr.prim in ("take", "scatter")]
    assert addressed and all(instr.inputs[1].dtype != INT32 for instr in addressed)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "expression",
    [
        "layer_norm(x, 1e-12)",
        "batch_norm(transpose(x), epsilon=1e-12)",
        "reduce_std(x, 1)",
        "l2_normalize(x, 1)",
        "norm(x, 3, 1)",
        "l2_loss(x[0, :1])",
        "reduce_logsumexp(tile(x[1], [20000]))",
        "local_response_normalization(x[None, None])",
        "softmax_cross_entropy_with_logits(relu(sign(x)), x * 200)",
    ],
)
def test_float16_statistics_are_those_of_float32(expression, device):
    x = np.array([[300, -300, 300, -300], [0, 0, 0, 0]])
    narrow, wide = (
        run(placeholders({"x": array}) | {"out": expression}, {"x": array}, device, training=True)["out"]
        for array in (x.astype(np.float16), x.astype(np.float32))
    )
    assert_close(narrow, wide.astype(np.float16), 2e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("loss", "x", "expected"),
    [
        ("norm(x, axis=1)", [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
        ("norm(x, 3)", [0, 0], [0, 0]),
        ("reduce_std(x, 1)", [[2, 2], [1, 3]], [[0, 0], [-0.5, 0.5]]),
        ("where(x > 0, sqrt(x) + rsqrt(x) + reciprocal(x), 0)", [-1, 0, 1], [0, 0, -1]),
        ("acosh(x)", [np.inf], [0]),
        ("scan(pair, [2.0, 2.0], [x, x])[0][-1]", 0, 4),
        ("while_loop(going, doubling, [0, x, x], 5)[1]", 0, 8),
        ("cond(x < 1, both, both, x)[0]", 0, 2),
        ("det(x)", [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
    ],
)
def test_gradients_are_finite_at_corners_and_beside_poles(loss, x, expected, device):
    assert_close(value(f"gradients({loss}, x)", device, x=np.float32(x)), np.array(expected, np.float32))


def test_the_gradient_of_det_for_every_rank():
    random = np.random.default_rng(0)
    x = random.integers(-3, 4, (4, 3, 3)).astype(np.float64)
    x[1, 2], x[2, 1:], x[3] = 0, 0, 0
    expected = finite_differences(lambda a: np.linalg.det(a).sum(), x, range(x.size)).reshape(x.shape)
    assert_close(value("gradients(det(x), x)", x=x), expected, 1e-6)


@pytest.mark.parametrize("width", [1, 3])
def test_fixed_sizes_decide_a_cond(tfl, width):
    graph = f"{BLOCKS}      x: placeholder(float32, [n, {width}])\n      y: cond(shape(x)[1] == 1, thin, identity, x)"
    x = np.ones((2, width), np.float32)
    assert tfl("convert", "g.yaml", "-o", "g.onnx", graph=graph).code == 0
    for form in (graph_of(graph), optimized_graph(graph)):
        assert run(form, {"x": x})["y"].shape == ((2,) if width == 1 else (2, 3))


@pytest.mark.parametrize("misfit", ["scan(add, x[0], 0.0)", "dense(squeeze(x, [0])[None], 2)"])
def test_a_branch_that_is_ruled_out_need_not_fit(misfit):
    session = session_of(f"""
        blocks:
          other(x): {{return: "{misfit}"}}
        nodes:
          x: placeholder(float32, [3])
          y: cond(rank(x) == 2, other, negative, x)
    """)
    assert session.run(["y"], {"x": [1, 2, 3]})["y"].tolist() == [-1, -2, -3]
    assert session.values() == {}


OPEN_SIZES = """
    blocks:
      first(): {{return: a}}
      second(): {{return: b}}
    nodes:
      a: placeholder(float32, [{sizes[0]}])
      b: placeholder(float32, [{sizes[1]}])
      out: {expression}
      count: reduce_sum(a) + cast(size(b), float32)
"""
BROADCASTING = [
    "a * ones_like(b)",
    "zeros_like(b) + a",
    "broadcast_to(a, broadcast_dynamic_shape(shape(a), shape(b)))",
    "where(ones_like(b, bool), a, 0)",
    "size(a + b) - size(a)",
    "size(a[:, None, None] @ b[:, None, None]) - size(a)",
    "size(cond(size(a) > 2, first, second)) - size(a)",
    "cast(a, int32) * 0 * cast(b, int32)",
]


@pytest.mark.parametrize("sizes", [("null", "null"), ("m", "n")])
@pytest.mark.parametrize("expression", BROADCASTING)
def test_two_open_sizes_are_not_taken_to_be_equal(expression, sizes):
    text = OPEN_SIZES.format(sizes=sizes, expression=expression)
    written, optimized = session_of(text), session_of(optimized_graph(text))
    for lengths in ((1, 3), (3, 1), (3, 3), (1, 0)):
        feeds = {name: np.arange(1.0, length + 1) for name, length in zip("ab", lengths, strict=True)}
        assert_close(optimized.run(["out"], feeds)["out"], written.run(["out"], feeds)["out"])


@pytest.mark.parametrize("sizes", [("null", "null"), ("m", "n")])
@pytest.mark.parametrize("expression", ["a * ones_like(b)", "size(a + b) - size(a)"])
def test_verify_catches_a_rewrite_that_takes_them_to_be_equal(tfl, monkeypatch, expression, sizes):
    graph = OPEN_SIZES.format(sizes=sizes, expression=expression)
    assert tfl("optimize", "g.yaml", "--verify", graph=graph).code == 0
    monkeypatch.setattr(dims, "_is_capped", lambda size, other: repr(size) > repr(other))
    outcome = tfl("optimize", "g.yaml", "--verify")
    assert outcome.code == 3 and "a of [1]" in outcome.err


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "formula", ["(c * -1 + 1) + 1e-10", "(c - 1) * -3 + 1e-10", "(c - [1, 1]) * [-0.3, -7] + [1e-10, 0.5]"]
)
def test_an_epsilon_after_a_convolution_survives(formula, device):
    nodes = {"x": "placeholder(float32, [1, 1, 2, 1])", "c": "conv2d(x, [[[[0.5, 0.5]]]])", "out": f"log({formula})"}
    feeds = {"x": np.float32([1, 2]).reshape(1, 1, 2, 1)}
    assert_close(run(nodes, feeds, device)["out"], run(nodes, feeds, optimize=False)["out"])


def test_a_batch_norm_still_goes_into_its_filters():
    graph = {
        "x": "placeholder(float32, [1, 1, 2, 1])",
        "out": "batch_normalization(conv2d(x, [[[[0.5, 2.0]]]]), [1, 2], [3, 4], [5, 6], [7, 8], 1e-5)",
    }
    session, plans = session_of(graph), []
    session.on_compile = plans.append
    session.run(["out"], {"x": np.ones((1, 1, 2, 1))})
    assert [instr.prim for instr in plans[0].program.instrs if instr.inputs] == ["conv", "add"]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("-1 < 9223372036854775808", True),
        ("[-1, 9223372036854775807] >= 9223372036854775808", [False, False]),
        ("-9223372036854775808 == 9223372036854775808", False),
        ("1 - 9223372036854775808", 1 - 2**63),
        ("9223372036854775808 + -1", 2**63 - 1),
        ("[[100000]] @ [[100000]]", [[10**10]]),
        ("mean_squared_error(cast([512, 0, 0, 0, 0, 0, 0, 0], float16), 0)", 32768),
        ("is_finite(attention(fill([1, 2, 4], cast(300, float16)), 1))[0, 0]", [True] * 4),
    ],
)
def test_values_that_outgrow_their_type_on_the_way(expression, expected):
    assert run({"y": expression})["y"].tolist() == expected


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("maximum(-1, 9223372036854775808)", "cannot use -1 as uint64"),
        ("[[global_step() + 100000]] @ [[100000]]", "10000000000 does not fit in int32"),
        ("while_loop(small, larger, 0)", "3000000000 does not fit in int32"),
        ("scan(add, [2000000000, 2000000000], 0)", "4000000000 does not fit in int32"),
    ],
)
def test_integer_literals_never_wrap_around(expression, message):
    blocks = {"small(n)": {"return": "n < 2500000000"}, "larger(n)": {"return": "n + 1000000000"}}
    assert message in error_of(json.dumps({"blocks": blocks, "nodes": {"y": expression}})).message
