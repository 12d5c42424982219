"""Winograd's convolution and products of bytes, against numpy in wider types."""

import copy
import platform
from unittest.mock import Mock

import numpy as np
import pytest

from support import assert_close, machine, placeholders, program, run, session_of, with_target
from tfl.devices.compiler import step_cache
from tfl.devices.compiler.rewrites import winograd
from tfl.devices.cpu.cpu_device import CpuDevice
from tfl.devices.cpu.toolchain import toolchain_of
from tfl.devices.cpu.vector_units import c_target
from tfl.engine.runtime.lowering.dynamic_shapes import Opening

RANDOM = np.random.default_rng(11)


def _compiled(nodes, feeds, fetches, device="cpu", **options):
    session, plans = session_of(placeholders(feeds) | nodes, device, **options), []
    session.on_compile = plans.append
    return session.run(fetches, feeds), plans[0].segments[0].executable.compiled


def _check_convolution(monkeypatch, images, filters, padding, side, device):
    monkeypatch.setattr(winograd, "_choice", lambda shape, *_: winograd._Algorithm(side, shape[0]))
    monkeypatch.setattr(winograd, "transformed", transformed := Mock(wraps=winograd.transformed))
    monkeypatch.setattr(step_cache, "recall", lambda *_: None)
    feeds = {name: RANDOM.normal(size=shape).astype(np.float32) for name, shape in (("x", images), ("w", filters))}
    nodes = {"y": f"conv2d(x, w, 1, {padding})", "slopes": "gradients(square(y), [x, w])"}
    results, compiled = _compiled(nodes, feeds, ["y", "slopes"], device)
    wide = {name: value.astype(np.float64) for name, value in feeds.items()}
    expected = run(placeholders(wide) | nodes, wide, fetch=["y", "slopes"])
    assert transformed.call_count == 3 * 3  # Two operands and the result, of the convolution and both its gradients.
    for ours, theirs in zip((results["y"], *results["slopes"]), (expected["y"], *expected["slopes"]), strict=True):
        assert np.abs(ours - theirs).max() < 5e-6 * np.abs(theirs).max()
    return compiled


def test_winograd_forward_and_backward(monkeypatch):
    _check_convolution(monkeypatch, (2, 9, 14, 17), (3, 3, 17, 32), "SAME", 6, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize(
    ("images", "filters", "padding", "side"),
    [
        ((3, 7, 7, 64), (3, 3, 64, 40), "SAME", 4),
        ((1, 13, 10, 32), (3, 3, 16, 64), "VALID", 6),
        ((2, 12, 11, 20), (5, 5, 20, 50), "VALID", 6),
        ((2, 6, 5, 8), (5, 5, 8, 16), "[[0, 0], [3, 0], [1, 2], [0, 0]]", 6),
    ],
)
def test_winograd_in_other_forms(monkeypatch, images, filters, padding, side, device):
    _check_convolution(monkeypatch, images, filters, padding, side, device)


@pytest.mark.parametrize(
    ("images", "filters", "padding"),
    [
        ((16, 30, 29, 16), (3, 3, 16, 16), "SAME"),
        pytest.param((1, 131, 70, 32), (3, 3, 16, 64), "VALID", marks=pytest.mark.slow),
        pytest.param((54, 12, 11, 20), (5, 5, 20, 50), "SAME", marks=pytest.mark.slow),
    ],
)
def test_winograd_in_chunks(monkeypatch, images, filters, padding):
    compiled = _check_convolution(monkeypatch, images, filters, padding, 6, "cpu")
    assert sum(kernel.schedule.endswith("in chunks") for kernel in compiled.kernels) >= 2


def test_chunks_take_any_batch_and_give_the_same_bits_on_any_threads():
    nodes = {
        "x": "placeholder(float32, [batch, 62, 64, 16])",
        "w": "variable(random_normal([3, 3, 16, 32]))",
        "y": "conv2d(x, w, 1, SAME)",
    }
    sessions = [session_of(nodes, with_target("cpu", units=n), opening=Opening.ALL, timings=[]) for n in (3, 64)]
    for batch in (3, 1, 5):
        feeds = {"x": RANDOM.normal(size=(batch, 62, 64, 16)).astype(np.float32)}
        chunked, whole = (session.run(["y"], feeds)["y"] for session in sessions)
        np.testing.assert_array_equal(chunked, whole)
        assert np.abs(chunked - run(nodes, feeds, fetch=["y"])["y"]).max() < 5e-6 * np.abs(whole).max()
    assert [any("in chunks" in timing.schedule for timing in one.timings) for one in sessions] == [True, False]


def test_winograd_is_chosen_only_where_it_pays():
    avx512 = c_target("avx512", 2)
    assert winograd._choice((3, 3, 128, 128), (1, 28, 28, 128), 1, True, avx512).side == 6
    assert winograd._choice((3, 3, 3, 64), (1, 224, 224, 64), 1, True, avx512) is None
    assert winograd._choice((3, 3, 1, 128), (8, 56, 56, 128), 128, True, avx512) is None


def _check_bytes(types, device):
    def drawn(dtype, *shape):
        limits = np.iinfo(dtype)
        return RANDOM.choice(np.r_[limits.min, limits.max, RANDOM.integers(limits.min, limits.max, 5)], shape).astype(
            dtype
        )

    feeds = {"a": drawn(types[0], 2, 19, 131), "a0": drawn(types[0], 19, 1), "b": drawn(types[1], 131, 45)}
    feeds["b0"] = drawn(types[1], 45)
    nodes = {"y": "(cast(a, int32) - cast(a0, int32)) @ (cast(b, int32) - cast(b0, int32))"}
    results, compiled = _compiled(nodes, feeds, ["y"], device)
    a, a0, b, b0 = (value.astype(np.int64) for value in feeds.values())
    assert any("dot4" in kernel.source for kernel in compiled.kernels)
    assert_close(results["y"], ((a - a0) @ (b - b0)).astype(np.int32))
    assert_close(run(placeholders(feeds) | nodes, feeds)["y"], results["y"])


def test_products_of_bytes_are_exact():
    _check_bytes(("uint8", "int8"), "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("types", [("int8", "int8"), ("uint8", "uint8"), ("int8", "uint8")])
@pytest.mark.parametrize("processor", ["native", "haswell", "x86-64"])
def test_products_of_bytes_with_other_instructions(types, processor):
    if platform.machine() != "x86_64" and processor != "native":
        pytest.skip("this is no x86 processor")
    toolchain = toolchain_of(program("gcc"), *([] if processor == "native" else [f"-march={processor}"]))
    devices = copy.copy(machine("cpu"))
    devices.choice = CpuDevice("cpu", toolchain, 2)
    _check_bytes(types, devices)
