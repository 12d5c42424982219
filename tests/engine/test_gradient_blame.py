"""Under check_numerics, a gradient that is not finite is blamed on the forward node that made it."""

import numpy as np
import pytest

from support import session_of
from tfl.engine.graph.objective import build_objective
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.graphio.diagnostics import TflError

CHECKED = Mode(training=True, check_numerics=True)
GRAPH = """
blocks:
  rooted(x):
    inner: sqrt(x)
    return: inner * 2
  step(total, x):
    inner: sqrt(x)
    return: tanh(total + inner)
  going(x):
    return: reduce_sum(x) < 9
nodes:
  w: variable([{values}])
  harmless: sqrt(relu(w - 2))
  scaled: w * 3
  bad: {bad}
  loss: reduce_sum(bad) + reduce_sum(harmless)
  slope: gradients(loss, w)
  update: minimize(loss, adam)
train: {{loss: loss, optimizer: sgd}}
"""
CASES = {
    "sqrt(scaled)": "bad: the gradient of sqrt makes an infinity",
    "atan2(scaled, scaled)": "bad: the gradient of atan2 makes NaN",
    "pow(scaled, 0.5) * 2": "bad/pow_1: the gradient of pow makes an infinity",
    "rooted(scaled)": "bad.inner: the gradient of sqrt",
    "scan(step, scaled, 0.0)": "bad.*inner: the gradient of sqrt",
    "cond(w[0] > 0, rooted, tanh, scaled)": "bad.*inner: the gradient of sqrt",
    "while_loop(going, rooted, scaled, 2)": "bad.*inner: the gradient of sqrt",
    "sqrt(scan(add, scaled[::-1], 0.0))": "bad: the gradient of sqrt",
}


@pytest.mark.parametrize("bad", CASES)
def test_the_node_that_made_it_is_named(bad):
    session = session_of(GRAPH.format(values="1.0, 0.0", bad=bad))
    names = session.graph.names
    for fetch in (names["slope"], names["update"], build_objective(session.graph).phases[0].update):
        with pytest.raises(TflError, match=f"^{CASES[bad]}"):
            session.evaluate([fetch], {}, CHECKED)
    assert session.values()["w"].tolist() == [1, 0]


@pytest.mark.parametrize("bad", CASES)
def test_finite_gradients_pass_unchanged_although_an_infinity_is_dropped_on_the_way(bad):
    session = session_of(GRAPH.format(values="1.0, 0.5", bad=bad))
    np.testing.assert_array_equal(session.run(["slope"], mode=CHECKED)["slope"], session.run(["slope"])["slope"])


def test_kernels_blame_the_same_node():
    session = session_of(GRAPH.format(values="1.0, 0.0", bad="scan(step, scaled, 0.0)"), "cpu")
    with pytest.raises(TflError, match="inner: the gradient of sqrt makes an infinity"):
        session.run(["update"], mode=CHECKED)


def test_an_update_that_overflows_is_blamed_on_the_optimizer():
    session = session_of({"w": "variable(1.0)", "update": "minimize(w * 1e30, sgd, learning_rate=1e30)"})
    with pytest.raises(TflError, match="update: the update of w makes an infinity"):
        session.run(["update"], mode=CHECKED)
