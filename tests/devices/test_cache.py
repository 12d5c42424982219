"""The disk cache."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import SAMPLES, TFL, assert_close, machine, run, session_of, tfl_process
from tfl.devices import discovery
from tfl.devices.cache import store as cache
from tfl.devices.compiler import pipeline
from tfl.devices.cpu import toolchain
from tfl.devices.discovery import Machine
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode


@pytest.fixture
def own_cache(folder, monkeypatch):
    monkeypatch.setenv("TFL_CACHE_DIR", str(folder / "cache"))
    cache.cache_folder.cache_clear()
    yield cache.cache_folder()
    cache.cache_folder.cache_clear()


def calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


@pytest.mark.parametrize(("device", "kinds"), [("cpu", {"kernel", "library"}), ("opencl", {"drivers", "program"})])
def test_processes_share_one_cache_and_its_damage_costs_only_time(folder, device, kinds):
    machine(device)
    command = [
        *TFL,
        "run",
        str(SAMPLES / "digits.yaml"),
        "--feed",
        "image=" + str(np.ones((1, 8, 8, 1)).tolist()),
        "--fetch",
        "logits",
        "--json",
        "--device",
    ]
    expected = json.loads(subprocess.check_output([*command, "numpy"]))["logits"]
    cache = folder / "cache"

    def run_at_once(count, cache):
        env = {**os.environ, "TFL_CACHE_DIR": str(cache)}
        processes = [subprocess.Popen([*command, device], stdout=subprocess.PIPE, env=env) for _ in range(count)]
        for process in processes:
            np.testing.assert_allclose(json.loads(process.communicate()[0])["logits"], expected, atol=1e-5)

    run_at_once(4, cache)
    assert {path.name.split("-")[0] for path in cache.iterdir()} >= kinds
    assert not list(cache.glob("scratch-*"))
    for path in cache.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    run_at_once(1, cache)
    run_at_once(1, Path(os.devnull, "unwritable"))


def test_a_cached_step_is_used_again_only_for_the_same_program(own_cache, monkeypatch):
    """The graphs differ in a large constant, which is an input of the step, and in a small one, which is not."""
    compiles = calls_of(monkeypatch, pipeline, "compile_step")
    for seed, scale, count in ((0, 2.0, 1), (1, 2.0, 1), (1, 3.0, 2), (1, 3.0, 2)):
        weights = np.random.default_rng(seed).normal(size=(20, 20)).round(2)
        nodes = {"x": "placeholder(float32, [3, 20])", "w": weights.tolist(), "y": "x"}
        for _ in range(8):
            nodes["y"] = f"tanh({nodes['y']} @ w / {scale})"
        feeds = {"x": np.linspace(-0.1, 0.1, 60, dtype=np.float32).reshape(3, 20)}
        assert_close(run(nodes, feeds, "cpu")["y"], run(nodes, feeds)["y"], 1e-3)
        assert len(compiles) == count


def test_an_edit_compiles_only_the_kernels_that_it_changes(own_cache, monkeypatch):
    machine("cpu")
    calls, counts = calls_of(monkeypatch, toolchain, "_call"), []
    for last in ("exp", "tanh", "tanh"):
        nodes = {"x": "placeholder(float32, [5, 7])", "y": f"{last}(reduce_sum(matmul(x, x, transpose_a=true)))"}
        run(nodes, {"x": np.zeros((5, 7))}, "cpu")
        counts.append(sum("-c" in command for command, _ in calls))
    assert counts == [2, 3, 3]


def test_the_longest_unused_entries_are_evicted_and_other_files_never(own_cache, monkeypatch, tfl):
    monkeypatch.setenv("TFL_CACHE_SIZE", "200 KiB")
    (own_cache / "notes.txt").write_text("mine")
    for number in range(100):
        cache.remember("kernel", str(number), bytes(10_000))
        os.utime(cache._path("kernel", str(number)), (number, number))
        assert cache.recall("kernel", "0") and sum(entry.nbytes for entry in cache.entries()) <= 200 * 1024
    assert cache.recall("kernel", "99") and cache.recall("kernel", "50") is None
    report = tfl("cache", "--json").json
    assert report["limit_bytes"] == 200 * 1024 and 10 <= report["kinds"]["kernel"]["entries"] <= 20
    assert tfl("cache", "--clear", "--json").json["bytes"] == 0
    assert [path.name for path in own_cache.iterdir()] == ["notes.txt"]


def test_a_size_that_is_none_is_named():
    outcome = tfl_process("cache", env={"TFL_CACHE_SIZE": "plenty"})
    assert outcome.code == 1 and "TFL_CACHE_SIZE is plenty" in outcome.err


def test_auto_answers_a_session_on_numpy_until_it_runs_long_and_then_remembers(own_cache, monkeypatch):
    nodes = {"x": "placeholder(float32, [1, length, 64])", "y": "reduce_sum(layer_norm(x + attention(x, 4)))"}

    def devices_used(lengths, training=False):
        session, used = session_of(nodes, Machine("auto"), expected_steps=None), []
        session.opening = Opening.LENGTHS
        for length in lengths:
            feeds = {"x": np.linspace(0, 1, 64 * length).reshape(1, length, 64)}
            result = session.run(["y"], feeds, Mode(training))["y"]
            np.testing.assert_allclose(result, run(nodes, feeds)["y"], atol=0.05)
            used.append(session.device is not session.devices.host)
        return used

    assert devices_used([300, 5, 70]) == [False] * 3
    with monkeypatch.context() as patch:
        patch.setattr(discovery, "_TRIAL_SHARE", 0)
        assert devices_used([300, 400, 70])[1:] == [True] * 2
    assert devices_used([350, 9]) == [True] * 2
    assert devices_used([2], training=True) == [False]
