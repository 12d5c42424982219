"""The disk cache."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import SAMPLES, TFL, assert_close, machine, program, run, session_of, tfl_process
from tfl.devices import discovery
from tfl.devices.cache import store as cache
from tfl.devices.compiler import pipeline
from tfl.devices.cpu import toolchain
from tfl.devices.discovery import Machine
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.graphio.diagnostics import Notice


@pytest.fixture
def own_cache(folder, monkeypatch):
    monkeypatch.setenv("TFL_CACHE_DIR", str(folder / "cache"))
    cache.cache_folder.cache_clear()
    cache.cache_folder().mkdir()
    yield cache.cache_folder()
    cache.cache_folder.cache_clear()


def calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


@pytest.mark.slow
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
    assert {path.name.split("-")[0] for path in cache.glob("*/*")} >= kinds
    assert not list(cache.rglob("scratch-*"))
    for path in cache.glob("*/*"):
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
    assert [path.name for path in own_cache.rglob("*") if path.is_file()] == ["notes.txt"]


def test_only_what_tfl_made_is_deleted_whatever_its_name(own_cache, tfl):
    mine = [own_cache / name for name in ("scratch-abcdefgh/a", f"graph-{'a' * 32}", f"step-{'b' * 32}.1-2")]
    released = {f"kernel-{'c' * 32}": hashlib.sha256(b"code").digest() + b"code", f"arrays-{'d' * 32}": bytes(64)}
    for path, data in {**dict.fromkeys(mine, b"mine"), **{own_cache / n: d for n, d in released.items()}}.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    abandoned = cache.scratch_folder()
    for old in (mine[0].parent, abandoned):
        os.utime(old, (0, 0))
    assert tfl("cache", "--clear", "--json").json["folder"] == str(own_cache)
    assert {path for path in own_cache.rglob("*") if path.is_file()} == set(mine) and not abandoned.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="it moves the cache by XDG_CACHE_HOME")
@pytest.mark.parametrize(("setting", "mode"), [("TFL_CACHE_DIR", 0o755), ("XDG_CACHE_HOME", 0o700)])
def test_no_one_else_can_read_the_cache(own_cache, monkeypatch, setting, mode):
    (folder := own_cache / "tfl").mkdir()
    monkeypatch.delenv("TFL_CACHE_DIR")
    monkeypatch.setenv(setting, str(folder if setting == "TFL_CACHE_DIR" else own_cache))
    cache.cache_folder.cache_clear()
    for key in "ab":
        for widened in (folder, *folder.iterdir()):
            widened.chmod(0o755)
        cache.remember("graph", key, b"secret")
        assert folder.stat().st_mode & 0o777 == mode and cache.recall("graph", key) == b"secret"
        assert not any(path.stat().st_mode & 0o077 for path in folder.rglob("*"))


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("fault", ["mode", "owner", "group"])
def test_a_folder_that_others_control_is_not_trusted(own_cache, is_inner, fault):
    if fault != "mode" and os.geteuid():
        pytest.skip("only root can give a folder away")
    cache.remember("graph", "key", b"pickle")
    folder = next(own_cache.iterdir()) if is_inner else own_cache
    folder.chmod({"mode": 0o707, "owner": 0o700, "group": 0o770}[fault])
    os.chown(folder, 4321 if fault == "owner" else -1, 4321 if fault == "group" else -1)
    with pytest.warns(Notice, match="is not used as a cache"):
        assert cache.recall("graph", "key") is None
    with cache.workshop() as place:
        assert not Path(place).is_relative_to(own_cache) and not cache.outlasts_process()


@pytest.mark.parametrize("device", ["cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def test_a_run_goes_on_when_the_disk_of_the_cache_is_full(folder, device):
    """The usual temporary folder is on that disk too."""
    machine(device)
    Path("g.yaml").write_text("nodes:\n  x: placeholder(float32, [2])\n  y: x * x")
    Path("disk").mkdir()
    fill = 'mount -t tmpfs -o size=8k tmpfs disk && head -c 8192 /dev/zero > disk/all && exec "$@"'
    prefix = [program("unshare"), "--map-root-user", "--mount", "sh", "-c", fill, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small disk")
    env = dict.fromkeys(("TFL_CACHE_DIR", "TMPDIR"), str(folder / "disk"))
    outcome = tfl_process("run", "g.yaml", "--feed", "x=[2, 3]", "--device", device, "--json", env=env, prefix=prefix)
    assert outcome.json == {"y": [4, 9]}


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
