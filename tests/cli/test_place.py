import json
from pathlib import Path

import numpy as np
import pytest

from support import SAMPLES, machine
from support.random_graphs import random_graph
from tfl.engine.runtime.device import Timing
from tfl.engine.tools.benchmark import Benchmark

WIDE = """
blocks:
  tower(x):
    a: relu(dense(x, 512))
    return: dense(relu(dense(a, 512)), 8)
nodes:
  x: random_normal([256, 512])
  left: tower(x)
  right: tower(x)
  y: left + right
  loss: reduce_mean(y * y)
outputs: [y]
train: {loss: loss, optimizer: adam, steps: 3}
"""
# Each layer's weights take 0.4 GB.
DEEP = """
blocks:
  layer(x):
    return: tanh(dense(x, 10000))
nodes:
  x: placeholder(float32, [batch, 10000])
  y: repeat(layer, 4, x)
"""
TWO = ("--devices", "numpy,numpy:1")


def cluster(**devices):
    text = json.dumps({"devices": {name.replace("_", ":"): entry for name, entry in devices.items()}})
    Path("cluster.json").write_text(text)
    return "--cluster", "cluster.json"


def test_a_wide_graph_is_predicted_faster_on_two_devices(tfl):
    one = tfl("place", "g.yaml", "--devices", "numpy", "--json", graph=WIDE).json
    two = tfl("place", "g.yaml", *TWO, "--json").json
    assert two["predicted_ms"] < 0.8 * one["predicted_ms"] and not one["transfers"]
    assert two["placement"]["left.a.w"] != two["placement"]["right.a.w"]
    assert two["reasons"].keys() == two["placement"].keys() and all(two["reasons"].values())


@pytest.mark.parametrize("suffix", ["yaml", "json"])
@pytest.mark.parametrize("flags", [[], ["--train"]])
def test_the_written_graph_runs_and_trains_like_the_original(tfl, suffix, flags):
    report = tfl("place", "g.yaml", *TWO, *flags, "-o", f"placed.{suffix}", "--json", graph=WIDE).json
    assert tfl("compare", "g.yaml", f"placed.{suffix}", "--device", "numpy").code == 0
    losses = [tfl("train", name, "--out", name[0], "--json").json["loss"] for name in ("g.yaml", f"placed.{suffix}")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert any(way["tensor"].endswith("/gradient") for way in report["transfers"]) == bool(flags)
    if suffix == "json":
        nodes = json.loads(Path("placed.json").read_text())["nodes"]
        pairs = [(nodes[recv["inputs"][0]], recv) for recv in nodes.values() if recv["op"] == "recv"]
        forward = [(w["tensor"], w["from"], w["to"]) for w in report["transfers"] if "/gradient" not in w["tensor"]]
        assert sorted((send["inputs"][0], send["device"], recv["device"]) for send, recv in pairs) == sorted(forward)
        assert len(set(forward)) == len(forward) and all("device" in node for node in nodes.values())
        again = tfl("place", "placed.json", *TWO, *flags, "-o", "again.json", "--json").json
        assert again["transfers"] == report["transfers"]
        assert json.loads(Path("again.json").read_text())["nodes"].keys() == nodes.keys()


def test_a_model_too_large_for_either_device_is_split_to_fit(tfl):
    small = {"gflops": 1000, "memory_gb": 1}
    report = tfl("place", "g.yaml", *cluster(opencl_0=small, opencl_1=small), "--json", graph=DEEP).json
    assert all(0.8e9 < peak <= 1e9 for peak in report["peak_bytes"].values())
    assert [way["bytes"] for way in report["transfers"]] == [32 * 10000 * 4]
    outcome = tfl("place", "g.yaml", *cluster(opencl_0=small))
    assert outcome.code == 1 and "fits in memory" in outcome.err and ".w takes 381.5 MiB" in outcome.err


@pytest.mark.parametrize("seed", range(12))
def test_placing_is_never_worse_than_one_device_and_keeps_the_results(tfl, seed):
    case, rng = random_graph(seed, size=10), np.random.default_rng(seed)
    # So slow that even these small graphs are worth splitting.
    devices = {name: {"gflops": 10.0 ** rng.uniform(-4, -3)} for name in ("numpy_0", "numpy_1", "numpy_2")}
    alone = [tfl("place", "g.yaml", *cluster(**{n: d}), "--json", graph=case.text).json for n, d in devices.items()]
    report = tfl("place", "g.yaml", *cluster(**devices), "--json", "-o", "placed.yaml").json
    assert report["predicted_ms"] <= min(one["predicted_ms"] for one in alone)
    assert tfl("compare", "g.yaml", "placed.yaml", "--device", "numpy", "--training").code == 0


def test_demands_and_what_devices_lack_are_honoured(tfl):
    graph = """
    nodes:
      v: variable(zeros([300, 300]))
      bump: assign_add(v, 1, device='worker:1')
      big: matmul(bump, bump, device=opencl)
      order: sort(big)
      exact: cast(big, float64) @ cast(big, float64)
    """
    fast = {"gflops": 9000, "float64": False}
    flags = cluster(numpy={"gflops": 1}, opencl_0=fast, **{"worker_1/opencl_0": fast})
    report = tfl("place", "g.yaml", *flags, "--json", graph=graph).json
    where = report["placement"]
    assert where["v"] == where["bump"] == "worker:1/opencl:0" and "opencl" in where["big"]
    assert where["order"] == where["exact"] == "numpy" and "cannot run sort" in report["reasons"]["order"]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a: exp(x, device='opencl:7')", "a asks for opencl:7, and the devices are numpy and opencl:0"),
        ("a: sort(x, device=opencl)", "a asks for opencl, but opencl:0 cannot run sort"),
        ("v: variable(1.0, device=numpy)\n  a: assign(v, 2, device=opencl)", "a variable stays with its writes"),
    ],
)
def test_an_impossible_demand_names_the_node(tfl, nodes, message):
    flags = cluster(numpy={"gflops": 1}, opencl_0={"gflops": 2})
    outcome = tfl("place", "g.yaml", *flags, graph=f"nodes:\n  x: placeholder(float32, [100])\n  {nodes}")
    assert outcome.code == 1 and message in outcome.err and "g.yaml:" in outcome.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "describes no devices"),
        ("devices: {numpy: {gflop: 1}}", "did you mean gflops?"),
        ("devices: {numpy: {gflops: fast}}", "gflops must be a number above 0, not fast"),
        ("devices: {numpy: {memory_gb: 1}}", "needs gflops"),
        ("devices: {gpu: {gflops: 1}}", "gpu is no kind of device"),
        ("devices: {numpy: {gflops: 1}, 'numpy:0': {gflops: 1}}", "described twice"),
        ("devices: {numpy: {gflops: 1}}\nlinks: {gb_per_s: 0}", "above 0"),
    ],
)
def test_a_wrong_cluster_file(tfl, text, message):
    Path("c.yaml").write_text(text)
    outcome = tfl("place", "g.yaml", "--cluster", "c.yaml", graph=WIDE)
    assert outcome.code == 1 and message in outcome.err and "c.yaml:" in outcome.err


