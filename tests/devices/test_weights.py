"""A device holds each weight once, and a step that is dropped gives back what it held."""

import gc
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest

from support import DEVICES, assert_close, session_of
from tfl.devices.cpu import prepared_weights
from tfl.engine.runtime.lowering.dynamic_shapes import Opening

NODES = {
    "x": "placeholder(float32, [rows, 96])",
    "table": "load('table.npy')",
    "w": "variable(random_normal([96, 96]))",
    "y": "x @ table @ w",
    "z": "tanh(x @ table @ w)",
    "doubled": "assign(w, w * 2)",
}
X = np.linspace(-0.1, 0.1, 40 * 96, dtype=np.float32).reshape(40, 96)


@pytest.fixture
def table(folder):
    np.save("table.npy", table := np.random.default_rng(0).normal(size=(96, 96)).astype(np.float32))
    return table


def executable(session, fetch):
    return session.prepare([session.graph.names[fetch]], session.conformed({"x": X})).plan.segments[0].executable


@pytest.mark.parametrize("device", ["cpu", "gpu-schedule"])
def test_steps_share_their_constants_until_the_last_is_dropped(table, device):
    session = session_of(NODES, device)
    (constant,), (same,) = (executable(session, fetch).constants for fetch in "yz")
    assert constant is same and np.array_equal(constant.to_host(), table)
    left = weakref.ref(constant)
    del constant, same
    session.forget_plans()
    gc.collect()
    assert left() is None


def test_steps_share_packed_weights_and_pack_again_only_what_changes(table):
    def packed_for(fetch):
        w = session.values()["w"]
        assert_close(
            session.run([fetch], {"x": X})[fetch], (np.tanh if fetch == "z" else np.array)(X @ table @ w), 1e-3
        )
        return list(executable(session, fetch).prepared.values())

    gc.collect()
    session, held = session_of(NODES, "cpu"), len(prepared_weights._shared)
    first = packed_for("y")
    assert [a is b for a, b in zip(first, packed_for("z"), strict=True)] == [True, True]
    session.run(["doubled"])
    second = packed_for("z")
    assert [a is b for a, b in zip(first, second, strict=True)] == [True, False]
    assert [a is b for a, b in zip(second, packed_for("y"), strict=True)] == [True, True]
    del first, second
    session.forget_plans()
    gc.collect()
    assert len(prepared_weights._shared) <= held


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads Linux's list of mappings")
def test_a_dropped_step_unloads_its_kernels(table):
    def libraries():
        gc.collect()
        return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if ".so (deleted)" in line}

    session, before = session_of(NODES, "cpu"), libraries()
    session.run(["y"], {"x": X})
    assert len(libraries() - before) == 1
    session.forget_plans()
    assert not libraries() - before


@pytest.mark.parametrize("device", DEVICES)
def test_memory_is_flat_over_requests_of_random_sizes(device):
    session = session_of({"x": "placeholder(float32, [a, b])", "y": "softmax(matmul(x, x, transpose_b=true))"}, device)
    session.opening, random, held = Opening.ALL, np.random.default_rng(0), []
    session.run(["y"], {"x": np.ones((60, 60), np.float32)})
    tracemalloc.start()
    try:
        for _ in range(2):
            for shape in random.integers(2, 60, (150, 2)):
                session.run(["y"], {"x": np.ones(shape, np.float32)})
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 20_000
