"""The op table against TensorFlow: a seeded slice in every run, and all of it on every device under `-m oracle`."""

import functools
import importlib.util
import math
import os
import random

import numpy as np
import pytest

from support import DEVICES, assert_close
from support.op_runs import differentiable, results_of, tolerance, weights
from support.op_table import ROWS
from tfl.engine.program.dtypes import DTYPE_NAMES

LAYOUTS = {3: "NWC", 4: "NHWC", 5: "NDHWC"}


@functools.cache
def namespace():
    """TensorFlow's functions under tfl's names, with the defaults that tfl documents as its own."""
    import tensorflow as tf

    names = {
        name: getattr(module, name)
        for module in (tf.strings, tf.bitwise, tf.debugging, tf.linalg, tf.nn, tf.math, tf)
        for name in dir(module)
    }

    def convolution(function, rank):
        def call(x, filters, strides=1, padding="VALID", **options):
            return function(
                x, filters, [1, *[strides] * (rank - 2), 1] if isinstance(strides, int) else strides, padding, **options
            )

        return call

    def pool(function):
        return lambda x, size, strides=None, padding="VALID": function(
            x, size, strides or size, padding, LAYOUTS[len(x.shape)]
        )

    return names | {
        **{name: getattr(tf, name) for name in DTYPE_NAMES},
        **{word: word for word in ("SAME", "VALID", "CONSTANT", "REFLECT", "SYMMETRIC", "DESCENDING")},
        "inf": math.inf,
        "nan": math.nan,
        "sub": tf.subtract,
        "mul": tf.multiply,
        "div": tf.divide,
        "mod": tf.math.mod,
        "matrix_inverse": tf.linalg.inv,
        "string_length": tf.strings.length,
        "string_to_number": tf.strings.to_number,
        "argmax": lambda x, axis=-1, output_type=tf.int32: tf.argmax(x, axis, output_type),
        "argmin": lambda x, axis=-1, output_type=tf.int32: tf.argmin(x, axis, output_type),
        "conv1d": convolution(tf.nn.conv1d, 3),
        "conv2d": convolution(tf.nn.conv2d, 4),
        "conv3d": convolution(tf.nn.conv3d, 5),
        "depthwise_conv2d": convolution(tf.nn.depthwise_conv2d, 4),
        "conv2d_transpose": lambda x, w, shape, strides=1, padding="VALID": tf.nn.conv2d_transpose(
            x, w, shape, strides, padding
        ),
        "resize": tf.image.resize,
        "v1": tf.compat.v1.image,
        "max_pool": pool(tf.nn.max_pool),
        "avg_pool": pool(tf.nn.avg_pool),
    }


def _array(tensor):
    array = np.asarray(tensor.numpy())
    return (
        np.array([item.decode() for item in array.flat], "T").reshape(array.shape)
        if array.dtype.kind in "OS"
        else array
    )


@functools.cache
def expected_of(number):
    import tensorflow as tf

    row = ROWS[number]
    inputs = {name: tf.constant(a.tolist() if a.dtype.kind == "T" else a) for name, a in row.inputs.items()}
    watched = [inputs[name] for name in differentiable(row)]
    with tf.GradientTape() as tape:
        tape.watch(watched)
        out = eval(row.oracle or row.expression, namespace() | inputs)
        results = list(out) if isinstance(out, list | tuple) else [out]
        terms = [tf.reduce_sum(r * weights(r.shape, r.dtype.name)) for r in results if r.dtype.is_floating]
    slopes = None
    if terms and watched and row.tensorflow_gradient:
        slopes = [_array(tf.convert_to_tensor(g)) for g in tape.gradient(terms, watched, unconnected_gradients="zero")]
    return [_array(result) for result in results], slopes


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow") and not os.environ.get("CI"), reason="needs TensorFlow")
def test_a_slice_on_numpy():
    """One test, so that only one process loads TensorFlow. test_ops.py holds the other devices to numpy."""
    for number in random.Random(0).sample(range(len(ROWS)), 250):
        _check("numpy", number)


@pytest.mark.oracle
@pytest.mark.parametrize("number", range(len(ROWS)), ids=lambda number: str(ROWS[number]))
@pytest.mark.parametrize("device", DEVICES)
def test_values_and_gradients(device, number):
    _check(device, number)


def _check(device, number):
    row, (results, slopes, _), (expected, expected_slopes) = (
        ROWS[number],
        results_of(number, device),
        expected_of(number),
    )
    for i, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        assert_close(ours, theirs, tolerance(row, theirs), f"result {i} of {row}")
    # Where TensorFlow has no gradient on a CPU, test_ops.py checks it by finite differences.
    assert row.tensorflow_gradient or row.smooth
    for i, (ours, theirs) in enumerate(zip(slopes, expected_slopes, strict=True) if expected_slopes else ()):
        assert_close(ours, theirs, tolerance(row, theirs), f"gradient {i} of {row}")
