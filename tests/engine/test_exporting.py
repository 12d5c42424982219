"""Exported models pass ONNX's checker, and give tfl's values in onnxruntime."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from support import ROOT, SAMPLES, assert_close, graph_of, session_of
from support.op_runs import nodes_and_feeds, tolerance
from support.op_table import ROWS
from support.random_graphs import random_graph
from tfl.engine.export.exporter import export_model, write_model
from tfl.engine.graph.build import build_graph
from tfl.graphio.diagnostics import TflError
from tfl.graphio.models import read_document

RANDOM = np.random.default_rng(11)
DECOMPOSING = {"matrix_inverse", "inv", "solve", "cholesky", "qr", "svd", "eigh"}


def floats(*shape):
    return RANDOM.uniform(-2, 2, shape).astype(np.float32)


def runner(model):
    """onnxruntime, or ONNX's own evaluator where onnxruntime has no kernel for a valid type."""
    onnx.checker.check_model(model, full_check=True)
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        types = {value.type.tensor_type.elem_type for value in model.graph.input}
        assert types & {onnx.TensorProto.DOUBLE, onnx.TensorProto.UINT64}
        session = ReferenceEvaluator(model)
    names = [value.name for value in model.graph.input]
    return lambda feeds: session.run(None, {name: feeds[name] for name in names if name in feeds})


def flat(results):
    return [np.asarray(x) for value in results.values() for x in (value if isinstance(value, list) else [value])]


def check(graph, *all_feeds, fetch=None, tolerance=1e-5, sizes=None):
    session = session_of(graph)
    fetch = fetch or session.graph.outputs
    model = export_model(session, fetch, sizes or {})
    run = runner(model)
    for feeds in all_feeds:
        assert_close(list(map(np.asarray, run(feeds))), flat(session.run(fetch, feeds)), tolerance)
    return model


def ops_of(model):
    return Counter(node.op_type for node in model.graph.node)


def with_open_axes(nodes, feeds):
    """Each size above 2 becomes a named dimension. A slice of 2 could be an open size of 1, which may not broadcast."""
    return nodes | {
        name: f"placeholder({a.dtype}, [{', '.join(f'n{size}' if size > 2 else str(size) for size in a.shape)}])"
        for name, a in feeds.items()
    }


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_the_op_table(row, whole):
    """The whole test adds the gradients, and then opens every dimension."""
    nodes, feeds = nodes_and_feeds(row)
    fetch = ["out", *["slopes"] * (whole and "slopes" in nodes)]
    has_text = any(a.dtype.kind == "T" for a in feeds.values()) or "as_string" in row.ops
    if has_text or row.ops & DECOMPOSING or "2, [1, 2])" in row.expression:
        with pytest.raises(TflError, match="work on strings" if has_text else "need a matrix decomposition"):
            check(nodes, fetch=fetch)
        return
    if row.is_sized_by_data:
        with pytest.raises(TflError, match=r"(the data decides|once they are fed): out \("):
            check(nodes, fetch=fetch)
        return
    close = max(tolerance(row, result) for result in flat(session_of(nodes).run(["out"], feeds)))
    close = max(close, 1e-6) if row.ops & {"erf", "gelu"} else close  # ONNX's evaluator has Erf in float32 only.
    check(nodes, feeds, fetch=fetch, tolerance=close)
    for names in (["out"], fetch) if whole else ():
        try:
            check(with_open_axes(nodes, feeds), feeds, fetch=names, tolerance=close)
        except TflError as error:  # An op may refuse an open size even in a graph that is only checked.
            assert "--dim" in error.first.help or error.first.code == "shape"


def check_in_type(dtype, expressions, tolerance=0, **feeds):
    """The casts are part of the graph, since onnxruntime takes no bfloat16 from numpy."""
    nodes = {f"fed_{name}": f"placeholder({a.dtype}, {list(a.shape)})" for name, a in feeds.items()}
    nodes |= {name: f"cast(fed_{name}, {dtype})" for name in feeds}
    nodes["out"] = f"[{', '.join(f'cast({expression}, float32)' for expression in expressions)}]"
    check(nodes, {f"fed_{name}": a for name, a in feeds.items()}, fetch=["out"], tolerance=tolerance)


