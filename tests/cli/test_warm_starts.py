"""`tfl run` and `tfl.api` find a checked graph and its traced steps in the cache, and notice every edit."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import ROOT
from support.onnx_models import in_onnxruntime, model_of
from tfl import api
from tfl.devices.cache import store as cache
from tfl.devices.cache import traces as trace_cache
from tfl.devices.plugins import devices as plugged
from tfl.engine.graph import build
from tfl.engine.runtime import session

GRAPH = """
include: [parts.yaml]
nodes:
  x: placeholder(float32, [1, length])
  w: load('w.npy')
  scale: 2
  shift: variable(random_uniform([], 0, 1) * 0 + 1)
  y: reduce_sum(doubled(x)) * scale + reduce_sum(w) + shift
  row: gather(w, cast(x[0, 0], int32))
outputs: [y]
"""
PARTS = "blocks:\n  doubled(x):\n    return: x * 2\n"
RUN = ("run", "g.yaml", "--json", "--feed", "x=[[1, 2]]")


@pytest.fixture(autouse=True)
def work(folder, monkeypatch):
    """The stages that have been gone through since the list was last cleared."""
    monkeypatch.setenv("TFL_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr(plugged, "REGISTERED", [])  # Other tests load plugins.
    cache.cache_folder.cache_clear()
    Path("g.yaml").write_text(GRAPH)
    Path("parts.yaml").write_text(PARTS)
    np.save("w.npy", np.ones(1000, np.float32))
    done = []
    for module, name in ((build, "expand"), (session, "lower")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real, name=name: done.append(name) or real(*a))
    yield done
    cache.cache_folder.cache_clear()


def stealthily(path, old, new):
    """An edit that keeps the file's inode, size and times."""
    before, data = os.stat(path), Path(path).read_bytes()
    assert len(old) == len(new) and old in data
    with open(path, "r+b") as file:
        file.seek(data.rindex(old))
        file.write(new)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def as_bytes(number):
    return np.float32(number).tobytes()


def test_a_warm_start_neither_parses_nor_traces_and_another_step_is_only_traced(tfl, work):
    assert tfl(*RUN).json == {"y": 1013} and "expand" in work
    work.clear()
    assert tfl(*RUN).json == {"y": 1013} and not work
    assert tfl(*RUN, "--fetch", "row").json == {"row": 1} and work == ["lower"]
    work.clear()
    assert tfl("run", "g.yaml", "--json", "--feed", "x=[[1, 2, 3, 4]]", "--fetch", "row").json == {"row": 1}
    assert api.load("g.yaml").outputs == ["y"] and not work


@pytest.mark.parametrize(
    ("file", "old", "new", "y"),
    [
        ("g.yaml", b"scale: 2", b"scale: 3", 1019),
        ("parts.yaml", b"x * 2", b"x * 4", 1025),
        ("w.npy", as_bytes(1), as_bytes(8), 1020),
    ],
)
def test_an_edit_that_keeps_size_and_time_is_noticed(tfl, file, old, new, y):
    assert tfl(*RUN).json == tfl(*RUN).json == {"y": 1013}
    stealthily(file, old, new)
    assert tfl(*RUN).json == {"y": y} and api.load("g.yaml").run({"x": [[1, 2]]})["y"] == y


def test_an_edit_through_a_mapping_to_the_end_of_a_large_file_is_noticed(tfl, work):
    Path("g.yaml").write_text(GRAPH.replace("outputs:", "  many: '[exp(x) for i in range(20)]'\noutputs:"))
    np.save("w.npy", np.zeros(5_000_000, np.float32))
    weights = np.load("w.npy", mmap_mode="r+")
    for value in (1, 2):  # The second write to a page changes none of the file's times.
        weights[-1] = value
        assert tfl(*RUN).json == {"y": 13 + value}
        work.clear()
        assert tfl(*RUN).json == {"y": 13 + value} and not work


def test_a_small_graph_around_a_large_table_is_not_copied_to_the_cache(tfl):
    np.save("w.npy", np.arange(5_000_000, dtype=np.float32))
    assert tfl("run", "g.yaml", "--json", graph="nodes:\n  y: load('w.npy')[7]").json == {"y": 7}
    assert not list(Path("cache").rglob("arrays-*"))