def test_a_cluster_file_as_windows_saves_it(tfl):
    text = 'devices:\n  NumPy: {gflops: 1e2, memory_gb: 16}\n  "opencl:0":\n    gflops: 5000.\nlinks:\n'
    Path("c.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    report = tfl("place", "g.yaml", "--cluster", "c.yaml", "--json", graph=WIDE).json
    assert list(report["peak_bytes"]) == ["numpy", "opencl:0"]


def test_run_train_and_bench_place_by_themselves(tfl):
    expected = tfl("run", "g.yaml", "--device", "numpy", "--json", graph=WIDE).json["y"]
    outcome = tfl("run", "g.yaml", *TWO, "--json", "-v")
    assert "on numpy and numpy:1" in outcome.err or "on numpy:1 and numpy" in outcome.err
    np.testing.assert_allclose(outcome.json["y"], expected, atol=1e-5)
    alone = tfl("train", "g.yaml", "--device", "numpy", "--out", "a", "--json").json
    placed = tfl("train", "g.yaml", *TWO, "--out", "b", "--json").json
    assert placed["device"] == "numpy,numpy:1" and placed["loss"] == pytest.approx(alone["loss"], rel=1e-5)
    assert tfl("bench", "g.yaml", *TWO, "--seconds", 0, "--json").json["results"][0]["device"] == "numpy,numpy:1"
    assert tfl("run", "g.yaml", *TWO, "--device", "numpy").code == 2
    assert "pass --workers 2" in tfl("run", "g.yaml", "--devices", "numpy,worker:1/numpy").err


def test_measured_costs_are_used(tfl):
    machine("opencl")
    flags = ["place", SAMPLES / "digits.yaml", "--devices", "numpy,opencl:0", "--json"]
    estimated, measured = tfl(*flags).json, tfl(*flags, "--measure").json
    assert 0 < measured["predicted_ms"] != estimated["predicted_ms"]
    assert measured["placement"].keys() == estimated["placement"].keys()


def test_the_time_of_a_loops_kernels_counts_for_the_loop(tfl, monkeypatch):
    Path("g.yaml").write_text(
        "nodes:\n  x: placeholder(float32, [2, 5, 3])\n  memory: lstm(x, 4)\n  y: dense(memory, 4)\noutputs: [y]\n"
    )
    kernel = Timing("contraction", "opencl:0", ("memory.steps.enter",), 0.0, 1.0)
    monkeypatch.setattr(Benchmark, "measure", lambda *_: {"median_ms": 1000.0})
    monkeypatch.setattr(Benchmark, "timed_steps", lambda *_: [[kernel]])
    assert tfl("place", "g.yaml", *TWO, "--measure", "--json").json["predicted_ms"] == pytest.approx(1000, rel=0.01)


def test_a_variable_that_nothing_sizes_is_refused_by_name_and_still_shown(tfl):
    outcome = tfl("place", "g.yaml", *TWO, graph="nodes:\n  x: placeholder(float32, [null])\n  v: variable(x)")
    assert outcome.code == 1 and "v depends on the shape of x" in outcome.err
    assert tfl("show", "g.yaml", "--json").json["bytes"] is None


def test_each_phase_of_training_is_placed(tfl):
    report = tfl("place", SAMPLES / "gan.yaml", "--train", *TWO, "--json").json
    assert report["predicted_ms"] > 0 and {"critic_loss", "generator_loss"} <= report["placement"].keys()
