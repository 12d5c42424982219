import json
import os
import random
import shlex
import signal
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from support import TFL, tfl_process

MODEL = """
nodes:
  x: placeholder(float32, [batch, 4])
  label: placeholder(int32, [batch])
  width: 8
  hidden: relu(batch_norm(dense(x, width, bias=false)))
  logits: dense(dropout(hidden, 0.2), 2)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
  accuracy: accuracy(label, logits)
  picture: reshape(x, [-1, 2, 2, 1])
train:
  loss: loss
  metrics: [accuracy]
  summaries: [picture, logits.w]
  optimizer: {name: adam, learning_rate: "exponential_decay(0.05, 50, 0.5)"}
  data: {x: "d.npz:x", label: "d.npz:label"}
  validation: 0.25
  batch_size: 16
"""
COUNTING = """
nodes:
  x: placeholder(float32, [batch])
  w: variable(0.0)
  loss: reduce_mean(x) + w * 0
  seen: variable(0.0, trainable=false)
  _note: assign_add(seen, reduce_sum(x), collections=[updates])
train: {loss: loss, data: {x: x.npy}, batch_size: 4}
"""


@pytest.fixture(autouse=True)
def data(folder):
    x = np.random.default_rng(0).normal(size=(100, 2, 2))
    np.savez("d.npz", x=x, label=x[:, 0, 0] > x[:, 1, 1])
    np.save("x.npy", np.arange(10))
    Path("m.yaml").write_text(MODEL)


