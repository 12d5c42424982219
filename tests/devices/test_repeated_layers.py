"""The compiler works on each distinct nest once, and never takes two nests that differ for the same."""

import re

import numpy as np
import pytest

from support import session_of
from tfl.devices.compiler import step_cache
from tfl.devices.compiler.loops import calls

X = np.random.default_rng(0).uniform(-1, 1, (7, 7)).astype(np.float32)


def test_further_layers_make_no_further_functions_and_keep_their_names(monkeypatch):
    monkeypatch.setattr(step_cache, "recall", lambda *key: None)
    made, real = [], calls.Function
    monkeypatch.setattr(calls, "Function", lambda nest: made.append(nest) or real(nest))
    counts = []
    for depth in (4, 9):
        made.clear()
        nodes = {"h0": "placeholder(float32, [7, 7])"}
        nodes |= {f"h{i + 1}": f"h{i} + tanh(dense(layer_norm(h{i}), 7))" for i in range(depth)}
        session = session_of(nodes | {"step": f"minimize(reduce_mean(square(h{depth})), adam)"}, "cpu")
        session.timings = []
        session.run(["step"], {"h0": X})
        counts.append(len(made))
        assert {name for timing in session.timings for name in timing.nodes} >= {f"h{i + 1}" for i in range(depth)}
    assert counts[0] == counts[1] > 0


# Each differs from a neighbour in one thing: a number, an order, an axis, or which operands are the same tensor.
LAYERS = {
    "a * 0.5 - b": lambda a, b: a * 0.5 - b,
    "a * 0.25 - b": lambda a, b: a * 0.25 - b,
    "b * 0.25 - a": lambda a, b: b * 0.25 - a,
    "a * 0.25 - a": lambda a, b: a * 0.25 - a,
    "a * 0.25 - transpose(a)": lambda a, b: a * 0.25 - a.T,
    "a @ b + a": lambda a, b: a @ b + a,
    "a @ b + b": lambda a, b: a @ b + b,
    "a @ a + b": lambda a, b: a @ a + b,
    "a @ transpose(b) + b": lambda a, b: a @ b.T + b,
    "a - reduce_max(b, 0)": lambda a, b: a - b.max(0),
    "a - reduce_max(b, 1)": lambda a, b: a - b.max(1),
    "a - reduce_min(b, 1)": lambda a, b: a - b.min(1),
    "a + b[0]": lambda a, b: a + b[0],
    "a + b[1]": lambda a, b: a + b[1],
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu-schedule", marks=pytest.mark.slow)])
def test_layers_that_are_nearly_alike_are_told_apart(device):
    nodes, layers = {"h0": "placeholder(float32, [7, 7])", "h1": "cos(h0)"}, [*LAYERS] * 2
    for i, text in enumerate(layers):
        operands = re.sub(r"\bb\b", f"h{i}", re.sub(r"\ba\b", f"h{i + 1}", text))
        nodes[f"h{i + 2}"] = f"sin({operands})"
    h = [value.astype(float) for value in session_of(nodes, device).run(list(nodes), {"h0": X}).values()]
    for i, text in enumerate(layers):
        np.testing.assert_allclose(h[i + 2], np.sin(LAYERS[text](h[i + 1], h[i])), atol=1e-5, err_msg=text)
