"""Imported models against onnxruntime."""

import collections
import itertools
import wave

import numpy as np
import onnx
import pytest

from support import DEVICES, assert_close, finite_differences, session_of
from support.onnx_cases import imported, run_graph
from support.onnx_models import in_onnxruntime, kokoro, minilm, model_of, piper, with_random_weights
from tfl.engine.graph.build import build_graph
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.graphio.models import read_document

LIGHT = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512"
_random = np.random.default_rng(3)


def f(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def agrees(model, *feed_sets, device="numpy"):
    graph = imported(model)
    for feeds in feed_sets:
        results, plan = run_graph(graph, feeds, device)
        assert_close(results, in_onnxruntime(model, feeds), 1e-4, str(model.graph.node[0]))
    return plan


@pytest.mark.parametrize(
    ("name", "device"),
    [
        pytest.param(name, device, marks=() if (name, device) == ("shufflenet", "numpy") else pytest.mark.slow)
        for name in LIGHT.split()
        for device in DEVICES
    ],
)
def test_architectures(name, device):
    model = with_random_weights(name)
    if (last := model.graph.node[-1]).op_type == "Softmax":  # Logits show a mistake that probabilities may hide.
        model.graph.output.add(name=last.input[0])
    feeds = {model.graph.input[0].name: f(1, 3, 224, 224)}
    results, plan = run_graph(imported(model), feeds, device)
    for actual, expected in zip(results, in_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-3, 1e-4 * np.abs(expected).max())
    assert plan.fallbacks == []


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_minilm(device):
    pytest.importorskip("tokenizers")
    path, feeds = minilm()
    (actual,), plan = run_graph(build_graph(read_document(path)), feeds, device)
    np.testing.assert_allclose(actual, in_onnxruntime(path, feeds)[0], 0, 1e-4)
    assert plan.fallbacks == []


# Kokoro takes the phases of frequencies that are nearly silent, which rounding decides. Two of onnxruntime's own levels
# of optimization differ by 76% for that reason, so that spectrum is fed.
NOISE = {piper: [], kokoro: ["/decoder/decoder/generator/Concat_3_output_0"]}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["numpy", "cpu"])
@pytest.mark.parametrize("voice", [piper, kokoro])
def test_a_voice_speaks_as_in_onnxruntime(tfl, voice, device):
    path, feeds = voice()
    model = onnx.load(path)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in NOISE[voice])
    expected, *noise = in_onnxruntime(model, feeds)
    np.savez("feeds.npz", **feeds, **dict(zip(NOISE[voice], noise, strict=True)))
    outcome = tfl("run", path, "--feed", "feeds.npz", "--device", device, "-o", "y.wav", "--sample-rate", 22050)
    assert outcome.code == 0, outcome.err
    with wave.open("y.wav") as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
    assert sound.size == expected.size and np.linalg.norm(sound - expected.ravel().clip(-1, 1)) < 0.01 * np.linalg.norm(
        expected
    )


CHANNELS_FIRST = """(float[n, 4, h, w] x) => (float[] y)
    <int64[8] around = {0, 0, 1, 0, 0, 0, 0, 1}, float[4] twice = {1, 1, 2, 2}> {
  a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
  b = BatchNormalization(a, scale, b1, b1, scale)
  c = Relu(b)
  d = Conv(c, w2)
  e = Add(c, d)
  p = Pad(e, around)
  q = MaxPool <kernel_shape = [2, 2]> (p)
  r = Concat <axis = 1> (q, c)
  s1, s2 = Split <axis = 1, num_outputs = 2> (r)
  gate = GlobalAveragePool(s2)
  t = Mul(s1, gate)
  u = Resize(t, "", twice)
  v = Conv <strides = [2, 2]> (u, w2)
  y = GlobalMaxPool(v)
}"""


