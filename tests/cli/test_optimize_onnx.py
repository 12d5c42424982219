"""`tfl optimize` to ONNX, judged by onnx.checker and onnxruntime, and `--quantize`."""

import collections
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import assert_close
from support.onnx_models import in_onnxruntime, model_of
from tfl.engine.optimizer.onnx import passes
from tfl.graphio.importers.onnx.functions import all_nodes

_random = np.random.default_rng(11)


def f(*shape):
    return _random.standard_normal(shape).astype(np.float32)


WEIGHTS = {
    "w": f(4, 2, 3, 3), "b": f(4), "v": np.abs(f(4)) + 0.5, "channels": f(4, 1, 1), "m": f(6, 4), "rows": f(1, 6),
    "lstm_w": f(1, 12, 6), "lstm_r": f(1, 12, 3), "around": [0, 0, 1, 0, 0, 0, 2, 1], "zero": 0, "one": 1, "two": 2,
    "first": [0], "second": [1], "third": [2], "any": [-1], "six": [6], "three": [3], "yes": True,
    "unit": np.float32(1),
}  # fmt: skip
IMAGES, ROWS = "float[n, 4, h, 6] x", "float[n, t, 6] x"
# The input, the nodes, and the ops that are left.
CASES = {
    "a batch norm, a scale and a bias after padding": (
        IMAGES,
        """p = Pad(x, around) c = Conv <group = 2> (p, w) d = BatchNormalization(c, v, b, b, v)
        e = Mul(channels, d) y = Sub(e, channels)""",
        "Conv",
    ),
    "a batch norm after a transposed convolution in groups": (
        IMAGES,
        "c = ConvTranspose <group = 2> (x, w, b) y = BatchNormalization(c, v, b, b, v)",
        "ConvTranspose",
    ),
    "a convolution that is used twice": (
        IMAGES,
        "c = Conv <group = 2> (x, w) d = Mul(c, channels) y = Add(c, d)",
        "Conv Mul Add",
    ),
    "a scale along the width": (IMAGES, "c = Conv <group = 2> (x, w) y = Mul(c, b)", "Conv Mul"),
    "zeros around a max pool": (IMAGES, "p = Pad(x, around) y = MaxPool <kernel_shape = [3, 3]> (p)", "Pad MaxPool"),
    "zeros around other pools": (
        IMAGES,
        """r = Relu(x) p = Pad(r, around) a = MaxPool <kernel_shape = [3, 3]> (p)
        c = AveragePool <kernel_shape = [3, 3]> (p) y = Add(a, c)""",
        "Relu MaxPool AveragePool Add",
    ),
    "sizes that a reshape copies": (
        ROWS,
        """s = Shape(x) i = Gather(s, zero) j = Gather(s, one) k = Unsqueeze(i, first) l = Unsqueeze(j, first)
        shape = Concat <axis = 0> (k, l, third, three) r = Reshape(x, shape) y = Transpose <perm = [0, 2, 1, 3]> (r)""",
        "Reshape Transpose",
    ),
    "sizes that change places": (
        ROWS,
        "s = Shape(x) i = Gather(s, first) j = Gather(s, second) shape = Concat <axis = 0> (j, i, six) "
        "y = Reshape(x, shape)",
        "Shape Gather Gather Concat Reshape",
    ),
    "a product, a bias and transposes": (
        "float[n, 4] x",
        "t = Transpose <perm = [1, 0]> (m) p = MatMul(x, t) y = Add(rows, p)",
        "Gemm",
    ),
    "nodes that change nothing": (
        ROWS,
        """a = Cast <to = 11> (x) c = Cast <to = 1> (a) d = Mul(unit, c) e = Dropout(d) g = Unsqueeze(e, second)
        i = Unsqueeze(g, first) j = Squeeze(i, third) k = Squeeze(j, first) l = Transpose <perm = [1, 2, 0]> (k)
        o = Transpose <perm = [2, 0, 1]> (l) p = Sin(o) q = Sin(x) r = Add(p, q) y = Identity(r)""",
        "Sin Add",
    ),
    "a cast that rounds": (ROWS, "a = Cast <to = 10> (x) y = Cast <to = 1> (a)", "Cast Cast"),
    "a slice that reverses": (
        "float[n, 6] x",
        "far = Constant <value_ints = [-9]> () y = Slice(x, any, far, second, any)",
        "Slice",
    ),
    "slices, joins and a reduction": (
        ROWS,
        """a = Slice(x, second, six, third) c = Slice(a, first, second, first) d = Concat <axis = 2> (c, c)
        e = Concat <axis = 2> (d, c) g = ReduceMax <keepdims = 0> (e, second) y = Unsqueeze(g, second)""",
        "Slice Concat ReduceMax",
    ),
    "a state of zeros": (
        ROWS,
        """s = Shape <start = 1, end = 2> (x) shape = Concat <axis = 0> (second, s, three) h = ConstantOfShape(shape)
        "", y = LSTM <hidden_size = 3> (x, lstm_w, lstm_r, "", "", h, h)""",
        "LSTM",
    ),
    "a branch that a shape decides": (
        ROWS,
        """s = Shape <start = 2> (x) wide = Equal(s, six)
        y = If(wide) <then_branch = p () => (float[] t) { k = Shape(x) r = Reshape(x, k) t = Neg(r) },
            else_branch = q () => (float[] t) { k = Abs(x) t = Sqrt(k) }>""",
        "Neg",
    ),
    "a loop": (
        ROWS,
        """same = Identity(x) y = Loop(two, yes, x) <body = step (int64 i, bool c, float[] u)
            => (bool d, float[] next) {
            d = Identity(c) half = Constant <value_float = 0.5> () a = Mul(u, half) next = Add(a, same) }>""",
        "Loop Identity Mul Add",
    ),
    "whole ops": (ROWS, "a = LayerNormalization(x, rows) y = Gelu(a)", "LayerNormalization Gelu"),
}


