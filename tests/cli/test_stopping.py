"""Early stopping, accumulation, moving averages and frozen weights, through any interruption. Also `tfl runs`."""

import json
import random
import signal
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.numpy

from support import TFL, run, session_of, tfl_process

# Each step adds 1 to w, and an epoch has two, so the validation figure is best after step 6.
CLIMB = """
nodes:
  goal: 6.4
  x: placeholder(float32, [batch])
  w: variable(0.0)
  large: variable(ones([200, 100]), trainable=false)
  loss: reduce_mean(x) * large[0, 0] - w
  error: abs(w - goal)
  score: -error
outputs: [w]
train:
  loss: loss
  metrics: [error, score]
  optimizer: {name: sgd, learning_rate: 1}
  data: {x: x.json}
  validation: {x: x.json}
  batch_size: 1
  epochs: 50
  early_stopping: {monitor: error, patience: 2}
"""


@pytest.fixture
def climb(tfl):
    Path("x.json").write_text("[0, 0]")
    return lambda *flags, graph=CLIMB: tfl("train", "g.yaml", "--json", "--resume", *flags, graph=graph)


def model(folder="runs/g"):
    return safetensors.numpy.load_file(f"{folder}/model.safetensors")


@pytest.mark.parametrize("cuts", [[], [3, 6, 7, 8], [10]])
def test_the_model_is_the_best_one_however_the_run_is_cut(tfl, climb, cuts):
    for steps in cuts:
        assert climb("--steps", steps).json["best_step"] == model()["w"] == min(steps, 6)
        assert tfl("run", "g.yaml", "--restore", "runs/g", "--json").json["w"] == min(steps, 6)
    summary = climb().json
    assert (summary["steps"], summary["best_step"], summary["stopped_early"], model()["w"]) == (10, 6, True, 6)
    assert summary["validation"]["error"] == pytest.approx(0.4)
    assert tfl("run", "g.yaml", "--restore", summary["checkpoint"], "--json").json["w"] == 10


def test_what_early_stopping_needs(climb):
    assert "should fall or rise" in climb(graph=CLIMB.replace("monitor: error", "monitor: score")).err
    assert "there is none" in climb(graph=CLIMB.replace("  validation: {x: x.json}\n", "")).err
    assert "did you mean error" in climb(graph=CLIMB.replace("monitor: error", "monitor: eror")).err
    assert (
        climb(graph=CLIMB.replace("monitor: error", "monitor: score, mode: max, min_delta: 2.5")).json["best_step"] == 6
    )


def test_frozen_weights_are_written_once(tfl, climb):
    climb("--steps", 2, "--checkpoint-every", 1)
    frozen = Path("runs/g/checkpoints/frozen-1.safetensors")
    written = frozen.stat().st_mtime_ns
    checkpoint = Path(climb("--checkpoint-every", 1).json["checkpoint"])
    assert frozen.stat().st_mtime_ns == written and checkpoint.stat().st_size < 4000 and "large" in model()
    assert len(list(frozen.parent.iterdir())) == 4
    frozen.unlink()
    assert "needs its frozen weights" in climb().err and checkpoint.exists()


def test_the_moving_average_is_what_is_validated_and_saved(tfl, climb):
    graph = CLIMB.replace("learning_rate: 1", "learning_rate: 1, use_ema: true, ema_momentum: 0.5")
    summary = climb("--steps", 4, graph=graph.rpartition("  early")[0]).json
    assert model()["w"] == 3.125 == tfl("run", "g.yaml", "--restore", "runs/g", "--json").json["w"]
    assert summary["validation"]["error"] == pytest.approx(6.4 - 3.125)


SQUARES = {
    "x": "placeholder(float32, [n, 2])",
    "w": "variable([1.0, -2.0])",
    "loss": "reduce_mean(square(x @ w[:, None]))",
}
BATCHES = np.random.default_rng(0).normal(size=(7, 4, 2)).astype(np.float32)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_accumulated_steps_are_one_step_on_a_larger_batch(device):
    call = "minimize(loss, adamw, learning_rate=0.1, clipnorm=1%s)"
    small = session_of(SQUARES | {"step": call % ", gradient_accumulation_steps=3"}, device)
    large = session_of(SQUARES | {"step": call % ""})
    for batch in BATCHES:
        small.run(["step"], {"x": batch})
    for batch in BATCHES[:6].reshape(2, 12, 2):
        large.run(["step"], {"x": batch})
    np.testing.assert_allclose(small.values()["w"], large.values()["w"], 1e-6)


