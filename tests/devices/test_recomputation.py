"""Steps that run kernels twice to fit in memory, and steps that share a workspace."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import assert_close, run, session_of, with_target
from tfl.devices.compiler import pipeline
from tfl.devices.cpu import host_step
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode

DEEP = """
blocks:
  layer(x):
    return: x + dense(dropout(tanh(dense(layer_norm(x), 67)), 0.1), 19)
nodes:
  x: placeholder(float32, [batch, 19])
  loss: reduce_mean(square(repeat(layer, 12, x)))
  train: minimize(check_numerics(loss), 'momentum')
"""
X = np.random.default_rng(0).normal(size=(1001, 19)).astype(np.float32)


def trained(device, batches, most_bytes=None, graph=DEEP, **options):
    """The variables, and the memory that the last step needed."""
    devices, plans = with_target(device), []
    devices.choice.memory_bytes = most_bytes or devices.choice.memory_bytes
    session = session_of(graph, devices, on_compile=plans.append, **options)
    for x in batches:
        session.run(["train"], {"x": x}, Mode(training=True))
    return session.values(), plans[-1].segments[0].executable.footprint(plans[-1].sizes).total


def assert_same(actual, expected):
    for name, value in expected.items():
        np.testing.assert_array_equal(actual[name], value, name)


@pytest.mark.parametrize(
    "device", ["cpu", *(pytest.param(x, marks=pytest.mark.slow) for x in ("opencl", "gpu-schedule"))]
)
def test_a_step_that_would_not_fit_recomputes_and_gets_the_same_bits(device):
    expected, needed = trained(device, [X, X])
    for share in (0.9, 0.5):
        actual, used = trained(device, [X, X], int(share * needed))
        assert used <= share * needed
        assert_same(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["gpu-schedule"])
def test_recomputing_at_a_size_that_a_simulator_can_run(device):
    graph = DEEP.replace("layer, 12", "layer, 4").replace("67", "7")
    expected, needed = trained(device, [X[:130]], graph=graph)
    actual, used = trained(device, [X[:130]], needed, graph)
    assert used < needed
    assert_same(actual, expected)


def test_a_layer_is_recomputed_before_its_weights_are_overwritten(monkeypatch):
    expected, needed = trained("cpu", [X, X])
    monkeypatch.setattr(pipeline, "_LEAST_IN_PLACE", 256)
    monkeypatch.setattr(pipeline, "_LEAST_COMMIT", 256)
    assert_same(trained("cpu", [X, X], needed // 2 + 1)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu-schedule"])
def test_recomputing_begins_when_an_open_size_grows(device):
    batches = [X[:50], X, X[:70], X[:900]]
    expected, needed = trained(device, batches, opening=Opening.ALL)
    assert_same(trained(device, batches, int(0.6 * needed), opening=Opening.ALL)[0], expected)


@pytest.mark.slow
def test_loops_and_padded_images_are_recomputed_around():
    graph = """
    blocks:
      layer(x): {return: "x + conv(relu(conv(x, 16, 3)), 16, 3) / 9"}
    nodes:
      x: placeholder(float32, [8, 24, 24, 16])
      rows: lstm(reshape(repeat(layer, 5, x), [8, 24, 384]), 16)
      loss: reduce_mean(square(repeat(layer, 5, x + reduce_mean(rows))))
      train: minimize(loss)
    """
    x = np.random.default_rng(0).normal(size=(8, 24, 24, 16))
    expected, needed = trained("cpu", [x, x], graph=graph)
    assert_same(trained("cpu", [x, x], int(0.9 * needed), graph)[0], expected)


@pytest.mark.parametrize("opening", [Opening.STATIC, Opening.ALL])
def test_steps_share_a_workspace_unless_they_run_at_once(monkeypatch, opening):
    monkeypatch.setattr(host_step, "LEAST_SHARED_BYTES", 1)
    nodes = {"x": "placeholder(float32, [n, 19])", "y": "softmax(tanh(x @ transpose(x)) @ x)"}
    sessions = [session_of(nodes, "cpu", opening=opening) for _ in range(2)]
    batches = [X[:100], X[:301]]
    expected = [run(nodes, {"x": x})["y"] for x in batches]

    def check(first):
        for turn in range(first, first + 10):
            assert_close(sessions[first].run(["y"], {"x": batches[turn % 2]})["y"], expected[turn % 2], 1e-4)

    spare = len((workspaces := host_step.shared_workspaces())._spare)
    check(0), check(1)
    assert len(workspaces._spare) == max(spare, 1)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(check, range(2)))
