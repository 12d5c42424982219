"""GraphDef files, written here without TensorFlow."""

import contextlib
import math
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from tensorboard.compat.proto import graph_pb2, types_pb2
from tensorboard.util.tensor_util import make_tensor_proto

from support import ROOT, assert_close, session_of
from tfl.engine.graph.build import build_graph
from tfl.graphio.diagnostics import TflError
from tfl.graphio.importers.tensorflow.rules import RULES
from tfl.graphio.models import read_document

FLOAT, INT, BOOL = (f"type: DT_{name}" for name in ("FLOAT", "INT32", "BOOL"))


def node(name, op, *inputs, **attrs):
    """A node as text. An attribute is an array, or the text of its value."""
    values = {
        key: value if isinstance(value, str) else f"tensor {{ {make_tensor_proto(value)} }}"
        for key, value in attrs.items()
    }
    fields = [f'input: "{source}"' for source in inputs]
    fields += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in values.items()]
    return f'node {{ name: "{name}" op: "{op}" {" ".join(fields)} }}\n'


def const(name, value, dtype=np.float32, after=()):
    return node(name, "Const", *after, value=np.array(value, dtype))


def shape(*sizes):
    return f"shape {{ {' '.join(f'dim {{ size: {size} }}' for size in sizes)} }}"


def ints(*values):
    return f"list {{ i: {list(values)} }}"


def function(name, arguments, results, *nodes):
    signature = [f'input_arg {{ name: "{argument}" }}' for argument in arguments]
    signature += [f'output_arg {{ name: "r{i}" }}' for i in range(len(results))]
    returns = [f'ret {{ key: "r{i}" value: "{result}" }}' for i, result in enumerate(results)]
    body = "".join(nodes).replace("node {", "node_def {")
    return f'function {{ signature {{ name: "{name}" {" ".join(signature)} }} {body} {" ".join(returns)} }}'


def called(name):
    return f'func {{ name: "{name}" }}'


def binary(text):
    return text_format.Parse(text, graph_pb2.GraphDef()).SerializeToString()


FILTERS = np.random.default_rng(0).normal(size=(2, 2, 3, 4)).astype(np.float32)
NETWORK = (
    node("image", "Placeholder", dtype=FLOAT, shape=shape(-1, 3, 4, 4))
    + const("conv/w", FILTERS)
    + const("conv/b", [1, 2, 3, 4])
    + const("variance", [1, 4, 9, 16])
    + node("conv", "Conv2D", "image", "conv/w", strides=ints(1, 1, 2, 2), padding='s: "VALID"', data_format='s: "NCHW"')
    + node(
        "norm",
        "FusedBatchNormV3",
        *("conv", "conv/b", "conv/b", "variance", "variance"),
        is_training="b: false",
        epsilon="f: 0",
        data_format='s: "NCHW"',
    )
    + const("axis", 1, np.int32)
    + node("halves", "Split", "axis", "norm:0", num_split="i: 2")
    + node("class", "Relu", "halves:1")
)
COUNTER = (
    node("count", "VariableV2", dtype=FLOAT, shape=shape())
    + const("ten", 10)
    + node("count/Assign", "Assign", "count", "ten")
    + node("count/read", "Identity", "count")
    + node("init", "NoOp", "^count/Assign")
    + node("bump", "AssignAdd", "count", "ten")
    + node("before", "Neg", "count/read")
    + node("after", "Neg", "count/read", "^bump")
    + node("file", "Const", value=np.array("model.ckpt"), dtype="type: DT_STRING")
    + node("save", "SaveV2", "file", "file", "file", "count")
)
# Both double x until it passes 100, and then negate it if `flip`.
_INPUTS = node("x", "Placeholder", dtype=FLOAT) + node("flip", "Placeholder", dtype=BOOL) + const("limit", 100)
FUNCTIONS = (
    _INPUTS
    + node("loop", "While", "limit", "x", cond=called("below"), body=called("step"))
    + node("choice", "If", "flip", "loop:1", then_branch=called("negated"), else_branch=called("same"))
    + node("y", "PartitionedCall", "choice", f=called("same"))
    + "library {"
    + function("below", ["limit", "v"], ["less:z:0"], node("less", "Less", "v", "limit"))
    + function("step", ["limit", "v"], ["limit", "call:r0:0"], node("call", "twice", "v"))
    + function("twice", ["v"], ["return:z:0"], node("return", "AddV2", "v", "v"))
    + function("negated", ["v"], ["state:y:0"], node("state", "Neg", "v"))
    + function("same", ["v"], ["v"])
    + "}"
)
SWITCHES = (
    _INPUTS
    + node("loop/Enter", "Enter", "x", frame_name='s: "loop"')
    + node("loop/limit", "Enter", "limit", frame_name='s: "loop"', is_constant="b: true")
    + node("loop/Merge", "Merge", "loop/Enter", "loop/Next")
    + node("loop/Less", "Less", "loop/Merge", "loop/limit")
    + node("loop/LoopCond", "LoopCond", "loop/Less")
    + node("loop/Switch", "Switch", "loop/Merge", "loop/LoopCond")
    + node("loop/v", "Identity", "loop/Switch:1")
    + const("loop/two", 2, after=["^loop/v"])
    + node("loop/Mul", "Mul", "loop/v", "loop/two")
    + node("loop/Next", "NextIteration", "loop/Mul")
    + node("loop/Exit", "Exit", "loop/Switch")
    + node("cond/Switch", "Switch", "loop/Exit", "flip")
    + node("cond/Neg", "Neg", "cond/Switch:1")
    + node("cond/Merge", "Merge", "cond/Neg", "cond/Switch")
    + node("y", "Identity", "cond/Merge")
)