@pytest.mark.parametrize("device", DEVICES)
def test_channels_first_images_are_turned_once_and_batch_norm_is_folded(device):
    model = model_of(CHANNELS_FIRST, w1=f(8, 4, 3, 3), b1=f(8), scale=np.abs(f(8)) + 0.5, w2=f(8, 8, 1, 1))
    instrs = agrees(model, {"x": f(2, 4, 6, 5)}, device=device).program.instrs
    assert sum(i.prim == "transpose" and i.attrs["order"][-1] != 3 for i in instrs) == 1
    assert collections.Counter(i.prim for i in instrs if i.origin and i.origin.owner in "ab") == {
        "transpose": 1, "conv": 1, "add": 1, "constant": 2
    }  # fmt: skip


def test_gradients_pass_through_channels_first_images():
    weights = {"w1": f(8, 4, 3, 3), "b1": f(8), "scale": np.abs(f(8)) + 0.5, "w2": f(8, 8, 1, 1)}
    weights = {name: array.astype(np.float64) for name, array in weights.items()}
    document = imported(model_of(CHANNELS_FIRST.replace("float[n", "double[n"), **weights), trainable=True).document
    document.replace_node("y", "[reduce_sum(v), gradients(reduce_sum(v), w1)]")
    session, x = session_of(build_graph(document)), f(2, 4, 6, 5)
    slopes, positions = session.run(["y"], {"x": x})["y"][1], [0, 50, 287]
    expected = finite_differences(lambda w: session.run(["y"], {"x": x, "w1": w})["y"][0], weights["w1"], positions)
    np.testing.assert_allclose(slopes.ravel()[positions], expected, 1e-5)


def _windows():
    """Attributes for a window of 3 x 2."""
    paddings = ["pads = [0, 0, 0, 0]", "pads = [2, 0, 1, 1]", 'auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"']
    for strides, padding in itertools.product(("[1, 1]", "[3, 2]"), paddings):
        yield f"kernel_shape = [3, 2], strides = {strides}, {padding}"
    yield "kernel_shape = [3, 2], strides = [2, 3], pads = [1, 1, 0, 0], dilations = [2, 3]"


@pytest.mark.parametrize("declared", ["[n, 4, h, w]", "[2, 4, 8, 7]"])
@pytest.mark.parametrize(
    "node",
    [
        "Conv <group = 2, {}> (x, filters)",
        "ConvTranspose <group = 2, {}> (x, filters)",
        "MaxPool <ceil_mode = 1, {}> (x)",
        "AveragePool <ceil_mode = 1, {}> (x)",
        "AveragePool <count_include_pad = 1, {}> (x)",
        "LpPool <p = 3, {}> (x)",
    ],
)
def test_windows(node, declared):
    for window in _windows():
        text = f"(float{declared} x) => (float[] y) {{ y = {node.format(window)} }}"
        agrees(model_of(text, 19, filters=f(4, 2, 3, 2)), {"x": f(2, 4, 8, 7)})


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
@pytest.mark.parametrize("mode", ['"nearest"', '"nearest", nearest_mode = "floor"', '"linear"', '"cubic"'])
def test_resize(mode, coordinates):
    for inputs in ('x, "", scales', 'x, "", "", sizes'):
        node = f'Resize <mode = {mode}, coordinate_transformation_mode = "{coordinates}"> ({inputs})'
        given = {"scales": np.array([1, 1, 0.7, 2.5], np.float32), "sizes": np.array([1, 2, 14, 9])}
        model = model_of(f"(float[1, 2, h, w] x) => (float[] y) {{ y = {node} }}", **given)
        agrees(model, {"x": f(1, 2, 6, 21)}, {"x": f(1, 2, 10, 3)})


@pytest.mark.parametrize(
    ("node", "gates"),
    [
        ('RNN <activations = ["LeakyRelu", "Softsign"], activation_alpha = [0.3], {}> (x, w, r, b, lengths, h)', 1),
        ("GRU <{}> (x, w, r, b, lengths, h)", 3),
        ("GRU <linear_before_reset = 1, clip = 0.8, {}> (x, w, r)", 3),
        ("LSTM <{}> (x, w, r, b, lengths, h, h, peepholes)", 4),
        ("LSTM <input_forget = 1, clip = 0.8, {}> (x, w, r, b)", 4),
    ],
)
def test_recurrences(node, gates):
    node = node.format('direction = "bidirectional", hidden_size = 5')
    weights = {"w": f(2, 5 * gates, 3), "r": f(2, 5 * gates, 5), "b": f(2, 10 * gates), "peepholes": f(2, 15)}
    text = f"(float[t, n, 3] x, int32[n] lengths, float[2, n, 5] h) => (float[] y, float[] z) {{ y, z = {node} }}"
    agrees(model_of(text, **weights), {"x": f(4, 3, 3), "lengths": np.array([4, 1, 2], np.int32), "h": f(2, 3, 5)})