def test_bfloat16_is_computed_in_float32_and_rounded_after_each_op():
    exact = ["(x + 300) - 300", "round(x * x)", "relu(x)", "sort(x)", "max_pool(x, 2)", "tile(x, [1, 2, 1, 1])"]
    exact += ["where(x > 0, x, 1)", "pad(x, [[0, 0], [1, 1], [0, 0], [0, 0]])", "gradients(reduce_max(x), x)"]
    check_in_type("bfloat16", exact, x=floats(2, 4, 4, 3))
    close = [
        "cos(x)",
        "atan(x)",
        "sin(reduce_sum(x))",
        "softmax(x)",
        "conv2d(x, ones([2, 2, 3, 1], bfloat16), 1, SAME)",
    ]
    check_in_type("bfloat16", close, 1e-2, x=floats(2, 4, 4, 3))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "int64"])
def test_integers_wrap_and_have_their_own_ends(dtype):
    segments = [f"unsorted_segment_{kind}(x, [0, 0, 2, 2], 4)" for kind in ("max", "min")]
    powers = ["x ** y % 101", "x ** 39 % 101", "x ** 0", "reduce_prod(tile(x, [9])) % 101"]
    check_in_type(
        dtype, [*segments, *powers, "reduce_mean(x[:0])"], x=np.int32([-3, 3, 7, 90]), y=np.int32([5, 39, 0, 21])
    )


def test_what_has_no_operator_is_refused_by_name():
    with pytest.raises(TflError, match=r"an operator that ONNX lacks.*: bits \(bitcast\)"):
        check({"x": "placeholder(float32, [3])", "bits": "bitcast(x, int32)"})


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(n, marks=pytest.mark.slow) for n in range(30, 600))])
def test_random_graphs(seed):
    text, feeds, *_ = random_graph(seed)
    data = json.loads(text)
    # What changes from step to step is refused, so a constant stands in for it.
    for name, expression in data["nodes"].items():
        expression = re.sub(r"random_(?:normal|uniform)\(", "0.5 * ones(", expression).replace("global_step()", "1")
        data["nodes"][name] = expression.replace("assign_add", "add")
    check(json.dumps(data), feeds, tolerance=2e-4)
    try:
        check(json.dumps(data | {"nodes": with_open_axes(data["nodes"], feeds)}), feeds, tolerance=2e-4)
    except TflError as error:  # A variable whose shape is open has no initial value.
        assert "--dim" in error.first.help or "have no value" in str(error)


SLICES = ["1:", ":-1", "-2:", "2:5", "::-1", "::2", "-2::-2", "4:1:-1", ":m", "m:", "-m:", ":m - 2", "m - 3::-1"]


def test_a_gradient_is_summed_over_an_open_size_that_is_fed_as_1():
    nodes = {"a": "placeholder(float32, [n, k])", "b": "placeholder(float32, [m, 3])"}
    graph = json.dumps({"nodes": nodes | {"y": "gradients(square(a - b) * b, [a, b])"}})
    sizes = [(1, 1, 4), (4, 3, 1), (2, 3, 2), (1, 3, 1), (0, 1, 1), (1, 3, 0)]
    check(graph, *({"a": floats(n, k), "b": floats(m, 3)} for n, k, m in sizes))


