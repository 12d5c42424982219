"""What is computed or learnt over a whole data set: metrics, scaling, class weights and class names."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.numpy

from tfl.engine.training.splits import Split

SCORES = """
classes: {y: [%s]}
nodes:
  p: placeholder(float32, %s)
  y: placeholder(int32, [batch])
  w: variable(0.0)
  loss: reduce_mean(p) * w
  auc: auc(y, p)
  precision: precision(y, p)
  recall: recall(y, p, 'weighted')
  f1: f1_score(y, p)
  macro: f1_score(y, p, 'macro')
  micro: precision(y, p, 'micro')
  confusion: confusion_matrix(y, p)
  spread: reduce_std(cast(concat_batches(y), float64))
train:
  loss: loss
  metrics: [auc, precision, recall, f1, macro, micro, confusion, spread]
  data: {p: p.npy, y: y.npy}
"""


def scored(shape, seed=0):
    """Scores with many ties, for labels of which one never occurs if there are more than three."""
    random, classes = np.random.default_rng(seed), max(2, *shape, 0)
    y = random.integers(0, min(classes, 3), 101)
    raw = random.integers(1, 5, (101, classes)) + 2 * np.eye(classes)[y]
    p = (raw / raw.sum(1, keepdims=True)).astype(np.float32)
    np.save("p.npy", p if shape[-1:] > (1,) else p[:, 1].reshape(-1, *shape))
    np.save("y.npy", y)
    return y, p, SCORES % (", ".join(f"<c{i}>" for i in range(classes)), ["batch", *shape])


@pytest.mark.parametrize("shape", [(), (1,), (2,), (3,)])
def test_metrics_match_scikit_learn_at_any_batch_size(tfl, shape):
    from sklearn import metrics

    y, p, graph = scored(shape)
    chosen, average = p.argmax(1), "macro" if shape == (3,) else "binary"
    expected = {
        "auc": metrics.roc_auc_score(y, p if shape == (3,) else p[:, 1], multi_class="ovr"),
        "precision": metrics.precision_score(y, chosen, average=average),
        "recall": metrics.recall_score(y, chosen, average="weighted"),
        "f1": metrics.f1_score(y, chosen, average=average),
        "macro": metrics.f1_score(y, chosen, average="macro"),
        "micro": metrics.precision_score(y, chosen, average="micro"),
        "spread": y.std(),
    }
    assert tfl("train", "g.yaml", "--json", graph=graph.replace("'batch'", "batch")).json["metrics"] == pytest.approx(
        expected
    )
    for size in (1, 32):
        found = tfl("eval", "g.yaml", "--restore", "runs/g", "--data", "y=y.npy", "--batch-size", size, "--json").json
        assert found.pop("confusion") == metrics.confusion_matrix(y, chosen).tolist()
        recalls = [scores["recall"] for scores in found.pop("classes").values()]
        assert recalls == pytest.approx(metrics.recall_score(y, chosen, average=None).tolist())
        assert found == pytest.approx(expected | {"examples": 101, "loss": found["loss"]})


def test_the_confusion_matrix_is_printed_and_drawn_with_names(tfl):
    y, p, graph = scored((4,))
    tfl("train", "g.yaml", graph=graph)
    out = tfl("eval", "g.yaml", "--restore", "runs/g", "--data", "y=y.npy", "-o", "c.svg").out
    row = next(line.split() for line in out.splitlines() if line.startswith("<c1>"))
    assert row[1:] == [str(((y == 1) & (p.argmax(1) == k)).sum()) for k in range(4)]
    assert "<c3>" in "".join(ElementTree.parse("c.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("call", "message"),
    [("precision([0, 1], [-2.0, 3.0])", "needs probabilities"), ("auc([0, 2], [0.1, 0.2])", "out of range")],
)
def test_logits_and_stray_labels_are_refused(tfl, call, message):
    assert message in tfl("run", "g.yaml", graph=f"nodes:\n  m: {call}").err


LEARNING = """
nodes:
  x: placeholder(float32, [batch, 3])
  y: placeholder(int32, [batch])
  scaled: standardize(x)
  twice: standardize(scaled * 2 + 1)
  largest: variable(0.0, trainable=false)
  peak: learnt(largest, reduce_max(concat_batches(x)) + 0 * sum_batches(reduce_sum(x)))
  weight: class_weights(y, class_count(y))
  logits: dense(twice + 0 * peak, class_count(y))
  name: class_name(argmax(logits), y)
  loss: reduce_mean(weight * sparse_softmax_cross_entropy_with_logits(y, logits))
