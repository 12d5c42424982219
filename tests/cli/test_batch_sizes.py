"""A figure is that of the whole set, whatever the batch size."""

import json
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from support.seeds import seeds
from tfl import api
from tfl.graphio.data.tables import parts

NUMPY = ("--device", "numpy")
GRAPH = """
blocks:
  added(total, item): {return: total + item}
nodes:
  x: placeholder(float64, [FIRST, 4])
  y: placeholder(float64, [FIRST])
  label: placeholder(int32, [FIRST])
  w: variable(cast([0.5, -1.0, 0.25, 2.0], float64))
  scale: variable(cast(1.5, float64))
  guess: reduce_sum(x * w, 1)
  error: guess - y
  mask: cast(label > 0, float64)
  p: softmax(x[:, :3])
NODES
train:
  loss: loss
  metrics: METRICS
  optimizer: {name: sgd, learning_rate: 0}
  data: {x: "d.npz:x", y: "d.npz:y", label: "d.npz:label"}
  validation: {x: "v.npz:x", y: "v.npz:y", label: "v.npz:label"}
"""


class Data:
    """What the nodes of GRAPH are, for the whole set."""

    def __init__(self, name, count, seed):
        rng = np.random.default_rng(seed)
        self.x, self.y = rng.normal(size=(count, 4)), rng.normal(1, 2, count)
        self.label = rng.permutation(np.arange(count) % 3)
        np.savez(name, **vars(self))
        self.guess = self.x @ [0.5, -1, 0.25, 2]
        self.error, self.mask, self.chosen = self.guess - self.y, 1.0 * (self.label > 0), self.x[:, :3].argmax(1)
        self.p = np.exp(self.x[:, :3]) / np.exp(self.x[:, :3]).sum(1, keepdims=True)


def scikit(name, *fields, **options):
    def score(data):
        from sklearn import metrics

        return getattr(metrics, name)(*(getattr(data, field) for field in fields), **options)

    return score


