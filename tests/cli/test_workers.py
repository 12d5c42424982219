"""Several MPI ranks: data-parallel training, a graph split over ranks, and failures."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support import TFL, examples, mpiexec, tfl_process
from tfl.cli.cluster import launcher

# 31 examples in batches of 10 leave a last batch of one, and 10 does not divide by 3.
MODEL = """
nodes:
  x: placeholder(float32, [batch, 5])
  label: placeholder(int32, [batch])
  hidden: dropout(relu(dense(x + random_normal(shape(x)) * 0.1, 16)), 0.3)
  logits: dense(hidden, 3)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
  right: accuracy(label, logits)
  level: variable(0.0, trainable=false)
  track: assign(level, 0.9 * level + 0.1 * reduce_mean(x), collections=[updates])
outputs: [logits]
train:
  loss: loss
  metrics: [right]
  optimizer: {name: adam, learning_rate: 0.01, global_clipnorm: 0.5}
  data: {x: "d.npz:x", label: "d.npz:label"}
  validation: 0.11
  batch_size: 10
  epochs: 3
"""
SPLIT = MODEL.replace("dense(hidden, 3)", "dense(hidden, 3, device='worker:1')")


@pytest.fixture
def alone(tfl):
    """The summary of training in one process."""
    mpiexec(1)
    rng = np.random.default_rng(0)
    np.savez("d.npz", x=rng.normal(size=(35, 5)).astype(np.float32), label=rng.integers(0, 3, 35))
    return tfl("train", "g.yaml", "--out", "alone", "--json", graph=MODEL).json


def assert_trained_alike(summary, alone):
    for key in ("steps", "loss", "metrics", "validation"):
        assert summary[key] == pytest.approx(alone[key], rel=1e-4), key
    ours, theirs = load_file(summary["model"]), load_file(alone["model"])
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], 1e-4, 1e-5, err_msg=name)


@pytest.mark.parametrize(("workers", "device"), [pytest.param(2, "opencl", marks=pytest.mark.slow), (3, "numpy")])
def test_data_parallel_training_matches_one_rank(alone, workers, device):
    outcome = tfl_process("train", "g.yaml", "--workers", workers, "--device", device, "--json")
    assert outcome.json["workers"] == workers and outcome.err.count("step 12/12") == 1
    assert_trained_alike(outcome.json, alone)
    assert len(Path("runs/g/metrics.jsonl").read_text().splitlines()) == 12


def test_dropout_matches_where_no_shape_is_declared(tfl, alone):
    nodes = "nodes:\n  x: placeholder(float32)\n  loss: reduce_mean(square(dropout(x, 0.5) * variable(1.0)))\n"
    alone = tfl("train", "g.yaml", "--out", "one", "--json", graph=nodes + "train: {loss: loss, data: {x: 'd.npz:x'}}")
    assert_trained_alike(tfl_process("train", "g.yaml", "--workers", 2, "--json").json, alone.json)


def test_a_run_resumes_with_another_number_of_ranks_and_under_mpiexec(alone):
    assert tfl_process("train", "g.yaml", "--workers", 3, "--steps", 5).code == 0
    assert_trained_alike(tfl_process("train", "g.yaml", "--resume", "--json", prefix=mpiexec(2)).json, alone)
    evaluated = tfl_process("eval", "g.yaml", "--restore", "alone", "--json", prefix=mpiexec(2)).json
    assert evaluated == pytest.approx({"examples": 4, **alone["validation"]}, rel=1e-5)


def test_a_graph_split_over_ranks_trains_and_runs(tfl, alone):
    Path("split.yaml").write_text(SPLIT)
    assert_trained_alike(tfl_process("train", "split.yaml", "--workers", 2, "--json").json, alone)
    assert "pass --workers 2" in tfl("train", "split.yaml", "--out", "other").err
    assert tfl("compare", "g.yaml", "split.yaml").code == 0
    flags = ["--restore", "alone", "--session", "--json"]
    lines = '{"feed": {"x": [[1, 2, 3, 4, 5]]}}\n{"feed": {"x": 1}}\n{"fetch": ["logits.b"]}\n'
    expected = tfl("run", "g.yaml", *flags, stdin=lines).lines
    answers = tfl_process("run", "split.yaml", "--workers", 2, *flags, input=lines).lines
    np.testing.assert_allclose(answers[0]["logits"], expected[0]["logits"], 1e-5)
    assert "error" in answers[1] and answers[2] == expected[2]


def test_strings_and_state_cross_ranks(folder):
    mpiexec(1)
    Path("g.yaml").write_text("""
    nodes:
      count: variable(0, device='worker:1')
      bump: assign_add(count, 1)
      text: as_string(bump, device='worker:1') + constant('é')
      wide: matmul(random_normal([256, 256]), random_normal([256, 256])) @ random_normal([256, 1])
    """)
    flags = ["--workers", 2, "--devices", "numpy,worker:1/numpy"]
    outcome = tfl_process("run", "g.yaml", *flags, "--fetch", "text", "--steps", 2, "--json", "--save", "s.safetensors")
    assert outcome.lines == [{"text": "1é"}, {"text": "2é"}] and load_file("s.safetensors")["count"] == 2
    (result,) = tfl_process("bench", "g.yaml", *flags, "--seconds", 0.05, "--json").json["results"]
    assert result["device"] == "numpy,worker:1/numpy"


def test_an_error_on_any_rank_is_told_once(tfl, alone):
    def error_of(graph, *flags, code=1):
        Path("bad.yaml").write_text(graph)
        outcome = tfl_process("train", "bad.yaml", "--workers", 2, *flags)
        assert (outcome.code, outcome.out, outcome.err.count("error:")) == (code, "", 1), outcome.err
        return outcome.err

    assert "already holds a run" in error_of(MODEL, "--out", "alone")  # Only rank 0 finds this.
    assert "workers cannot share its batch" in error_of(MODEL.replace("[batch", "[10").replace("0.11", "0.3"))
    assert "on worker 1" in error_of(SPLIT.replace("'worker:1'", "'worker:1/opencl:9'"))
    data = dict(np.load("d.npz"))
    data["x"][7] = np.nan
    np.savez("d.npz", **data)
    assert "the loss is not finite" in error_of(MODEL)
    assert np.isnan(np.load("runs/bad/failed-batch.npz")["x"]).any()


def ranks_of(folder):
    """The processes that work in `folder` as ranks, by number."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            settings = dict(item.split(b"=", 1) for item in (process / "environ").read_bytes().split(b"\0") if item)
            if b"PMI_RANK" in settings and (process / "cwd").samefile(folder):
                found[int(settings[b"PMI_RANK"])] = int(process.name)
        except (OSError, ValueError):
            continue
    return found


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="it finds the ranks in /proc")
@pytest.mark.parametrize(
    ("victim", "number", "code", "message"),
    [
        (1, signal.SIGKILL, 1, "worker 1 was killed"),
        (1, signal.SIGTERM, 143, "go on with --resume"),
        ("launcher", signal.SIGINT, 130, "go on with --resume"),
        ("launcher", signal.SIGKILL, -9, ""),
    ],
)
def test_all_ranks_end_when_one_is_killed(tfl, alone, folder, victim, number, code, message):
    flags = ["train", "g.yaml", "--checkpoint-every", "5", "--device", "numpy"]
    process = subprocess.Popen(
        [*TFL, *flags, "--steps", "9999999", "--workers", "2"], stderr=subprocess.PIPE, text=True
    )
    while not list(folder.glob("runs/g/checkpoints/step*")):
        assert process.poll() is None
        time.sleep(0.02)
    os.kill(process.pid if victim == "launcher" else ranks_of(folder)[victim], number)
    errors = process.communicate(timeout=20)[1]  # The ranks hold the pipe too.
    assert process.returncode == code and message in errors and len(errors.splitlines()) <= 1 + (code == 1), errors
    steps = int(max(folder.glob("runs/g/checkpoints/step*")).stem[5:]) + 3
    resumed = tfl(*flags, "--resume", "--steps", steps, "--json").json
    assert resumed["steps"] == steps and not ranks_of(folder)


