"""A job's files change under it, its streams close, or its terminal hangs up."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import TFL, tfl_process
from tfl import api
from tfl.graphio.writer import atomic_file, write_text

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's signals and files")
MEAN = """
nodes:
  x: placeholder(float32, [batch, 512])
  w: variable(0.0)
  loss: reduce_mean(square(x - w))
train: {loss: loss, data: {x: x.npy}, batch_size: 512, steps: 12}
"""


@pytest.fixture(autouse=True)
def files(folder, monkeypatch):
    monkeypatch.setenv("TFL_DEVICE", "numpy")
    Path("g.yaml").write_text(MEAN)
    np.save("x.npy", np.ones((2048, 512), "f4"))


@pytest.mark.parametrize("change", ["rewritten", "shortened", "renamed over", "removed"])
def test_data_that_changes_leaves_training_as_it_was_or_stops_it_with_a_checkpoint(tfl, change):
    unbroken = Path(api.train("g.yaml", out="whole", device="numpy")["model"]).read_bytes()

    def on_step(progress):
        if progress["step"] == 2 and change == "removed":
            os.remove("x.npy")
        elif progress["step"] == 2:
            rows = 20 if change == "shortened" else 2048
            np.save("y.npy" if change == "renamed over" else "x.npy", np.zeros((rows, 512), "f4"))
            with contextlib.suppress(FileNotFoundError):
                os.replace("y.npy", "x.npy")

    stops = pytest.raises(api.TflError, match=r"x\.npy was changed while it was in use")
    with stops if change in ("rewritten", "shortened") else contextlib.nullcontext():
        api.train("g.yaml", on_step=on_step, device="numpy")
    assert os.listdir("runs/g/checkpoints")
    np.save("x.npy", np.ones((2048, 512), "f4"))
    assert Path(tfl("train", "g.yaml", "--resume", "--json").json["model"]).read_bytes() == unbroken


@pytest.mark.parametrize("side", [1024, 1])
def test_a_loaded_model_never_answers_from_weights_that_were_written_over(side):
    Path("g.yaml").write_text("nodes:\n  w: variable(zeros([1024, 1024]))\n  y: reduce_mean(w)")
    save_file({"w": np.ones((1024, 1024), "f4")}, "w.safetensors")
    save_file({"w": np.zeros((side, side), "f4")}, "other.safetensors")
    session = api.load("g.yaml", restore="w.safetensors", device="numpy")
    assert session.run() == {"y": 1}
    Path("w.safetensors").write_bytes(Path("other.safetensors").read_bytes())
    for use in (session.run, session.fork().run, session.variables, lambda: session.save("saved.safetensors")):
        with pytest.raises(api.TflError, match=r"w\.safetensors was changed"):
            use()


@pytest.mark.parametrize(("inherited", "code", "steps"), [(signal.SIG_DFL, 129, 1), (signal.SIG_IGN, 0, 12)])
def test_a_hang_up_saves_unless_nohup_ignores_it(tfl, monkeypatch, inherited, code, steps):
    hanging_up = contextlib.nullcontext(lambda progress: signal.raise_signal(signal.SIGHUP))
    monkeypatch.setattr("tfl.cli.output.progress.showing_progress", lambda: hanging_up)
    previous = signal.signal(signal.SIGHUP, inherited or (lambda *arguments: pytest.fail("it was not handled")))
    try:
        assert tfl("train", "g.yaml").code == code
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert os.listdir("runs/g/checkpoints") == [f"step-{steps:08d}.safetensors"]


def test_a_job_without_standard_streams_writes_only_its_results():
    def close_all():
        os.closerange(0, 3)

    assert tfl_process("train", "g.yaml", "--steps", 2, preexec_fn=close_all).code == 0
    assert [json.loads(line)["step"] for line in Path("runs/g/metrics.jsonl").read_text().splitlines()] == [1, 2]
    assert api.load("runs/g").variables()["w"] > 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_standard_output_on_a_full_disk_is_one_clean_error(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with open("/dev/full", "w") as full:
        done = subprocess.run([*TFL, "show", "g.yaml"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: No space left on device\n")


def test_a_writer_leaves_the_hidden_files_of_a_live_one_and_of_the_user():
    Path(".out.txt.mine.partial").touch()
    with atomic_file("out.txt") as file:
        write = subprocess.run([*TFL, "run", "-", "--trace", "out.txt"], input=b"nodes: {a: 1}", capture_output=True)
        file.write(b"last")
    write_text("out.txt", Path("out.txt").read_text() + "!")
    assert write.returncode == 0 and Path("out.txt").read_text() == "last!" and os.path.exists(".out.txt.mine.partial")
