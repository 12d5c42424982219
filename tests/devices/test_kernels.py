"""Schedules for other hardware, and the limits of OpenCL drivers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import (
    ROOT,
    SAMPLES,
    SCHEDULES,
    assert_close,
    machine,
    placeholders,
    program,
    run,
    session_of,
    tfl_process,
    with_target,
)
from tfl.devices.compile_cost import CPU, Estimate
from tfl.devices.compiler.loops.index import Var, flatten, number, unflatten
from tfl.devices.cpu.vector_units import VECTOR_UNITS, c_target
from tfl.engine.runtime.lowering.step_program import Mode, lower

_random = np.random.default_rng(0)
SHAPES = {"image": (3, 9, 10, 16), "filters": (3, 3, 16, 21), "tall": (300, 70), "wide": (300, 101), "long": (7, 9000)}
FEEDS = {name: _random.uniform(-1, 1, shape).astype(np.float32) for name, shape in SHAPES.items()}
GRAPH = placeholders(FEEDS) | {
    "w": "variable(random_normal([101, 40]) / 10)",
    "pooled": "max_pool(conv2d(image, filters, 1, SAME) + 1, 3, 2)",
    "product": "tanh(matmul(tall, wide, transpose_a=true) @ w / 10)",
    "loss": (
        "reduce_mean(pooled) + reduce_mean(softmax(product) * cumsum(product)) + reduce_sum(reduce_variance(long, 1))"
    ),
    "slopes": "gradients(loss, [image, filters, tall, w, long])",
    "rows": "scan(add, gather(tall, [1, 299, 1]), tall[0])",
}
TARGETS = {
    "this machine": {},
    "AVX-512": {"vector_bytes": 64, "registers": 32, "units": 5},
    "NEON": {"vector_bytes": 16, "registers": 32, "units": 1},
    "a CPU driver with little local memory": {"local_bytes": 32768},
    "a small GPU": {"is_gpu": True, "group_size": 64, "local_bytes": 16384, "has_double": False},
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in ("AVX-512", "NEON") else name for name in TARGETS]
)
def test_schedules_for_other_hardware_give_the_same_values(name):
    fetch = ["product", "slopes", "rows"]
    actual, expected = (
        list(run(GRAPH, FEEDS, device, fetch).values()) for device in (with_target(**TARGETS[name]), "numpy")
    )
    assert_close(actual, expected, 3e-5)


def test_the_widest_vectors_reach_built_in_functions_whole():
    feeds = {"x": np.random.default_rng(0).normal(size=(3, 40)).astype(np.float32)}
    nodes = placeholders(feeds) | {
        "best": "argmax(x, 1)",
        "logs": "log(abs(x))",
        "precise": "sqrt(abs(cast(x, float64)))",
        "whole": "cast(x * 100, int64)",
    }
    assert_close(list(run(nodes, feeds, with_target(vector_bytes=64)).values()), list(run(nodes, feeds).values()))


@pytest.mark.parametrize(
    "unit", [unit if unit == "avx2" else pytest.param(unit, marks=pytest.mark.slow) for unit in VECTOR_UNITS]
)
def test_c_for_each_vector_unit_gives_the_same_values(unit):
    fetch, device = ["product", "slopes", "rows"], with_target("cpu", **c_target(unit, 3)._asdict())
    assert_close(
        list(run(GRAPH, FEEDS, device, fetch).values()), list(run(GRAPH, FEEDS, "numpy", fetch).values()), 3e-5
    )


@pytest.mark.slow
def test_built_in_functions_get_whole_vectors_in_separate_launches(folder):
    machine("opencl")
    (folder / "g.yaml").write_text("nodes:\n  x: placeholder(float32, [2048])\n  y: reduce_sum(abs(x[:, None] - x), 1)")
    np.save("x.npy", x := np.linspace(0, 1, 2048, dtype=np.float32))
    flags = ["--feed", "x=@x.npy", "--device", "opencl", "--json"]
    sums = tfl_process("run", "g.yaml", *flags, env={"TFL_OPENCL_SCHEDULE": "cpu"}).json["y"]
    np.testing.assert_allclose(sums, np.abs(x[:, None] - x).sum(1), 1e-4)


def test_a_driver_that_does_not_know_the_cpu_says_what_to_install(folder):
    machine("opencl")
    env = {"TFL_CACHE_DIR": str(folder), "POCL_EXTRA_BUILD_FLAGS": "-DX\t-tune-cpu\tnewer"}
    devices = [d for d in tfl_process("devices", "--json", env=env).json["devices"] if "PoCL 3" in d["description"]]
    if not devices:
        pytest.skip("only PoCL 3 can be made to ask for an unknown CPU")
    assert all("older than the CPU" in device["problem"] for device in devices)


def test_float64_goes_to_numpy_where_the_device_lacks_it():
    session, plans = session_of({"x": "placeholder(float64, [])", "y": "x / 3"}, with_target(has_double=False)), []
    session.on_compile = plans.append
    assert session.run(["y"], {"x": 1}) == {"y": 1 / 3} and plans[0].fallbacks


@pytest.mark.parametrize("device", SCHEDULES)
def test_weights_that_were_packed_once_are_packed_again_when_they_change(device):
    nodes = {
        "w": "variable(ones([40, 50]))",
        "x": "placeholder(float32, [30, 40])",
        "y": "x @ w * exp(w[0] - 1)",
        "double": "assign(w, w * 2)",
    }
    session, feeds = session_of(nodes, device), {"x": np.ones((30, 40))}
    first = [session.run(["y"], feeds)["y"] for _ in range(2)]
    session.run(["double"])
    np.testing.assert_allclose(
        [*first, session.run(["y"], feeds)["y"]], np.full((30, 50, 3), [40, 40, 80 * np.e]).transpose(2, 0, 1), 1e-6
    )


def test_a_dense_layer_is_one_kernel_and_so_is_its_update():
    nodes = {
        "x": "placeholder(float32, [64, 32])",
        "y": "relu(dense(x, 48, bias=false) + 1)",
        "step": "minimize(reduce_sum(y), adam)",
    }
    session = session_of(nodes, "opencl")
    session.timings = []
    session.run(["step"], {"x": np.ones((64, 32))})
    forward, backward = (timing.nodes for timing in session.timings if timing.flops)
    assert "y" in forward and "step" in backward


@pytest.mark.parametrize("seed", range(20))
def test_index_arithmetic_agrees_with_integers(seed):
    random = np.random.default_rng(seed)
    axes = [Var(int(size)) for size in random.integers(1, 9, 3)]
    scales, start, divisor, modulus = random.integers(-9, 25, 3).tolist(), *random.integers(1, 13, 3).tolist()
    index = sum((axis.index * scale for axis, scale in zip(axes, scales, strict=True)), number(start))
    position = flatten([axis.index for axis in axes], [axis.size for axis in axes])
    assert unflatten(position, [axis.size for axis in axes]) == [axis.index for axis in axes]
    for point in np.ndindex(*(axis.size for axis in axes)):
        value, at = int(np.dot(point, scales)) + start, dict(zip(axes, map(number, point), strict=True))
        for ours, theirs in (
            (index // divisor % modulus, value // divisor % modulus),
            (index % modulus // divisor, value % modulus // divisor),
        ):
            assert ours.substitute(at) == number(theirs) and ours.lowest <= theirs <= ours.highest


def test_auto_counts_the_time_to_compile():
    graph = session_of({"x": "ones([32, 64, 64, 8])", "y": "tanh(conv(x, 32, 3))"}).graph
    program = lower(graph, [graph.names["y"]], {}, Mode())[1]
    assert (Estimate(program).pays(1, CPU), Estimate(program).pays(10_000, CPU)) == (False, True)


def test_auto_counts_a_repeated_layer_as_little_more_than_one():
    def seconds(widths):
        nodes = {"h0": "ones([8, 8])"} | {f"h{i + 1}": f"tanh(dense(h{i}, {n}))" for i, n in enumerate(widths)}
        graph = session_of(nodes).graph
        return Estimate(lower(graph, [graph.names["h100"]], {}, Mode())[1]).compile_seconds(CPU)

    assert 3 * seconds([8] * 100) < seconds(range(8, 108))


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["", "gpu"])
def test_tuning_changes_no_result(folder, schedule):
    Path("g.yaml").write_text(
        "nodes:\n  y: relu(random_normal([70, 300], seed=1) @ variable(random_normal([300, 50])))"
    )
    env = {"TFL_CACHE_DIR": str(folder), "TFL_OPENCL_SCHEDULE": schedule}
    outcome = tfl_process("bench", "g.yaml", "--device", "opencl", "--tune", "--seconds", 0.02, env=env)
    assert outcome.code == 0 and "tuning found" in outcome.err and list(folder.rglob("tuning-*"))
    assert tfl_process("compare", "g.yaml", "--atol", 1e-3, env=env).code == 0


@pytest.mark.parametrize("vector_bytes", [32, 64])
def test_long_rows_and_windows_on_a_padded_input(vector_bytes):
    rng = np.random.default_rng(0)
    feeds = {
        "rows": rng.normal(size=(3, 2, 2048)),
        "image": rng.normal(size=(2, 5, 6, 24)),
        "w": rng.normal(size=(3, 3, 24, 1)),
    }
    nodes = placeholders(feeds := {name: value.astype(np.float32) for name, value in feeds.items()}) | {
        "sums": "reduce_sum(rows, 2)",
        "largest": "reduce_max(rows, [0, 2])",
        "some": "reduce_any(rows > 3.3, 2)",
        "depthwise": "depthwise_conv2d(image, w, 2, SAME)",
        "pooled": "max_pool(image, 3, 1, SAME)",
        "precise": "reduce_sum(cast(rows, float64), 2)",
        "shares": "softmax(rows)",
    }
    device = with_target(vector_bytes=vector_bytes)
    assert_close(list(run(nodes, feeds, device).values()), list(run(nodes, feeds).values()))


SIGNALLING_LINKER = """#!{python}
import os, signal, sys
# The drivers' probe links too, in a session of its own. It runs again on a machine that has a broken driver.
if os.path.exists("armed") and "opencl.probe" not in open(f"/proc/{{os.getsid(0)}}/cmdline").read():
    os.kill(0, signal.SIGINT)
