"""The linear models of ai.onnx.ml, and what all its models do with their scores."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfl.graphio.importers.onnx.ops.ml_features import as_rows, table
from tfl.graphio.importers.onnx.rules import Node, chosen, rule
from tfl.graphio.importers.onnx.values import Value, as_type

_TRANSFORMS = {
    "NONE": "{0}",
    "LOGISTIC": "sigmoid({0})",
    "SOFTMAX": "softmax({0})",
    "SOFTMAX_ZERO": "where(abs({0}) > 1e-7, softmax(where(abs({0}) > 1e-7, {0}, -inf)), 0)",
}


def transformed(scores: str, post_transform: str) -> str:
    return chosen("the transform", post_transform, _TRANSFORMS).format(scores)


def labelled(n: Node, x: Value, choices: str, numbers: Any, texts: Any) -> Value:
    """The class of each row, from its position among the classes."""
    classes = table(n, "classes", texts or numbers, "string" if texts else "int64")
    return Value(f"gather({classes}, {choices})", classes.dtype, (as_rows(x).fixed_size(0),))


def _linear(n: Node, x: Value, coefficients: Any, intercepts: Any, count: int) -> str:
    weights = table(n, "coefficients", np.reshape(coefficients, (count, -1)).T)
    product = f"{as_type(as_rows(x), 'float32')} @ {weights}"
    return n.let("scores", f"{product} + {table(n, 'intercepts', intercepts)}" if intercepts else product)


@rule("ai.onnx.ml.LinearRegressor", typed=True)
def _linear_regressor(
    n: Node, x: Value, *, coefficients: Any, targets: int, post_transform: str, intercepts: Any = None
) -> Value:
    scores = _linear(n, x, coefficients, intercepts, targets)
    return Value(transformed(scores, post_transform), "float32", (as_rows(x).fixed_size(0), targets))


@rule("ai.onnx.ml.LinearClassifier", typed=True)
def _linear_classifier(
    n: Node, x: Value, *, coefficients: Any, intercepts: Any, post_transform: str, multi_class: int,
    classlabels_ints: Any = None, classlabels_strings: Any = None,
) -> list[Value]:  # fmt: skip
    """`multi_class` changes nothing that the transform does not say."""
    count = len(intercepts)
    scores = _linear(n, x, coefficients, intercepts, count)
    if count == 1:  # One score stands for the second of two classes. onnxruntime gives it as it is, beside 1 less it.
        choices, result = f"cast({scores}[:, 0] > 0, int32)", f"concat([1 - {scores}, {scores}], 1)"
    else:
        choices, result = f"argmax({scores})", transformed(scores, post_transform)
    is_sound = n.let("is_sound", f"assert_that(~is_nan({scores}), 'its scores hold NaN, so there is no class to name')")
    labels = labelled(
        n, x, f"identity({choices}, after=[{is_sound}])", classlabels_ints or range(2), classlabels_strings
    )
    return [labels, Value(result, "float32", (as_rows(x).fixed_size(0), max(count, 2)))]