@pytest.mark.parametrize(
    "expression",
    [
        f"[{', '.join(f'x[{key}]' for key in SLICES)}]",
        "[reshape(x, [m, -1, 2]), tile(x, [2, m, 1, 1]), pad(x, [[n, 1], [0, m], [0, 0], [0, 0]]), shape(x)]",
        "[reduce_mean(x, [0, 1]), reduce_max(x, 0), cumsum(x, 1, true, true), range(n, 3 * n + m, 2), eye(n, m)]",
        "[conv2d(x, ones([3, 2, 2, 3]), 2, SAME), max_pool(x, 3, 2, SAME), avg_pool(x, 3, 2, SAME)]",
        "conv2d_transpose(x, ones([3, 3, 4, 2]), [n, 2 * m, 6, 4], 2, SAME)",
        "[scan(mix, x, zeros([m, 3, 2])), gradients(scan(mix, x, zeros([m, 3, 2])), x)]",
        "[while_loop(going, grow, [0, x], m)[1], cond(reduce_sum(x) > 0, nested, tanh, x)]",
    ],
)
def test_one_model_serves_every_size(expression):
    blocks = {
        "mix(state, item)": {"return": "tanh(state / n + item)"},
        "going(state)": {"return": "state[0] < n"},
        "grow(state)": {"return": "state[0] + 1, state[1] * 1.5 + m"},
        "nested(x)": {"return": "scan(mix, x, ones([m, 3, 2]))"},
    }
    nodes = {"x": "placeholder(float32, [n, m, 3, 2])", "y": expression}
    shapes = [(1, 1), (2, 5), (7, 2), (4, 4), (0, 3)]
    check(json.dumps({"blocks": blocks, "nodes": nodes}), *({"x": floats(n, m, 3, 2)} for n, m in shapes))


@pytest.mark.parametrize(
    ("name", "feed", "expected"),
    [
        ("lenet", "image", {"Conv": 2, "MaxPool": 2, "MatMul": 2, "Transpose": 1}),
        ("resnet", "image", {"Conv": 9, "Relu": 7, "Transpose": 0, "Mul": 0, "Sub": 0}),
        ("lstm", "text", {"Loop": 1}),
        ("transformer", "passage", {"Softmax": 2}),
        ("transformer", "text", {"Softmax": 2}),
    ],
)
def test_trained_samples(tfl, name, feed, expected):
    file, flags = SAMPLES / f"{name}.yaml", []
    if feed == "image":
        np.savez("d.npz", image=np.random.default_rng(0).uniform(-198, 198, (8, 28, 28, 1)), label=np.arange(8))
        flags = [
            word
            for key in ("image", "label")
            for kind in ("--data", "--validation")
            for word in (kind, f"{key}=d.npz:{key}")
        ]
    assert tfl("train", file, "--steps", 3, "--device", "numpy", *flags).code == 0
    options = ["--restore", f"runs/{name}", "--fetch", "logits"]
    options += ["--set", "text=placeholder(int32, [batch, time])"] * ((name, feed) == ("transformer", "text"))
    assert tfl("convert", file, "-o", "m.onnx", "--json", *options).json == {"output": "m.onnx"}
    model = onnx.load("m.onnx")
    assert {op: ops_of(model)[op] for op in expected} == expected
    assert [(x.name, x.type.tensor_type.shape.dim[0].dim_param) for x in model.graph.input] == [(feed, "batch")]
    run = runner(model)
    for batch, time in ((1, 32), (3, 5), (8, 1)):
        time = 96 if feed == "passage" else time
        value = floats(batch, 28, 28, 1) * 99 if feed == "image" else RANDOM.integers(0, 256, (batch, time), np.int32)
        np.save("x.npy", value)
        assert tfl("run", file, *options, "--feed", f"{feed}=@x.npy", "-o", "y.npy", "--device", "numpy").code == 0
        assert_close(run({feed: value})[0], np.load("y.npy"), 2e-5)


def test_gpt2_with_its_cache_as_an_optional_input():
    document = read_document(SAMPLES / "gpt2.yaml")
    for name, size in {"vocabulary": 9, "width": 8, "heads": 2, "depth": 2, "window": 5}.items():
        document.replace_node(name, str(size))
    later = {"tokens": np.int32([4]), "position": np.array(3, np.int32), "cache": floats(2, 2, 2, 5, 4)}
    check(build_graph(document), {"tokens": np.int32([1, 8, 2])}, later, fetch=["logits", "next", "next.cache"])