outputs: [name]
train:
  loss: loss
  data: {x: {file: t.csv, columns: [a, b, c]}, y: {file: t.csv, columns: [y]}}
  validation: 0.3
"""


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_column_with_a_large_offset_is_scaled_and_a_constant_one_is_not(tfl, dtype):
    x = np.c_[1.7e9 + np.random.default_rng(0).normal(0, 900, 300), np.full(300, 1e9 / 7), np.zeros(300)].astype(dtype)
    np.save("x.npy", x)
    graph = f"""
    nodes:
      x: placeholder({dtype}, [batch, 3])
      scaled: standardize(x)
      loss: reduce_mean(square(dense(scaled, 1)))
    train: {{loss: loss, data: {{x: x.npy}}}}"""
    model = safetensors.numpy.load_file(tfl("train", "g.yaml", "--json", graph=graph).json["model"])
    np.testing.assert_allclose(model["scaled.deviation"], [x[:, 0].astype(float).std(), 1, 1], 1e-6)


@pytest.mark.parametrize("optimized", [False, True])
def test_scaling_and_class_weights_come_from_the_training_rows_only(tfl, optimized):
    random = np.random.default_rng(0)
    x = np.c_[random.normal(1e6, 50, 50), random.normal(0, 1e-3, 50), np.full(50, 0.1)].astype(np.float32).astype(float)
    y, (rows, held_out) = random.choice([-1, 2, 10], 50, p=[0.6, 0.3, 0.1]), Split(0.3, True).parts(50)
    x[held_out] *= 100
    np.savetxt("t.csv", np.c_[x, y], "%.17g", ",", header="a,b,c,y", comments="")
    assert tfl("validate", "g.yaml", "--train", "--strict", graph=LEARNING).code == 0
    if optimized:
        assert tfl("optimize", "g.yaml", "-o", "new.yaml").code == 0
        Path("new.yaml").replace("g.yaml")
    model = safetensors.numpy.load_file(tfl("train", "g.yaml", "--json").json["model"])
    np.testing.assert_allclose(model["scaled.mean"], x[rows].mean(0), 1e-6)
    np.testing.assert_allclose(model["scaled.deviation"], [*x[rows].std(0)[:2], 1], 1e-4)
    np.testing.assert_allclose(model["twice.deviation"], [2, 2, 1], 1e-3)
    np.testing.assert_allclose(model["weight.weights"], len(rows) / 3 / np.unique(y[rows], return_counts=True)[1], 1e-6)
    assert model["largest"] == x[rows].max()
    assert set(tfl("predict", "g.yaml", "t.csv", "--restore", "runs/g").out.split()) <= {"name", "-1", "2", "10"}
    Path("t.csv").write_text("a,b,c,y\n" + "1,2,3,2\n" * 9)
    tuned = tfl("train", "g.yaml", "--restore", "runs/g", "--out", "tuned", "--json").json["model"]
    assert (safetensors.numpy.load_file(tuned)["scaled.mean"] == model["scaled.mean"]).all()


def test_class_names_need_a_list(tfl):
    graph = "nodes:\n  y: placeholder(int32, [batch])\n  name: class_name([[1], [0]], y)\n"
    assert "no class list for y" in tfl("run", "g.yaml", graph=graph).err
    assert tfl("run", "g.yaml", "--json", graph=graph + "classes: {y: [a, b]}").json == {"name": [["b"], ["a"]]}


@pytest.mark.parametrize(
    ("loss", "warns"),
    [
        ("sparse_softmax_cross_entropy_with_logits([0], softmax(x))", True),
        ("sigmoid_cross_entropy_with_logits([1.0, 0.0], sigmoid(x)[0])", True),
        ("softmax_cross_entropy_with_logits(softmax(x), sigmoid(x) @ eye(2))", False),
    ],
)
def test_probabilities_that_feed_a_loss_of_logits_get_a_warning(tfl, loss, warns):
    report = tfl("validate", "g.yaml", "--json", graph=f"nodes:\n  x: ones([1, 2])\n  loss: {loss}").json
    assert [found["code"] for found in report["diagnostics"]] == ["not-logits"] * warns
