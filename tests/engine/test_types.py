"""Literals, dimensions, and the mistakes that an optimizer could make with them."""

import numpy as np
import pytest

from support import DEVICES, error_of, run

WAYS = [*({"device": device} for device in DEVICES), {"optimize": False}]


def typed(expression, **nodes):
    value = run({**nodes, "out": expression}, fetch=["out"])["out"]
    return value.dtype.name, value.tolist()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("1 + 2", ("int32", 3)),
        ("1 / 4", ("float32", 0.25)),
        ("10 ** -2 * constant(1, float64)", ("float64", 0.01)),
        ("tenth * constant(1, float64)", ("float64", 0.1)),
        ("tenth * constant(1, float16)", ("float16", float(np.float16(0.1)))),
        ("sqrt(2) * constant(1, float64)", ("float64", 2**0.5)),
        ("constant(3, uint8) * 2.0", ("uint8", 6)),
        ("constant(1, int64) + 2 ** 40", ("int64", 2**40 + 1)),
        ("constant(18446744073709551615, uint64)", ("uint64", 2**64 - 1)),
        ("ones([4]) / sqrt(shape(ones([4]))[-1])", ("float32", [0.5] * 4)),
        ("constant(7) / constant(2)", ("float32", 3.5)),
        ("[[1, 2]] @ constant([[0.5], [0.25]])", ("float32", [[1]])),
        ("stack([tenth, constant(1, float64)])[0]", ("float64", 0.1)),
        ("cast([nan, 1e20, -1e20, -1.9], int32)", ("int32", [0, 2**31 - 1, -(2**31), -1])),
        ("010 + 1e1", ("float32", 20)),
    ],
)
def test_a_literal_takes_the_type_that_it_meets(expression, expected):
    assert typed(expression, tenth="0.1") == expected


@pytest.mark.parametrize(
    ("expression", "message", "help"),
    [
        ("constant(1) + constant(1.0)", "needs one type", "cast(constant(1), float32)"),
        ("constant(1) * 0.5", "cannot use 0.5 as int32", "cast"),
        ("constant(1, uint8) + 300", "cannot use 300 as uint8", "cast"),
        ("exp(constant(1))", "needs floating-point numbers", "cast"),
        ("true + 1", "needs numbers", ""),
        ("constant('a') + 1", "needs one type", ""),
        ("[[1, 2], [3]]", "equally long", ""),
    ],
)
def test_types_never_mix_silently(expression, message, help):
    error = error_of({"out": expression})
    assert message in error.message and help in (error.help or "")


def test_a_named_dimension_is_a_number_and_is_equal_everywhere():
    nodes = {
        "out": "reshape(x, [batch * 2, -1]) / batch",
        "x": "placeholder(float32, [batch, 2, null])",
        "y": "placeholder(int32, [batch])",
    }
    assert run(nodes, {"x": np.ones((4, 2, 3))}, fetch=["out"])["out"].tolist() == [[0.25] * 3] * 8
    assert "batch is 4 in x and 1 in y" in error_of(nodes, {"x": np.ones((4, 2, 3)), "y": [1]}).message


def test_checks_wait_for_a_placeholder_without_a_shape():
    nodes = {
        "x": "placeholder(float32)",
        "q, r": "qr(x)",
        "out": "dense(q @ r, 3) @ ones([3, 1])",
        "wrong": "x @ ones([5, 1])",
    }
    assert run(nodes, {"x": np.ones((4, 2))}, fetch=["out"])["out"].shape == (4, 1)
    assert "x is [4, 2]" in error_of(nodes, {"x": np.ones((4, 2))}).message


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_simplifying_keeps_rounding_signs_and_nans(way):
    expressions = {
        "epsilon": ("(x[0] - 1) + 1e-12", 1e-12),
        "through_bool": ("cast(cast(x[1], bool), float32)", 1),
        "through_half": ("cast(cast(x[1], float16), float32)", 4096),
        "through_int": ("cast(cast(x[0] / 2, int32), float32)", 0),
        "times_zero": ("x[2] * 0", np.nan),
        "minus_itself": ("x[2] - x[2]", np.nan),
        "zero_signs": ("1 / (x[0] * -0.0) - 1 / (x[0] * 0.0)", -np.inf),
        "plus_zero": ("1 / (-(x[0] - 1) + 0)", np.inf),
        "padded_pool": ("reduce_sum(max_pool(pad(reshape(-x[:2], [1, 2, 1]), [[0, 0], [1, 1], [0, 0]]), 2))", 0),
        "true_is_not_one": ("cast(x[0] == 1, float32) + 1", 2),
    }
    nodes = {"x": "placeholder(float32, [3])"} | {name: text for name, (text, _) in expressions.items()}
    results = run(nodes, {"x": [1, 4097, np.inf]}, **way)
    np.testing.assert_allclose(list(results.values()), [expected for _, expected in expressions.values()], rtol=1e-6)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_sum_of_more_tensors_than_a_kernel_has_arguments(way):
    nodes = {f"v{i}": f"variable([{i}.0, 1.0])" for i in range(300)}
    nodes |= {"total": "add_n(collection(variables))", "joined": "reduce_sum(stack(collection(variables)), 0)"}
    assert [value.tolist() for value in run(nodes, **way).values()] == [[44850, 300]] * 2


def test_a_long_chain_in_any_order():
    nodes = {f"n{i}": f"n{i - 1} + 1" for i in range(5000, 0, -1)} | {
        "n0": "placeholder(float32, [])",
        "slope": "gradients(n5000, n0)",
    }
    assert run(nodes, {"n0": 1}, fetch=["n5000", "slope"]) == {"n5000": 5001, "slope": 1}