@pytest.mark.slow
def test_training_across_two_network_namespaces(alone, folder):
    """Each rank has a network of its own, joined by a veth pair, and MPI may not use shared memory."""
    if not shutil.which("ip") or os.geteuid():
        pytest.skip("it needs root and iproute2")
    names = [f"tfl{os.getpid()}{end}" for end in "ab"]

    def ip(*words):
        return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout

    try:
        for name in names:
            ip("netns", "add", name)
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        for host, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.77.0.{host}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        while not all("state UP" in ip("-n", name, "link", "show", "wire") for name in names):
            time.sleep(0.1)
        train = [*TFL, "train", "g.yaml", "--json"]
        first, second = (["-n", "1", "ip", "netns", "exec", name, *train] for name in names)
        env = {**os.environ, "MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp", "UCX_TLS": "tcp,self"}
        done = subprocess.run(
            [mpiexec(1)[0], *first, ":", *second], capture_output=True, text=True, env=env, timeout=120
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert_trained_alike(json.loads(done.stdout), alone)
        (link,) = json.loads(ip("-n", names[0], "-s", "-j", "link", "show", "wire"))
        assert link["stats64"]["rx"]["bytes"] > 12 * 600  # At least each step's gradients.
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.slow
def test_the_commands_in_the_manual(folder):
    mpiexec(1)
    for line in examples("docs/placement.md#Workers", "sh")[0].splitlines():
        assert tfl_process(*line.split()[1:]).code == 0, line


IN_SMALL_PARTS = """
import numpy as np
from tfl.devices.cluster import mpi

mpi.PART_BYTES = 64
world = mpi.MpiWorld()
numbers, words = np.arange(1024.0).reshape(32, 32), np.array(["é" * 100, "b"], "T")
whole = {"plain": numbers, "strided": numbers.T[::2], "empty": np.zeros((0, 3)), "words": words}
for name, value in world.broadcast(whole if world.rank == 1 else None, 1).items():
    np.testing.assert_array_equal(value, whole[name], strict=True)
assert world.gather(str(world.rank) * 999) == ["0" * 999, "1" * 999]
world.add_up(sums := np.arange(101.0) + world.rank)
np.testing.assert_array_equal(sums, 2 * np.arange(101.0) + 1)
for tag, value in enumerate(whole.values()):
    has_gone, got = world.send(value, 1 - world.rank, tag), []
    poll = world.receive(value.dtype, value.shape, 1 - world.rank, tag)
    world.wait_until(lambda: (found := poll()) is not None and not got.append(found))
    world.wait_until(has_gone)
    np.testing.assert_array_equal(got[0], value, strict=True)
mpi.MPI.Finalize()
"""


def test_long_messages_travel_in_parts():
    subprocess.run([*mpiexec(2), sys.executable, "-c", IN_SMALL_PARTS], check=True, timeout=60)


def test_a_task_of_slurm_is_a_rank_only_if_it_has_others(folder):
    mpiexec(1)
    Path("g.yaml").write_text("nodes: {y: 1 + 1}")
    job = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_JOBID": "1", "SLURM_NODELIST": "localhost", "SLURM_NNODES": "1"}
    job |= {"SLURM_TASKS_PER_NODE": "4"}
    for flags, more in ((["--workers", 1], {"PMI_SIZE": "4"}), (["--workers", 2], {"SLURM_PTY_PORT": "1"})):
        assert tfl_process("run", "g.yaml", "--json", *flags, env=job | more) == (0, '{"y": 2}\n', "")
    outcome = tfl_process("run", "g.yaml", "--json", env=job)
    assert outcome.json == {"y": 2} and "this task works alone" in outcome.err


def test_the_launcher_hides_a_batch_job_from_mpiexec(monkeypatch):
    for name in ("SLURM_NODELIST", "PBS_NODEFILE", "HYDRA_HOST_FILE", "PMIX_MCA_gds"):
        monkeypatch.setenv(name, "1")
    kept = launcher._outside_of_any_job()
    assert os.environ.keys() - kept.keys() >= {"SLURM_NODELIST", "PBS_NODEFILE", "HYDRA_HOST_FILE"}
    assert {"PMIX_MCA_gds", "PATH"} <= kept.keys()


# Two large weights, whose sizes do not divide by 3. The larger is exchanged while the backward pass goes on.
WIDE = MODEL.replace("dense(hidden, 3)", "dense(tanh(dense(tanh(dense(tanh(dense(hidden, 521)), 1201)), 1402)), 3)")


@pytest.mark.parametrize(
    ("optimizer", "workers", "device"),
    [
        ("name: adam, epsilon: 1e-3", 3, "numpy"),
        pytest.param(
            "name: momentum, clipvalue: 0.1, weight_decay: 0.1, gradient_accumulation_steps: 2",
            2,
            "cpu",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_ranks_share_the_update_of_large_weights_and_save_its_state_whole(tfl, alone, optimizer, workers, device):
    graph = WIDE.replace("name: adam, learning_rate: 0.01, global_clipnorm: 0.5", optimizer)
    alone = tfl("train", "g.yaml", "--out", "one", "--json", "--device", "numpy", graph=graph).json
    flags = ["train", "g.yaml", "--resume", "--json", "--device", device]
    assert tfl(*flags[:-1], "numpy", "--steps", 3).code == 0
    shared = tfl_process(*flags, "--workers", workers).json
    assert_trained_alike(shared, alone)
    assert_trained_alike(shared | {"model": shared["checkpoint"]}, alone | {"model": alone["checkpoint"]})
