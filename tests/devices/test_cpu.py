"""The cpu device as a process sees it: compilers, threads, forks and signals."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support import SAMPLES, TFL, machine, program, run, session_of, tfl_process, with_target

COUNTING = """
blocks:
  going(state):
    return: state[0] < limit
  step(state):
    n, total: state
    return: n + 1, cond(n % 3 == 0, identity, negative, total) + n
nodes:
  limit: placeholder(int64, [])
  result: while_loop(going, step, [cast(0, int64), cast(0, int64)])[1]
outputs: [result]
"""
SUMS = """
nodes:
  x: random_normal([64, 28, 28, 3])
  hidden: dense(flatten(max_pool(relu(conv(x, 20, 3)), 2)), 300)
  loss: reduce_mean(square(hidden)) + reduce_prod(1 + x / 1000) + reduce_mean(x[0, 0, 0] * hidden[0, :3])
train: {loss: loss, optimizer: adam, steps: 2}
"""


def test_loops_and_branches_run_inside_the_step(monkeypatch):
    total = 0
    for n in range(300_000):
        total = (total if n % 3 == 0 else -total) + n
    monkeypatch.delattr("tfl.devices.compiler.executable.CompiledStep.drive")
    assert run(COUNTING, {"limit": 300_000}, "cpu")["result"] == total


def test_a_profile_times_each_kernel_of_a_loop():
    session = session_of(COUNTING, "cpu")
    session.timings = []
    assert session.run(["result"], {"limit": 4})["result"] == run(COUNTING, {"limit": 4})["result"]
    assert max(sum(t.kernel == timing.kernel for t in session.timings) for timing in session.timings) >= 4


def test_ctrl_c_stops_an_endless_loop(folder):
    Path("g.yaml").write_text(COUNTING)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([*TFL, "run", "g.yaml", "--device", "cpu", "--session"], text=True, **pipes)
    try:
        process.stdin.write("".join(json.dumps({"feed": {"limit": limit}}) + "\n" for limit in (1, 2**62)))
        process.stdin.flush()
        assert json.loads(process.stdout.readline()) == {"result": 0}
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    finally:
        process.kill()


FORKING = """
import os, sys
import numpy as np
from tfl import api
session, feeds = api.load("g.yaml", device=sys.argv[1]), {"x": np.ones((600, 600))}
assert session.run(feeds)["y"] == 600**3
if child := os.fork():
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert session.run({"x": np.ones((2, 2))})["y"] == 8
    sys.exit(code)
try:
    print(session.run(feeds)["y"] == 600**3, session.run({"x": np.ones((300, 300))})["y"] == 300**3)
except api.TflError as error:
    print(error)
"""


@pytest.mark.parametrize(("device", "says"), [("cpu", "True True"), ("numpy", "True True"), ("opencl", "was forked")])
def test_a_forked_child_goes_on_or_is_told_why_not(folder, device, says):
    machine(device)
    Path("g.yaml").write_text("nodes:\n  x: placeholder(float64, [n, n])\n  y: reduce_sum(x @ x)\noutputs: [y]")
    done = subprocess.run([sys.executable, "-c", FORKING, device], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and says in done.stdout, done.stderr


def test_sessions_on_several_threads_take_turns_with_the_pool():
    def total(scale):
        session = session_of({"x": "placeholder(float32, [200, 200])", "y": "reduce_mean(x @ x)"}, "cpu")
        return {float(session.run(["y"], {"x": np.full((200, 200), scale)})["y"]) for _ in range(50)}

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(total, (1, 2, 0.5))) == [{200}, {800}, {50}]


@pytest.mark.parametrize("device", ["numpy", "cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def test_training_gives_the_same_bits_on_any_number_of_threads(folder, device):
    machine(device)
    Path("g.yaml").write_text(SUMS)
    for threads in (1, 7):
        flags = ["--device", device, "--threads", threads, "--out", threads]
        assert tfl_process("train", "g.yaml", *flags, env={"OPENBLAS_NUM_THREADS": str(threads)}).code == 0
    from safetensors.numpy import load_file

    one, many = (load_file(f"{threads}/checkpoints/step-00000002.safetensors") for threads in (1, 7))
    assert {name: array.tobytes() for name, array in one.items()} == {name: x.tobytes() for name, x in many.items()}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_schedules_for_a_large_machine_give_the_same_bits(device):
    few, many = (run(SUMS, {}, with_target(device, units=units), ["loss", "hidden"]) for units in (1, 48))
    assert all(few[name].tobytes() == many[name].tobytes() for name in few)


def test_clang_builds_what_gcc_does():
    outcome = tfl_process(
        "compare", SAMPLES / "digits.yaml", "--device", "numpy", "--device", "cpu", env={"CC": program("clang")}
    )
    assert outcome.code == 0, outcome.err


@pytest.mark.parametrize(
    ("compiler", "says"),
    [("no-such-cc", "no-such-cc cannot be run"), ("false", "failed: exit 1"), ("cc 'open", "which is no command")],
)
def test_a_compiler_that_does_not_work_is_named(compiler, says):
    outcome = tfl_process("run", SAMPLES / "dataflow.yaml", "--device", "cpu", env={"CC": compiler})
    assert outcome.code == 1 and says in outcome.err and "Traceback" not in outcome.err


def test_auto_takes_the_c_compiler_and_else_opencl():
    machine("opencl")
    if any(device["kind"] == "gpu" for device in tfl_process("devices", "--json").json["devices"]):
        pytest.skip("a GPU comes first")
    flags = ["bench", SAMPLES / "digits.yaml", "--device", "auto", "--seconds", 0, "--json"]
    chosen = [
        tfl_process(*flags, env={"CC": cc}).json["results"][0]["device"] for cc in (os.environ.get("CC", ""), "false")
    ]
    assert [name.partition(":")[0] for name in chosen] == ["cpu", "opencl"]
