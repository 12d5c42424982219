"""What `tfl train` finds in the cache, and that it never takes anything stale from there."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tfl import api
from tfl.devices.cache import store as cache
from tfl.devices.cache import traces as trace_cache
from tfl.devices.compiler import pipeline
from tfl.devices.plugins import devices as plugged
from tfl.engine.graph import build
from tfl.engine.runtime.lowering import step_program

GRAPH = """
nodes:
  x: placeholder(float32, [batch, 3])
  y: placeholder(float32, [batch])
  rate: 0.25
  w: variable(ones([3]))
  loss: reduce_mean(square(reduce_sum(x * w, 1) - y))
train:
  loss: loss
  data: {x: x.npy, y: y.npy}
  batch_size: 5
  steps: 3
  optimizer: {name: momentum, momentum: 0.5, weight_decay: 0.5, learning_rate: RATE}
"""
X = np.random.default_rng(0).uniform(-0.5, 0.5, (5, 3)).astype(np.float32)
Y = np.arange(5, dtype=np.float32)


@pytest.fixture(autouse=True)
def work(folder, monkeypatch):
    """The stages that have been gone through since the list was last cleared."""
    monkeypatch.setenv("TFL_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr(plugged, "REGISTERED", [])  # Other tests load plugins.
    cache.cache_folder.cache_clear()
    np.save("x.npy", X)
    np.save("y.npy", Y)
    done = []
    for owner, name in ((build, "expand"), (step_program, "_set_up"), (pipeline, "compile_step")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, name=name, **k: done.append(name) or real(*a, **k))
    yield done
    cache.cache_folder.cache_clear()


def trained(tfl, *flags, graph=None):
    shutil.rmtree("out", ignore_errors=True)
    outcome = tfl("train", "g.yaml", "--out", "out", *flags, graph=graph)
    assert outcome.code == 0, outcome.err
    return load_file(Path("out/model.safetensors"))


def by_hand(rates):
    w, momentum = np.ones(3), np.zeros(3)
    for rate in rates:
        gradient = 2 * X.T @ (X @ w - Y) / len(Y)
        momentum = 0.5 * momentum - rate * gradient
        w = w - w * 0.5 * rate + momentum
    return w


WAYS = {
    "flag": lambda rate: ("0.1", ["--learning-rate", rate], [rate] * 3),
    "set": lambda rate: ("rate", ["--set", f"rate={rate}"], [rate] * 3),
    "file": lambda rate: (str(rate), [], [rate] * 3),
    "peak": lambda rate: (f"'cosine_decay({rate}, 2, warmup=1)'", [], [0, rate, rate / 2]),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_new_learning_rate_compiles_nothing(tfl, work, way):
    # The later ones equal other numbers in the step, or would let it skip a product.
    for i, rate in enumerate((0.3, 0.5, 1.0, 0.0, 2)):
        text, flags, rates = WAYS[way](rate)
        work.clear()
        weights = trained(tfl, "--device", "cpu", *flags, graph=GRAPH.replace("RATE", text))
        np.testing.assert_allclose(weights["w"], by_hand(rates), rtol=1e-5, atol=1e-6)
        assert ("compile_step" in work) == (i == 0)


LAYERS = """
include: [parts.yaml]
nodes:
  x: placeholder(float32, [5, 3])
  y: placeholder(int32, [5])
  scale: 1
  every: 1
  h: repeat(layer, 2, x * load('w.npy') * scale)
  logits: dense(dropout(h, 0.25), 3)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(y, logits))
  worst: reduce_max(logits)
train:
  loss: loss
  metrics: [worst]
  data: {x: x.npy, y: labels.npy}
  steps: 2
  optimizer: {name: adam, gradient_accumulation_steps: every}
"""


@pytest.fixture
def layers(monkeypatch):
    monkeypatch.setattr(trace_cache, "_LEAST_SECONDS", 0)  # So that initial values are kept too.
    Path("g.yaml").write_text(LAYERS)
    Path("parts.yaml").write_text("blocks:\n  layer(x):\n    return: tanh(dense(x, 32))\n")
    np.save("w.npy", np.ones(3, np.float32))
    np.save("labels.npy", np.array([0, 1, 2, 1, 0], np.int32))


def equal(some, others):
    return some.keys() == others.keys() and all(np.array_equal(some[name], others[name]) for name in some)


def test_a_step_is_traced_once_and_a_warm_start_finds_it(tfl, work, layers):
    def outcome():
        weights = trained(tfl, "--device", "cpu")
        files = sorted(str(path) for path in Path("out/graph").iterdir())
        return weights, files, Path("out/metrics.jsonl").read_text()

    cold = outcome()
    assert work[:3] == ["expand", "_set_up", "compile_step"]
    work.clear()
    warm = outcome()
    assert equal(warm[0], cold[0]) and warm[1:] == cold[1:] and "out/graph/w.npy" in warm[1]
    assert work == ["_set_up"]  # At the end, the host joins the batches' values of the metric.
    work.clear()
    api.train("g.yaml", out="by_python", device="cpu")
    assert equal(load_file("by_python/model.safetensors"), cold[0]) and "expand" not in work


def edit(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


CHANGES = {
    "seed": lambda: ["--seed", 1],
    "set": lambda: ["--set", "scale=2"],
    "rate": lambda: ["--learning-rate", 0.5],
    "file": lambda: edit("g.yaml", "steps: 2", "steps: 2\n  freeze: [h.0]"),
    "include": lambda: edit("parts.yaml", "tanh", "relu"),
    "load": lambda: np.save("w.npy", np.full(3, 2, np.float32)),
    "data": lambda: np.save("x.npy", X + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_a_warm_start_gives_what_a_cold_one_does(tfl, layers, change):
    before = trained(tfl, "--device", "numpy")
    flags = CHANGES[change]() or []
    warm = trained(tfl, "--device", "numpy", *flags)
    shutil.rmtree("cache")
    assert equal(warm, trained(tfl, "--device", "numpy", *flags)) and not equal(warm, before)


def test_a_warm_start_still_checks_the_data_and_the_job(tfl, layers):
    trained(tfl, "--device", "numpy")
    for attempt in range(2):
        short = tfl("train", "g.yaml", "--set", "every=3", "--out", f"short{attempt}")
        assert short.code == 1 and "an update takes 3" in short.err
    np.save("labels.npy", np.array([0, 1, 2, 3, 0], np.int32))
    wrong = tfl("train", "g.yaml", "--out", "wrong")
    assert wrong.code == 1 and "example 4 of labels.npy gives y the value 3" in wrong.err


def test_classes_that_the_data_gives_are_not_taken_from_an_earlier_run(tfl):
    graph = """
nodes:
  x: placeholder(float32, [batch, 1])
  label: placeholder(int32, [batch])
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, dense(x, 2)))
  cats: reduce_mean(cast(class_name(label, label) == constant('cat'), float32))
train:
  loss: loss
  metrics: [cats]
  data: {x: {file: t.csv, columns: [a]}, label: {file: t.csv, columns: [kind]}}
  steps: 1
"""
    for other in ("dog", "ant"):  # The cats' number changes with it.
        Path("t.csv").write_text(f"a,kind\n1,cat\n2,{other}\n3,{other}\n4,{other}\n")
        trained(tfl, "--device", "numpy", graph=graph)
        assert json.loads(Path("out/metrics.jsonl").read_text())["cats"] == 0.25
