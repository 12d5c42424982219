"""A training folder remembers what its command line said, and its figures stay those of its model."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest

from tfl import api

pytestmark = pytest.mark.filterwarnings("ignore:using --")
GRAPH = """
nodes:
  x: placeholder(float32, [batch])
  y: placeholder(float32, [batch])
  shift: 0.0
  guess: variable(0.0) * x + shift
  loss: reduce_mean(square(y - guess))
outputs: [guess]
train:
  loss: loss
  data: {x: {file: own.csv, columns: [x]}, y: {file: own.csv, columns: [y]}}
  validation: 0.25
  steps: 3
"""


@pytest.fixture(autouse=True)
def files(folder, monkeypatch):
    monkeypatch.setenv("TFL_DEVICE", "numpy")
    os.mkdir("models")
    os.mkdir("data")
    Path("models/g.yaml").write_text(GRAPH)
    for slope, name in enumerate(["models/own.csv", "data/own.csv", "data/other.csv"], 1):
        Path(name).write_text("x,y\n" + "".join(f"{x},{slope * x}\n" for x in range(8)))


def both(flag, file):
    return [word for name in "xy" for word in (flag, f"{name}={file}")]


@pytest.mark.parametrize(
    "flags",
    [
        both("--data", "data/other.csv"),
        both("--validation", "data/other.csv"),
        ["--data-dir", "data"],
        ["--data-dir", "data", *both("--data", "other.csv"), *both("--validation", "models/own.csv")],
    ],
)
def test_a_folder_is_measured_and_resumed_on_its_own_data(tfl, monkeypatch, flags):
    unbroken = tfl("train", "models/g.yaml", "--out", "whole", "--steps", 6, "--json", *flags).json
    first = tfl("train", "models/g.yaml", "--out", "run", "--json", *flags).json
    assert tfl("eval", "run", "--json").json["loss"] == pytest.approx(first["validation"]["loss"])
    os.rename("run", "data/moved")
    assert tfl("train", "data/moved", "--resume", "--steps", 6, "--json").json["validation"] == unbroken["validation"]
    assert api.load("data/moved").evaluate()["loss"] == pytest.approx(unbroken["validation"]["loss"])
    monkeypatch.chdir("data")
    assert tfl("eval", "../whole", "--json").json["loss"] == pytest.approx(unbroken["validation"]["loss"])


def test_examples_that_were_trained_on_are_not_taken_for_held_out_ones(tfl):
    tfl("train", "models/g.yaml", "--out", "run", *both("--validation", "data/other.csv"))
    assert "had other validation data" in tfl("eval", "models/g.yaml", "--restore", "run").err
    tfl("train", "models/g.yaml", "--out", "split")
    table = pandas.read_csv("models/own.csv")
    table.assign(y=0).to_csv("models/own.csv", index=False)
    assert tfl("eval", "split", "--json").json["examples"] == 2
    table[::-1].to_csv("models/own.csv", index=False)
    assert "the examples have changed" in tfl("eval", "split").err


def test_data_that_is_gone_is_named(tfl):
    frame = pandas.read_csv("data/other.csv")
    Path("bare.yaml").write_text(GRAPH.replace("  data: {", "  # {"))
    api.train("bare.yaml", out="frames", data={"x": frame[["x"]], "y": frame[["y"]]})
    assert "came from Python" in tfl("eval", "frames").err
    assert tfl("eval", "frames", "data/other.csv", "--json").json["examples"] == 8
    trained = tfl("train", "models/g.yaml", "--out", "run", "--json").json
    os.rename("models", "elsewhere")
    assert "--data-dir" in tfl("eval", "run").err
    assert tfl("eval", "run", "--data-dir", "elsewhere", "--json").json["loss"] == trained["validation"]["loss"]


@pytest.mark.parametrize("place", ["k.npy", "models/k.npy", "data/k.npy"])
def test_a_file_that_set_names_travels_with_the_folder(tfl, place):
    np.save(place, np.float32(100))
    tfl("train", "models/g.yaml", "--out", "run", "--set", f"shift=load('{place}')")
    np.save(place, np.float32(-5))
    tfl("train", "run", "--out", "tuned")
    shutil.rmtree("run")
    assert api.load("tuned").predict([{"x": 0}]) == [{"guess": 100}]
    assert api.load("tuned", set={"shift": f"load('{place}')"}).predict([{"x": 0}]) == [{"guess": -5}]


@pytest.mark.parametrize("stopping", ["", "  early_stopping: {monitor: loss, patience: 9}\n"])
@pytest.mark.parametrize("by_set", [False, True])
def test_an_edit_that_trains_nothing_changes_nothing(tfl, stopping, by_set):
    Path("models/g.yaml").write_text(graph := GRAPH + stopping)
    loss = tfl("train", "models/g.yaml", "--out", "run", "--json").json["validation"]["loss"]
    Path("models/g.yaml").write_text(graph if by_set else graph.replace("shift: 0.0", "shift: 50.0"))
    outcome = tfl("train", "models/g.yaml", "--out", "run", "--resume", *["--set", "shift=50.0"] * by_set)
    assert "keeps its earlier graph" in outcome.err
    assert tfl("runs", "run", "--json").json["runs"][0]["best"]["loss"] == loss
    assert tfl("eval", "run", "--json").json["loss"] == loss


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.load("models/g.yaml", set="shift=2"), "set must be a mapping"),
        (lambda: api.train("models/g.yaml", data={"y": np.ones(8)}), "the data of y must be"),
        (lambda: api.load("models/g.yaml").run({"x": pandas.DataFrame({"x": [1]})}), "fed a DataFrame"),
        (lambda: api.load("models/g.yaml").generate("a", temperature=1), "no keyword temperature"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(api.TflError, match=message):
        call()
