"""The GPU schedules, and what only a GPU's way of running a step has. They run on whatever OpenCL driver there is."""

import gc

import numpy as np
import pytest

from support import assert_close, machine, placeholders, run, session_of
from support.large_gpu import H100, WORKLOADS, compiled_for_gpu, workload
from tfl.devices.compiler.loops.nests import Control
from tfl.devices.opencl import queued

_random = np.random.default_rng(0)


def _agrees(nodes, feeds, tolerance=1e-5):
    nodes = placeholders(feeds) | nodes
    assert_close(list(run(nodes, feeds, "gpu-schedule").values()), list(run(nodes, feeds).values()), tolerance)


def _launches(commands, times=1):
    for command in commands:
        if isinstance(command, Control):
            yield from (found for body in command.bodies for found in _launches(body, times * (command.limit or 1)))
        else:
            yield command, times


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_launches_that_hold_the_work_fill_a_large_gpu(name):
    launches = list(_launches(compiled_for_gpu(workload(name), training=True).commands))
    filling = sum(kernel.flops * times for kernel, times in launches if kernel.groups >= 0.9 * H100.units)
    assert filling >= 0.9 * sum(kernel.flops * times for kernel, times in launches)


@pytest.mark.parametrize(
    "expression",
    ["cumsum(x)", "unsorted_segment_sum(x, cast(x * 999, int32), 1000)", "x[None, :1000] @ reshape(x, [1000, -1])"],
)
def test_no_long_job_is_left_to_a_few_work_items(expression):
    compiled = compiled_for_gpu(f"nodes:\n  x: placeholder(float32, [1000000])\n  y: {expression}")
    assert max(kernel.groups for kernel in compiled.kernels) >= 0.9 * H100.units
    assert max(kernel.groups * kernel.group_size for kernel in compiled.kernels) >= 2**13


def test_long_running_sums():
    feeds = {"x": _random.integers(-9, 9, 70_001).astype(np.int32), "y": _random.random((3, 1025, 2), np.float32)}
    _agrees({"a": "cumsum(x)", "b": "cumsum(x, exclusive=true, reverse=true)", "c": "cumsum(y, 1)"}, feeds)


def test_long_scatters_with_repeated_rows():
    feeds = {"rows": _random.normal(size=(1025, 17)).astype(np.float32), "ids": _random.integers(0, 257, 1025)}
    nodes = {
        "sums": "unsorted_segment_sum(rows, ids, 300)",
        "few": "unsorted_segment_sum(rows[:, 0], ids % 3, 3)",
        "largest": "unsorted_segment_max(rows, ids, 300)",
        "last": "tensor_scatter_nd_update(ones([300, 17]), ids[:, None], rows)",
    }
    _agrees(nodes, feeds)


def test_products_at_awkward_sizes():
    shapes = {"a": (257, 100), "b": (100, 132), "c": (3, 17, 100), "row": (1, 100)}
    feeds = {name: _random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    _agrees({"p": "relu(a @ b + 1)", "q": "matmul(a, a, transpose_a=true)", "r": "c @ b", "s": "row @ b"}, feeds)


def test_small_launches_are_gathered():
    feeds = {f"x{size}": _random.normal(size=size).astype(np.float32) for size in range(2, 9)}
    nodes = {f"y{name}": f"tanh({name}) * 2" for name in feeds}
    session = session_of(placeholders(feeds) | nodes, "gpu-schedule")
    session.timings = []
    results = session.run(list(nodes), feeds)
    assert len(session.timings) == 1
    assert_close(list(results.values()), [np.tanh(x) * 2 for x in feeds.values()])


def test_independent_products_share_a_launch_and_dependent_ones_do_not():
    nodes = "nodes:\n  x: placeholder(float32, [256, 128])\n"
    side_by_side = compiled_for_gpu(nodes + "  y: concat([dense(x, 128), dense(x, 128), dense(x, 128)], 0)")
    in_turn = compiled_for_gpu(nodes + "  y: dense(dense(dense(x, 128), 128), 128)")
    one = 2 * 256 * 128 * 128
    assert [kernel.flops for kernel in side_by_side.commands if kernel.flops] == [3 * one]
    assert [kernel.flops for kernel in in_turn.commands if kernel.flops] == [one] * 3


@pytest.mark.parametrize("device", ["opencl", "gpu-schedule"])
def test_steady_training_sets_no_argument_and_results_outlive_later_steps(device, monkeypatch):
    nodes = {"x": "placeholder(float32, [4])", "w": "variable(zeros([4]))", "y": "assign_add(w, x) * 2"}
    session, feeds, changes = session_of(nodes, device), {"x": np.arange(4, dtype=np.float32)}, []
    results = [session.run(["y"], feeds)["y"] for _ in range(4)]

    def watched(handles, argument, value, original=queued._Handles.set):
        changes.append(handles._given.get(argument) is not value)
        original(handles, argument, value)

    monkeypatch.setattr(queued._Handles, "set", watched)
    results += [session.run(["y"], feeds)["y"] for _ in range(4)]
    assert changes and not any(changes)
    assert np.array_equal(results, np.outer(np.arange(1, 9), [0, 2, 4, 6]))


def test_a_kernel_that_cannot_have_a_whole_group_gets_a_smaller_one(monkeypatch):
    device = machine("gpu-schedule")
    monkeypatch.setattr(device.choice.driver, "largest_group", lambda kernel: 48)
    feeds = {"x": _random.normal(size=(100, 257)).astype(np.float32)}
    nodes = placeholders(feeds) | {"y": "softmax(matmul(x, x, transpose_b=true) / 100)"}
    session, plans = session_of(nodes, device), []
    session.on_compile = plans.append
    assert_close(session.run(["y"], feeds)["y"], run(nodes, feeds)["y"])
    assert max(kernel.group_size for kernel in plans[0].segments[0].executable.compiled.kernels) == 32
    assert device.choice.target.group_size == 256


@pytest.mark.parametrize("device", ["cpu", "gpu-schedule"])
def test_each_iteration_counts_its_launches_and_is_timed(device):
    session, plans = session_of({"x": "placeholder(float32, [50, 3])", "y": "scan(add, x, x[0])"}, device), []
    session.on_compile, session.timings = plans.append, []
    session.run(["y"], {"x": np.ones((50, 3))})
    executable, times = plans[0].segments[0].executable, [time for t in session.timings for time in (t.start, t.end)]
    assert executable.kernels < 50 <= executable.launches == len(session.timings)
    assert times == sorted(times)


def test_a_batch_that_was_sent_ahead_is_not_copied_again():
    session = session_of({"x": "placeholder(float32, [5])", "y": "x * 2"}, "gpu-schedule")
    device, batch = session.devices.choice, np.arange(5, dtype=np.float32)
    device.send_ahead(batch)
    batch[:] = 0  # Only the copy still has the values.
    assert session.run(["y"], {"x": batch})["y"].tolist() == [0, 2, 4, 6, 8]
    del batch
    gc.collect()
    assert not device.driver.sent_ahead


def test_halves_in_a_kernel_with_barriers():
    feeds = {"x": _random.normal(size=(100, 3)).astype(np.float16)}
    _agrees({"slope": "gradients(tanh(sort(x, -1) / 4), x)"}, feeds, 2e-3)
