"""The Python interface, and plugins."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import DEVICES, SAMPLES, examples, finite_differences, machine, tfl_process
from tfl import api
from tfl.devices import discovery
from tfl.devices.plugins import devices as plugged
from tfl.devices.plugins.loading import load_plugin
from tfl.engine.ops.registry import OPS


@pytest.fixture
def plugins():
    """Takes back what a test has registered."""
    before = set(OPS)
    yield
    for name in OPS.keys() - before:
        del OPS[name]
    for op in OPS.values():
        op.kernels.clear()
    plugged.KINDS.clear()
    discovery._open.cache_clear()
    sys.modules.pop("tfl_sample_plugin", None)


@pytest.fixture
def sample(plugins):
    load_plugin(str(SAMPLES / "plugin/tfl_sample_plugin.py"))


def load(nodes, **options):
    Path("g.json").write_text(json.dumps({"nodes": nodes}))
    return api.load("g.json", **options)


def test_a_session_keeps_variables_and_shares_no_array(folder):
    nodes = {"x": "placeholder(float32, [2])", "v": "variable(zeros([2]))", "k": 1, "keep": "assign(v, x * k)"}
    session, x = load(nodes, set={"k": 1}), np.array([1, 2], np.float32)
    assert session.outputs == ["keep"]
    session.run({"x": x})["keep"][:] = x[:] = 9
    session.variables()["v"][:] = 9
    assert session.run(fetch=["v"])["v"].tolist() == [1, 2]
    session.save(folder / "saved.safetensors")
    assert load(nodes, restore="saved.safetensors", devices=["numpy", "numpy:1"]).run(fetch="v")["v"].tolist() == [1, 2]
    with pytest.raises(api.TflError, match="x was not fed"):
        session.run()


@pytest.mark.slow
def test_the_sample_plugin_installs_as_a_package_and_trains_on_its_device(folder):
    shutil.copytree(SAMPLES / "plugin", "source")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site", "./source"], check=True
    )
    assert "no op or block called mish" in tfl_process("validate", "source/wave.yaml").err
    outcome = tfl_process("train", "source/wave.yaml", "--device", "bfloat", "--json", "-v", env={"PYTHONPATH": "site"})
    assert outcome.json["device"] == "bfloat:0" and outcome.json["loss"] < 0.01 and "(mish)" not in outcome.err


@pytest.mark.parametrize("device", [*DEVICES, "bfloat"])
def test_a_plugins_op_gives_its_values_and_gradient(folder, sample, device):
    machine("opencl" if device == "opencl" else "numpy")

    def mish(x):
        return x * np.tanh(np.log1p(np.exp(0.5 * x)))

    x = np.linspace(-3, 3, 12).reshape(3, 4)
    nodes = {"x": "placeholder(float32, [n, 4])", "y": "mish(x * 1.0 + 0, beta=0.5)", "slope": "gradients(y, x)"}
    session = load(nodes, device=device)
    session._session.timings = []
    results = session.run({"x": x}, ["y", "slope"])
    np.testing.assert_allclose(results["y"], mish(x), 1e-5)
    np.testing.assert_allclose(results["slope"].flat, finite_differences(lambda x: mish(x).sum(), x, range(12)), 1e-4)
    used = {timing.device.split(":")[0] for timing in session._session.timings}
    assert used == ({"cpu", "numpy"} if device == "cpu" else {device})  # The op has no kernel in C.


def test_the_sample_device_rounds_only_products(folder, sample):
    nodes = {"x": "placeholder(float32, [1, 1])", "product": "x @ x", "sum": "x + x"}
    results = load(nodes, device="bfloat").run({"x": [[1 + 2**-10]]})
    assert (results["product"].item(), results["sum"].item()) == (1, 2 + 2**-9)


def test_a_kernel_replaces_an_op_on_its_device_for_the_arguments_that_it_takes(folder, plugins):
    machine("opencl")
    api.kernel("matmul")(lambda a, b: a @ b + 100)
    nodes = {"x": "placeholder(float32, [1, 1])", "y": "x @ x", "other": "matmul(x, x, true)", "dx": "gradients(y, x)"}
    for device, y in (("numpy", 109), ("opencl", 9)):
        results = load(nodes, device=device).run({"x": [[3]]}, ["y", "other", "dx"])
        assert [value.item() for value in results.values()] == [y, 9, 6]


def test_an_op_that_changes_shape_works_in_loops_and_on_symbolic_sizes(folder, plugins, tfl):
    @api.op(types=lambda x, times: ("float32", (x.shape[0] * times,)))
    def stutter(x, *, times=2):
        """Repeats each element."""
        return np.repeat(x, times)

    graph = """
    blocks:
      add_up(state, row):
        return: state + stutter(row, times=3)
    nodes:
      x: placeholder(float32, [2, n])
      y: scan(add_up, x, zeros([3 * n]))[-1]
    """
    assert (
        tfl("run", "g.yaml", "--feed", "x=[[1],[2]]", "--json", "--device", "opencl", graph=graph).json["y"] == [3] * 3
    )
    assert "Repeats each element" in tfl("ops", "stutter").out
    outcome = tfl("run", "g.yaml", graph="nodes:\n  x: [1.0]\n  y: gradients(stutter(x), x)")
    assert "stutter, whose plugin gives no gradient" in outcome.err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import nothing_like_it", "the plugin mine cannot be loaded: ModuleNotFoundError"),
        ("@api.op()\ndef relu(x): return x", "there is an op called relu already"),
        ("@api.kernel('rellu')\ndef f(x): return x", "did you mean relu?"),
        ("@api.op()\ndef f(x): return 1 / 0", "y: the plugin's kernel for f failed: ZeroDivisionError"),
        ("@api.op()\ndef f(x): return x[:1]", "gave the shape [1], and should give [2]"),
        ("@api.op(types=lambda x: None)\ndef f(x): return x", "f met a fault in its plugin's type rule"),
        ("@api.op(opencl='kernel void f(')\ndef f(x): return x", "cannot use the plugin's kernel f"),
    ],
)
def test_a_faulty_plugin_gets_a_clear_error(tfl, plugins, source, message):
    machine("opencl")
    Path("mine.py").write_text(f"from tfl import api\n{source}")
    sys.modules.pop("mine", None)
    outcome = tfl("run", "g.yaml", "--plugin", "mine", "--device", "opencl", graph="nodes:\n  y: f([1.0, 2.0])")
    assert outcome.code == 1 and message in outcome.err


def test_the_examples_in_the_manual(tfl, plugins):
    machine("opencl")
    tfl("new", "table")
    for example in examples("docs/python.md", "python"):
        exec(example, {})
    nodes = {"x": "placeholder(float32, [])", "y": "softplus(cube(x + x, scale=2.0))", "slope": "gradients(y, x)"}
    for device in ("numpy", "opencl", "mine"):
        assert load(nodes, device=device).run({"x": 1}, ["y", "slope"]) == pytest.approx({"y": 16, "slope": 48})
