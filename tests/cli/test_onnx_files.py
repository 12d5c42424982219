"""The commands on ONNX files: sound ones, odd ones and damaged ones."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

from support import examples, tfl_process
from support.onnx_models import in_onnxruntime, model_of

_random = np.random.default_rng(5)
X = {"x": _random.standard_normal((2, 1, 8, 8)).astype(np.float32)}


def classifier(classes=10):
    shapes = {"conv.weight": (16, 1, 3, 3), "conv.bias": (16,), "fc.weight": (classes, 256), "fc.bias": (classes,)}
    weights = {name: _random.normal(0, 0.05, shape).astype(np.float32) for name, shape in shapes.items()}
    text = """(float[batch, 1, 8, 8] x) => (float[] logits) {
        edges = Conv <pads = [1, 1, 1, 1]> (x, "conv.weight", "conv.bias")
        normal = BatchNormalization(edges, scale, offset, mean, variance)
        active = Relu(normal)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
        features = Flatten(pooled)
        logits = Gemm <transB = 1> (features, "fc.weight", "fc.bias")
    }"""
    statistics = {
        name: _random.uniform(0.5, 1, 16).astype(np.float32) for name in ("scale", "offset", "mean", "variance")
    }
    return model_of(text, **weights, **statistics)


def saved(model, path="model.onnx", **options):
    np.savez("x.npz", **X)
    expected = in_onnxruntime(model, X)[0]
    onnx.save(model, path, **options)
    return expected


def check(tfl, file, expected, *options):
    np.testing.assert_allclose(
        tfl("run", file, "--feed", "x.npz", "--json", *options).json["logits"], expected, atol=1e-5
    )


def refusal(outcome):
    assert outcome.code == 1
    return " ".join(outcome.err.split())


@pytest.mark.parametrize("command", ["convert", "optimize"])
@pytest.mark.parametrize("output", ["m.yaml", "out/m.json"])
def test_a_written_graph_stands_alone(tfl, command, output):
    expected = saved(classifier())
    Path("out").mkdir()
    assert tfl(command, "model.onnx", "-o", output).code == 0
    Path("model.onnx").unlink()
    check(tfl, output, expected)


def test_the_other_commands_read_it(tfl):
    check(tfl, "model.onnx", saved(classifier()))
    assert tfl("validate", "model.onnx", "--strict").code == 0
    assert "[batch, 1, 8, 8]" in tfl("show", "model.onnx").out
    assert tfl("optimize", "model.onnx", "--verify").code == 0
    assert tfl("bench", "model.onnx", "--device", "numpy", "--seconds", 0.01, "--json").json["results"]


def test_weights_are_never_overwritten(tfl):
    expected = saved(classifier())
    safetensors.numpy.save_file({"mine": np.ones(2)}, "m.safetensors")
    assert tfl("convert", "model.onnx", "-o", "m.yaml", "--json").json["weights"] == "m.constants.safetensors"
    assert list(safetensors.numpy.load_file("m.safetensors")) == ["mine"]
    tfl("convert", "model.onnx", "-o", "n.yaml")
    assert tfl("optimize", "n.yaml", "-o", "n.json").code == 0
    for file in ("m.yaml", "n.yaml", "n.json"):
        check(tfl, file, expected)
    assert tfl("convert", "model.onnx", "-o", "-").code == tfl("convert", "n.yaml", "-o", "-", "--trainable").code == 2


def test_trainable_makes_variables_of_weights_but_not_of_statistics(tfl):
    expected = saved(classifier())
    tfl("convert", "model.onnx", "-o", "m.yaml", "--trainable")
    check(tfl, "m.yaml", expected, "--save", "v.safetensors")
    assert set(safetensors.numpy.load_file("v.safetensors")) == {
        *("conv.weight", "conv.bias", "fc.weight", "fc.bias", "scale", "offset")
    }


NAMES = [
    "input:0",
    "a,b",
    " padded ",
    'it\'s "x" 007',
    "true",
    "lambda",
    "0",
    "naïve/名",
    "a\\b\n",
    "x # y: [",
    "y/add_1",
]


@pytest.mark.parametrize("command", ["convert", "optimize"])
@pytest.mark.parametrize("output", ["m.yaml", "m.json"])
def test_any_name_is_kept(tfl, command, output):
    model = model_of("(float[2] x) => (float[2] y) { y = Identity(x) }")
    for part in (model.graph.node, model.graph.input, model.graph.output):
        del part[:]
    for name in NAMES:
        model.graph.node.append(onnx.helper.make_node("Neg", [name], [f"{name}{name}"]))
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, 1, ["batch size"]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(f"{name}{name}", 1, None))
    onnx.save(model, "model.onnx")
    Path("feeds.json").write_text(json.dumps({name: [i] for i, name in enumerate(NAMES)}))
    assert tfl(command, "model.onnx", "-o", output).code == 0
    assert tfl("run", output, "--feed", "feeds.json", "--json").json == {name * 2: [-i] for i, name in enumerate(NAMES)}


def test_external_data_stays_inside_the_folder(tfl, folder, tmp_path_factory):
    expected = saved(classifier(), save_as_external_data=True, location="model.data", size_threshold=0)
    check(tfl, "model.onnx", expected)
    outside = Path(shutil.move("model.data", tmp_path_factory.mktemp("outside")))
    assert "model.data does not exist" in refusal(tfl("show", "model.onnx"))
    Path("model.data").symlink_to(outside)
    assert "lies outside" in refusal(tfl("show", "model.onnx"))
    check(tfl, "model.onnx", expected, "--root", outside.parent)
    outside.write_bytes(outside.read_bytes()[:-4])
    assert "does not hold them" in refusal(tfl("show", "model.onnx", "--root", outside.parent))


def test_all_that_is_unsupported_is_listed_at_once(tfl):
    text = """(float[2] x, complex64[2] z, bool c) => (float[] y) {
        a = MaxRoiPool(x)
        b = local.Mystery(a)
        d = MaxRoiPool(b)
        w = Abs(z)
        e = Cast <to = 8> (x)
        f = Relu <speed = 2> (x)
        g = If(c) <then_branch = p () => (float[] t) { t = StringSplit(x) },
            else_branch = q () => (float[] u) { u = Neg(x) }>
        y = Sum(d, w, e, f, g)
    }"""
    onnx.save(model_of(text), "model.onnx")
    assert (
        "Cast to string; MaxRoiPool (2 times); Relu with the attribute speed; StringSplit; "
        "an input of the type complex64 to Abs; local.Mystery"
    ) in refusal(tfl("run", "model.onnx"))


def _lying(model):
    model.graph.initializer[0].dims[0] = 2**40


def _cyclic(model):
    model.graph.node[0].input[0] = "logits"


def _recursive(model):
    model.CopyFrom(
        model_of("""(float[2] x) => (float[] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a) }""")
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_lying, "the data of the tensor conv.weight is not float32 [1099511627776, 1, 3, 3]"),
        (_cyclic, "needs logits, which nothing computes before it"),
        (_recursive, "past the limit"),
        (lambda model: model.Clear(), "it is empty"),
        (lambda model: setattr(model.opset_import[0], "version", 6), "tfl reads opsets from 7"),
        (lambda model: setattr(model.opset_import[0], "version", 999), 'pip install "onnx>'),
        (lambda model: model.graph.node[3].ClearField("attribute"), "its MaxPool node pooled is not valid"),
    ],
)
def test_a_faulty_model(tfl, spoil, message):
    spoil(model := classifier())
    Path("model.onnx").write_bytes(model.SerializeToString())
    assert message in refusal(tfl("show", "model.onnx"))


def test_damaged_bytes_give_no_traceback(tfl):
    """The fixture fails on an internal error."""
    model = classifier(1)
    for tensor in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    del model.graph.initializer[4:], model.graph.initializer[:3]
    data, random = model.SerializeToString(), np.random.default_rng(0)
    for length in range(1, len(data) - 60, 23):
        Path("model.onnx").write_bytes(data[:length])
        assert "damaged" in refusal(tfl("validate", "model.onnx"))
    for _ in range(150):
        changed = bytearray(data)
        changed[random.integers(len(data))] = random.integers(256)
        Path("model.onnx").write_bytes(changed)
        assert tfl("validate", "model.onnx").code in (0, 1)


def test_without_the_extra(tfl):
    saved(classifier())
    Path("hidden").mkdir()
    Path("hidden/onnx.py").write_text("raise ModuleNotFoundError(name='onnx')")
    assert "install the extra onnx: " in refusal(tfl_process("show", "model.onnx", env={"PYTHONPATH": "hidden"}))


def test_the_guide_to_onnx_models(tfl):
    script = "".join(examples("docs/importing.md", "sh")).replace(" && ", "\n")
    outcomes = {}
    for command in re.findall(r"^(?:cat .*?^EOF|tfl [^\n]*)$", script, re.DOTALL | re.MULTILINE):
        if command.startswith("cat"):
            subprocess.run(["sh", "-c", command], check=True)
        else:
            outcome = outcomes[command.split()[1]] = tfl(*shlex.split(command)[1:], "--json")
            assert outcome.code == 0, outcome.err
    assert outcomes["eval"].json["accuracy"] > 0.9
    digits = np.load("digits/digits.npz")
    scores = in_onnxruntime(Path("tuned.onnx"), {"image": digits["image"].reshape(-1, 8, 8, 1).astype(np.float32)})[0]
    assert (scores.argmax(1) == digits["label"]).mean() > 0.9


def test_optimize_keeps_the_sizes_that_a_reshape_copies(tfl):
    text = "(float[n, 4, 6] x) => (float[] y) { a = Reshape(x, first) y = Reshape(a, second) }"
    onnx.save(model_of(text, first=[0, 2, 3, 4], second=[0, 0, -1]), "model.onnx")
    assert tfl("optimize", "model.onnx", "-o", "m.yaml", "--verify").code == 0
    assert "[n, 2, 12]" in tfl("show", "m.yaml").out


def test_a_small_bfloat16_weight(tfl):
    weight = np.array([1.5, -0.1], ml_dtypes.bfloat16)
    onnx.save(model_of("() => (float[2] y) {y = Cast <to = 1> (w)}", w=weight), "m.onnx")
    assert tfl("run", "m.onnx", "--json").json["y"] == pytest.approx(weight.astype(float), 1e-7)
