"""`--precision` through the commands and the API, and on the instructions of other processors."""

import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import DEVICES, machine, program
from tfl import api

GRAPH = """
nodes:
  x: placeholder(float32, [37, 96])
  label: placeholder(float32, [37, 70])
  hidden: relu(dense(x, 80))
  y: dense(hidden, 70)
  loss: reduce_mean(square(y - label))
outputs: [y]
train: {loss: loss, optimizer: adam, steps: 4, data: {x: x.npy, label: label.npy}}
"""
FEED = ("--feed", "x=@x.npy")
ARM = ("neon", ["aarch64-linux-gnu-gcc", "-march=armv8.6-a", "-static"], ["qemu-aarch64", "-cpu", "max"])
HASWELL = ("avx2", ["gcc", "-march=haswell"], ["qemu-x86_64", "-cpu", "max"])
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs a compiler for x86")


@pytest.fixture(autouse=True)
def files(folder):
    random = np.random.default_rng(0)
    np.save("x.npy", random.normal(size=(37, 96)).astype(np.float32))
    np.save("label.npy", random.normal(size=(37, 70)).astype(np.float32))
    Path("g.yaml").write_text(GRAPH)


@pytest.fixture
def has_both(monkeypatch):
    """A `cpu` device that takes itself to have all the instructions. Where it lacks them, portable forms run."""
    from tfl.devices import discovery
    from tfl.devices.cpu import cpu_device, vector_units

    monkeypatch.setattr(cpu_device, "quick_precisions", lambda toolchain: ["bfloat16", "int8"])
    monkeypatch.setattr(cpu_device, "best_unit", lambda toolchain: "avx512")
    monkeypatch.setattr(discovery, "_open_cpu", discovery._open_cpu.__wrapped__)
    assert vector_units.c_target("avx512", 1, "bfloat16").precision == "bfloat16"


def result(tfl, *flags):
    assert tfl("run", "g.yaml", *FEED, "-o", "y.npy", *flags).code == 0
    return np.load("y.npy")


def error_between(a, b):
    return np.abs(a - b).max() / np.abs(a).max()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_every_device_agrees_to_within_the_rounding(tfl, has_both, device, precision):
    machine(device)
    exact = result(tfl, "--device", "numpy", *["--quantize", "int8"] * (precision == "int8"))
    found = result(tfl, "--device", device, "--precision", precision)
    assert error_between(exact, found) < 1e-2
    assert (error_between(exact, found) > 1e-4) == (device == "cpu")
    through_api = api.load("g.yaml", device=device, precision=precision).run({"x": np.load("x.npy")})["y"]
    np.testing.assert_array_equal(through_api, found)


def test_compare_allows_for_the_rounding(tfl, has_both):
    assert tfl("compare", "g.yaml", "--precision", "int8").out == "no difference between numpy and cpu\n"
    assert tfl("compare", "g.yaml", "--precision", "int8", "--rtol", 1e-4).code == 3


def test_compare_lets_the_rounding_tip_a_near_tie(tfl, has_both):
    graph = "{nodes: {x: 'placeholder(float32, [2000, 96])', y: 'dense(x, 70)', best: argmax(y)}, outputs: [best]}"
    Path("ties.yaml").write_text(graph)
    assert tfl("compare", "ties.yaml", "--precision", "int8").code == 0
    assert tfl("compare", "ties.yaml", "--precision", "int8", "--outputs-only").code == 3


def test_a_training_step_is_not_timed_in_bytes(tfl):
    assert "and not int8" in tfl("bench", "g.yaml", "--train", "--precision", "int8").err


def test_bench_says_which_precision_a_device_used(tfl, has_both):
    outcome = tfl(
        "bench",
        "g.yaml",
        "--precision",
        "bfloat16",
        "--device",
        "numpy",
        "--device",
        "cpu",
        "--seconds",
        0.01,
        "--json",
    )
    assert [found["precision"] for found in outcome.json["results"]] == ["float32", "bfloat16"]
    assert "numpy is no quicker in bfloat16" in outcome.err


def test_training_takes_its_precision_from_the_flag_the_run_or_the_file(tfl, has_both):
    def loss(out, *flags, graph="g.yaml"):
        return tfl("train", graph, "--device", "cpu", "--out", out, "--json", *flags).json["loss"]

    Path("narrow.yaml").write_text(GRAPH.replace("steps: 4", "steps: 4, precision: bfloat16"))
    exact, narrow = loss("a"), loss("b", "--precision", "bfloat16")
    assert narrow == pytest.approx(exact, 1e-3)
    assert narrow != exact
    assert loss("c", graph="narrow.yaml") == narrow
    assert loss("d", "--precision", "float32", graph="narrow.yaml") == exact
    loss("e", "--precision", "bfloat16", "--steps", 2)
    loss("e", "--resume")
    assert api.train("g.yaml", out="f", device="cpu", precision="bfloat16")["loss"] == narrow
    weights = [result(tfl, "--restore", run, "--device", "numpy") for run in "bea"]
    assert np.array_equal(weights[0], weights[1])
    assert not np.array_equal(weights[0], weights[2])
    assert "precision: bfloat16" in tfl("optimize", "narrow.yaml").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train g.yaml --precision int8", "training takes the precision float32 or bfloat16, and not int8"),
        ("run g.yaml --precision int8 --quantize float16", "needs weights in int8 or int4"),
        ("validate wrong.yaml", "precision must be float32 or bfloat16"),
    ],
)
def test_what_cannot_be_done_is_refused(tfl, words, message):
    Path("wrong.yaml").write_text(GRAPH.replace("steps: 4", "precision: float16"))
    outcome = tfl(*words.split())
    assert (outcome.code, message in outcome.err, Path("runs").exists()) == (1, True, False), outcome.err


def build(tfl, unit, compiler, flags):
    assert tfl("compile", "g.yaml", "-o", "model.c", "--main", "--target", unit, *flags).code == 0
    command = [program(compiler[0]), *compiler[1:], "-O2", "-Wall", "-Werror", "-save-temps", "model.c", "-o", "model"]
    done = subprocess.run([*command, "-lm", "-lpthread"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return Path("model.s").read_text()


@pytest.mark.parametrize(
    ("processor", "flags", "instruction"),
    [
        (ARM, "--precision bfloat16", "bfdot"),
        (ARM, "--precision int8 --quantize int4", "sdot"),
        pytest.param(HASWELL, "--precision int8 --quantize int4", "vpaddw", marks=on_x86),
        pytest.param(HASWELL, "--precision int8", "vpsignb", marks=[on_x86, pytest.mark.slow]),
    ],
)
def test_other_processors_instructions_give_the_same(tfl, has_both, processor, flags, instruction):
    unit, compiler, (emulator, *options) = processor
    assert instruction in build(tfl, unit, compiler, flags.split())
    subprocess.run([program(emulator), *options, "./model", "x.npy", "theirs.npy"], check=True, capture_output=True)
    # The second layer may round a few of its operands the other way.
    difference = np.abs(result(tfl, "--device", "cpu", *flags.split()) - np.load("theirs.npy"))
    assert np.median(difference) < 1e-6
    assert difference.max() < 1e-2


@on_x86
@pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=pytest.mark.slow)])
def test_the_bfloat16_of_avx512_builds(tfl, compiler):
    code = build(tfl, "avx512", [compiler, "-march=cooperlake"], ["--precision", "bfloat16"])
    assert "vdpbf16ps" in code
    assert "vcvtne2ps2bf16" in code
