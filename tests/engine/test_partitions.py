"""A step that is cut over devices and ranks gives what one device gives."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from support import ROOT, graph_of, machine, mpiexec, run, session_of
from support.placed_runs import check
from tfl.devices.numpy.device import Interpreter
from tfl.engine.program.world import ALONE

LOCAL = ["numpy", "opencl:0", "opencl:1"]
ON_RANKS = ["numpy", "numpy:1", "worker:1", "worker:1/numpy:1"]


def check_in_process(seeds, devices, ranks=1):
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "POCL_DEVICES": "pthread pthread"}
    command = [
        *(mpiexec(ranks) if ranks > 1 else []),
        sys.executable,
        "-P",
        "-m",
        "support.placed_runs",
        seeds,
        *devices,
    ]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=3000)
    assert done.stdout.count("all agree") == ranks, done.stderr[-3000:]


@pytest.mark.parametrize("seed", range(40))
def test_random_placements_on_logical_devices(seed):
    check(seed, ["numpy", "numpy:1", "numpy:2"], ALONE)


def test_a_fed_string_that_is_only_fetched_passes_opencl_by(tfl):
    machine("opencl")
    graph = "nodes:\n  s: placeholder(string, [1])\n  y: placeholder(float32, []) + 1\noutputs: [s, y]"
    feeds = ["--feed", 's=["a"]', "--feed", "y/placeholder_1=1"]
    assert tfl("run", "g.yaml", "--device", "opencl", *feeds, "--json", graph=graph).json == {"s": ["a"], "y": 2}


@pytest.mark.slow
def test_random_placements_on_two_opencl_devices():
    machine("opencl")
    check_in_process("0:4", LOCAL)


def test_random_placements_on_two_ranks():
    check_in_process("0:30", ON_RANKS, ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seeds", "devices", "ranks"),
    [("4:60", LOCAL, 1), ("30:400", ON_RANKS, 2), ("0:20", ["numpy", "opencl", "worker:1/opencl", "worker:2"], 3)],
)
def test_many_random_placements(seeds, devices, ranks):
    check_in_process(seeds, devices, ranks)


def test_independent_branches_run_side_by_side(monkeypatch):
    """Each product waits for the other to begin, so running them in turn would break the barrier."""
    both, usual = threading.Barrier(2, timeout=20), Interpreter.run

    def meeting(self, inputs, timings=None):
        if any(step[0].prim == "dot" for step in self.steps):
            both.wait()
        return usual(self, inputs, timings)

    monkeypatch.setattr(Interpreter, "run", meeting)
    nodes = {
        "x": "placeholder(float32, [256, 256])",
        "h": "x + 1",
        "y": "matmul(h, h) + matmul(h, h, true, device='numpy:1')",
    }
    assert (run(nodes, {"x": np.zeros((256, 256))})["y"] == 512).all()


def test_a_variable_is_updated_on_its_own_device():
    nodes = {
        "w": "variable(ones([64, 64]), device='numpy:1')",
        "step": "minimize(reduce_sum(w @ w), adam)",
    }
    session = session_of(graph_of(nodes))
    session.timings = []
    session.run(["step"])
    assert {timing.device for timing in session.timings if timing.kernel == "dot"} == {"numpy"}
    assert "numpy:1" in {timing.device for timing in session.timings if timing.kernel == "sqrt"}
    np.testing.assert_allclose(session.values()["w"], 0.999, 1e-5)


def test_gradients_flow_back_through_send_and_recv():
    nodes = {
        "x": "constant([1.0, 2.0], device=numpy)",
        "there": "recv(send(x * x, device=numpy), device='numpy:1')",
        "slope": "gradients(square(there, device='numpy:1'), x)",
    }
    assert run(nodes)["slope"].tolist() == [4, 32]
