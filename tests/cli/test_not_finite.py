"""NaN never becomes a class name, a best step or a saved model."""

import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest

from tfl import api

# Its loss is finite, and the gradient of `root` at 0 is not.
ROOT = """
nodes:
  w: variable([4.0, 0.0])
  root: sqrt(w * w)
  loss: reduce_sum(root)
train: {loss: loss, optimizer: sgd}
"""
SIGN = """
classes: {label: [minus, plus]}
nodes:
  x: placeholder(float32, [batch, 1])
  label: placeholder(int32, [batch])
  answer: class_name(argmax(concat([-x, x], 1) + x * 0), label)
outputs: [answer]
"""
# It climbs by 1 a step. Its validation loss is NaN in step `bad`.
CLIMB = """
nodes:
  x: placeholder(float32, [batch])
  w: variable(0.0)
  bad: 1
  loss: reduce_mean(x) - w + where(~training() & (w == bad), nan, 0.0)
train:
  loss: loss
  optimizer: {name: sgd, learning_rate: 1}
  data: {x: x.npy}
  validation: {x: x.npy}
  epochs: 3
  early_stopping: {monitor: loss, patience: 5}
"""


@pytest.fixture(autouse=True)
def on_numpy(folder, monkeypatch):
    monkeypatch.setenv("TFL_DEVICE", "numpy")
    np.save("x.npy", np.zeros(2))


@pytest.mark.parametrize("steps", [1, 3])
def test_a_bad_gradient_saves_nothing_and_the_suggested_command_names_its_maker(tfl, steps):
    outcome = tfl("train", "g.yaml", "--steps", steps, graph=ROOT)
    assert outcome.code == 1 and not list(Path("runs/g").rglob("*.safetensors"))
    again = tfl(*shlex.split(outcome.err.splitlines()[-1])[1:])
    assert again.code == 1 and "error: root:" in again.err
    assert "holds no sound checkpoint" in tfl("run", "runs/g").err


def test_a_step_of_run_or_python_saves_no_spoilt_model(tfl):
    graph = ROOT.replace("train: {loss: loss, optimizer: sgd}", "  step: minimize(loss)")
    assert "w holds NaN" in tfl("run", "g.yaml", "--fetch", "step", "--save", "w.safetensors", graph=graph).err
    (session := api.load("g.yaml")).run(fetch="step")
    with pytest.raises(api.TflError, match="w holds NaN"):
        session.save("w.safetensors")
    assert not os.path.exists("w.safetensors")


@pytest.mark.parametrize(("bad", "best"), [(1, 3), (3, 2)])
def test_a_validation_that_is_nan_is_never_the_best(tfl, bad, best):
    summary = tfl("train", "g.yaml", "--set", f"bad={bad}", "--json", graph=CLIMB).json
    assert (summary["best_step"], summary["validation"]) == (best, {"loss": -best})
    assert tfl("runs", "runs", "--json").json["runs"][0]["best"] == {"loss": -best}


@pytest.mark.parametrize("cell", ["inf", "-inf", "nan"])
def test_scores_that_are_nan_get_no_class(tfl, cell):
    Path("t.csv").write_text(f"x\n1\n{cell}\n")
    outcome = tfl("predict", "g.yaml", "t.csv", "-o", "out.csv", graph=SIGN)
    assert outcome.code == 1 and not os.path.exists("out.csv")
    requests = [{"feed": {"x": [[cell]]}}, {"records": [{"x": cell}]}, {"feed": {"x": [[1]]}}]
    *refused, last = tfl("run", "g.yaml", "--session", stdin="\n".join(map(json.dumps, requests))).lines
    assert all("error" in line for line in refused) and last == {"answer": ["plus"]}
    with pytest.raises(api.TflError):
        api.load("g.yaml").run({"x": [[float(cell)]]})