def test_only_a_default_that_decides_a_shape_becomes_a_constant(tfl):
    graph = """nodes:
      x: placeholder(float32, [n])
      copies: placeholder(int32, [], default=2)
      shift: placeholder(float32, [], default=1.0)
      y: tile(x, [copies]) + shift"""
    assert "copies decides a shape" in tfl("convert", "g.yaml", "-o", "g.onnx", graph=graph).err
    assert [value.name for value in onnx.load("g.onnx").graph.input] == ["x", "shift"]


def test_a_graph_compares_equal_to_its_export(tfl):
    graph = (
        "nodes:\n  x: placeholder(float32, [batch, 6, 6, 2])\n  edges: conv(x, 4, 3)\n"
        "  normed: layer_norm(edges)\n  halves: split(normed, 2, -1)"
    )
    assert tfl("convert", "g.yaml", "-o", "g.onnx", graph=graph).code == 0
    assert tfl("compare", "g.yaml", "g.onnx", "--device", "numpy", "--json").json["ok"]


def test_a_list_of_lists_is_exported_tensor_by_tensor(tfl):
    graph = "nodes:\n  x: placeholder(float32, [3])\n  parts: '[x, split(x, [1, 2])]'"
    assert tfl("convert", "g.yaml", "-o", "g.onnx", graph=graph).code == 0
    assert [value.name for value in onnx.load("g.onnx").graph.output] == ["parts:0", "parts:1:0", "parts:1:1"]


def test_inputs_and_outputs_keep_their_names():
    nodes = {
        "x": "placeholder(float32, [null, 4])",
        "label": "placeholder(int32, [count])",
        "unused": "placeholder(float32, [3])",
        "gain": "placeholder(float32, [], default=2)",
        "same": "x",
        "y": "x * gain + count",
        "again": "y",
        "halves": "split(x, 2, 1)",
        "w": "variable([1.0, 2.0])",
    }
    feeds, fetch = {"x": floats(3, 4), "label": np.int32([1, 2])}, ["x", "same", "y", "again", "halves", "w"]
    model = check(nodes, feeds, feeds | {"gain": np.array(5, np.float32)}, fetch=fetch)
    assert [value.name for value in model.graph.input] == ["x", "label", "gain"]
    assert [value.name for value in model.graph.output] == ["x", "same", "y", "again", "halves:0", "halves:1", "w"]


def test_either_open_size_may_be_1_and_broadcast():
    nodes = {"x": "placeholder(float32, [null])", "y": "placeholder(float32, [null])", "mean": "reduce_mean(x + y)"}
    check(nodes, *({"x": floats(m), "y": floats(n)} for m, n in ((3, 3), (3, 1), (1, 3))))


def test_composites_become_whole_operators():
    nodes = {"x": "placeholder(float32, [n, 6, 6, 3])", "y": "softmax(layer_norm(avg_pool(max_pool(x, 2, 1), 2)))"}
    ops = ops_of(check(nodes, {"x": floats(2, 6, 6, 3)}))
    assert set(ops) - {"Transpose"} == {"MaxPool", "AveragePool", "LayerNormalization", "Softmax"}


def test_sizes_that_must_be_known():
    nodes = {
        "x": "placeholder(float32, [n, 1])",
        "k": "placeholder(int32, [], default=2)",
        "y": "tile(squeeze(x), [k])",
    }
    with pytest.raises(TflError, match=r"known only once they are fed: y \(squeeze\)"):
        check(nodes)
    assert len(check(nodes, {"x": floats(3, 1)}, sizes={"n": 3}).graph.input) == 1


GUARDED = """
blocks:
  step(total, row):
    small: assert_that(total < 5, 'the total is too large')
    return: add(total, reduce_sum(row), after=[small])
  logged(x):
    return: check_numerics(log(x - 0.5))
nodes:
  x: placeholder(float32, [n, 2])
  limit: variable(9.0)
  sane: assert_that(limit > 0, 'the limit must be positive')
  positive: assert_that(x > 0, 'x must be positive')
  idle: assert_that(x > 100)
  doubled: multiply(x, 2, after=[positive, sane])
  totals: scan(step, x, 0.0)
  chosen: cond(reduce_sum(x) > 3, logged, tanh, x)
  plain: multiply(gather(x, [0]), limit, after=[sane])
"""


