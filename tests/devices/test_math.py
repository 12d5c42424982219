"""Every elementwise function against numpy, lane by lane, with each special value beside each ordinary one."""

import itertools
import math

import numpy as np
import pytest

from support import machine, with_target
from tfl.engine.program.elementwise import cast, elementwise
from tfl.engine.program.ir import Program, Tensor
from tfl.engine.program.registry import PRIMITIVES
from tfl.engine.runtime.device import Lifetimes

FLOATS = ["float16", "float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
ORDINARY = [0.4, -0.7, 1.5, -2.5, 21.5, 1e-3, 5.0, 0.1, -1.0]
BINARY = {"add", "subtract", "multiply", "divide", "floordiv", "floormod", "pow", "atan2", "maximum", "minimum"}
BINARY |= {"equal", "not_equal", "less", "less_equal", "bitwise_and", "bitwise_or", "bitwise_xor"}
# These are worked out in float64 and rounded. Those that numpy has under the same name need no row.
EXACT = {
    "floormod": np.mod,
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
MOST_ULPS = 5


def specials(dtype):
    info = np.finfo(dtype)
    sizes = [0.0, np.inf, 1.0, info.max, info.tiny, info.smallest_subnormal, info.tiny / 8, info.eps, 0.5, 2049, 6001]
    sizes += [1e-20, 1e8, 3e9, 1e19, 88.5, 100, 709.5, math.pi, math.pi / 2, 2**23 + 1, 2**52 + 1]
    with np.errstate(over="ignore"):
        return np.array([np.nan, *sizes, *(-size for size in sizes)]).astype(dtype)


def neighbours(dtype):
    """Each special value in a lane beside each ordinary one, in an odd or an even place."""
    pairs = np.array(list(itertools.product(specials(dtype), ORDINARY)), dtype)
    return np.concatenate([pairs.ravel(), pairs[:, ::-1].ravel(), specials(dtype)])


def computed(device, build, *arrays):
    if any(array.dtype == np.float64 for array in arrays) and device.fuses and not device.target.has_double:
        pytest.skip("this driver has no float64, so a session would leave it to numpy")
    inputs = [Tensor(array.dtype, array.shape) for array in arrays]
    outputs = build(*inputs)
    step = device.compile(Program(inputs, list(outputs.values())), Lifetimes())
    return dict(zip(outputs, step.run(arrays), strict=True))


def functions_of(dtype):
    names = [name for name, prim in PRIMITIVES.items() if prim.accepts and np.dtype(dtype).kind in prim.accepts.kinds]
    names = [name for name in names if name not in ("threefry", "left_shift", "right_shift")]
    return lambda x, y: {name: elementwise(name, *([x, y] if name in BINARY else [x])) for name in names}


@pytest.fixture(
    params=["cpu", "opencl", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpu-schedule", "narrow"))]
)
def device(request):
    return (with_target(vector_bytes=16) if request.param == "narrow" else machine(request.param)).choice


def expected_float(name, x, y):
    if name == "floordiv":  # As in TensorFlow, the quotient is rounded first.
        return np.floor(x / y)
    wide = [x.astype(np.float64), y.astype(np.float64)][: 2 if name in BINARY else 1]
    result = EXACT[name](*wide) if name in EXACT else getattr(np, name)(*wide)
    return result if result.dtype == bool else result.astype(x.dtype)


def assert_within_ulps(actual, expected, note):
    assert actual.dtype == expected.dtype, note
    info = np.finfo(actual.dtype) if actual.dtype.kind == "f" else None
    # The float32 `exp`, and with it `sigmoid`, gives 0 for what is too small to be a normal number.
    least = 0 if info is None else info.tiny if note in ("exp", "sigmoid") else info.smallest_subnormal
    wide = [array.astype(np.float64) for array in (actual, expected)]
    np.testing.assert_allclose(*wide, MOST_ULPS * float(info.eps) if info else 0, float(least), err_msg=note)


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_functions_on_special_values_beside_ordinary_ones(device, dtype):
    mixed, special = neighbours(dtype), specials(dtype)
    every_pair = np.array(list(itertools.product(special, repeat=2)), dtype).T
    ordinary = np.resize(np.array(ORDINARY[::-1], dtype), len(mixed))
    x, y = np.concatenate([mixed, ordinary, every_pair[0]]), np.concatenate([ordinary, mixed, every_pair[1]])
    with np.errstate(all="ignore"):
        for name, actual in computed(device, functions_of(dtype), x, y).items():
            assert_within_ulps(actual, expected_float(name, x, y), name)


def test_own_float32_functions_over_their_whole_range(device):
    sizes = np.concatenate([np.geomspace(1e-44, 3e38, 20000), np.linspace(0, 89, 20000), np.linspace(0, 7000, 20000)])
    x = np.concatenate([sizes, -sizes, np.arange(4000) * np.pi / 2]).astype(np.float32)
    names = ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "floor", "ceil", "round", "sqrt"]
    with np.errstate(all="ignore"):
        results = computed(device, lambda x: {name: elementwise(name, x) for name in names}, x)
        for name, actual in results.items():
            assert_within_ulps(actual, expected_float(name, x, x), name)


def halves_and_ties():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    ties = (halves[:0x7BFF].astype(np.float64) + halves[1:0x7C00]) / 2
    near = np.concatenate([ties, -ties, ties * (1 + 1e-12), ties * (1 - 1e-12), specials("float64"), [65519.9, 65520]])
    return halves, near


def test_a_double_is_rounded_to_a_half_as_often_as_it_is_cast(device):
    _, near = halves_and_ties()

    def casts(double):
        half = np.dtype("float16")
        return {"once": cast(double, half), "twice": cast(cast(double, np.dtype("float32")), half)}

    actual = computed(device, casts, near)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(actual["once"], near.astype(np.float16))
        np.testing.assert_array_equal(actual["twice"], near.astype(np.float32).astype(np.float16))


def test_every_half_and_every_tie_between_two(device):
    halves, near = halves_and_ties()

    def casts(half, wide):
        return {"widened": cast(half, np.dtype("float32")), "narrowed": cast(wide, half.dtype)}

    with np.errstate(all="ignore"):
        actual = computed(device, casts, halves, near.astype(np.float32))
        np.testing.assert_array_equal(actual["widened"], halves.astype(np.float32))
        np.testing.assert_array_equal(actual["narrowed"], near.astype(np.float32).astype(np.float16))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_functions_at_the_ends_of_their_range(device, dtype):
    info = np.iinfo(dtype)
    values = [
        value for value in (info.min, info.min + 1, -7, -1, 0, 1, 2, 7, info.max - 1, info.max) if value >= info.min
    ]
    x, y = (np.ascontiguousarray(row) for row in np.array(list(itertools.product(values, repeat=2)), dtype).T)
    expected = computed(machine("numpy").choice, functions_of(dtype), x, y)
    for name, actual in computed(device, functions_of(dtype), x, y).items():
        np.testing.assert_array_equal(actual, expected[name], name)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_saturate_when_cast_to_integers(device, dtype):
    def casts(x):
        return {name: cast(x, np.dtype(name)) for name in (*INTEGERS, "bool")}

    expected = computed(machine("numpy").choice, casts, neighbours(dtype))
    for name, actual in computed(device, casts, neighbours(dtype)).items():
        np.testing.assert_array_equal(actual, expected[name], name)
