"""The checks of `tfl validate` that exit 3: budgets, `--causal` and `--independent`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import SAMPLES
from support.onnx_models import model_of


def finding(tfl, *options, graph=None, file="g.yaml"):
    outcome = tfl("validate", file, "--json", *options, graph=graph)
    found = [x for x in json.loads(outcome.out)["diagnostics"] if x["severity"] == "error"]
    assert outcome.code == (3 if found else 0), found
    return found[0]["node"] or found[0]["message"] if found else None


def test_budgets_hold_to_the_last_unit(tfl):
    text = "(float[n, 50] x) => (float[] y) { a = Gemm(x, w, b) y = Relu(a) }"
    onnx.save(model_of(text, w=np.ones((50, 10), np.float32), b=np.ones(10, np.float32)), "m.onnx")
    summary = tfl("show", "m.onnx", "--dim", "n=2", "--json").json
    assert (summary["parameters"], summary["flops"]) == (510, 2040)
    assert 0 < summary["peak_bytes"] - 4 * (510 + 2 * 50) < 4 * 100  # Beside the weights and the input, a few results.
    for flag, key in (("parameters", "parameters"), ("flops", "flops"), ("memory", "peak_bytes")):
        assert finding(tfl, f"--max-{flag}", summary[key], "--dim", "n=2", file="m.onnx") is None
        assert f"--max-{flag}" in finding(tfl, f"--max-{flag}", summary[key] - 1, "--dim", "n=2", file="m.onnx")
    assert (
        finding(tfl, "--max-memory", "1 MiB", "--max-flops", "1.5G", "--max-parameters", "1,000", file="m.onnx") is None
    )
    assert tfl("validate", "m.onnx", "--max-parameters", "7B").code == 2


def test_show_place_and_numpy_agree_on_memory(tfl):
    onnx.save(model_of("(float[8, 500] x) => (float[] y) { a = MatMul(x, w) y = MatMul(a, v) }", **{
        name: np.full((500, 500), i, np.float32) for i, name in enumerate("wv", 2)
    }), "m.onnx")  # fmt: skip
    shown = tfl("show", "m.onnx", "--json").json["peak_bytes"]
    placed = tfl("place", "m.onnx", "--devices", "numpy", "--json").json["peak_bytes"]["numpy"]
    (timed,) = tfl("bench", "m.onnx", "--device", "numpy", "--seconds", 0, "--json").json["results"]
    assert [shown, placed, timed["peak_bytes"]] == pytest.approx([2 * 10**6 + 3 * 16_000] * 3, 0.01)


def test_a_budget_that_cannot_be_counted_does_not_pass(tfl):
    graph = "nodes: {x: 'placeholder(float32, [n])', y: 'exp(boolean_mask(x, x > random_normal([])))'}"
    outcome = tfl("validate", "g.yaml", "--max-flops", "1G", graph=graph)
    assert outcome.code == 1 and "cannot be checked" in outcome.err
    outcome = tfl("validate", "g.yaml", "--max-flops", "1G", graph=graph.replace("random_normal([])", "0"))
    assert "as if x held only ones" in outcome.err


def test_a_loop_is_counted_at_its_limit(tfl):
    graph = """
    blocks:
      going(x): {return: reduce_sum(x) < 9}
      squared(x): {return: x @ x}
    nodes:
      x: placeholder(float32, [10, 10])
      y: while_loop(going, squared, x, LIMIT)"""
    limited = graph.replace("LIMIT", "50")
    assert tfl("validate", "g.yaml", "--max-flops", "99k", graph=limited).code == 3
    assert tfl("validate", "g.yaml", "--max-flops", "110k", graph=limited).code == 0
    outcome = tfl("validate", "g.yaml", "--max-flops", "1T", graph=graph.replace(", LIMIT", ""))
    assert outcome.code == 1 and "maximum_iterations" in outcome.err


ATTENTION = """
nodes:
  text: placeholder(int32, [batch, time])
  x: embedding(INPUT, 50, 8)
  places: range(shape(x)[1])
  scores: where(MASK, matmul(dense(x, 8), x, transpose_b=true), -1e9)
  weights: softmax(scores)
  logits: dense(x + (weights @ x) * variable(0.0), 50)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(LABELS, logits))