def log_of(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def weights(run):
    return load_file(f"{run}/model.safetensors")


def assert_same_run(one, other):
    assert Path(one, "model.safetensors").read_bytes() == Path(other, "model.safetensors").read_bytes()
    assert log_of(one) == log_of(other)


def test_a_run_leaves_its_model_log_and_curves_and_eval_agrees(tfl):
    outcome = tfl("train", "m.yaml", "--epochs", 20, "--json", "--checkpoint-every", 30, "--keep", 2)
    summary = outcome.json
    assert summary.keys() >= {"steps", "loss", "metrics", "validation", "examples_per_s", "device", "checkpoint"}
    assert summary["steps"] == 100 and summary["validation"]["accuracy"] > 0.9
    assert len(outcome.err.splitlines()) == 10 and "\x1b" not in outcome.err
    assert sorted(os.listdir("runs/m/checkpoints")) == ["step-00000090.safetensors", "step-00000100.safetensors"]
    assert weights("runs/m").keys() == {
        *("hidden.dense_1.w", "hidden.scale", "hidden.offset", "hidden.mean", "hidden.variance", "logits.w", "logits.b")
    }
    log = log_of("runs/m")
    assert [record["step"] for record in log] == list(range(1, 101)) and log[50]["learning_rate"] == pytest.approx(
        0.025
    )
    assert len(ElementTree.parse("runs/m/curves.svg").findall(".//{*}polyline")) == 5
    for restore in ("runs/m", "runs/m/model.safetensors"):
        assert tfl("eval", "m.yaml", "--restore", restore, "--json").json == {"examples": 25, **summary["validation"]}
    assert "already holds a run" in tfl("train", "m.yaml").err


def test_every_example_is_used_once_an_epoch_and_means_are_over_examples(tfl):
    summary = tfl("train", "g.yaml", "--epochs", 2, "--json", graph=COUNTING).json
    assert (summary["steps"], summary["loss"], weights("runs/g")["seen"]) == (6, pytest.approx(4.5), 90)
    losses = [record["loss"] for record in log_of("runs/g")]
    assert losses[:3] != losses[3:] and losses[:3] != [1.5, 5.5, 8.5]


def test_a_fixed_leading_dimension_drops_the_last_batch_with_a_warning(tfl):
    outcome = tfl(
        "train", "g.yaml", "--json", graph=COUNTING.replace("[batch]", "[4]").replace("batch_size: 4", "shuffle: false")
    )
    assert (outcome.json["steps"], weights("runs/g")["seen"]) == (
        2,
        28,
    ) and "last 2 of the data are dropped" in outcome.err


def test_a_graph_without_placeholders_needs_no_data(tfl):
    graph = "nodes:\n  w: variable(0.0)\n  loss: square(w - 3)\ntrain: {loss: loss, steps: 50}"
    assert tfl("train", "g.yaml", "--learning-rate", 0.25, "--json", graph=graph).json["loss"] < 1e-9
    assert weights("runs/g")["w"] == pytest.approx(3)


def test_phases_run_in_order_on_their_own_variables(tfl):
    graph = """
    nodes: {a: variable(1.0), b: variable(1.0), first: a * b, second: 10 * a * b}
    train:
      optimizer: {name: sgd, learning_rate: 0.5}
      phases: [{loss: first, variables: [a]}, {loss: second, variables: [b], optimizer: {name: sgd, learning_rate: 1}}]
    """
    assert tfl("train", "g.yaml", "--json", graph=graph).json["metrics"] == {"first": 1, "second": 5}
    assert weights("runs/g") == {"a": 0.5, "b": -4}


def test_updates_run_for_the_calls_that_the_loss_needs_and_shared_ones_in_file_order(tfl):
    graph = """
    nodes:
      loss: reduce_sum(first + second)
      first: batch_norm([[8.0]], 0.5)
      second: batch_norm([[2.0]], 0.5, scope=first)
      _apart: batch_norm([[4.0]], 0.5, scope=first)
    train: {loss: loss}
    """
    tfl("train", "g.yaml", graph=graph)
    assert weights("runs/g")["first.mean"] == [3]


def test_freezing_a_restored_body_under_a_new_head(tfl):
    tfl("train", "m.yaml")
    tuned = MODEL.replace("0.2), 2)", "0.2), 3)") + "  freeze: [hidden]"
    assert "--restore-skip logits.w" in tfl("train", "g.yaml", "--restore", "runs/m", graph=tuned).err
    assert tfl("train", "g.yaml", "--restore", "runs/m", "--restore-skip", "logits").code == 0
    before, after = weights("runs/m"), weights("runs/g")
    assert [name for name in sorted(before) if not np.array_equal(before[name], after[name])] == [
        "logits.b",
        "logits.w",
    ]


def test_class_lists_are_kept_for_eval(tfl):
    graph = (
        "nodes:\n  k: placeholder(float32, [batch])\n  loss: reduce_mean(k) + 0 * variable(0.0)\n"
        "train: {loss: loss, data: {k: {file: t.csv, columns: [k]}}}"
    )
    Path("t.csv").write_text("k\nant\nbee\ncat")
    Path("u.csv").write_text("k\ncat")
    tfl("train", "g.yaml", graph=graph)
    assert (
        tfl(
            "eval",
            "g.yaml",
            "--restore",
            "runs/g/model.safetensors",
            "--data",
            "k={file: u.csv, columns: [k]}",
            "--json",
        ).json["loss"]
        == 2
    )


def test_resuming_passes_over_damage_and_ends_like_an_unbroken_run(tfl):
    tfl("train", "m.yaml", "--steps", 25, "--out", "whole")
    tfl("train", "m.yaml", "--steps", 15, "--out", "parts", "--checkpoint-every", 4, "--keep", 9)
    newest, second = (
        Path("parts/checkpoints/step-00000015.safetensors"),
        Path("parts/checkpoints/step-00000012.safetensors"),
    )
    newest.write_bytes(newest.read_bytes()[:-1] + bytes([newest.read_bytes()[-1] ^ 1]))
    second.write_bytes(second.read_bytes()[:200])
    with open("parts/metrics.jsonl", "a") as log:
        log.write('{"step": 16, "lo')
    err = tfl("train", "m.yaml", "--steps", 25, "--out", "parts", "--resume").err
    assert err.count("passing over a damaged checkpoint") == 2 and "resuming from step 8" in err
    assert_same_run("parts", "whole")


@pytest.mark.parametrize("devices", [("opencl", "numpy"), ("numpy", "opencl")])
def test_a_checkpoint_resumes_on_the_other_device(tfl, devices):
    tfl("train", "m.yaml", "--epochs", 2, "--out", "whole", "--device", "numpy")
    for epochs, device in enumerate(devices, 1):
        assert tfl("train", "m.yaml", "--epochs", epochs, "--out", "parts", "--resume", "--device", device).code == 0
    for name, value in weights("whole").items():
        np.testing.assert_allclose(weights("parts")[name], value, atol=1e-4)


def test_a_loss_that_is_not_finite_saves_and_prints_a_command_that_finds_its_maker(tfl):
    graph = (
        COUNTING.replace("reduce_mean(x)", "reduce_mean(root)")
        .replace("  w:", "  root: sqrt(6 - x)\n  w:")
        .replace("batch_size: 4", "batch_size: 4, shuffle: false")
    )
    code, _, err = tfl("train", "g.yaml", graph=graph)
    assert code == 1 and "not finite in step 2" in err
    assert load_file("runs/g/checkpoints/step-00000001.safetensors")["seen"] == 6
    assert "root: sqrt makes NaN" in tfl(*shlex.split(err.splitlines()[-1])[1:]).err


def test_what_can_be_found_before_the_first_step_is(tfl):
    Path("file").touch()
    assert "cannot write file/run" in tfl("train", "m.yaml", "--out", "file/run").err
    assert "x has 100 from d.npz:x and label has 10" in tfl("train", "m.yaml", "--data", "label=x.npy").err
    assert "no source for label" in tfl("train", "g.yaml", graph=MODEL.replace(', label: "d.npz:label"', "")).err
    assert "matches nothing" in tfl("train", "g.yaml", graph=MODEL + "  freeze: [hiden]").err
    assert tfl("train", "m.yaml").code == 0  # None of those used up the folder.


def test_a_full_disk_leaves_the_last_checkpoint_sound(tfl):
    resource = pytest.importorskip("resource")
    flags = ("train", "m.yaml", "--set", "width=4000", "--resume", "--device", "numpy")
    tfl(*flags, "--steps", 2)
    outcome = tfl_process(
        *flags, "--steps", 4, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    )
    assert (
        outcome.code == 1
        and "cannot write runs/m/checkpoints/step-00000004" in outcome.err
        and "Traceback" not in outcome.err
    )
    assert os.listdir("runs/m/checkpoints") == ["step-00000002.safetensors"]
    assert "resuming from step 2" in tfl(*flags, "--steps", 4).err


def started(*flags, past=0):
    """A training process, once it has logged a step after `past`."""
    process = subprocess.Popen(
        [*TFL, "train", "m.yaml", "--out", "parts", "--resume", *map(str, flags)], stderr=subprocess.PIPE, text=True
    )
    while process.poll() is None and not (
        Path("parts/metrics.jsonl").exists() and Path("parts/metrics.jsonl").read_text().count("\n") > past
    ):
        time.sleep(0.002)
    return process


@pytest.mark.parametrize(("number", "device"), [(signal.SIGINT, "opencl"), (signal.SIGTERM, "numpy")])
def test_a_signal_saves_first_and_a_second_process_is_refused(tfl, number, device):
    with started("--steps", 10**6, "--device", device) as process:
        refusal = tfl("train", "m.yaml", "--out", "parts", "--resume")
        process.send_signal(number)
        assert process.wait() == 128 + number and "--resume" in process.stderr.read()
    assert "another tfl process" in refusal.err
    assert os.listdir("parts/checkpoints") == [f"step-{len(log_of('parts')):08d}.safetensors"]


@pytest.mark.parametrize(
    ("device", "kills"), [("numpy", 4), *(pytest.param(d, 20, marks=pytest.mark.slow) for d in ("numpy", "opencl"))]
)
def test_a_run_that_is_killed_again_and_again_ends_like_an_unbroken_one(tfl, device, kills):
    flags, moments = ("--steps", 15 * kills, "--set", "width=20000", "--device", device), random.Random(0)
    tfl("train", "m.yaml", "--out", "whole", *flags)
    during_a_write = 0
    for kill in range(kills):
        saved = sorted(Path("parts/checkpoints").glob("step-*"))
        logged = Path("parts/metrics.jsonl").read_text().count("\n") if kill else 0
        with started(*flags, "--checkpoint-every", 2, past=logged) as process:
            time.sleep(moments.uniform(0, 0.05))
            while kill % 2 and process.poll() is None and not list(Path("parts/checkpoints").glob(".*.partial")):
                pass
            process.kill()
            assert process.wait() == -signal.SIGKILL
            assert not saved or f"resuming from step {int(saved[-1].stem[5:])}\n" in process.stderr.read()
        during_a_write += bool(list(Path("parts/checkpoints").glob(".*.partial")))
    assert tfl("train", "m.yaml", "--out", "parts", "--resume", *flags).code == 0
    assert_same_run("parts", "whole")
    assert during_a_write or kills < 20


@pytest.mark.oracle
def test_tensorboard_reads_the_events_of_a_resumed_run(tfl):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tfl("train", "m.yaml", "--steps", 10, "--checkpoint-every", 5)
    Path("runs/m/checkpoints/step-00000010.safetensors").unlink()
    tfl("train", "m.yaml", "--steps", 15, "--resume")
    events = EventAccumulator("runs/m").Reload()
    assert set(events.Tags()["scalars"]) == {
        "loss",
        "accuracy",
        "learning_rate",
        "validation/loss",
        "validation/accuracy",
    }
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [
        (r["step"], pytest.approx(r["loss"])) for r in log_of("runs/m")
    ]
    assert events.Histograms("logits.w")[-1].histogram_value.num == 16 and events.Images("picture")[-1].height == 2
    assert {"x", "logits/w", "loss"} <= {node.name for node in events.Graph().node}


@pytest.mark.parametrize("name", ["-", "m.json", "m.txt", "m"])
def test_a_graph_is_not_taken_for_a_table(tfl, name):
    text = json.dumps(yaml.safe_load(MODEL)) + "\n"
    Path(name.replace("-", "unused")).write_text(text)
    outcome = tfl("train", name, "--steps", 2, "--out", "run", "--device", "numpy", "--json", stdin=text)
    assert outcome.json["steps"] == 2
    assert tfl("eval", "run", "--device", "numpy", "--json").json["examples"] == 25
