"""Steps that write large variables over their old values."""

import os
import signal
import threading

import numpy as np
import pytest

from support import assert_close, session_of, with_target
from tfl.devices.compiler import kernel_device, pipeline
from tfl.devices.cpu.host_step import HostStep
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.graphio.diagnostics import TflError

# No size is a multiple of a vector's, so the last vector of every row overlaps the one before it.
NETWORK = {
    "x": "placeholder(float32, [9, 37])",
    "label": "placeholder(int32, [9])",
    "a": "variable(random_normal([37, 131], stddev=0.2))",
    "b": "variable(random_normal([67, 131], stddev=0.2))",
    "table": "variable(random_normal([11, 67], stddev=0.2))",
    "hidden": "transpose(tanh(b @ transpose(tanh(x @ a))))",
    "logits": "matmul(hidden + gather(table, label % 2), table, transpose_b=true)",
    "loss": "reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))",
    "train": "minimize(check_numerics(loss), 'adam', learning_rate=0.01, epsilon=0.01)",
}
FEEDS = {"x": np.random.default_rng(0).normal(size=(9, 37)), "label": np.arange(9)}


@pytest.fixture(autouse=True)
def small_variables_count_as_large(monkeypatch):
    monkeypatch.setattr(pipeline, "_LEAST_IN_PLACE", 256)
    monkeypatch.setattr(pipeline, "_LEAST_COMMIT", 256)
    monkeypatch.setattr(kernel_device.StepCache, "found_or", lambda cache, afresh: afresh())


def copied(session):
    return {name: value.copy() for name, value in session.values().items()}


def addresses(session):
    return {name: value.address for name, value in session.state.variables.items() if value.shape}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(actual[name], value, name)


def trained(device="cpu", steps=1, **options):
    session = session_of(NETWORK, device)
    for _ in range(steps):
        session.run(["train"], FEEDS, **options)
    return session


def test_variables_stay_where_they_are_and_get_the_same_bits():
    session = trained()
    places = addresses(session)
    for _ in range(3):
        session.run(["train"], FEEDS)
    assert addresses(session) == places and len(places) == 9
    assert_same(copied(session), copied(trained(steps=4, mode=Mode(keeps_old=True))))
    assert_same(copied(session), copied(trained(with_target("cpu", units=1), 4)))
    for name, value in trained("numpy", 4).values().items():
        assert_close(session.values()[name], value, 1e-4, name)


@pytest.mark.parametrize("bad", [{"label": np.arange(9) + 3}, {"x": np.full((9, 37), np.nan)}])
def test_a_failed_step_changes_nothing(bad):
    session = trained()
    before = copied(session)
    with pytest.raises(TflError):
        session.run(["train"], FEEDS | bad)
    session.evaluate([session.graph.names["train"]], session.conformed(FEEDS), commit=False)
    assert_same(copied(session), before)
    assert session.state.step == 1
    session.run(["train"], FEEDS)
    assert_same(copied(session), copied(trained(steps=2)))


def test_whoever_holds_an_old_value_keeps_it():
    session = trained()
    before, loss = copied(session), session.run(["loss"], FEEDS)["loss"]
    for hold in (session.values, session.fork):
        held, expected = hold(), copied(session)
        session.run(["train"], FEEDS)
        assert_same(held if isinstance(held, dict) else held.values(), expected)
    # That step has packed the weights, and must see that they have changed.
    assert session.run(["loss"], FEEDS)["loss"] < loss
    for array in before.values():
        array.flags.writeable = False
    restored, expected = session.fork(), {name: value.copy() for name, value in before.items()}
    restored.state.variables = {name: value[...] for name, value in before.items()}
    restored.run(["train"], FEEDS)
    assert_same(before, expected)


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="it gets no signals")
@pytest.mark.parametrize(("moment", "steps"), [("run", 1), ("commit", 2)])
def test_an_interrupted_step_happens_whole_or_not_at_all(monkeypatch, moment, steps):
    session, expected, original = trained(), copied(trained(steps=steps)), getattr(HostStep, moment)

    def interrupted(*arguments):
        results = original(*arguments)
        os.kill(os.getpid(), signal.SIGINT)
        return results

    monkeypatch.setattr(HostStep, moment, interrupted)
    with pytest.raises(KeyboardInterrupt):
        session.run(["train"], FEEDS)
    assert session.state.step == steps
    assert_same(copied(session), expected)


@pytest.mark.parametrize(
    ("new_a", "new_b", "fetch"),
    [
        ("b + 1", "a * 2", "0.0"),
        ("transpose(a) + b", "b - a", "0.0"),
        ("a + a @ b", "b @ b", "0.0"),
        ("a - reduce_mean(a, 1, keepdims=true)", "cumsum(b)", "0.0"),
        ("a * 0.5", "b + a[::-1]", "reduce_sum(new_a)"),
        ("a + 1", "reshape(reshape(b, [-1]) + reduce_max(new_a), [35, 35])", "a[3]"),
    ],
)
def test_every_read_sees_the_value_that_it_should(new_a, new_b, fetch):
    nodes = dict.fromkeys("ab", "variable(random_normal([35, 35], stddev=0.1))")
    nodes |= {"new_a": new_a, "new_b": new_b, "y": fetch, "both": "group(new_a, new_b)"}
    nodes |= {"write": "group(assign(a, new_a, after=[both]), assign(b, new_b, after=[both]))"}
    ours, theirs = session_of(nodes, "cpu"), session_of(nodes)
    for _ in range(3):
        assert_close(*(session.run(["y", "write"])["y"] for session in (ours, theirs)))
    for name in "ab":
        assert_close(ours.values()[name], theirs.values()[name])