def network_by_hand(image):
    convolved = np.einsum("bcyixj,ijco->boyx", image.reshape(-1, 3, 2, 2, 2, 2), FILTERS)
    b, variance = np.float32([[1, 2, 3, 4], [1, 4, 9, 16]])[:, :, None, None]
    return np.maximum((convolved - variance) / np.sqrt(variance) * b + b, 0)[:, 2:]


@pytest.mark.parametrize("file", ["m.pbtxt", "m.pb", "text.pb"])
def test_a_frozen_network_runs_and_converts(tfl, file):
    Path(file).write_bytes(binary(NETWORK) if file == "m.pb" else NETWORK.encode())
    np.save("image.npy", image := np.random.default_rng(1).normal(size=(5, 3, 4, 4)).astype(np.float32) * 9)
    assert tfl("convert", file, "-o", "m.yaml").code == tfl("validate", "--strict", "m.yaml").code == 0
    for graph in (file, "m.yaml"):
        results = tfl("run", graph, "--feed", "image=@image.npy", "--json").json
        assert list(results) == ["class"]
        assert_close(np.float32(results["class"]), network_by_hand(image))


def test_trainable_weights_leave_out_a_batch_norms_statistics(folder):
    Path("m.pbtxt").write_text(NETWORK)
    assert list(build_graph(read_document("m.pbtxt", trainable=True)).variables) == ["conv/w", "conv/b"]


def test_variables_start_from_their_initializers_and_control_inputs_order_reads(tfl):
    Path("m.pbtxt").write_text(COUNTER)
    steps = tfl("run", "m.pbtxt", "--steps", 2, "--json").lines
    assert steps == [{"before": -10, "after": -20}, {"before": -20, "after": -30}]
    assert tfl("run", "m.pbtxt", "--fetch", "init", "--fetch", "count", "--json").json == {"init": None, "count": 10}


@pytest.mark.parametrize("text", [FUNCTIONS, SWITCHES], ids=["functions", "switches"])
def test_control_flow(tfl, text):
    Path("m.pb").write_bytes(binary(text))
    assert tfl("convert", "m.pb", "-o", "m.yaml").code == 0
    for file, x, flip, y in (("m.pb", 3, "true", -192), ("m.yaml", 3, "false", 192), ("m.pb", 101, "false", 101)):
        assert tfl("run", file, "--feed", f"x={x}", "--feed", f"flip={flip}", "--json").json == {"y": y}


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        ("dtype: DT_INT8 SHAPE int_val: [-1, 2]", np.int8([-1, 2, 2])),
        ("dtype: DT_HALF SHAPE half_val: 15872", np.float16([1.5] * 3)),
        ("dtype: DT_BOOL SHAPE", np.zeros(3, bool)),
        ("dtype: DT_FLOAT SHAPE float_val: [0.1, -inf, nan]", np.float32([0.1, -np.inf, np.nan])),
        ("dtype: DT_UINT64 SHAPE uint64_val: 18446744073709551615", np.uint64([2**64 - 1] * 3)),
        ('dtype: DT_STRING SHAPE string_val: ["it\'s", "x + 1"]', np.array(["it's", "x + 1", "x + 1"], "T")),
    ],
)
def test_the_ways_to_list_a_constant(folder, tensor, expected):
    value = f"tensor {{ {tensor.replace('SHAPE', 'tensor_' + shape(3))} }}"
    Path("m.pbtxt").write_text(node("c", "Const", value=value))
    assert_close(session_of(build_graph(read_document("m.pbtxt"))).run(["c"])["c"], expected, 0)