outputs: [loss]
"""


@pytest.mark.parametrize(("input", "labels"), [("text", "text"), ("text[:, :-1]", "text[:, 1:]")])
@pytest.mark.parametrize(
    ("mask", "culprit"),
    [
        ("places <= places[:, None]", None),
        ("places <= places[:, None] + 1", "weights"),
        ("places >= places[:, None]", "weights"),
        ("places // 2 <= places[:, None] // 2", "weights"),
    ],
)
def test_a_wrong_mask(tfl, input, labels, mask, culprit):
    graph = ATTENTION.replace("MASK", mask).replace("INPUT", input).replace("LABELS", labels)
    assert finding(tfl, "--causal", "time", "--independent", "batch", graph=graph) == culprit


@pytest.mark.parametrize(
    ("nodes", "later", "other"),
    [
        ("a: conv1d(pad(x, [[0, 0], [2, 0], [0, 0]]), ones([3, 4, 4]))", None, None),
        ("a: conv1d(pad(x, [[0, 0], [1, 1], [0, 0]]), ones([3, 4, 4]))", "a", None),
        ("m: reduce_mean(x, 0)\n  a: x - m", None, "m"),
        ("m: reduce_max(x, 1, true)\n  s: square(m)\n  a: x / s", "m", None),
        ("r: reverse(x, [0, 1])\n  a: reverse(sin(r), [0, 1])", None, None),
        ("r: reverse(x, [0])\n  a: sin(r)", None, "r"),
        ("c: cumsum(x, 0)\n  a: cumsum(c, 1)", None, "c"),
        ("r: reshape(x, [-1, 4])\n  s: softmax(r, 0)\n  a: reshape(s, shape(x))", "a", "s"),
        ("a: reshape(dense(reshape(x, [-1, 4]), 4), shape(x))", None, None),
        ("a: batch_norm(lstm(x, 4))", None, None),
    ],
)
def test_what_reaches_what(tfl, nodes, later, other):
    graph = f"nodes:\n  x: placeholder(float32, [batch, time, 4])\n  {nodes}\n  y: tanh(a / 9)"
    assert finding(tfl, "--causal", "time", graph=graph) == later
    assert finding(tfl, "--independent", "batch") == other


def test_a_batch_norm_mixes_examples_only_in_training(tfl):
    graph = "nodes: {x: 'placeholder(float32, [batch, 4])', y: batch_norm(x)}"
    assert finding(tfl, "--independent", "batch", "--training", graph=graph).startswith("y.")


def test_the_samples_are_sound_and_a_spoiled_one_is_not(tfl):
    assert finding(tfl, "--causal", "time", "--independent", "batch", file=SAMPLES / "lstm.yaml") is None
    assert finding(tfl, "--causal", "context", "--independent", "batch", file=SAMPLES / "transformer.yaml") is None
    assert finding(tfl, "--independent", "batch", file=SAMPLES / "digits.yaml") is None
    text = (SAMPLES / "transformer.yaml").read_text().replace("_text.yaml", str(SAMPLES / "_text.yaml"))
    found = finding(tfl, "--causal", "text:1", "--root", SAMPLES, graph=text.replace(", causal=true", ""))
    assert found.startswith("logits.layers.0.mixed.")


@pytest.mark.parametrize(
    ("node", "dimension", "message"),
    [("sqrt(x - 9)", "n", "is NaN"), ("x * 0", "n", "nothing can be told"), ("x", "m", "no dimension called m")],
)
def test_what_cannot_be_told_does_not_pass(tfl, node, dimension, message):
    graph = f"nodes: {{x: 'placeholder(float32, [n])', y: {node}}}"
    outcome = tfl("validate", "g.yaml", "--causal", dimension, graph=graph)
    assert outcome.code == 1 and message in outcome.err


BINS = """
nodes:
  grams: placeholder(float32, [batch, 1])
  y: where(grams > 300, HEAVY, 0.0)
"""


def test_checks_reach_thresholds_that_lie_beyond_the_usual_made_up_inputs(tfl):
    Path("other.yaml").write_text(BINS.replace("HEAVY", "2.0"))
    assert tfl("validate", "g.yaml", "--independent", "batch", graph=BINS.replace("HEAVY", "1.0")).code == 0
    assert tfl("compare", "g.yaml", "other.yaml").code == 3
    assert tfl("compare", "g.yaml", "other.yaml", "--feed", "grams=[[0.5]]").code == 0
    assert (
        tfl("validate", "g.yaml", "--independent", "batch", graph=BINS.replace("HEAVY", "reduce_mean(grams)")).code == 3
    )