def test_an_edit_while_the_graph_is_read_is_noticed_next_time(tfl, monkeypatch):
    expand = build.expand
    with monkeypatch.context() as patch:
        patch.setattr(build, "expand", lambda d: stealthily("parts.yaml", b"x * 2", b"x * 4") or expand(d))
        assert tfl(*RUN).json == {"y": 1013}
    assert tfl(*RUN).json == {"y": 1025}


def test_a_step_whose_sizes_the_data_decides_is_right_from_the_cache(tfl):
    Path("g.yaml").write_text("nodes:\n  x: placeholder(float32, [n])\n  y: boolean_mask(x, x > 2) * 2")
    for x in ([1, 5, 3], [7, 8, 9, 0], [0, 0], [3, 1], [4, 5, 6, 7, 1]) * 2:
        assert tfl("run", "g.yaml", "--json", "--feed", f"x={x}").json == {"y": [2 * v for v in x if v > 2]}


@pytest.mark.parametrize("is_external", [False, True])
def test_an_edit_to_an_onnx_file_or_its_external_data_is_noticed(work, is_external):
    w, x = np.full((40, 30), 0.5, np.float32), np.arange(80, dtype=np.float32).reshape(2, 40)
    model = model_of("(float[n, 40] x) => (float[n, 30] y) { y = MatMul(x, w) }", w=w)
    onnx.save(model, "m.onnx", save_as_external_data=is_external, location="m.data")
    api.load("m.onnx").run({"x": x})
    work.clear()
    before = api.load("m.onnx")
    assert np.array_equal(before.run({"x": x})["y"], x @ w) and not work
    stealthily("m.data" if is_external else "m.onnx", as_bytes(0.5), as_bytes(7))
    edited = api.load("m.onnx").run({"x": x})["y"]
    assert np.array_equal(edited, in_onnxruntime(Path("m.onnx"), {"x": x})[0]) and not np.array_equal(edited, x @ w)
    os.remove("m.onnx")
    assert np.array_equal(before.run({"x": x[:1]})["y"], x[:1] @ w)  # A session keeps the model that it loaded.


def test_options_are_told_apart(tfl):
    graph = GRAPH.replace("outputs: [y]", "  r: random_uniform([])\n  t: training()\noutputs: [y, r, t]")
    Path("g.yaml").write_text(graph)
    tfl(*RUN, "--set", "scale=7", "--seed", 5, "--save", "saved.safetensors")
    options = [(), ("--set", "scale=3"), ("--set", "scale=4"), ("--seed", 1), ("--training",)]
    options += [("--restore", "saved.safetensors")]
    outcomes = [tfl(*RUN, *option) for option in options]
    assert [outcome.json["y"] for outcome in outcomes] == [1013, 1019, 1025, 1013, 1013, 1043]
    assert len({outcome.out for outcome in outcomes}) == len(options) and "as the run did" in outcomes[-1].err
    assert [tfl(*RUN, *option) for option in options] == outcomes


def test_a_name_that_comes_to_lead_elsewhere_is_noticed(tfl, folder, tmp_path_factory):
    os.rename("w.npy", "first.npy")
    np.save("second.npy", np.zeros(1000, np.float32))
    outside = shutil.copy("first.npy", tmp_path_factory.mktemp("outside"))

    def through(target, *options):
        Path("w.npy").unlink(missing_ok=True)
        os.symlink(target, "w.npy")
        return tfl(*RUN, *options)

    assert [through(name).json["y"] for name in ("first.npy", "second.npy", "first.npy")] == [1013, 13, 1013]
    assert through(outside, "--root", Path(outside).parent).json == {"y": 1013}
    assert "lies outside" in through(outside).err and "does not exist" in through("missing.npy").err