def optimized(tfl, model, *options):
    onnx.save(model, "m.onnx")
    report = tfl("optimize", "m.onnx", "-o", "small.onnx", "--json", *options).json
    return onnx.load("small.onnx"), report


def with_ranks(model, feeds):
    """onnx.checker wants every output to have a shape."""
    for value, result in zip(model.graph.output, in_onnxruntime(model, feeds), strict=True):
        value.type.tensor_type.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in result.shape)
    return model


def feeds_for(model, size):
    shapes = {
        x.name: [d.dim_value or size + i for i, d in enumerate(x.type.tensor_type.shape.dim)] for x in model.graph.input
    }
    return {name: f(*shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("name", CASES)
def test_rewrites(tfl, name):
    given, nodes, left = CASES[name]
    model = model_of(f"({given}) => (float[] y) {{ {nodes} }}", 20, **WEIGHTS)
    small, report = optimized(tfl, with_ranks(model, feeds_for(model, 2)))
    onnx.checker.check_model(small, full_check=True)
    assert collections.Counter(node.op_type for node in all_nodes(small.graph.node)) == collections.Counter(
        left.split()
    )
    assert report["nodes_after"] == len(left.split())
    assert (small.graph.input, small.graph.output) == (model.graph.input, model.graph.output)
    for feeds in (feeds_for(model, 1), feeds_for(model, 3)):
        assert_close(in_onnxruntime(small, feeds), in_onnxruntime(model, feeds), 1e-5)


@pytest.mark.parametrize(("width", "allowzero"), [("k", 0), ("any", 1)])
def test_an_empty_batch_is_still_reshaped(tfl, width, allowzero):
    nodes = f"""s = Shape(x) i = Gather(s, first) j = Gather(s, second) k = Mul(j, six)
        shape = Concat <axis = 0> (i, {width}) y = Reshape <allowzero = {allowzero}> (x, shape)"""
    small, _ = optimized(tfl, model_of(f"({ROWS}) => (float[] y) {{ {nodes} }}", **WEIGHTS), "--verify")
    assert in_onnxruntime(small, {"x": f(0, 2, 6)})[0].shape == (0, 12)


def test_the_logarithm_of_a_softmax_is_joined_only_under_fast_math(tfl):
    model = model_of("(float[n, 2] x) => (float[] y) { s = Softmax(x) y = Log(s) }")
    for flags, left in [([], ["Softmax", "Log"]), (["--fast-math"], ["LogSoftmax"])]:
        assert [node.op_type for node in optimized(tfl, model, *flags)[0].graph.node] == left


def _with_defaults():
    text = """(float[n, 2] x, float[2, 2] w, float gain, bool flips) => (float[] y) {
        p = MatMul(x, w) a = Mul(p, gain)
        y = If(flips) <then_branch = t () => (float[] u) { u = Neg(a) },
            else_branch = e () => (float[] v) { v = Abs(a) }>
    }"""
    return model_of(text, w=np.eye(2, dtype=np.float32), gain=np.float32(1), flips=False)


@pytest.mark.parametrize(
    "command", ["optimize -o b.onnx --verify", "optimize -o b.yaml --verify", "convert -o b.onnx", "convert -o b.yaml"]
)
def test_an_input_with_a_default_stays_one(tfl, command):
    onnx.save(_with_defaults(), "m.onnx")
    verb, *flags = command.split()
    outcome = tfl(verb, "m.onnx", *flags)
    assert outcome.code == 0 and ("lists weights as inputs" in outcome.err) == command.startswith("optimize -o b.onnx")
    others = {"w": np.float32([[0, 1], [1, 0]]), "gain": np.array(3, np.float32), "flips": np.array(True)}
    for feeds, expected in [({}, [[1, 2]]), (others, [[6, -3]])]:
        np.savez("feeds.npz", **(feeds := feeds | {"x": np.float32([[1, -2]])}))
        assert tfl("run", flags[1], "--feed", "feeds.npz", "--json").json["y"] == expected
        assert flags[1] == "b.yaml" or in_onnxruntime(Path("b.onnx"), feeds)[0].tolist() == expected


def test_the_oldest_models_list_weights_that_are_no_inputs(tfl):
    model = model_of("(float[n] x, float unit) => (float[] y) { a = Mul(x, unit) y = Neg(a) }", 8, unit=np.float32(1))
    model.ir_version = 3
    small, _ = optimized(tfl, model, "--verify")
    assert [x.name for x in small.graph.input] == ["x"] and len(small.graph.node) == 1


def test_an_input_of_the_type_optional_may_still_be_left_out(tfl):
    text = """(float[2] x, optional(float[2]) z) => (float[] y) {
        has = OptionalHasElement(z) lacks = Not(has)
        y = If(lacks) <then_branch = t () => (float[] u) { u = Neg(x) },
            else_branch = e () => (float[] v) { g = OptionalGetElement(z) v = Add(x, g) }>
    }"""
    small, _ = optimized(tfl, model_of(text), "--verify")
    x = np.float32([1, 2])
    assert [in_onnxruntime(small, {"x": x} | more)[0].tolist() for more in ({}, {"z": x})] == [[-1, -2], [2, 4]]


DRAWS = {
    "a function": "n = local.Noise(c)",
    "a function in a function": "n = local.Outer(c)",
    "a branch in a function": "n = local.Branch(c)",
    "two calls": "a = local.Noise(c) b = local.Noise(c) n = Sub(a, b)",
    "an op with a definition": "n = Bernoulli(c)",
    "a choice": "k = Multinomial <sample_size = 40> (c) n = Cast <to = 1> (k)",
    "a dropout": "n = Dropout(c, half, yes)",
    "a dropout in a function": "n = local.Drop(c, half, yes)",
    "a decided branch": """n = If(yes) <then_branch = t () => (float[] u) { u = RandomUniformLike(c) },
        else_branch = e () => (float[] v) { v = Neg(c) }>""",
    "a loop": """n = Loop(two, yes, c) <body = step (int64 i, bool go, float[] u) => (bool on, float[] next) {
        on = Identity(go) r = local.Noise(c) next = Add(u, r) }>""",
}
FUNCTIONS = [
    "Noise (a) => (b) { b = RandomNormalLike(a) }",
    "Outer (a) => (b) { r = local.Noise(a) b = Neg(r) }",
    "Drop (a, p, t) => (b) { b = Dropout(a, p, t) }",
    """Branch (a) => (b) { t = Constant <value = bool {1}> () b = If(t) <
        then_branch = p () => (float[] u) { u = RandomUniformLike(a) },
        else_branch = q () => (float[] v) { v = Neg(a) }> }""",
]


@pytest.mark.parametrize("name", DRAWS)
def test_no_draw_is_frozen(tfl, name):
    weights = {"c": np.full((1, 40), 0.5, np.float32), "half": np.float32(0.5), "yes": True, "two": 2}
    model = model_of(f"() => (float[] y) {{ {DRAWS[name]} y = Identity(n) }}", **weights)
    header = '<domain: "local", opset_import: ["": 18, "local": 1]> '
    model.functions.extend(onnx.parser.parse_function(header + text) for text in FUNCTIONS)
    optimized(tfl, model, *["--verify"] * ("dropout" not in name))
    session = pytest.importorskip("onnxruntime").InferenceSession("small.onnx")
    assert not np.array_equal(session.run(None, {}), session.run(None, {}))


def test_draws_of_one_name_in_two_branches_are_independent(tfl):
    branch = """If(yes) <then_branch = t () => (float[] u) { u = RandomUniform <shape = [3]> () },
        else_branch = e () => (float[] u) { u = RandomNormal <shape = [3]> () }>"""
    onnx.save(model_of(f"() => (float[] y) {{ a = {branch} b = {branch} y = Sub(a, b) }}", yes=True), "m.onnx")
    assert all(tfl("run", "m.onnx", "--json").json["y"])


@pytest.mark.parametrize("fault", ["default", "empty"])
def test_verify_tries_empty_inputs_and_other_defaults(tfl, monkeypatch, fault):
    def spoil(m):
        for node in m.nodes():
            if fault == "default" and node.op == "Mul":
                m.replace(node, node.inputs[0])
            elif fault == "empty" and node.op == "Slice":
                m.become(node, "Gather", [node.inputs[0], "first"])

    monkeypatch.setitem(passes._PASSES, "cse", spoil)
    text = "(float[n] x, float gain) => (float[] y) { a = Slice(x, first, second) y = Mul(a, gain) }"
    onnx.save(model_of(text, gain=np.float32(1), first=[0], second=[1]), "m.onnx")
    outcome = tfl("optimize", "m.onnx", "-o", "small.onnx", "--verify")
    assert outcome.code == 3 and ("x of [0]" if fault == "empty" else "gain of []") in outcome.err


@pytest.mark.parametrize("shape", ["n, 3, ?, ?", "n, 3, height, width", "n, 3, n, width"])
def test_made_up_inputs_get_a_height_that_the_model_takes(tfl, shape):
    text = f"""(float[{shape}] x) => (float[] y) {{
        p = MaxPool <kernel_shape = [48, 4], strides = [1, 4]> (x) y = Squeeze(p, third) }}"""
    onnx.save(model_of(text, third=[2]), "m.onnx")
    for command in ("optimize m.onnx -o small.onnx --verify", "compare m.onnx small.onnx", "show m.onnx --emit loops"):
        assert tfl(*command.split()).code == 0


def test_sizes_that_cannot_be_found_are_asked_for(tfl):
    graph = "nodes:\n  x: placeholder(float32, [null, width])\n  y: x[7000, 9000] + reshape(x, [7013, 9011])"
    outcome = tfl("optimize", "g.yaml", "--verify", graph=graph)
    assert outcome.code == 1 and "--dim width=8" in outcome.err and "--dim '?<x:0>=32'" in outcome.err
    assert tfl("show", "g.yaml", "--emit", "program", "--dim", "width=9011", "--dim", "?<x:0>=7013").code == 0


def test_all_that_describes_a_model_stays(tfl):
    model = model_of("(float[n, 6] x) => (float[n, 6] y) { [keep] a = local.Mystery(x) y = Identity(a) }")
    model.doc_string, model.producer_name, model.model_version = "reads receipts", "paddle", 7
    onnx.helper.set_model_props(model, {"character": "0\n1\n漢"})
    small, _ = optimized(tfl, model)
    assert [(node.name, node.op_type, *node.output) for node in small.graph.node] == [("keep", "Mystery", "y")]
    for part in (model, small):
        part.ClearField("graph")
    assert small == model


@pytest.mark.parametrize("output", ["small.onnx", "small.yaml"])
def test_one_name_for_two_lengths_is_not_relied_on(tfl, output):
    text = """(float[n, 2] x, float[n, 2] z) => (float[] y) {
        t = Transpose(z) p = MatMul(x, t) s = Shape <end = 1> (z) r = Reshape(s, any) k = Concat <axis = 0> (r, any)
        y = Reshape(p, k)
    }"""
    onnx.save(model_of(text, any=[-1]), "m.onnx")
    assert tfl("optimize", "m.onnx", "-o", output, "--verify").code == 0
    np.savez("feeds.npz", x=(x := f(2, 2)), z=(z := f(3, 2)))
    np.testing.assert_allclose(
        tfl("run", output, "--feed", "feeds.npz", "--json").json["y"], (x @ z.T).reshape(3, 2), 1e-5
    )


def test_verify_reads_the_file_and_a_wrong_one_is_not_kept(tfl, monkeypatch):
    def spoil(m):
        for node in (node for node in m.nodes() if node.op == "Sin"):
            m.become(node, "Cos", node.inputs)

    monkeypatch.setitem(passes._PASSES, "cse", spoil)
    onnx.save(model_of("(float[n] x) => (float[n] y) { a = Sin(x) y = Neg(a) }"), "m.onnx")
    outcome = tfl("optimize", "m.onnx", "-o", "small.onnx", "--verify")
    assert outcome.code == 3 and "a differs after optimizing" in outcome.err
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_fetch_cuts_a_model_and_outside_weights_come_along(tfl):
    model = model_of("(float[n, 6] x, float[1] z) => (float[] y) { a = MatMul(x, m) y = Add(a, z) }", m=(m := f(6, 4)))
    Path("in").mkdir()
    onnx.save(model, "in/m.onnx", save_as_external_data=True, size_threshold=0)
    assert tfl("optimize", "in/m.onnx", "-o", "small.onnx", "--fetch", "a", "--verify").code == 0
    onnx.checker.check_model("small.onnx", full_check=True)
    assert_close(in_onnxruntime(Path("small.onnx"), {"x": (x := f(3, 6))}), [x @ m])


def test_a_graph_file_becomes_a_model(tfl):
    graph = "nodes: {x: 'placeholder(float32, [batch, 3])', y: 'relu(dense(x, 4))'}"
    assert tfl("optimize", "g.yaml", "-o", "g.onnx", "--verify", graph=graph).code == 0
    assert [node.op_type for node in onnx.load("g.onnx").graph.node][-1] == "Relu"


def _wide_model(opset):
    text = """(int64[n] ids) => (float[n, 67] y) {
        e = Gather(table, ids) h = MatMul(e, first) r = Tanh(h) y = Gemm <transB = 1> (r, second, bias)
    }"""
    return model_of(text, opset, table=f(90, 64), first=f(64, 129) / 8, second=f(67, 129), bias=f(67))


@pytest.mark.parametrize(
    ("format", "opset", "share", "error"),
    [("float16", 11, 0.51, 1e-3), ("bfloat16", 17, 0.51, 8e-3), ("int8", 9, 0.29, 0.02), ("int4", 17, 0.15, 0.2)],
)
def test_quantize_reports_what_onnxruntime_finds(tfl, format, opset, share, error):
    np.savez("feeds.npz", **(feeds := {"ids": np.arange(90)}))
    small, report = optimized(tfl, model := _wide_model(opset), "--quantize", format, "--verify", "--feed", "feeds.npz")
    onnx.checker.check_model(small, full_check=True)
    (found,), (expected,) = in_onnxruntime(small, feeds), in_onnxruntime(model, feeds)
    relative = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert 0 < relative < error and report["errors"]["y"]["relative"] == pytest.approx(relative, 0.01)
    assert report["weight_bytes_after"] < share * report["weight_bytes_before"]
    assert Path("small.onnx").stat().st_size < (share + 0.05) * Path("m.onnx").stat().st_size


@pytest.mark.parametrize(("format", "opset", "share", "error"), [("int8", 11, 0.3, 0.04), ("int4", 18, 0.17, 0.2)])
def test_products_in_bytes_keep_examples_apart(tfl, format, opset, share, error):
    text = """(float[n, 64] x) => (float[n, 67] y, float[n, 129] z) {
        z = MatMul(x, other) h = MatMul(x, first) r = Tanh(h) y = Gemm <transB = 1> (r, second, bias)
    }"""
    model = model_of(text, opset, first=f(64, 129) / 8, other=f(64, 129), second=f(67, 129), bias=f(67))
    np.savez("feeds.npz", x=(x := f(9, 64)))
    small, report = optimized(tfl, model, "--quantize", format, "--precision", "int8", "--feed", "feeds.npz")
    onnx.checker.check_model(small, full_check=True)
    ops = [node.op_type for node in small.graph.node]
    assert (ops.count("MatMulInteger"), ops.count("QuantizeLinear")) == (3, 2)
    found, expected = in_onnxruntime(small, {"x": x})[0], in_onnxruntime(model, {"x": x})[0]
    relative = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert 0 < relative < error and report["errors"]["y"]["relative"] == pytest.approx(relative, 0.05)
    assert report["weight_bytes_after"] < share * report["weight_bytes_before"]
    x[0], x[1, 5], x[2] = 0, np.nan, 1e6
    y, z = in_onnxruntime(small, {"x": x})
    assert not z[0].any() and np.isnan(z[1]).all() and np.array_equal(y[3:], found[3:])


def test_a_weight_that_one_scale_a_column_would_spoil_keeps_its_float_product(tfl):
    sizes = np.where(np.arange(256) < 32, 3, 0.01).astype(np.float32)
    model = model_of("(float[n, 256] x) => (float[n, 50] y) { y = MatMul(x, w) }", 17, w=f(256, 50) * sizes[:, None])
    small, x = optimized(tfl, model, "--precision", "int8")[0], f(9, 256) * (sizes < 1)
    found, expected = (in_onnxruntime(one, {"x": x})[0] for one in (small, model))
    assert 0 < np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_a_quantized_graph_file_gives_what_run_quantize_gives(tfl):
    onnx.save(_wide_model(17), "m.onnx")
    outcome = tfl("optimize", "m.onnx", "-o", "q.yaml", "--quantize", "int8")
    assert "error of y" in outcome.out and Path("q.yaml").read_text().count("dequantize(") == 3
    expected = tfl("run", "m.onnx", "--feed", "ids=[3, 80]", "--quantize", "int8", "--json").json["y"]
    assert tfl("convert", "q.yaml", "-o", "q.onnx").code == 0
    for file, device in (("q.yaml", "numpy"), ("q.yaml", "cpu"), ("q.onnx", "numpy")):
        found = tfl("run", file, "--feed", "ids=[3, 80]", "--device", device, "--json").json["y"]
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert len({tfl("show", file, "--json").json["parameters"] for file in ("m.onnx", "q.yaml")}) == 1


def test_compare_judges_outputs_alone_across_types_and_names(tfl):
    onnx.save(model_of("(float[n, 6] x) => (float[] y) { a = Neg(x) y = Abs(a) }"), "a.onnx")
    onnx.save(model_of("(float16[n, 6] input) => (float16[] out) { a = Relu(input) out = Abs(a) }"), "b.onnx")
    assert tfl("compare", "a.onnx", "b.onnx", "--rtol", 1e-3).code == 3
    assert tfl("compare", "a.onnx", "b.onnx", "--outputs-only").code == 3
    assert tfl("compare", "a.onnx", "b.onnx", "--outputs-only", "--rtol", 1e-3).code == 0


def test_a_node_with_an_attribute_that_tfl_does_not_know_is_left_alone(tfl):
    text = "m (float[3] x) => (float[3] y) <float one = {1}> {a = Mul <saturate = 1> (x, one) y = Relu (a)}"
    onnx.save(onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>' + text), "m.onnx")
    assert tfl("optimize", "m.onnx", "-o", "o.onnx").code == 0
    assert [node.op_type for node in onnx.load("o.onnx").graph.node] == ["Mul", "Relu"]
