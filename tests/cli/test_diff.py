"""`tfl diff` finds what was planted, and nothing else."""

import json
import re

import numpy as np
import onnx
import pytest

from support import SAMPLES
from support.onnx_models import model_of

_random = np.random.default_rng(4)
WEIGHTS = {
    f"{kind}{i}": _random.standard_normal(shape, np.float32)
    for i in range(4)
    for kind, shape in (("w", (6, 6)), ("b", 6))
}
LAYER = "p{0} = MatMul(h{0}, w{0}) q{0} = Add(p{0}, b{0}) r{0} = Relu(q{0}) h{1} = Add(r{0}, h{0})"
TEXT = f"(float[n, 6] h0) => (float[] y) {{ {' '.join(LAYER.format(i, i + 1) for i in range(4))} y = Softmax(h4) }}"


def changes(tfl, text=TEXT, renames=False, **weights):
    onnx.save(model_of(TEXT, **WEIGHTS), "a.onnx")
    model = model_of(text, **WEIGHTS | weights)
    if renames:
        for node in model.graph.node:
            for side in (node.input, node.output):
                side[:] = [f"new/{name[::-1]}" for name in side]
        for value in (*model.graph.input, *model.graph.output, *model.graph.initializer):
            value.name = f"new/{value.name[::-1]}"
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
        model.graph.initializer.sort(key=lambda tensor: tensor.name)
    onnx.save(model, "b.onnx")
    found = tfl("diff", "a.onnx", "b.onnx", "--json").json["changes"]
    return [
        (x["kind"], x["node"][4:][::-1] if x["node"][:4] == "new/" else x["node"], x["before"], x["after"])
        for x in found
    ]


@pytest.mark.parametrize("renames", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", []),
        ("Relu(q2)", "Tanh(q2)", [("op", "r2", "relu", "tanh")]),
        ("r1 = Relu(q1)", "s = Relu(q1) r1 = Sin(s)", [("added", "r1", None, "sin")]),
        ("Softmax(", "Softmax <axis = 0> (", [("setting", "y", "softmax(logits=_)", "softmax(axis=0, logits=_)")]),
    ],
)
def test_a_planted_op(tfl, renames, old, new, expected):
    assert changes(tfl, TEXT.replace(old, new), renames) == expected


@pytest.mark.parametrize("renames", [False, True])
def test_a_planted_weight_and_shape(tfl, renames):
    nudged = WEIGHTS["w1"].copy()
    nudged[2, 3] += 0.25
    assert changes(tfl, renames=renames, w1=nudged) == [("weight", "w1", None, None)]
    assert "1 of 36 values, by at most 0.25" in tfl("diff", "a.onnx", "b.onnx").out
    assert changes(tfl, renames=renames, b3=np.float32([1])) == [("shape", "b3", "float32 [6]", "float32 [1]")]
    totals = tfl("diff", "a.onnx", "b.onnx", "--format", "json").json["totals"]
    assert totals["parameters"] == {"before": 168, "after": 163}


def test_a_moved_connection_and_a_dropped_layer(tfl):
    assert changes(tfl, TEXT.replace("Add(r2, h2)", "Add(r2, h1)")) == [("input", "h3", "h2", "h1")]
    found = changes(tfl, TEXT.replace(LAYER.format(1, 2), "h2 = Identity(h1)"))
    assert {kind for kind, *_ in found} == {"removed"} and {"p1", "q1", "r1"} <= {node for _, node, *_ in found}


def test_a_graph_file_whose_nodes_and_blocks_are_renamed(tfl):
    text = (SAMPLES / "lstm.yaml").read_text().replace("_text.yaml", str(SAMPLES / "_text.yaml"))
    tfl("validate", "g.yaml", graph=re.sub(r"\b(memory|embedded|following|model|time|write)\b", r"\1_2", text))
    arguments = ["diff", SAMPLES / "lstm.yaml", "g.yaml", "--root", SAMPLES, "--check"]
    assert tfl(*arguments, "--json").json["changes"] == []
    outcome = tfl(*arguments, "--json", graph=text.replace("256, 32", "256, 48").replace("1e-2", "1e-3"))
    assert outcome.code == 3 and {"setting", "training"} <= {x["kind"] for x in json.loads(outcome.out)["changes"]}


def test_a_model_and_its_converted_file_are_the_same(tfl):
    changes(tfl)
    tfl("convert", "a.onnx", "-o", "a.yaml")
    assert tfl("diff", "a.onnx", "a.yaml").out == "no difference between a.onnx and a.yaml\n"


def test_names_stay_text_in_markdown(tfl):
    changes(tfl, TEXT.replace("r2 = Relu", '"a|`<b>" = Tanh').replace("(r2,", '("a|`<b>",'))
    assert "| op | `` a\\|`<b> `` | `relu` -> `tanh` |" in tfl("diff", "a.onnx", "b.onnx", "--format", "markdown").out
