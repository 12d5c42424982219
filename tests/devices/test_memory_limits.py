"""What a device refuses for lack of memory, and what it says when an allocation fails."""

import errno

import numpy as np
import pyopencl
import pytest

from support import error_of, machine, run, session_of, with_target
from tfl.devices.cpu import host_step
from tfl.devices.discovery import Machine
from tfl.devices.opencl.driver import Driver
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.graphio.diagnostics import TflError

MIB = 2**20
ATTENTION = {"q": "placeholder(float32, [1, n, 16])", "y": "softmax(q @ transpose(q, [0, 2, 1])) @ q"}


def limited(device, largest=MIB, total=4 * MIB):
    """`queued` is the OpenCL device scheduled as a GPU, with buffers of the driver's."""
    small = with_target(is_gpu=True, local_bytes=32768) if device == "queued" else with_target(device)
    small.choice.largest_tensor_bytes, small.choice.memory_bytes = largest, total
    return small


@pytest.mark.parametrize("device", ["cpu", "queued"])
def test_only_buffers_that_exist_count(device):
    x = np.linspace(0, 1, 2048, dtype=np.float32)
    nodes = {"x": "placeholder(float32, [2048])", "grid": "abs(x[:, None] - x)", "sums": "reduce_sum(grid, 1)"}
    sums = run(nodes, {"x": x}, limited(device), ["sums"])["sums"]
    np.testing.assert_allclose(sums, np.abs(x[:, None] - x).sum(1), 1e-4)
    del nodes["sums"]
    error = error_of(nodes, {"x": x}, limited(device))
    assert error.code == "memory" and "[2048, 2048], needs 16.0 MiB" in error.message and "1.0 MiB" in error.message


@pytest.mark.parametrize("opening", [Opening.DATA_DEPENDENT, Opening.ALL])
def test_the_scores_of_fused_attention_are_not_refused(opening):
    q = np.random.default_rng(0).normal(size=(1, 2048, 16)).astype(np.float32)
    session = session_of(ATTENTION, limited("cpu", 4 * MIB))
    session.opening = opening
    np.testing.assert_allclose(session.run(["y"], {"q": q})["y"], run(ATTENTION, {"q": q})["y"], atol=1e-4)
    with pytest.raises(TflError, match="of memory"):
        session.run(["y"], {"q": np.zeros((1, 2**17, 16))})


def test_auto_leaves_numpy_where_only_a_fused_step_fits(monkeypatch):
    devices = Machine()
    monkeypatch.setattr(devices.host, "memory_bytes", MIB)
    session = session_of({"x": "placeholder(float32, [1000])", "y": "reduce_max(x[:, None] + x)"}, devices)
    assert session.run(["y"], {"x": np.arange(1000)})["y"] == 1998 and session.device_name != "numpy"


@pytest.mark.parametrize("device", ["numpy", "cpu", "queued"])
def test_an_oversized_variable_is_refused_by_name(device):
    small = limited("cpu" if device == "numpy" else device)
    if device == "numpy":
        small = Machine("numpy:7")
        small.choice.largest_tensor_bytes = MIB
    error = error_of({"table": "variable(zeros([1000, 1000]))", "y": "table[3]"}, device=small)
    assert (error.code, error.node) == ("memory", "table") and "the variable table needs 3.8 MiB" in error.message


def test_buffers_that_fit_one_by_one_may_not_fit_together():
    nodes = dict.fromkeys("abcde", "variable(ones([500, 500]))") | {"y": "reduce_sum(a * b * c * d * e)"}
    assert "with the rest of the step" in error_of(nodes, device=limited("queued")).message


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_tensor_that_would_take_hours_is_refused_though_it_is_fused(device):
    error = error_of({"n": "random_uniform([1000000, 1000000])", "out": "reduce_sum(n)"}, device=device)
    assert (error.code, error.node) == ("memory", "n")


def failing_after(count, function, error):
    calls = iter(range(count))

    def allocate(*arguments):
        if next(calls, None) is None:
            error()
        return function(*arguments)

    return allocate


STATEFUL = {"w": "variable(ones([5000]))", "y": "assign(w, w * 2) + 1"}


@pytest.mark.parametrize("count", range(3))
def test_a_driver_without_room_says_so(monkeypatch, count):
    """At each of its allocations in turn: for the result, for the variable, and for the variable's next value."""
    queued = limited("queued")

    def refuse():
        pyopencl.Buffer(queued.choice.driver.context, pyopencl.mem_flags.READ_WRITE, 2**50)

    monkeypatch.setattr(Driver, "allocate", failing_after(count, Driver.allocate, refuse))
    error = error_of(STATEFUL, device=queued)
    assert error.code == "memory" and "ran out of memory" in error.message


@pytest.mark.parametrize("count", range(4))
@pytest.mark.parametrize("failure", [MemoryError(), OSError(errno.ENOMEM, "Cannot allocate memory")])
def test_a_process_without_room_says_so(monkeypatch, count, failure):
    def refuse():
        raise failure

    monkeypatch.setattr(host_step, "aligned_bytes", failing_after(count, host_step.aligned_bytes, refuse))
    assert error_of(STATEFUL, device=machine("cpu")).message == "cpu ran out of memory"