GRAPHS = {
    "a branch that sizes decide": """{
        sizes = Shape <start = -1> (x)
        thin = Equal(sizes, one)
        z = If(thin) <then_branch = a () => (float[] t) { t = Squeeze(x, one) },
            else_branch = b () => (float[] e) { e = Neg(x) }>
        y = Softmax(z)
    }""",
    "a shape from a branch": """{
        sizes = Shape(x)
        width = Gather(sizes, one)
        thin = Equal(width, one)
        count = If(thin) <then_branch = a () => (int64[1] t) { t = Add(width, one) },
            else_branch = b () => (int64[1] e) { e = Identity(width) }>
        both = Concat <axis = 0> (count, one)
        y = Tile(x, both)
    }""",
    "a loop that its data ends, around a branch": """{
        y = Loop(many, yes, x) <body = step (int64 i, bool c, float[] v) => (bool more, float[] next) {
            size = Abs(v)
            total = ReduceSum <keepdims = 0> (size)
            more = Less(total, limit)
            odd = Mod(i, two)
            flips = Cast <to = 9> (odd)
            next = If(flips) <then_branch = a () => (float[] t) { t = Add(v, v) },
                else_branch = b () => (float[] e) { e = Sub(x, size) }>
        }>
    }""",
    "a loop that stacks results": """{
        sizes = Shape(x)
        rows = Gather(sizes, zero)
        last, y = Loop(rows, yes, limit)
            <body = step (int64 i, bool c, float v) => (bool more, float next, float[] out) {
            more = Identity(c)
            row = Gather(x, i)
            next = Sqrt(v)
            out = Mul(row, next)
        }>
    }""",
    "a loop that stacks results until its data ends it": """{
        last, y = Loop("", yes, x) <body = step (int64 i, bool c, float[] v) => (bool more, float[] next, float[] out) {
            next = Add(v, v)
            out = Abs(next)
            total = ReduceSum <keepdims = 0> (out)
            more = Less(total, limit)
        }>
    }""",
    "a loop whose state grows": """{
        last, sizes = Loop(many, yes, x)
            <body = step (int64 i, bool c, float[] v) => (bool more, float[] next, float[] out) {
            mean = ReduceMean(v, rows_axis)
            next = Concat <axis = 0> (v, mean)
            shape = Shape(next)
            rows = Gather(shape, zero)
            out = Cast <to = 1> (rows)
            more = Less(out, limit)
        }>
        column = Unsqueeze(sizes, one)
        total = ReduceSum(column)
        y = Mul(last, total)
    }""",
    "a loop that appends to a sequence": """{
        start = SequenceConstruct(x)
        list = Loop(two, yes, start)
            <body = step (int64 i, bool c, seq(float[]) s) => (bool more, seq(float[]) longest) {
            more = Identity(c)
            by = Cast <to = 1> (i)
            item = Add(x, by)
            longer = SequenceInsert(s, item)
            other = Sin(item)
            longest = SequenceInsert(longer, other)
        }>
        third = SequenceAt(list, two)
        all = SequenceInsert(list, third)
        y = ConcatFromSequence <axis = -1> (all)
    }""",
    "branches of different sizes": """{
        total = ReduceSum <keepdims = 0> (x)
        small = Less(total, limit)
        y = If(small) <then_branch = a () => (float[] t) { t = Concat <axis = 0> (x, x) },
            else_branch = b () => (float[] e) { e = Identity(x) }>
    }""",
    "distinct columns": """{
        signs = Sign(x)
        columns, where, which, counts = Unique <axis = 1, sorted = 0> (signs)
        chosen = Gather <axis = 1> (x, where)
        weights = Cast <to = 1> (counts)
        weighted = Mul(chosen, weights)
        y = Gather <axis = 1> (weighted, which)
    }""",
    "a backward scan of the last axis": """{
        first = ReduceSum <keepdims = 0> (x, one)
        last, y = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [1],
            body = step (float[] sum, float[] item) => (float[] next, float[] out)
                { next = Add(sum, item) out = Sin(next) }>
    }""",
    "functions with attributes and missing inputs": """{
        z = local.Leaky <slope = 0.3> (x)
        y = local.Leaky(z, limit)
    }
    <domain: "local", opset_import: ["": 18]> Leaky <slope: float = 0.5> (v, least) => (out) {
        bent = LeakyRelu <alpha: float = @slope> (v)
        out = Clip(bent, "", least)
    }""",
    "sequences": """{
        parts = SplitToSequence <keepdims = 0> (x)
        second = SequenceAt(parts, zero)
        longer = SequenceInsert(parts, second)
        shorter = SequenceErase(longer, zero)
        y = ConcatFromSequence <axis = 1, new_axis = 1> (shorter)
    }""",
    "a mask that decides a shape": """{
        signs = Relu(x)
        places = NonZero(signs)
        rows = Transpose(places)
        y = GatherND(x, rows)
    }""",
    "backward slices and negative indices": """{
        far = Constant <value_ints = [-9223372036854775808]> ()
        back = Neg(one)
        flipped = Slice(x, back, far, one, back)
        y = Gather(flipped, back)
    }""",
    "onnxruntime's fused ops": """{
        rows = Transpose(x)
        stack = Unsqueeze(rows, one)
        a = com.microsoft.BiasGelu(stack, scale)
        b = com.microsoft.FastGelu(a)
        c = com.microsoft.QuickGelu(b)
        d, "", "", sum = com.microsoft.SkipLayerNormalization <epsilon = 0.01> (c, stack, scale, scale, scale)
        e = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.01> (d, sum, scale)
        y = SimplifiedLayerNormalization <epsilon = 0.1> (e, scale)
    }""",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graphs(name):
    constants = {"zero": 0, "one": [1], "rows_axis": [0], "two": 2, "many": 50, "yes": True}
    constants |= {"limit": np.float32(40), "scale": f(3)}
    model = model_of(f"(float[3, width] x) => (float[] y) {GRAPHS[name]}", **constants)
    agrees(model, {"x": f(3, 1)}, {"x": f(3, 4)})
    if "loop" in name or "scan" in name:
        agrees(model, {"x": f(3, 4)}, device="opencl")


PYRAMID = """(float[1, 3, h, w] x) => (float[] y) {
    a = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, filters)
    b = MaxPool <auto_pad = "SAME_LOWER", kernel_shape = [2, 2], strides = [2, 2]> (a)
    c = AveragePool <ceil_mode = 1, kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (b)
    sizes = Shape(a)
    up = Resize <mode = "nearest"> (c, "", "", sizes)
    sum = Add(a, up)
    wide = Resize <mode = "linear"> (sum, "", scales)
    shape = Shape(x)
    floats = Cast <to = 1> (shape)
    scaled = Mul(floats, scales)
    rounded = Floor(scaled)
    target = Cast <to = 7> (rounded)
    y = Resize <mode = "cubic"> (wide, "", "", target)
}"""


def test_one_compilation_serves_a_pyramid_of_any_size():
    model = model_of(PYRAMID, filters=f(3, 3, 3, 3), scales=np.float32([1, 1, 1.5, 0.5]))
    session, plans = session_of(imported(model)), []
    session.opening, session.on_compile = Opening.ALL, plans.append
    for shape in [(32, 40), (33, 47), (50, 21), (18, 18), (67, 14)]:
        feeds = {"x": f(1, 3, *shape)}
        assert_close(session.run(["y"], feeds)["y"], in_onnxruntime(model, feeds)[0], 1e-4, str(shape))
    assert len(plans) == 1
