"""A float32 variable that its file stores in 16 bits stays so, until a step writes it."""

from pathlib import Path

import numpy as np
import pytest

from support import assert_close, machine
from tfl import api
from tfl.engine.program.dtypes import dtype_called
from tfl.engine.runtime.state.narrow_weights import Narrow
from tfl.graphio.data.outputs.results import write_safetensors

GRAPH = """
nodes:
  x: placeholder(float32, [3, 250])
  ids: placeholder(int32, [2])
  w: variable(zeros([277, 250]))
  y: x @ transpose(w)
  rows: gather(w, ids)
  total: reduce_sum(w * w)
  change: assign(w, w / 3)
"""
X = np.random.default_rng(0).normal(size=(3, 250)).astype(np.float32)


@pytest.fixture(params=["bfloat16", "float16"])
def weight(request, folder):
    stored = np.random.default_rng(1).normal(size=(277, 250)).astype(dtype_called(request.param))
    write_safetensors("w.safetensors", {"w": stored}, {})
    Path("g.yaml").write_text(GRAPH)
    return stored.astype(np.float32)


@pytest.mark.parametrize("device", ["numpy", "cpu", pytest.param("gpu-schedule", marks=pytest.mark.slow)])
def test_it_is_widened_only_by_a_step_that_needs_that(weight, device):
    model = api.load("g.yaml", restore="w.safetensors")
    session = model._session
    session.devices = machine(device)
    assert_close(model.run({"x": X}, "y")["y"], X @ weight.T)
    assert np.array_equal(model.run({"ids": [276, 5]}, "rows")["rows"], weight[[276, 5]])
    assert len(session._encoded.words) == 1  # The product and the lookup share them.
    assert_close(model.run(fetch="total")["total"], (weight * weight).sum())
    assert isinstance(session.state.variables["w"], Narrow)
    assert (saved := model.variables()["w"]).dtype == np.float32 and np.array_equal(saved, weight)

    model.run(fetch="change")
    assert np.array_equal(model.run({"ids": [276, 5]}, "rows")["rows"], weight[[276, 5]] / 3)  # Not rounded again.
    assert_close(model.run({"x": X}, "y")["y"], X @ weight.T / 3)


def test_it_can_be_quantized_and_frozen(weight, tfl):
    y = api.load("g.yaml", restore="w.safetensors", quantize="int8", device="numpy").run({"x": X}, "y")["y"]
    assert 1e-3 < np.abs(y - X @ weight.T).max() < 0.5
    assert tfl("optimize", "g.yaml", "--fetch", "y", "--freeze", "w.safetensors", "-o", "frozen.yaml").code == 0
    assert_close(api.load("frozen.yaml", device="numpy").run({"x": X}, "y")["y"], X @ weight.T)