@pytest.mark.parametrize(
    ("fetch", "bad", "message"),
    [
        ("doubled", [[1, -1]], "positive: x must be positive"),
        ("totals", [[3, 3], [-9, 0], [1, 1]], "totals: the total is too large"),
        ("chosen", [[4, 0.25]], "chosen: .* holds NaN"),
    ],
)
def test_a_model_fails_where_the_graph_asserts(fetch, bad, message):
    good = [np.float32([[1, 0.25]]), np.float32([[1, 1], [2, 3]]), np.zeros((0, 2), np.float32)]
    run = runner(check(GUARDED, *({"x": x} for x in good), fetch=[fetch]))
    with pytest.raises(Exception, match=f"{message}.*out of data bounds"):
        run({"x": np.float32(bad)})


def test_assertions_that_the_export_settles(tfl):
    assert ops_of(check(GUARDED, {"x": floats(2, 2)}, fetch=["plain"])) == {"Gather": 1, "Mul": 1}
    convert = ["convert", "g.yaml", "-o", "m.onnx", "--fetch", "doubled"]
    refused = tfl(*convert, "--set", "limit=-1.0", graph=GUARDED)
    assert refused.code == 1 and "would fail: the limit must be positive" in refused.err
    for flags, code in ((), 1), (("--set", "positive=true"), 0):
        assert tfl(*convert, *flags).code == 0
        assert tfl("run", "m.onnx", "--feed", "x=[[1, -1]]").code == code


def test_what_onnx_cannot_say_is_listed_at_once(tfl):
    graph = """
    nodes:
      x: placeholder(float32, [batch, 2])
      anything: placeholder(float32)
      total: variable([0.0, 0.0])
      bump: assign_add(total, reduce_sum(x, 0))
      noisy: dropout(x, 0.5) + random_normal([2])
      words: as_string(x)
      inverse: inv(matmul(x, x, true))
      late: x * global_step()
      more: anything + 1
    """
    outcome = tfl("convert", "g.yaml", "-o", "m.onnx", graph=graph)
    named = dict(re.findall(r"those that (.*): (.*)", outcome.err))
    assert named == {
        "write a variable": "bump (assign_add)",
        "draw random numbers": "noisy (random_normal)",
        "work on strings": "words (as_string)",
        "need a matrix decomposition": "inverse (matrix_inverse)",
        "count steps": "late (global_step)",
        "have no shape": "anything (placeholder)",
    }
    assert outcome.code == 1 and not Path("m.onnx").exists()
    assert tfl("convert", "g.yaml", "-o", "g.json", "--fetch", "x").code == 2


def test_weights_that_do_not_fit_go_beside_the_model(folder):
    session = session_of(graph_of({"x": "placeholder(float32, [batch, 30])", "y": "dense(dense(x, 20), 40)"}))
    assert write_model(export_model(session, ["y"], {}), Path("m.onnx"), most_bytes=100) == Path("m.onnx.data")
    assert Path("m.onnx").stat().st_size < 1500
    feeds = {"x": floats(2, 30)}
    assert_close(runner(onnx.load("m.onnx"))(feeds)[0], session.run(["y"], feeds)["y"])


def test_the_commands_of_the_guide(tfl):
    commands = re.search(r"```sh\n(.*?)```", (ROOT / "docs" / "exporting.md").read_text("utf-8"), re.DOTALL)[1]
    assert [tfl(*line.split()[1:]).code for line in commands.splitlines()] == [0, 0, 0, 0]
    data = np.load("digits/digits.npz")
    (logits,) = runner(onnx.load("digits.onnx"))({"image": data["image"].reshape(-1, 8, 8, 1).astype(np.float32)})
    assert np.mean(logits.argmax(1) == data["label"]) > 0.8