def test_accumulation_wraps_a_lookup_that_is_updated_in_place():
    nodes = {"t": "variable(ones([40, 1]))", "i": "placeholder(int32, [1])"}
    nodes["step"] = "minimize(reduce_sum(gather(t, i)), sgd, learning_rate=1, gradient_accumulation_steps=2)"
    session = session_of(nodes, "cpu")
    for index in range(3):
        session.run(["step"], {"i": [index]})
    assert session.values()["t"][:4, 0].tolist() == [0.5, 0.5, 1, 1]
    assert run(nodes, {"i": [0]}, fetch=["step"])["step"] == 1


@pytest.mark.oracle
@pytest.mark.parametrize("every", [None, 2])
def test_accumulation_and_averaging_are_those_of_keras(every):
    import keras

    settings = {"learning_rate": 0.1, "use_ema": True, "ema_momentum": 0.8, "gradient_accumulation_steps": every}
    call = ", ".join(f"{key}={json.dumps(value)}" for key, value in settings.items())
    session = session_of(SQUARES | {"step": f"minimize(loss, adam, {call})"})
    w, optimizer = keras.Variable([1.0, -2.0]), keras.optimizers.Adam(**settings)
    for x in BATCHES:
        session.run(["step"], {"x": x})
        optimizer.apply([keras.ops.convert_to_tensor(2 * x.T @ (x @ w.numpy()) / len(x))], [w])
    np.testing.assert_allclose(session.values()["w"], w.numpy(), 1e-5)
    optimizer.finalize_variable_values([w])
    np.testing.assert_allclose(session.values()["step/moving_average/w"], w.numpy(), 1e-5)


def test_runs_are_compared(tfl, climb):
    climb("--out", "runs/a")
    climb("--out", "runs/<b>", "--learning-rate", 2, "--set", "goal=8")
    climb("--out", "runs/c", "--learning-rate", 1, "--steps", 2)
    Path("runs/c/model.safetensors").unlink()
    found = tfl("runs", "runs", "--json", "-o", "all.svg").json["runs"]
    assert [(run["folder"], run["finished"], run["settings"], round(run["best"]["error"], 3)) for run in found] == [
        ("runs/<b>", True, {"learning_rate": "2.0", "goal": "8"}, 0),
        ("runs/a", True, {"learning_rate": "1", "goal": "6.4"}, 0.4),
        ("runs/c", False, {"learning_rate": "1.0", "goal": "6.4"}, 4.4),
    ]
    assert "runs/<b>" in "".join(ElementTree.parse("all.svg").getroot().itertext())
    assert tfl("runs", "runs/a", "runs/c").out.split()[:6] == ["run", "steps", "state", "loss", "error", "score"]
    assert "holds no run" in tfl("runs", "nowhere").err


AUGMENTED = """
nodes:
  image: placeholder(float32, [batch, 28, 28, 1])
  label: placeholder(int32, [batch])
  varied: random_brightness(random_shift(random_flip(image), 2), 0.2)
  edges: max_pool(relu(batch_norm(conv(standardize(varied), 16, 3))), 4)
  fixed: relu(dense(flatten(edges), 64))
  logits: dense(dropout(fixed, 0.1), class_count(label))
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
  auc: auc(label, softmax(logits))
train:
  loss: loss
  metrics: [auc]
  freeze: [fixed]
  optimizer: {name: adam, learning_rate: 0.01, gradient_accumulation_steps: 3, use_ema: true, ema_momentum: 0.9}
  data: {image: {folder: clothes}, label: {folder: clothes, labels: true}}
  validation: 0.25
  batch_size: 16
  epochs: 500
  early_stopping: {monitor: loss, patience: 30}
"""


@pytest.mark.slow
def test_twenty_kills_end_in_the_same_weights(tfl):
    tfl("new", "pictures", ".")
    Path("g.yaml").write_text(AUGMENTED)
    flags = ["train", "g.yaml", "--device", "cpu", "--resume", "--checkpoint-every", "5", "--json"]
    unbroken = tfl_process(*flags, "--out", "whole").json
    assert unbroken["stopped_early"]
    log, draw = Path("runs/g/metrics.jsonl"), random.Random(0)
    size = Path("whole/metrics.jsonl").stat().st_size
    for share in sorted(draw.uniform(0.01, 0.85) for _ in range(20)):
        before = log.stat().st_mtime_ns if log.exists() else 0
        process = subprocess.Popen([*TFL, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None and not (
            log.exists() and (s := log.stat()).st_mtime_ns > before and s.st_size > share * size
        ):
            time.sleep(0.002)
        time.sleep(draw.uniform(0, 0.02))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    summary = tfl_process(*flags).json
    assert [summary[key] for key in ("steps", "best_step")] == [unbroken[key] for key in ("steps", "best_step")]
    assert Path(summary["model"]).read_bytes() == Path(unbroken["model"]).read_bytes()
