"""`tfl train --folds`, and `tfl sweep`."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest

from tfl import api
from tfl.engine.training.search_spaces import Space
from tfl.graphio.data.tables.parts import TableFile

# Its metrics tell which rows a fold is measured on, and its variable `scaled.mean` which rows it has learnt from.
GRAPH = """
nodes:
  units: 4
  x: placeholder(float32, [batch, 2])
  label: placeholder(int32, [batch])
  scaled: standardize(x)
  logits: dense(tanh(dense(scaled, units)), class_count(label))
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
  rare: reduce_sum(cast(label == 1, float32))
  total: reduce_sum(x[:, 0])
  first: reduce_min(x[:, 0])
outputs: [logits]
train:
  loss: loss
  metrics: [rare, total, first]
  optimizer: {name: sgd, learning_rate: 0.1}
  data: {x: {file: t.csv, columns: [day, size]}, label: {file: t.csv, columns: [kind]}}
  validation: 0.2
  batch_size: 16
  epochs: 2
"""
DAYS = np.random.default_rng(0).permutation(103)


@pytest.fixture
def run(tfl):
    size = np.random.default_rng(1).normal(size=len(DAYS))
    kinds = np.where(size > np.sort(size)[-16], "rare", "common")
    dates = (pandas.Timestamp("2024-01-01") + pandas.to_timedelta(DAYS // 2, "D")).strftime("%d.%m.%Y")
    table = {"day": DAYS, "size": size, "kind": kinds, "shop": [f"s{day // 10}" for day in DAYS], "date": dates}
    pandas.DataFrame(table).to_csv("t.csv", index=False)
    Path("g.yaml").write_text(GRAPH)
    return lambda command, *flags: tfl(command, "g.yaml", "--device", "numpy", "--json", *flags)


def learnt_mean(fold):
    return api.load(fold["folder"]).variables()["scaled.mean"][0]


def test_stratified_folds_learn_only_from_the_others(run, tfl):
    summary = run("train", "--folds", 5).json
    assert [fold["figures"]["rare"] for fold in summary["folds"]] == [3] * 5
    assert sum(fold["figures"]["total"] for fold in summary["folds"]) == DAYS.sum()
    for fold in summary["folds"]:
        assert learnt_mean(fold) == pytest.approx((DAYS.sum() - fold["figures"]["total"]) / (103 - fold["examples"]))
    losses = [fold["figures"]["loss"] for fold in summary["folds"]]
    assert [summary[key]["loss"] for key in ("mean", "deviation")] == pytest.approx(
        [np.mean(losses), np.std(losses, ddof=1)]
    )
    assert run("train", "--folds", 5, "--resume").json == summary
    assert "held out other examples" in run("train", "--folds", 4, "--resume").err
    assert "one of several folds" in tfl("eval", summary["folds"][0]["folder"]).err
    assert "trained already" in tfl("train", summary["folds"][0]["folder"], "--folds", 2).err


def test_early_stopping_never_sees_its_fold(run):
    Path("g.yaml").write_text(GRAPH + "  early_stopping: {patience: 1}\n")
    for fold in run("train", "--folds", 2).json["folds"]:
        watched = json.loads(Path(fold["folder"], "metrics.jsonl").read_text().splitlines()[-1])["validation"]["total"]
        taught = 103 - fold["examples"] - 10
        assert learnt_mean(fold) == pytest.approx((DAYS.sum() - fold["figures"]["total"] - watched) / taught)


def test_folds_by_group_and_forward_in_time(run):
    folds = run("train", "--folds", 11, "--group", "shop", "--epochs", 1).json["folds"]
    assert sorted((fold["figures"]["first"], fold["examples"]) for fold in folds) == [
        *((10 * i, 10) for i in range(10)),
        (100, 3),
    ]
    assert "11 groups" in run("train", "--folds", 12, "--group", "shop").err
    folds = run("train", "--folds", 3, "--time", "date", "--overwrite").json["folds"]
    assert [(fold["figures"]["first"], fold["examples"]) for fold in folds] == [(24, 26), (50, 26), (76, 27)]
    assert list(map(learnt_mean, folds)) == pytest.approx([11.5, 24.5, 37.5])
    assert "a date or a number" in run("train", "--folds", 3, "--time", "shop").err


def test_the_folds_of_a_series_share_no_row_with_what_they_learn_from(run):
    pandas.DataFrame({"day": range(104), "size": 1, "kind": ["common", "rare"] * 52}).to_csv("t.csv", index=False)
    graph = GRAPH.replace("[day, size]}", "[day], window: 2, stride: 1}").replace(
        "[kind]}", "[kind], window: 1, offset: 3}"
    )
    Path("g.yaml").write_text(graph)
    folds = run("train", "--folds", 3).json["folds"]
    assert [2 * learnt_mean(fold) + 4 for fold in folds] == pytest.approx([fold["figures"]["first"] for fold in folds])


def test_a_grid_reads_its_data_once_and_names_the_best(run, tfl, monkeypatch):
    reads, whole = [], TableFile.whole
    monkeypatch.setattr(TableFile, "whole", lambda self: reads.append(self.name) or whole(self))
    found = run("sweep", "--set", "units=2,maximum(3, 1)", "--learning-rate", "0.3,1e-9,1e38", "--epochs", 8).json
    assert len(reads) == 1
    assert [one.get("ended_as") for one in found["runs"]] == [None, "dropped", "diverged"] * 2
    assert found["runs"][3]["settings"] == {"learning_rate": "0.3", "units": "maximum(3, 1)"}
    assert found["best"] == min(found["runs"][::3], key=lambda one: one["best"]["loss"])["folder"]
    alone = run("train", "--set", "units=2", "--learning-rate", 0.3, "--epochs", 8).json
    assert alone["validation"] == found["runs"][0]["best"]
    assert "dropped" in tfl("runs", "runs/g-sweep").out


@pytest.mark.slow
def test_a_killed_sweep_goes_on_as_an_unbroken_one(run, monkeypatch):
    from tfl.engine.training.loop import Trainer

    flags, learn, steps = ["--learning-rate", "1e-3..1", "--set", "units=1..9", "--trials", 7], Trainer._learn, []
    unbroken = run("sweep", *flags, "--out", "unbroken").json

    def dying(self, batch):
        steps.append(1)
        if len(steps) == 30:
            raise KeyboardInterrupt
        return learn(self, batch)

    monkeypatch.setattr(Trainer, "_learn", dying)
    assert run("sweep", *flags, "--out", "killed").code == 130
    assert "--resume" in run("sweep", *flags, "--out", "killed").err
    assert "differs" in run("sweep", *flags, "--out", "killed", "--resume", "--epochs", 3).err
    resumed = run("sweep", *flags, "--out", "killed", "--resume").json
    assert json.dumps(resumed).replace("killed", "unbroken") == json.dumps(unbroken)
    assert len(steps) == 7 * 12 + 6 and len({json.dumps(one["settings"]) for one in resumed["runs"]}) == 7


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--set", "unit=1,2"], "did you mean units"),
        (["--set", "units=1..5"], "pass --trials"),
        (["--learning-rate", "0.1,fast"], "--learning-rate"),
        (["--set", "units=3"], "several values"),
    ],
)
def test_a_wrong_sweep_trains_nothing(run, flags, words):
    assert words in run("sweep", *flags).err and not Path("runs").exists()


def test_commas_within_an_expression_do_not_divide_it():
    assert Space.of("n", "[1, 2], f(3, 4),'a,b'").values == ["[1, 2]", "f(3, 4)", "'a,b'"]


@pytest.mark.slow
@pytest.mark.parametrize("job", [["train", "--folds", 5], ["sweep", "--learning-rate", "0.1,0.2,0.3,0.4,0.5"]], ids=str)
def test_five_runs_compile_no_more_than_one(run, tfl, monkeypatch, job):
    from tfl.devices.compiler import pipeline

    compiled, compile_step = [], pipeline.compile_step
    monkeypatch.setenv("TFL_CACHE_DIR", str(Path("cache").absolute()))
    monkeypatch.setattr(pipeline, "compile_step", lambda *given: compiled.append(1) or compile_step(*given))
    assert tfl(job[0], "g.yaml", *job[1:], "--device", "cpu").code == 0
    assert 0 < len(compiled) <= 3  # A whole batch, the last one, and measuring.
