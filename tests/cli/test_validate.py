import json
from pathlib import Path

import numpy as np
import pytest

from support import SAMPLES

MISMATCH = """\
nodes:
  hidden: placeholder(float32, [batch, 256])
  w2: zeros([128, 10])
  logits: hidden @ w2 + 1
"""


def diagnostics(tfl, graph, *flags):
    return json.loads(tfl("validate", "g.yaml", "--json", *flags, graph=graph).out)["diagnostics"]


def test_an_error_shows_the_place_the_cause_and_a_way_out(tfl):
    assert tfl("validate", "g.yaml", graph=MISMATCH) == (
        1,
        "",
        "error: matmul needs the inner sizes to agree: hidden is [batch, 256], w2 is [128, 10]\n"
        "  --> g.yaml:4:11\n"
        "   |\n"
        " 4 |   logits: hidden @ w2 + 1\n"
        "   |           ^^^^^^^^^^^\n"
        "help: w2 is defined at g.yaml:3\n",
    )


@pytest.mark.parametrize(
    ("graph", "place", "cause", "way_out"),
    [
        ("nodes:\n  hidden: 1\n  y: 2 * hiden", "g.yaml:3:10", "no node called hiden", "did you mean hidden?"),
        (MISMATCH, "g.yaml:4:11", "inner sizes", "w2 is defined"),
        ("nodes:\n  a: b + 1\n  b: c\n  c: a", "g.yaml:2:3", "a -> b -> c -> a", "variable"),
        ("nodes:\n  x: placeholder(float32)\n  y: x + 1", "g.yaml:2:6", "x was not fed", "--feed x="),
        ("nodes:\n  x: placeholder(float32, [n], default=1)\n  y: x + 1", "g.yaml:2:6", "size of its", "--feed x="),
        ("nodes:\n  x: placeholder(int32, [null], default=1)\n  y: shape(x)", "g.yaml:3:6", "shape of x", "--feed x="),
        ("nodes:\n  x: load(identity(placeholder(string, [])))", "g.yaml:2:6", "what load reads", "--feed"),
        ("nodes:\n  a: 1\n b: 2", "g.yaml:3:2", "invalid YAML", "indented"),
    ],
)
def test_the_commonest_mistakes(tfl, graph, place, cause, way_out):
    code, out, err = tfl("run", "g.yaml", graph=graph)
    assert (code, out) == (1, "")
    assert place in err and cause in err and way_out in err.partition("help:")[2]


def test_all_independent_errors_come_in_one_go_and_their_consequences_do_not(tfl):
    graph = (
        "nodes:\n  a: rellu(1.0)\n  b: a + 1\n  c: (1 +\n  d: c + nope\n"
        "  e: zeros([2]) + zeros([3])\n  f: f\noutputs: [b, e, g]\nsead: 1"
    )
    found = [(d["line"], d["code"], d["node"]) for d in diagnostics(tfl, graph)]
    assert found == [
        *[(2, "unknown-op", "a"), (4, "syntax", "c"), (5, "unknown-name", "d"), (6, "shape", "e")],
        *[(7, "cycle", "f"), (8, "unknown-name", "g"), (9, "unknown-key", None)],
    ]


def test_an_error_in_a_block_shows_the_calls_and_is_reported_once(tfl):
    graph = (
        "blocks:\n  inner(x):\n    return: conv(x, 4, 3)\n  outer(x):\n    return: inner(x)\n"
        "nodes:\n  a: outer(ones([2]))\n  b: outer(ones([2]))"
    )
    err = tfl("validate", "g.yaml", graph=graph).err
    assert err.count("error:") == 1
    assert "--> g.yaml:3:13" in err and "built-in block conv" in err
    assert err.index("inner, called at g.yaml:5") < err.index("outer, called at g.yaml:7")


@pytest.mark.parametrize(
    ("nodes", "code"),
    [
        ("  spare: 1\n  out: 2", "unused-node"),
        ("  x: placeholder(float32, [batch])\n  out: x - x[:, None]", "repeated-dimension"),
        ("  ok: assert_that(false, 'no')\n  out: 2", "idle-assertion"),
        ("  width: 4\n  out: placeholder(float32, [width]) * width", "shadowed-dimension"),
    ],
)
def test_warnings_fail_only_when_strict(tfl, nodes, code):
    assert [(d["severity"], d["code"]) for d in diagnostics(tfl, f"outputs: [out]\nnodes:\n{nodes}")] == [
        ("warning", code)
    ]
    assert (tfl("validate", "g.yaml").code, tfl("validate", "g.yaml", "--strict").code) == (0, 1)


def test_writes_conflict_only_when_the_outputs_need_both(tfl):
    nodes = "nodes:\n  v: variable(0)\n  a: assign(v, 1)\n  _b: assign(v, 2)\n"
    assert [d["code"] for d in diagnostics(tfl, nodes)] == ["write-conflict"]
    assert diagnostics(tfl, nodes + "outputs: [a]") == []


def test_github_annotations_and_several_files(tfl):
    Path("a,b.yaml").write_text(MISMATCH)
    code, out, _ = tfl("validate", "--format", "github", "g.yaml", "a,b.yaml", "none.yaml", graph="nodes: {a: 1}")
    first, second = out.splitlines()
    assert code == 1 and first.startswith("::error file=a%2Cb.yaml,line=4,col=11,") and "%0Ahelp: w2" in first
    assert "none.yaml does not exist" in second


def test_train_checks_the_data_and_the_gradients(tfl):
    graph = """
    nodes:
      x: placeholder(float32, [batch, 2])
      label: placeholder(int32, [batch])
      logits: dense(x, 3) + stop_gradient(variable(1.0))
      loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
    train: {loss: loss, data: {x: x.npy, label: label.npy}}
    """
    assert diagnostics(tfl, graph) == []
    for x, label, message in (
        (np.ones((50, 3)), np.zeros(50), "the examples of x.npy have shape [3]"),
        (np.ones((50, 2)), np.zeros(49), "unequal lengths"),
        (np.ones((50, 2)), np.full(50, 0.5), "cannot hold 0.5"),
        (np.ones((50, 2)), np.arange(50) // 16, "example 49 of label.npy gives label the value 3"),
        (np.ones((50, 2)), np.zeros(50), "no gradient of the loss reaches logits/variable_1"),
    ):
        np.save("x.npy", x)
        np.save("label.npy", label)
        assert message in diagnostics(tfl, graph, "--train")[0]["message"]


def test_the_samples_are_clean(tfl):
    assert tfl("validate", "--strict", "--json", *SAMPLES.glob("*.yaml")).json == {"ok": True, "diagnostics": []}


@pytest.mark.parametrize("outputs", ["outputs: [a]", "outputs: a", "outputs:\n  - a"])
def test_a_node_added_after_the_outputs_is_told_to_move(tfl, outputs):
    assert "move this line above" in tfl("validate", "g.yaml", graph=f"nodes:\n  a: 1\n{outputs}\n  b: add(a, 1)\n").err