def test_warnings_and_errors_are_the_same_with_the_cache(tfl, work):
    Path("g.yaml").write_bytes(b"# caf\xe9 au lait\n" + GRAPH.encode())
    failures = [("--feed", "x=[[5000, 1]]", "--fetch", "row"), ("--feed", "x=[1]"), ("--fetch", "rwo"), ()]
    for failure in failures:
        shutil.rmtree("cache", ignore_errors=True)
        os.mkdir("cache")
        cold = tfl("run", "g.yaml", *failure)
        work.clear()
        assert cold.code == 1 and "Windows-1252" in cold.err
        assert tfl("run", "g.yaml", *failure) == cold and "expand" not in work
    with pytest.warns(UserWarning, match="Windows-1252"):
        api.load("g.yaml")


def test_a_cached_step_serves_only_the_sizes_and_values_that_it_holds_for(tfl):
    nodes = ["x: placeholder(float32, [n])", "k: placeholder(int32, [])", "y: x[:4]", "z: ones([k]) * variable(x[0])"]
    Path("g.yaml").write_text("\n  ".join(["nodes:", *nodes]))
    for n, k in [(3, 2), (6, 2), (2, 3), (9, 1), (1, 2), (6, 2)] * 2:
        x = list(range(n, 2 * n))
        assert tfl("run", "g.yaml", "--json", "--feed", f"x={x}", "--feed", f"k={k}").json == {"y": x[:4], "z": [n] * k}


def test_slow_initial_values_are_kept_for_their_seed_unless_a_feed_has_a_say(tfl, monkeypatch):
    nodes = ["x: placeholder(float32, [])", "w: variable(random_normal([600]))", "v: variable(w * x)", "y: w * x"]
    Path("g.yaml").write_text("\n  ".join(["nodes:", *nodes]))
    cases = [
        ("--fetch", fetch, "--seed", seed, "--feed", f"x={x}") for fetch in "yv" for seed in (1, 2) for x in (1, 3)
    ]
    expected = [tfl("run", "g.yaml", "--json", *case).json for case in cases]
    assert not list(Path("cache").rglob("arrays-*"))
    monkeypatch.setattr(trace_cache, "_LEAST_SECONDS", 0)
    assert [tfl("run", "g.yaml", "--json", *case).json for case in cases * 2] == expected * 2
    assert len(list(Path("cache").rglob("arrays-*"))) == 2


@pytest.mark.parametrize("kind", ["arrays", "graph", "trace"])
def test_a_damaged_or_missing_entry_costs_only_time(tfl, kind):
    for spoil in (lambda path: path.write_bytes(path.read_bytes()[:-9] + b"\x7f" * 9), Path.unlink):
        assert tfl(*RUN).json == {"y": 1013}
        gc.collect()  # Lets go of what this process has mapped.
        assert [spoil(path) for path in Path("cache").rglob(f"{kind}-*")]
        assert tfl(*RUN).json == {"y": 1013}


def test_a_model_that_is_too_large_for_the_cache_runs_without_it(tfl, monkeypatch):
    monkeypatch.setenv("TFL_CACHE_SIZE", "8k")
    assert tfl(*RUN).json == tfl(*RUN).json == {"y": 1013} and not list(Path("cache").rglob("arrays-*"))


def test_an_edit_to_a_plugin_or_to_tfl_itself_is_noticed(folder):
    for package in ("cli", "devices", "engine", "graphio"):
        shutil.copytree(ROOT / package, folder / "copy/tfl" / package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "devices/api", folder / "copy/tfl/api")
    Path("g.yaml").write_text("nodes: {y: square(constant(3.0))}")
    plugin = "from tfl import api\n\n@api.kernel('square')\ndef square(x):\n    return x * 5\n"
    Path("mine.py").write_text(plugin)

    def y(*options):
        command = [sys.executable, "-B", "-m", "tfl.cli", "run", "g.yaml", "--raw", *options]
        return float(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(folder / "copy")}))

    assert [y(), y("--plugin", "mine.py")] == [9, 15]
    stealthily("mine.py", b"x * 5", b"x * 6")
    stealthily("copy/tfl/engine/ops/arithmetic.py", b"return x * x", b"return x + x")
    assert [y(), y("--plugin", "mine.py")] == [6, 18]
