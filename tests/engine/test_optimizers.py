import numpy as np
import pytest

from support import DEVICES, error_of, session_of

CASES = [
    *((name, {}) for name in ("sgd", "momentum", "adagrad", "rmsprop", "adam", "adamw")),
    ("sgd", {"learning_rate": 0.05, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("sgd", {"clipvalue": 0.3}),
    ("adagrad", {"learning_rate": 0.1, "initial_accumulator_value": 0.5, "clipnorm": 0.5}),
    ("rmsprop", {"learning_rate": 0.01, "rho": 0.8, "momentum": 0.5, "centered": True, "epsilon": 1e-3}),
    ("adam", {"learning_rate": 0.05, "beta_1": 0.7, "beta_2": 0.9, "amsgrad": True, "global_clipnorm": 0.5}),
    ("adamw", {"learning_rate": 0.05, "weight_decay": 0.2}),
]
_random = np.random.default_rng(0)
X, Y, W = (_random.normal(size=shape).astype(np.float32) for shape in ((20, 5, 3), (20, 5, 9), (3, 9)))


def trained(name, settings, device):
    arguments = "".join(f", {key}={value}" for key, value in settings.items())
    nodes = {
        "x": "placeholder(float32, [5, 3])",
        "y": "placeholder(float32, [5, 9])",
        "w": f"variable({W.tolist()})",
        "b": "variable(ones([9]))",
        "step": f"minimize(reduce_sum(square(tanh(x @ w + b) - y)), {name}{arguments})",
    }
    session = session_of(nodes, device)
    for x, y in zip(X, Y, strict=True):
        session.run(["step"], {"x": x, "y": y})
    return list(session.run(["w", "b"]).values())


@pytest.mark.oracle
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_twenty_steps_match_keras(name, settings, device):
    import keras
    import tensorflow as tf

    config = {"momentum": 0.9} if name == "momentum" else settings
    optimizer = keras.optimizers.get({"class_name": "sgd" if name == "momentum" else name, "config": config})
    w, b = keras.Variable(W), keras.Variable(np.ones(9, np.float32))
    for x, y in zip(X, Y, strict=True):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(tf.tanh(tf.matmul(x, w) + b) - y))
        optimizer.apply(tape.gradient(loss, [w, b]), [w, b])
    for ours, theirs in zip(trained(name, settings, device), (w, b), strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("name", "settings"), CASES[6:])
def test_devices_agree(name, settings):
    for ours, theirs in zip(trained(name, settings, "opencl"), trained(name, settings, "numpy"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [  # Two steps from 0 on a loss whose gradient is 2, worked by hand.
        ("sgd", -0.04),
        ("momentum", -0.058),
        ("adagrad", -0.002 / 4.1**0.5 - 0.002 / 8.1**0.5),
        ("rmsprop", -0.002 / 0.4**0.5 - 0.002 / 0.76**0.5),
        ("adam", -0.002),
        ("adamw", -0.002 + 0.001 * 0.004 * 0.001),
    ],
)
def test_default_settings(name, expected):
    session = session_of({"w": "variable(constant(0, float64))", "step": f"minimize(2 * w + 1, {name})"})
    assert session.run(["step"]) == {"step": 1}
    assert session.run(["step", "w"])["w"] == pytest.approx(expected, rel=3e-6)


def test_variables_are_chosen_by_name_or_pattern_and_the_rate_may_be_an_expression():
    nodes = {"a": "variable(0.0)", "ab": "variable(0.0)", "c": "variable(0.0)", "loss": "a + ab + c"}
    nodes |= {
        "one": "minimize(loss, sgd, [c], learning_rate=global_step() + 1)",
        "some": "minimize(loss, SGD, ['a*'], learning_rate=1)",
    }
    session = session_of(nodes)
    session.run(["one"])
    assert session.run(["one", "some", "a", "ab", "c"]) == {"one": -1, "some": -1, "a": -1, "ab": -1, "c": -3}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("minimize(w, adma)", "did you mean adam?"),
        ("minimize(w, adam, lr=1)", "did you mean learning_rate?"),
        ("minimize(w, adam, beta_1=1.5)", "cannot use 1.5 for beta_1"),
        ("minimize(w, sgd, ['v*'])", "matches v*"),
        ("minimize(w * [1, 2])", "scalar loss"),
        ("minimize(1.0)", "no variable to train"),
    ],
)
def test_mistakes(call, message):
    error = error_of({"w": "variable(1.0)", "step": call})
    assert message in f"{error.message} {error.help}"