os.execv({linker!r}, sys.argv)
"""


def test_ctrl_c_while_the_driver_links_exits_130(folder):
    """A stand-in for the linker sends the signal, as a terminal would, and then links."""
    machine("opencl")
    Path("ld").write_text(SIGNALLING_LINKER.format(python=sys.executable, linker=shutil.which("ld")))
    Path("ld").chmod(0o755)
    env = {"TFL_CACHE_DIR": str(folder / "cache"), "PATH": f"{folder}:{os.environ['PATH']}"}
    assert tfl_process("devices", env=env).code == 0
    Path("armed").touch()
    outcome = tfl_process("run", SAMPLES / "dataflow.yaml", "--device", "opencl", env=env, start_new_session=True)
    assert (outcome.code, outcome.err.strip()) == (130, "")


@pytest.mark.parametrize("device", SCHEDULES)
def test_a_branch_on_a_loops_own_flags(device):
    graph = """
    blocks:
      maybe(total, flag):
        return: cond(flag, square, negative, total) + 1
    nodes:
      flags: placeholder(bool, [5])
      totals: scan(maybe, flags, 2.0)
    """
    assert run(graph, {"flags": [True, False, False, True, False]}, device)["totals"].tolist() == [5, -4, 5, 26, -25]


@pytest.mark.slow
@pytest.mark.parametrize("device", SCHEDULES)
def test_a_loops_stack_may_pass_two_to_the_31(device):
    nodes = {"x": "placeholder(uint8, [5])", "y": "reduce_max(scan(add, x, zeros([536870912], uint8)), 1)"}
    assert run(nodes, {"x": [1] * 5}, device)["y"].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("device", SCHEDULES)
def test_halves_are_stored_at_any_address(device):
    assert (
        run({"y": "zeros([100], float16) + placeholder(float16, [], default=2)"}, {}, device)["y"].tolist() == [2] * 100
    )


def under_oclgrind(folder, script, *arguments):
    """Runs Python on Oclgrind's simulated GPU, which reports races and accesses out of bounds."""
    flags = ["--data-races", "--uniform-writes", "--max-wgsize", "256", "--log", str(folder / "log")]
    flags += ["--local-mem-size", str(2**20)]  # It charges `map_1` with the local memory of `map_10` and `map_11` too.
    # LLVM's optimizer makes switches on 3-bit integers, which Oclgrind simulates wrongly. So kernels run as written.
    flags += ["--build-options", "-cl-opt-disable"]
    env = {**os.environ, "TFL_OPENCL_SCHEDULE": "gpu", "TFL_OPENCL_DOUBLE": "0", "TFL_CACHE_DIR": str(folder)}
    done = subprocess.run(
        [program("oclgrind"), *flags, sys.executable, "-P", "-m", script, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=env,
    )
    assert (done.returncode, (folder / "log").read_text()) == (0, ""), done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_the_gpu_schedule_is_clean_under_oclgrind(folder):
    shapes = {"image": [2, 5, 6, 3], "filters": [3, 3, 3, 5], "tall": [40, 7], "wide": [40, 101], "long": [2, 300]}
    nodes = (
        GRAPH
        | {name: f"placeholder(float32, {shape})" for name, shape in shapes.items()}
        | {"rows": "scan(add, tall[:3], tall[0])"}
    )
    Path("g.json").write_text(json.dumps({"nodes": nodes}))
    assert "Oclgrind" in under_oclgrind(folder, "tfl.cli", "devices")
    under_oclgrind(folder, "tfl.cli", "compare", "g.json")


@pytest.mark.slow
def test_every_op_is_clean_under_oclgrind(folder):
    under_oclgrind(
        folder,
        "pytest",
        ROOT / "tests/engine/test_ops.py",
        "-q",
        "-m",
        "slow",
        "-k",
        "every_row and gpu-schedule",
        "-p",
        "no:cacheprovider",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("devices/test_ggml_formats.py", "a_simulator_can_run"),
        ("devices/test_frozen_weights.py", "sizes0"),
        ("devices/test_repeated_layers.py", "nearly_alike"),
        ("devices/test_recomputation.py", "a_simulator_can_run"),
        ("devices/test_gpu_models.py", "text_encoders and pairs and not roberta"),
        ("devices/test_gpu_models.py", "one_short_chat"),
        ("engine/test_narrow_weights.py", "widened"),
        ("engine/test_row_chunks.py", "any_size"),
    ],
)
def test_storage_formats_and_small_models_are_clean_under_oclgrind(folder, file, words):
    flags = ["-q", "-m", "slow", "-k", f"gpu-schedule and {words}", "-p", "no:cacheprovider"]
    under_oclgrind(folder, "pytest", ROOT / "tests" / file, *flags)


SMALL_RANDOM_GRAPHS = """
import itertools
from support.agreement import assert_agrees
from support.random_graphs import WIDE, random_graph
from tfl.engine.runtime.execution.dataflow import Dataflow

Dataflow.is_in_turn = property(lambda flow: True, lambda flow, value: None)  # Oclgrind is not safe for threads.
small = (n for n in itertools.count() if all(x.size <= 300 for x in random_graph(n, variety=WIDE).feeds.values()))
for seed in itertools.islice(small, 500):
    assert_agrees(seed, "gpu-schedule")
"""


@pytest.mark.slow
def test_random_graphs_are_clean_under_oclgrind(folder, monkeypatch):
    """Only small ones, since a large one takes it many minutes."""
    (folder / "small_graphs.py").write_text(SMALL_RANDOM_GRAPHS)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(ROOT / "tests")]))
    under_oclgrind(folder, "small_graphs")
