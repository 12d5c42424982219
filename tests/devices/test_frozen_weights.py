"""A step that differentiates through weights which it does not train holds them once, and few activations."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from support import assert_close, machine, placeholders, precisions, session_of, with_target
from tfl.devices.compiler.rewrites import rematerialization
from tfl.engine.program.storage_formats import QUANTIZED_TO, decode, encode

RANDOM = np.random.default_rng(7)
THROUGH = {"y": "matmul(x, w, transpose_b=true)", "slope": "gradients(reduce_sum(y * dy), x)"}


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def _check_slope(name, device, rows, outputs, inner):
    """Gives the bytes that the step holds."""
    feeds, weight, plans = {"x": normal(rows, inner), "dy": normal(rows, outputs)}, normal(outputs, inner), []
    session = session_of(placeholders(feeds) | {"w": f"variable(zeros([{outputs}, {inner}]))"} | THROUGH, device)
    session.quantize, session.state.variables, session.on_compile = name, {"w": weight}, plans.append
    kept = decode(encode(weight, name), name, weight.shape) if name else weight
    results = session.run(["y", "slope"], feeds)
    np.testing.assert_allclose(results["y"], feeds["x"].astype(float) @ kept.T, 1e-4, 1e-3)
    np.testing.assert_allclose(results["slope"], feeds["dy"].astype(float) @ kept, 1e-4, 1e-3)
    return plans[0].segments[0].executable.peak_bytes


def test_a_quantized_weight_is_not_widened_for_the_backward_pass():
    assert _check_slope("int4", "cpu", 13, 2203, 600) < 2203 * 600 * 4 / 3


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(1, 48, 128), (37, 1203, 100), (70, 1536, 64), (9, 15, 400), (20, 700, 60)])
@pytest.mark.parametrize(
    ("name", "device"),
    [*itertools.product(QUANTIZED_TO, ["cpu", "gpu-schedule"]), *(("int4", device) for device in ("opencl", 32, 16))],
)
def test_the_backward_pass_on_every_schedule(name, sizes, device):
    _check_slope(name, machine(device) if isinstance(device, str) else with_target("cpu", vector_bytes=device), *sizes)


def _on_both(nodes, fetches, feeds, variables):
    """Checks the `cpu` device against numpy, and gives the former's step."""
    results, plans = [], []
    for device in ("numpy", "cpu"):
        session = session_of(placeholders(feeds) | nodes, device)
        session.state.variables, session.on_compile = dict(variables), plans.append
        results.append(list(session.run(fetches, feeds).values()))
    assert_close(*results[::-1], 1e-4)
    return plans[-1].segments[0].executable


@pytest.mark.slow
def test_a_large_float32_weight_is_not_packed_for_each_direction():
    feeds, weight = {"x": normal(128, 3000), "dy": normal(128, 3000)}, normal(3000, 3000) / 50
    step = _on_both({"w": "variable(zeros([3000, 3000]))"} | THROUGH, ["y", "slope"], feeds, {"w": weight})
    assert step.peak_bytes < 1.3 * weight.nbytes


@pytest.mark.parametrize("rank", [8, *(pytest.param(rank, marks=pytest.mark.slow) for rank in (2, 5, 16, 17))])
def test_a_change_of_low_rank_is_added_as_the_product_is_stored(rank):
    nodes = {"y": "x @ w + x @ a @ b", "loss": "reduce_sum(y * dy)"}
    nodes |= {f"d{name}": f"gradients(loss, {name})" for name in "xab"}
    feeds = {
        "x": normal(70, 90),
        "w": normal(90, 77),
        "a": normal(90, rank),
        "b": normal(rank, 77),
        "dy": normal(70, 77),
    }
    step = _on_both(nodes, ["y", "dx", "da", "db"], feeds, {})
    assert sum(kernel.kind == "contraction" for kernel in step.compiled.kernels) == (6 if rank <= 16 else 8)


def test_gated_layers_keep_only_their_two_products(monkeypatch):
    monkeypatch.setattr(rematerialization, "_LEAST_BYTES", 0)
    nodes, variables, layers = {"h0": "x"}, {}, 8
    for i in range(layers):
        variables |= {f"g{i}": normal(16, 512) / 4, f"u{i}": normal(16, 512) / 4, f"d{i}": normal(512, 16) / 99}
        nodes[f"h{i + 1}"] = f"h{i} + (silu(h{i} @ g{i}) * (h{i} @ u{i})) @ d{i}"
    nodes |= {name: f"variable(zeros({list(x.shape)}))" for name, x in variables.items()}
    nodes["slopes"] = f"gradients(reduce_sum(square(h{layers})), [{', '.join(variables)}])"
    step = _on_both(nodes, ["slopes"], {"x": normal(600, 16)}, variables)
    assert step.peak_bytes < 3 * layers * 600 * 512 * 4  # There would be five for each layer.


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [1536, 1203])
def test_the_backward_pass_in_bfloat16(outputs):
    feeds, weight = {"x": normal(40, 128), "dy": normal(40, outputs)}, normal(outputs, 128)
    nodes = placeholders(feeds) | {"w": f"variable(zeros([{outputs}, 128]))"} | THROUGH
    session = precisions.started(nodes, "bfloat16", weights={"w": weight}, quantize="bfloat16")
    slope = session.run(["y", "slope"], feeds)["slope"]
    rounded = [x.astype(ml_dtypes.bfloat16).astype(float) for x in (feeds["dy"], weight)]
    precisions.assert_near(slope, rounded[0] @ rounded[1])
