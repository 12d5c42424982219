"""What is said of a run is true of its saved model, and a run does only what it was asked."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

MEAN = """
nodes:
  x: placeholder(float32, [batch])
  w: variable(0.0)
  loss: reduce_mean(square(x - w))
train:
  loss: loss
  optimizer: {name: sgd, learning_rate: 0.1}
  data: {x: ones.npy}
  epochs: 4
"""


@pytest.fixture(autouse=True)
def files(folder, monkeypatch):
    monkeypatch.setenv("TFL_DEVICE", "numpy")
    np.save("ones.npy", np.ones(4))
    np.save("fives.npy", np.full(4, 5))


@pytest.mark.parametrize(
    "section", ["", "  validation: {x: ones.npy}", "  validation: {x: ones.npy}\n  early_stopping: {patience: 1}"]
)
@pytest.mark.parametrize("epochs", [4, 7])
def test_a_run_that_is_resumed_with_other_validation_data_reports_on_that(tfl, section, epochs):
    assert tfl("train", "g.yaml", graph=MEAN + section).code == 0
    summary = tfl("train", "g.yaml", "--resume", "--epochs", epochs, "--validation", "x=fives.npy", "--json").json
    expected = pytest.approx((4 + 0.8**epochs) ** 2, rel=1e-5)
    (run,) = tfl("runs", "runs", "--json").json["runs"]
    assert summary["validation"]["loss"] == expected and run["best"]["loss"] == expected and run["validated"]
    assert tfl("eval", "runs/g", "--data", "x=fives.npy", "--json").json["loss"] == expected


def test_a_run_that_is_shorter_than_one_update_is_refused(tfl):
    graph = MEAN.replace("0.1}", "0.1, gradient_accumulation_steps: 5}")
    assert "would train nothing" in tfl("train", "g.yaml", graph=graph).err
    assert not os.path.exists("runs/g/model.safetensors") and tfl("train", "g.yaml", "--steps", 5).code == 0


def test_a_save_does_not_list_the_checkpoints_that_are_kept(tfl, monkeypatch):
    def listings(steps):
        listed.clear()
        flags = ["--steps", steps, "--out", steps, "--checkpoint-every", 1, "--keep", 20]
        assert tfl("train", "g.yaml", *flags, graph=MEAN).code == 0
        return sum("checkpoints" in str(path) for path in listed)

    listed = []
    for name, real in [(name, getattr(os, name)) for name in ("scandir", "listdir")]:
        monkeypatch.setattr(os, name, lambda path=".", real=real: listed.append(path) or real(path))
    assert 0 < listings(25) == listings(3)
    assert min(os.listdir("25/checkpoints")) == "step-00000006.safetensors"


def test_only_the_run_s_own_checkpoints_are_removed(tfl):
    assert tfl("train", "g.yaml", "--keep", 1, graph=MEAN).code == 0
    copies = ["runs/g/step-00000004.safetensors", "runs/g/checkpoints/step-4.safetensors"]
    for copy in copies:
        shutil.copy("runs/g/checkpoints/step-00000004.safetensors", copy)
    assert tfl("train", "runs/g", "--keep", 1, "--resume", "--steps", 6).code == 0
    assert all(map(os.path.exists, copies)) and len(os.listdir("runs/g/checkpoints")) == 2


def test_diff_sees_that_two_runs_of_one_graph_have_other_weights(tfl):
    for steps in (1, 2):
        tfl("train", "g.yaml", "--steps", steps, "--out", steps, graph=MEAN)
    assert tfl("diff", 1, 1, "--json").json["same"]
    for other in (2, "g.yaml"):
        assert [(x["kind"], x["node"]) for x in tfl("diff", 1, other, "--json").json["changes"]] == [("weight", "w")]


@pytest.mark.parametrize(("scaled", "batch_size"), [("x", 1), ("x", 4), ("standardize(x)", 1)])
def test_all_damaged_pictures_are_named_at_once(tfl, scaled, batch_size):
    for name in ("a/1", "a/2", "b/3", "b/4"):
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(f"d/{name}.png")
    for name in ("a/2", "b/4"):
        Path(f"d/{name}.png").write_bytes(Path(f"d/{name}.png").read_bytes()[:45])
    graph = MEAN.replace("[batch]", "[batch, 2, 2, 1]").replace("ones.npy", "{folder: d}")
    graph = graph.replace("x - w", f"{scaled} - w")
    for command in (["validate", "--train"], ["train", "--batch-size", batch_size]):
        outcome = tfl(*command, "g.yaml", graph=graph)
        assert outcome.code == 1 and all(f"{name}.png is damaged" in outcome.out + outcome.err for name in "24")
