"""The ops of ai.onnx.ml that prepare a table's columns, as scikit-learn's transformers export them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import announce, listed
from tfl.graphio.importers.onnx.rules import Node, chosen, rule
from tfl.graphio.importers.onnx.values import Unsupported, Value, as_type, call


def table(n: Node, hint: str, values: Any, dtype: str = "float32") -> Value:
    """A constant from an attribute."""
    return n.writer.constant(f"{n.name}/{hint}", np.asarray(values, "T" if dtype == "string" else dtype))


def as_rows(x: Value) -> Value:
    """These ops take a vector for one row."""
    return Value(f"{x}[None]", x.dtype, (1, *(x.shape or ()))) if x.rank == 1 else x


def _wide_type(x: Value) -> str:
    return "float64" if x.dtype == "float64" else "float32"


@rule("ai.onnx.ml.Scaler", typed=True)
def _scaler(n: Node, x: Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Value:
    wide = _wide_type(x)
    shift, factor = (as_type(table(n, *part), wide) for part in (("offset", offset), ("scale", scale)))
    return Value(f"cast(({as_type(x, wide)} - {shift}) * {factor}, float32)", "float32", x.shape)


@rule("ai.onnx.ml.Normalizer", typed=True)
def _normalizer(n: Node, x: Value, *, norm: str) -> Value:
    forms = {"MAX": "reduce_max({}, -1, true)", "L1": "norm({}, 1, -1, true)", "L2": "norm({}, 2, -1, true)"}
    rows = as_type(x, "float32")
    length = n.let("norm", chosen("the norm", norm, forms).format(rows))
    return Value(f"{rows} / where({length} == 0, 1, {length})", "float32", x.shape)


@rule("ai.onnx.ml.Binarizer", typed=True)
def _binarizer(n: Node, x: Value, *, threshold: float) -> Value:
    limit = f"cast(constant({threshold}, float32), {_wide_type(x)})"
    return Value(f"cast({as_type(x, _wide_type(x))} > {limit}, {x.dtype})", x.dtype, x.shape)


@rule("ai.onnx.ml.Imputer", typed=True)
def _imputer(
    n: Node, x: Value, *, imputed_value_floats: Any = None, imputed_value_int64s: Any = None,
    replaced_value_float: float = 0, replaced_value_int64: int = 0,
) -> Value:  # fmt: skip
    mark = replaced_value_float if x.is_float else replaced_value_int64
    fills = table(n, "fills", imputed_value_floats or imputed_value_int64s, x.dtype)
    return Value(f"where({f'is_nan({x})' if np.isnan(mark) else f'{x} == {mark}'}, {fills}, {x})", x.dtype, x.shape)


@rule("ai.onnx.ml.ArrayFeatureExtractor", typed=True)
def _array_feature_extractor(n: Node, x: Value, indices: Value) -> Value:
    rows = as_rows(x)
    count = None if indices.shape is None or None in indices.shape else indices.length
    return Value(f"gather({rows}, reshape({indices}, [-1]), axis=-1)", x.dtype, (*(rows.shape or ())[:-1], count))


@rule("ai.onnx.ml.FeatureVectorizer", typed=True)
def _feature_vectorizer(n: Node, *parts: Value, inputdimensions: Sequence[int]) -> Value:
    """Each part is cut or padded to its width."""
    columns = [
        f"pad(flatten({as_type(as_rows(x), 'float32')}), [[0, 0], [0, {width}]])[:, :{width}]"
        for x, width in zip(parts, inputdimensions, strict=True)
    ]
    return Value(call("concat", columns, 1), "float32", (None, sum(inputdimensions)))


@rule("ai.onnx.ml.OneHotEncoder", typed=True)
def _one_hot_encoder(n: Node, x: Value, *, zeros: int, cats_int64s: Any = None, cats_strings: Any = None) -> Value:
    dtype = "string" if x.dtype == "string" else "int64"
    known = table(n, "categories", cats_strings if dtype == "string" else cats_int64s, dtype)
    matches = n.let("matches", f"{as_type(x, dtype)}[..., None] == {known}")
    check = f"[assert_that(reduce_any({matches}, -1), 'a category is not one that the model knows')]"
    shape = None if x.shape is None else (*x.shape, known.length)
    return Value(call("cast", matches, "float32", after=None if zeros else check), "float32", shape)


def _looked_up(n: Node, x: Value, keys: Array, values: Array, default: Any) -> Value:
    """Of two equal keys, the later counts."""
    known = table(n, "keys", keys, x.dtype)
    results = n.writer.constant(
        f"{n.name}/values", np.concatenate([np.array(default, values.dtype).reshape(1), values])
    )
    matches = f"({x}[..., None] == {known})" + (f" | (is_nan({x})[..., None] & is_nan({known}))" * x.is_float)
    place = f"reduce_max(where({matches}, range(1, {len(keys) + 1}), 0), -1)"
    return Value(call("gather", results, place), results.dtype, x.shape)


@rule("ai.onnx.ml.LabelEncoder", typed=True)
def _label_encoder(
    n: Node, x: Value, *, keys_floats: Any = None, keys_int64s: Any = None, keys_strings: Any = None,
    keys_tensor: Any = None, values_floats: Any = None, values_int64s: Any = None, values_strings: Any = None,
    values_tensor: Any = None, default_float: float = -0.0, default_int64: int = -1, default_string: str = "_Unused",
    default_tensor: Any = None,
) -> Value:  # fmt: skip
    if n.version < 2:
        raise Unsupported("in opset 1")

    def given(*forms: Any) -> Array:
        return next(
            np.asarray(x, t) for x, t in zip(forms, ("float32", "int64", "T", None), strict=True) if x is not None
        )

    values = given(values_floats, values_int64s, values_strings, values_tensor)
    usual = {"f": default_float, "T": default_string}.get(values.dtype.kind, default_int64)
    keys = given(keys_floats, keys_int64s, keys_strings, keys_tensor)
    return _looked_up(n, x, keys, values, usual if default_tensor is None else default_tensor)


@rule("ai.onnx.ml.CategoryMapper", typed=True)
def _category_mapper(
    n: Node, x: Value, *, cats_int64s: Any, cats_strings: Any, default_int64: int, default_string: str
) -> Value:
    numbers, texts = np.array(cats_int64s, np.int64), np.array(cats_strings, "T")
    if x.dtype == "string":
        return _looked_up(n, x, texts, numbers, default_int64)
    return _looked_up(n, x, numbers, texts, default_string)


@rule("ai.onnx.ml.ZipMap", typed=True)
def _zip_map(n: Node, x: Value, *, classlabels_int64s: Any = None, classlabels_strings: Any = None) -> Value:
    classes = listed(classlabels_strings or classlabels_int64s or (), most=8)
    announce(f"{n.name} is a table and not a list of maps; its columns are the classes {classes}")
    return Value(as_rows(x).text, x.dtype, as_rows(x).shape)