# These need only totals of each batch.
TOTALS = {
    "reduce_mean(abs(error))": lambda d: np.abs(d.error).mean(),
    "reduce_sum(error)": lambda d: d.error.sum(),
    "reduce_sum(error) / 10.5": lambda d: d.error.sum() / 10.5,
    "reduce_sum(label)": lambda d: d.label.sum(),
    "reduce_max(error) - reduce_min(x)": lambda d: d.error.max() - d.x.min(),
    "sqrt(mean_squared_error(y, guess))": scikit("root_mean_squared_error", "y", "guess"),
    "reduce_sum(error * mask) / maximum(reduce_sum(mask), 1)": lambda d: d.error[d.label > 0].mean(),
    "reduce_max(reduce_mean(x, 0))": lambda d: d.x.mean(0).max(),
    "reduce_mean(sqrt(reduce_mean(square(x), 0)))": lambda d: np.sqrt((d.x**2).mean(0)).mean(),
    "reduce_mean(reduce_max(x, 0) * w)": lambda d: d.x.max(0) @ [0.5, -1, 0.25, 2] / 4,
    "reduce_mean(reduce_max(x, 1))": lambda d: d.x.max(1).mean(),
    "reduce_max(transpose(x))": lambda d: d.x.max(),
    "reduce_min(reduce_sum(transpose(x), 1))": lambda d: d.x.sum(0).min(),
    "reduce_sum(y) / cast(shape(y)[0], float64)": lambda d: d.y.mean(),
    "reduce_sum(y) / cast(size(y) + 1, float64)": lambda d: d.y.sum() / (len(d.y) + 1),
    "reduce_mean(square(gradients(reduce_sum(error * y), x)))": lambda d: (d.y**2).mean() * 5.3125 / 4,
    "norm(gradients(reduce_mean(error), w))": lambda d: np.linalg.norm(d.x.mean(0)),
    "reduce_max(gradients(reduce_sum(guess), w))": lambda d: d.x.sum(0).max(),
    "size(x)": lambda d: d.x.size,
    "reduce_sum(ones_like(y))": lambda d: len(d.y),
    "cast(reduce_any(y > 4), float64)": lambda d: (d.y > 4).any(),
    "accuracy(label, p)": scikit("accuracy_score", "label", "chosen"),
    "f1_score(label, p)": scikit("f1_score", "label", "chosen", average="macro", zero_division=0),
    "precision(label, p, 'weighted')": scikit(
        "precision_score", "label", "chosen", average="weighted", zero_division=0
    ),
    "recall(label, p, positive=2)": scikit("recall_score", "label", "chosen", average="macro", labels=[2]),
    "confusion_matrix(label, p)": scikit("confusion_matrix", "label", "chosen"),
    "reduce_mean(sum_batches(reduce_sum(x, 0)))": lambda d: d.x.sum() / 4,
}
# These need all the examples at once.
JOINT = {
    "1 - reduce_sum(square(error)) / reduce_sum(square(y - reduce_mean(y)))": scikit("r2_score", "y", "guess"),
    "reduce_mean(square((y - reduce_mean(y)) * scale))": lambda d: d.y.var() * 2.25,
    "reduce_mean(abs(reduce_sum((x - reduce_mean(x, 0)) * w, 1)))": lambda d: np.abs(d.guess - d.guess.mean()).mean(),
    "reduce_std(error)": lambda d: d.error.std(),
    "reduce_mean(boolean_mask(error, label > 0))": lambda d: d.error[d.label > 0].mean(),
    "shape(boolean_mask(x, label > 0))[0]": lambda d: d.mask.sum(),
    "sqrt(reduce_sum(square(y)) / cast(shape(y)[0] - 1, float64))": lambda d: np.sqrt(d.y @ d.y / (len(d.y) - 1)),
    "reduce_mean(boolean_mask(guess, y > 0) - boolean_mask(y, y > 0))": lambda d: d.error[d.y > 0].mean(),
    "size(boolean_mask(y, y > reduce_mean(y)))": lambda d: (d.y > d.y.mean()).sum(),
    "size(unique(label)[0])": lambda d: 3,
    "reduce_mean(label * 3 + 1)": lambda d: int(d.label.mean() * 3 + 1 + 1e-9),
    "reduce_max(cumsum(y))": lambda d: d.y.cumsum().max(),
    "reduce_max(scan(added, y, zeros([], float64)))": lambda d: d.y.cumsum().max(),
    "reduce_mean(abs(y[1:] - y[:-1]))": lambda d: np.abs(np.diff(d.y)).mean(),
    "reduce_mean(y * y[::-1])": lambda d: d.y @ d.y[::-1] / len(d.y),
    "sort(y)[size(y) // 2]": lambda d: np.sort(d.y)[len(d.y) // 2],
    "reduce_max(transpose(x) @ x)": lambda d: (d.x.T @ d.x).max(),
    "reduce_logsumexp(y)": lambda d: np.log(np.exp(d.y).sum()),
    "auc(label, p)": scikit("roc_auc_score", "label", "p", multi_class="ovr"),
}


def graph_with(metrics, first="batch", loss="reduce_mean(square(error))"):
    nodes = {"loss": loss} | {f"m{i}": metric for i, metric in enumerate(metrics)}
    lines = "\n".join(f"  {name}: {json.dumps(text)}" for name, text in nodes.items())
    graph = GRAPH.replace("NODES", lines).replace("METRICS", str(list(nodes)[1:])).replace("FIRST", str(first))
    return graph.replace("float64, [any, 4]", "float64").replace(", [any]", "")


def assert_figures(found, metrics, data, note):
    wrong = {
        text: (found[f"m{i}"], oracle(data))
        for i, (text, oracle) in enumerate(metrics.items())
        if not ("confusion" in text and note == "train") and not np.allclose(found[f"m{i}"], oracle(data), 1e-5, 1e-7)
    }
    assert not wrong, note


@seeds(1, 10)
@pytest.mark.parametrize("first", ["batch", "null"])
def test_each_figure_by_each_way_to_measure(tfl, first, seed):
    rng, metrics = random.Random(f"{first}{seed}"), TOTALS | JOINT
    Data("d.npz", 6, seed)
    data, graph = Data("v.npz", rng.randint(10, 30), seed + 1), graph_with(metrics, first)
    summary = tfl("train", "g.yaml", "--batch-size", rng.randint(2, 9), "--json", *NUMPY, graph=graph).json
    assert_figures(summary["validation"], metrics, data, "train")
    assert_figures(tfl("eval", "runs/g", "--batch-size", 1, "--json", *NUMPY).json, metrics, data, "eval")
    for size in (rng.randint(2, 9), 100):  # The second model comes from the cache.
        assert_figures(api.load("runs/g", device="numpy").evaluate(batch_size=size), metrics, data, f"api {size}")


@pytest.mark.parametrize(("size", "count"), [(1, 5), (2, 9), (4, 11), (5, 10), (6, 7)])
def test_a_fixed_batch_size_leaves_no_example_out(tfl, size, count):
    Data("d.npz", size, 0)
    data, metrics = Data("v.npz", count, 1), TOTALS | JOINT
    summary = tfl("train", "g.yaml", "--json", *NUMPY, graph=graph_with(metrics, size)).json
    assert_figures(summary["validation"], metrics, data, "train")
    outcome = tfl("eval", "runs/g", "--json", *NUMPY)
    assert_figures(outcome.json, metrics, data, "eval")
    assert (outcome.json["examples"], outcome.json["loss"]) == (count, pytest.approx((data.error**2).mean()))
    assert not outcome.err


def test_gradients_that_cannot_be_had_for_the_whole_set_are_refused(tfl):
    Data("d.npz", 4, 0), Data("v.npz", 4, 0)
    graph = graph_with(["norm(gradients(reduce_std(error), w)) + reduce_max(y)"])
    assert "these gradients are of one batch" in tfl("train", "g.yaml", *NUMPY, graph=graph).err


def test_placeholders_without_a_shape(tfl):
    Data("d.npz", 4, 0)
    metrics = {text: oracle for text, oracle in (TOTALS | JOINT).items() if "label, p" not in text}
    data, graph = Data("v.npz", 11, 1), graph_with(metrics, "any")
    summary = tfl("train", "g.yaml", "--json", "--batch-size", 4, *NUMPY, graph=graph).json
    assert_figures(summary["validation"], metrics, data, "train")


def test_a_graph_that_spells_its_batch_size_out(tfl):
    Data("d.npz", 3, 0)
    metrics = {
        "reduce_sum(reshape(y, [3, 1])) / 3": lambda d: d.y.mean(),
        "reduce_sum(reshape(x, [12])) / 10": lambda d: d.x.sum() / 10,
        "reduce_max(reshape(x, [3, -1]))": lambda d: d.x.max(),
    }
    data = Data("v.npz", 8, 1)
    summary = tfl("train", "g.yaml", "--json", *NUMPY, graph=graph_with(metrics, 3)).json
    assert_figures(summary["validation"], metrics, data, "train")
    graph = graph_with([*metrics, "reduce_std(y)"], 3)
    assert "its batch has a fixed size" in tfl("train", "g.yaml", "--out", "other", *NUMPY, graph=graph).err


def test_what_is_learnt_with_a_fixed_batch_size_is_of_every_example(tfl):
    data, _ = Data("d.npz", 11, 0), Data("v.npz", 4, 0)
    assert tfl("train", "g.yaml", *NUMPY, graph=graph_with([], 4, "reduce_mean(standardize(x) * w)")).code == 0
    learnt = {name.rpartition(".")[2]: x for name, x in api.load("runs/g", device="numpy").variables().items()}
    np.testing.assert_allclose([learnt["mean"], learnt["deviation"]], [data.x.mean(0), data.x.std(0)])


@pytest.mark.parametrize("text", [text for text in TOTALS | JOINT if "error" in text and not text.startswith("norm")])
def test_a_loss_is_that_of_the_whole_set_too(tfl, text):
    Data("d.npz", 4, 0)
    data = Data("v.npz", 13, 1)
    summary = tfl("train", "g.yaml", "--json", "--batch-size", 4, *NUMPY, graph=graph_with([], loss=text)).json
    assert summary["validation"]["loss"] == pytest.approx((TOTALS | JOINT)[text](data))


def test_a_contrastive_loss_compares_the_examples_of_one_batch(tfl):
    Data("d.npz", 4, 0)
    data, graph = Data("v.npz", 8, 1), graph_with([], loss="reduce_mean(abs(guess[:, None] - y))")
    halves = [np.abs(data.guess[rows, None] - data.y[rows]).mean() for rows in (slice(4), slice(4, 8))]
    summary = tfl("train", "g.yaml", "--json", "--batch-size", 4, *NUMPY, graph=graph).json
    assert summary["validation"]["loss"] == pytest.approx(np.mean(halves))


TEXTS = """
nodes:
  ids: placeholder(int32, [batch, length])
  mask: placeholder(float32, [batch, length])
  each: cast(ids, float32) * variable(1.0)
  loss: reduce_sum(each * mask) / reduce_sum(mask)
  selected: reduce_mean(boolean_mask(each, mask > 0))
  spread: reduce_std(boolean_mask(each, mask > 0))
  tokens: size(boolean_mask(ids, mask > 0))
  own: reduce_sum(each * mask, 1) / reduce_sum(mask, 1)
  by_text: reduce_mean(own)
  longest: reduce_max(reduce_sum(mask, 1))
outputs: [own]
classes: {ids: ['[PAD]', '[UNK]', b, c, d, e]}
train:
  loss: loss
  metrics: [selected, spread, tokens, by_text, longest]
  optimizer: {name: sgd, learning_rate: 0}
  data: {ids: {file: t.txt, vocabulary: 6, mask: mask}}
"""


@seeds(1, 10)
def test_texts_of_unequal_lengths(tfl, seed):
    rng = random.Random(seed)
    texts = [rng.choices(range(2, 6), k=rng.randint(1, 9)) for _ in range(11)]
    Path("t.txt").write_text("".join(" ".join("..bcde"[i] for i in ids) + "\n" for ids in texts))
    ids, own = np.concatenate(texts), [np.mean(ids) for ids in texts]
    expected = {"examples": 11, "loss": ids.mean(), "selected": ids.mean(), "spread": ids.std(), "tokens": len(ids)}
    expected |= {"by_text": np.mean(own), "longest": max(map(len, texts))}
    assert tfl("train", "g.yaml", *NUMPY, graph=TEXTS).code == 0
    for size in (1, rng.randint(2, 5), 11):
        assert tfl("eval", "runs/g", "t.txt", "--batch-size", size, "--json", *NUMPY).json == pytest.approx(expected)
        found = tfl("predict", "runs/g", "t.txt", "--batch-size", size, "--json", *NUMPY).lines
        assert [row["own"] for row in found] == pytest.approx(own)


@pytest.mark.parametrize("first", ["batch", "null"])
@pytest.mark.parametrize(
    ("text", "oracle"),
    [
        ("x - reduce_mean(x, 1, keepdims=true)", lambda x: x - x.mean(1, keepdims=True)),
        ("x - reduce_mean(x, 0)", lambda x: x - x.mean(0)),
        ("x / reduce_max(x)", lambda x: x / x.max()),
        ("cumsum(x)", lambda x: x.cumsum(0)),
    ],
)
def test_each_examples_result_is_the_same_at_any_batch_size(tfl, monkeypatch, first, text, oracle):
    monkeypatch.setattr(parts, "PART_ROWS", 5)
    x = np.random.default_rng(0).normal(size=(7, 2))
    Path("t.jsonl").write_text("".join(json.dumps({"a": a, "b": b}) + "\n" for a, b in x.tolist()))
    graph = f"nodes:\n  x: placeholder(float64, [{first}, 2])\n  y: {text}"
    flags = ["--batch-size", 3, "--json", *NUMPY]
    np.testing.assert_allclose(tfl("run", "g.yaml", "--feed", "x=@t.jsonl", *flags, graph=graph).json["y"], oracle(x))
    np.testing.assert_allclose([row["y"] for row in tfl("predict", "g.yaml", "t.jsonl", *flags).lines], oracle(x))


def test_scores_of_many_classes_take_memory_in_proportion(tfl):
    from sklearn.metrics import f1_score

    rng, classes = np.random.default_rng(0), 5000
    label = rng.integers(0, classes, 40)
    np.savez("d.npz", label=label, chosen=(chosen := np.where(rng.random(40) < 0.5, label, 7)))
    graph = f"""
nodes:
  label: placeholder(int32, [batch])
  chosen: placeholder(int32, [batch])
  loss: square(variable(0.0))
  f1: f1_score(label, one_hot(chosen, {classes}))
train: {{loss: loss, metrics: [f1], data: {{label: "d.npz:label", chosen: "d.npz:chosen"}}, batch_size: 16}}"""
    tracemalloc.start()
    try:
        summary, peak = tfl("train", "g.yaml", "--json", *NUMPY, graph=graph).json, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert summary["metrics"]["f1"] == pytest.approx(f1_score(label, chosen, average="macro")) and peak < classes**2


@pytest.mark.parametrize("argument", ["average='mikro'", "positive=3", "average='macro', positive=1"])
def test_validate_refuses_a_score_that_could_never_be_computed(tfl, argument):
    outcome = tfl("validate", "g.yaml", graph=graph_with([f"recall(label, p, {argument})"]))
    assert outcome.code == 1 and " must be " in outcome.err


def test_a_resumed_run_reports_its_model_on_the_present_validation_data(tfl):
    graph = graph_with([]).replace("learning_rate: 0", "learning_rate: 0.05") + "  early_stopping: {patience: 2}"
    Data("d.npz", 20, 0), Data("v.npz", 20, 0)
    before = tfl("train", "g.yaml", "--epochs", 3, "--json", *NUMPY, graph=graph).json["validation"]["loss"]
    data = Data("v.npz", 20, 1)
    np.savez("v.npz", x=data.x, y=data.y + 50, label=data.label)
    after = tfl("train", "g.yaml", "--epochs", 9, "--resume", "--json", *NUMPY).json["validation"]["loss"]
    weights = api.load("runs/g", device="numpy").variables()["w"]
    assert before < after == pytest.approx(((data.x @ weights - data.y - 50) ** 2).mean())
