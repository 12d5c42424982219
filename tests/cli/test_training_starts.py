"""What `tfl train` finds in the cache, and that it never takes anything stale from there."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tfl.devices.cache import store as cache
from tfl.devices.compiler import pipeline
from tfl.devices.plugins import devices as plugged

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
    for owner, name in ((pipeline, "compile_step"),):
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
    for i, rate in enumerate((0.3, 0.5, 1.0, 0.0, 2.0)):
        text, flags, rates = WAYS[way](rate)
        work.clear()
        weights = trained(tfl, "--device", "cpu", *flags, graph=GRAPH.replace("RATE", text))
        np.testing.assert_allclose(weights["w"], by_hand(rates), rtol=1e-5, atol=1e-6)
        assert ("compile_step" in work) == (i == 0)
