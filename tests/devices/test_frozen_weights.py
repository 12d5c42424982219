"""A step that differentiates through weights which it does not train holds them once, as they are stored."""

import numpy as np
import pytest

from support import machine, placeholders, session_of, with_target
from tfl.engine.program.storage_formats import decode, encode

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
@pytest.mark.parametrize("name", ["int8", "int4", "bfloat16", "float16"])
@pytest.mark.parametrize("sizes", [(1, 48, 128), (37, 1203, 100), (70, 1536, 64), (9, 15, 400), (20, 700, 60)])
@pytest.mark.parametrize("device", ["cpu", "opencl", "gpu-schedule", 32, 16])
def test_the_backward_pass_on_every_schedule(name, sizes, device):
    if name != "int4" and device != "cpu":
        pytest.skip("the formats differ only in how an element is decoded")
    _check_slope(name, machine(device) if isinstance(device, str) else with_target("cpu", vector_bytes=device), *sizes)