def test_all_that_is_unsupported_is_listed_at_once(tfl):
    Path("m.pbtxt").write_text(
        FUNCTIONS.replace('op: "Neg"', 'op: "Digamma"')
        + node("jpeg", "DecodeJpeg", "x")
        + node("z", "Cast", "x", DstT=f"type: {types_pb2.DT_COMPLEX64}")
        + node("lone", "Switch", "x", "flip")
        + node("pool", "MaxPool", "x", ksize=ints(1, 1, 1, 2), strides=ints(1, 1, 1, 2), padding='s: "SAME"')
    )
    outcome = tfl("validate", "m.pbtxt")
    expected = "Cast of type complex64; DecodeJpeg; Digamma; MaxPool across the batch or the channels; Switch"
    assert outcome.code == 1 and expected in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no nodes"),
        (binary(NETWORK)[:-9], "is damaged"),
        (b"\x08\x01\x12\x02\x0a\x00", "is no SavedModel"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (binary(node("y", "Relu", "x")), "it uses x, and has no such node"),
        (binary(node("y", "Relu")), "Relu node y is malformed: it lacks an input"),
        (binary(node("a", "Identity", "b") + node("b", "Relu", "a")), "cycle"),
        (binary(FUNCTIONS.replace('op: "AddV2"', 'op: "twice"')), "twice calls itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_cannot_be_read(tfl, data, message):
    Path("m.pb").write_bytes(data)
    outcome = tfl("run", "m.pb")
    assert outcome.code == 1 and message in outcome.err


def test_the_folder_of_a_saved_model_is_known_for_one(tfl):
    Path("saved_model.pb").write_bytes(b"\x08\x01\x12\x02\x0a\x00")
    assert "with its variables folder" in tfl("run", ".").err


def test_a_missing_extra_is_named(tfl, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("tfl.graphio.importers.tensorflow", "tensorboard."))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "install the extra graphdef: " in tfl("run", "m.pb").err


def scrambled(text, rng):
    """A graph that still parses, with a node's op, inputs or attributes changed."""
    graph = text_format.Parse(text, graph_pb2.GraphDef())
    nodes = [*graph.node, *(inner for function in graph.library.function for inner in function.node_def)]
    for victim, other in (rng.sample(nodes, 2) for _ in range(rng.randint(1, 2))):
        match rng.randrange(5):
            case 0:
                victim.op = rng.choice([other.op, rng.choice(list(RULES))])
            case 1:
                del victim.input[-1:]
            case 2:
                victim.input.insert(0, rng.choice(["", "^"]) + other.name + rng.choice(["", ":1"]))
            case 3 if victim.attr and other.attr:
                victim.attr[rng.choice(sorted(victim.attr))].MergeFrom(other.attr[rng.choice(sorted(other.attr))])
            case _:
                victim.attr.clear()
    return graph.SerializeToString()


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_damage_gives_errors_and_never_a_crash(folder, count):
    rng, refused = random.Random(0), 0
    for text in [NETWORK, COUNTER, FUNCTIONS, SWITCHES] * count:
        data = bytearray(scrambled(text, rng))
        if rng.random() < 0.3:
            data[rng.randrange(len(data))] = rng.randrange(128)
        Path("m.pb").write_bytes(data)
        refused += 1
        with contextlib.suppress(TflError):
            build_graph(read_document("m.pb", trainable=rng.random() < 0.5))
            refused -= 1
    assert 2 * count < refused < 4 * count


def test_the_guide_lists_every_op():
    words = (ROOT / "docs" / "graphdef.md").read_text("utf-8").replace("`", " ").split()
    assert RULES.keys() - set(words) == set()


@pytest.mark.parametrize(("dtype", "tolerance"), [("FLOAT", 1e-5), ("DOUBLE", 3e-7)])
def test_erfc_keeps_its_digits_in_the_tail(tfl, dtype, tolerance):
    Path("m.pbtxt").write_text(node("x", "Placeholder", dtype=f"type: DT_{dtype}") + node("y", "Erfc", "x"))
    x = (np.arange(-12, 36) / 4).tolist()
    found = tfl("run", "m.pbtxt", "--feed", f"x={x}", "--json").json["y"]
    np.testing.assert_allclose(found, list(map(math.erfc, x)), tolerance)


@pytest.mark.parametrize(
    ("sizes", "fed", "fits"),
    [((-1, 2), [[1, 2]], True), ((-1, 2), [[1, 2, 3]], False), ((-1, 2), [1, 2], False), ((), 1, True)],
)
def test_ensure_shape_checks(tfl, sizes, fed, fits):
    text = node("x", "Placeholder", dtype=FLOAT) + node("y", "EnsureShape", "x", shape=shape(*sizes))
    Path("m.pbtxt").write_text(text)
    outcome = tfl("run", "m.pbtxt", "--feed", f"x={fed}", "--json")
    assert outcome.json["y"] == fed if fits else "EnsureShape" in outcome.err
