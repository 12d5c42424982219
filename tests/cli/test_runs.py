"""What a run leaves for later commands: its class lists, its record, and a model that stays."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tfl import api

COLOURS = """
nodes:
  c: placeholder(int32, [batch])
  y: placeholder(int32, [batch])
  logits: embedding(c, 5, 3)
  chosen: argmax(logits)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(y, logits))
outputs: [chosen]
train:
  loss: loss
  optimizer: {name: adam, learning_rate: 0.5}
  data: {c: {file: t.csv, columns: [c]}, y: {file: t.csv, columns: [y]}}
  epochs: 20
"""
CLASSES = {"c": {"0": ["007", "green", "red"]}, "y": {"0": ["cold", "mild", "no"]}}
NEW = ("--json", "--feed", "c=@{file: new.csv, columns: [c]}")
SCALED = """
nodes:
  x: placeholder(float32, [batch])
  scale: 1.0
  w: variable(0.0)
  noise: random_uniform([])
  loss: square(w * scale - 1) + 0 * reduce_sum(x * noise)
train: {loss: loss, optimizer: {name: sgd, learning_rate: 0.02}, data: {x: x.npy}, validation: 0.25, steps: 50}
"""


@pytest.fixture(autouse=True)
def files(folder):
    Path("t.csv").write_text("c,y\n007,cold\ngreen,mild\nred,no\n")
    Path("new.csv").write_text("c\nred\n")
    np.save("x.npy", np.arange(4.0))


def state_of(tfl, path):
    return tfl("show", path, "--json").json["state"]


def test_class_lists_travel_with_every_form_of_a_model(tfl):
    tfl("train", "g.yaml", "--out", "run", graph=COLOURS)
    for command in (
        "optimize g.yaml --freeze run -o frozen.yaml",
        "convert frozen.yaml -o frozen.json",
        "optimize frozen.json -o again.json",
        "place again.json --devices numpy -o placed.yaml",
        "convert placed.yaml -o frozen.onnx",
        "convert g.yaml --restore run -o direct.onnx",
        "convert direct.onnx -o back.yaml",
    ):
        assert tfl(*command.split()).code == 0, command
        model = command.split()[-1]
        outcome = tfl("run", model, *NEW)
        assert (outcome.json, outcome.err, api.load(model).classes) == ({"chosen": [2]}, "", CLASSES), model
    tfl("run", "g.yaml", "--restore", "run", "--save", "saved.safetensors", *NEW)
    api.load("back.yaml").save("api.safetensors")
    assert state_of(tfl, "saved.safetensors")["classes"] == state_of(tfl, "api.safetensors")["classes"] == CLASSES
    assert tfl("compile", "frozen.onnx", "--dim", "batch=1", "-o", "m.c").code == 0
    assert '"mild"' in Path("m.h").read_text()


def test_a_graph_may_state_its_classes_and_text_without_a_list_gets_a_warning(tfl):
    assert "no class list" in tfl("run", "g.yaml", *NEW, graph=COLOURS).err
    stated = COLOURS + "classes: {c: [red, green, 007]}"
    assert tfl("run", "g.yaml", *NEW, "--fetch", "c", graph=stated).json == {"c": [0]}
    tfl("train", "g.yaml", "--out", "run")
    assert state_of(tfl, "run")["classes"]["c"] == {"0": ["red", "green", "007"]}
    assert "holds once" in tfl("validate", "g.yaml", graph=COLOURS + "classes: {c: [a, a]}").err


def test_fine_tuning_keeps_the_class_numbers_or_says_that_it_does_not(tfl):
    tfl("train", "g.yaml", "--out", "run", graph=COLOURS)
    Path("t.csv").write_text("c,y\nred,no\n")
    assert "afresh" not in tfl("train", "g.yaml", "--restore", "run", "--out", "same").err
    assert state_of(tfl, "same")["classes"] == CLASSES
    Path("t.csv").write_text("c,y\n007,hot\ngreen,hot\nred,no\n")
    assert "columns of y are numbered afresh" in tfl("train", "g.yaml", "--restore", "run", "--out", "other").err


def test_restoring_applies_the_set_values_and_seed_of_the_run(tfl):
    tfl("train", "g.yaml", "--set", "scale=4.0", "--seed", 5, "--out", "run", graph=SCALED)
    flags = ("--feed", "x=[0]", "--fetch", "loss", "--fetch", "noise", "--json")
    told = tfl("run", "g.yaml", "--restore", "run", "--set", "scale=4.0", "--seed", 5, *flags)
    assert told.json["loss"] == pytest.approx(0, abs=1e-6) and not told.err
    tfl("run", "g.yaml", "--restore", "run/model.safetensors", "--fetch", "w", "--save", "saved.safetensors")
    untold = tfl("run", "g.yaml", "--restore", "run", *flags)
    assert untold.json == told.json and "using --set scale=4.0" in untold.err and "using the seed 5" in untold.err
    tfl("optimize", "g.yaml", "--freeze", "saved.safetensors", "--fetch", "loss", "-o", "frozen.yaml")
    assert tfl("run", "frozen.yaml", "--feed", "x=[0]", "--json").json["loss"] == told.json["loss"]
    with pytest.warns(UserWarning, match="as the run did"):
        assert api.load("g.yaml", restore="run").run({}, "scale") == {"scale": 4}
    other = tfl("run", "g.yaml", "--restore", "run", "--set", "scale=0.0", "--seed", 1, *flags)
    assert other.json["loss"] == 1 and "had --set scale=4.0" in other.err and "had the seed 5" in other.err


def test_resuming_repeats_the_run_and_says_what_differs(tfl):
    flags = ("--set", "scale=4.0", "--seed", 5, "--learning-rate", 0.001)
    tfl("train", "g.yaml", *flags, "--steps", 6, "--out", "whole", graph=SCALED)
    tfl("train", "g.yaml", *flags, "--steps", 3, "--out", "parts")
    assert "the run had" not in tfl("train", "g.yaml", "--steps", 6, "--out", "parts", "--resume").err
    assert Path("parts/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert "data for" not in tfl("eval", "g.yaml", "--restore", "parts").err
    np.save("x.npy", [0.0, 1, 2, 4])
    assert "the data for x differs" in tfl("eval", "g.yaml", "--restore", "parts").err
    adam = SCALED.replace("sgd", "adam")
    err = tfl("train", "g.yaml", "--steps", 7, "--out", "parts", "--resume", "--batch-size", 2, graph=adam).err
    assert "sgd(learning_rate=0.001), and this one has adam" in err and "batch size 32" in err and "data for x" in err


def test_resuming_never_replaces_a_finished_model_by_a_lesser_one(tfl):
    tfl("train", "g.yaml", "--out", "run", "--checkpoint-every", 20, graph=SCALED)
    finished = {name: Path("run", name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")}

    def resume(*flags):
        outcome = tfl("train", "g.yaml", "--out", "run", "--resume", *flags)
        assert finished == {name: Path("run", name).read_bytes() for name in finished}
        return outcome

    assert resume("--steps", 1, "--set", "scale=2.0").code == 0 and state_of(tfl, "run")["run"]["set"] == {}
    Path("run/checkpoints/step-00000050.safetensors").unlink()
    assert "finished model of 50 steps" in resume("--steps", 45).err
    shutil.rmtree("run/checkpoints")
    assert "no sound checkpoint" in resume("--steps", 100).err


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_training_starts_where_there_are_no_locks_and_still_keeps_others_out(tfl, monkeypatch, number):
    from tfl.engine.training.folder import RunFolder

    def refuse(*arguments):
        raise OSError(number, "no locks here")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with RunFolder(Path("run"), 1).locked():
        assert "another tfl process" in tfl("train", "g.yaml", "--out", "run", graph=SCALED).err
    assert tfl("train", "g.yaml", "--out", "run").code == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_restored_checkpoint_is_not_left_mapped(folder):
    Path("g.yaml").write_text("nodes: {w: 'variable(zeros([500000]))'}")
    api.load("g.yaml").save("large.safetensors")
    session = api.load("g.yaml", restore="large.safetensors")
    assert str(folder) not in Path("/proc/self/maps").read_text() and len(session.variables()["w"]) == 500000


SIGNAL_IN_A_DESTRUCTOR = """
import signal
from tfl import api

class Doomed:
    def __del__(self):
        signal.raise_signal({number})

@api.op()
def doomed(x):
    Doomed()
    return x
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_meets_a_destructor_still_ends_a_session(number):
    Path("doom.py").write_text(SIGNAL_IN_A_DESTRUCTOR.format(number=int(number)))
    Path("g.yaml").write_text("nodes: {x: placeholder(float32), y: doomed(x)}")
    command = [
        sys.executable,
        "-m",
        "tfl.cli",
        "run",
        "g.yaml",
        "--session",
        "--plugin",
        "doom.py",
        "--device",
        "numpy",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        print(json.dumps({"feed": {"x": 1}}), file=process.stdin, flush=True)
        assert process.wait(60) == 128 + number and "Traceback" not in process.stderr.read()


def test_the_python_interface_imports_no_click():
    Path("g.yaml").write_text("nodes: {y: 1 + 1}")
    script = "import sys; from tfl import api; api.load('g.yaml').run(); sys.exit('click' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
