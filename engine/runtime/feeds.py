"""Fits the values that users feed to the tensors that they replace."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfl.engine.graph.nodes import UNKNOWN, Graph, Ref, error_at
from tfl.engine.program.dims import Shape, differ, dimension_name, format_shape, is_symbolic
from tfl.engine.program.dtypes import (
    DTYPE_NAMES,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    STRING,
    Array,
    DType,
    dtype_called,
    dtype_name,
    misfit,
)
from tfl.engine.program.ir import Tensor
from tfl.graphio.data.tensors.floats import is_bfloat16, is_float
from tfl.graphio.data.tensors.literals import array_of, parse_literal
from tfl.graphio.data.tensors.readers import native
from tfl.graphio.diagnostics import TflError


def feed_target(graph: Graph, name: str, purpose: str = "--feed") -> Ref:
    ref = graph.require(name, purpose)
    if not isinstance(ref.checked, Tensor) and ref.checked is not UNKNOWN:
        help = f"feed its items, as {name}:0" if isinstance(ref.checked, list) else None
        raise error_at(ref.node, f"{name} is not one tensor, so it cannot be fed", help, "feed")
    if ref.node in graph.structural:
        message = f"{name} decides how the graph is built, so feeding it would have no effect"
        raise error_at(ref.node, message, f"use --set {name}=...", "feed")
    return ref


def declared_dtype(ref: Ref) -> DType | None:
    """The type that a feed must have. None for a literal, which adapts, and for a node that is not checked yet."""
    if isinstance(checked := ref.checked, Tensor):
        return None if checked.weak else checked.dtype
    if ref.node.op.name == "placeholder":
        name = str(ref.node.args.get("dtype", "float32")).lower()
        return dtype_called(name) if name in DTYPE_NAMES else None
    return None


def declared_shape(ref: Ref) -> Shape | None:
    return ref.checked.shape if isinstance(ref.checked, Tensor) else None


def convert(values: Array, dtype: DType, what: str) -> Array:
    """Converts where nothing is lost but a float's precision."""
    if values.dtype == dtype:
        return values
    if (values.dtype.kind in "TUS") != (dtype.kind == "T") and values.size:
        found = "text" if values.dtype.kind in "TUS" else "numbers"
        raise TflError(f"{what} must be {dtype_name(dtype)}, and holds {found}", code="feed")
    with np.errstate(over="raise", invalid="ignore"):  # A file may hold a NaN of the kind that signals.
        if dtype.kind in "iub" and (wrong := misfit(values, dtype)) is not None:
            raise TflError(f"{what} must be {dtype_name(dtype)}, which cannot hold {wrong}", code="feed")
        try:
            converted = values.astype(dtype)
            if is_bfloat16(dtype) and (np.isinf(converted) & np.isfinite(values)).any():
                raise FloatingPointError  # ml_dtypes does not.
            return converted
        except FloatingPointError:
            raise TflError(f"{what} holds a number too large for {dtype_name(dtype)}", code="feed") from None


def conform(ref: Ref, value: Any) -> Array:
    """`value` as an array of the type that `ref` has."""
    dtype = declared_dtype(ref)
    if type(value) is np.ndarray and dtype is not None and value.dtype == dtype and value.size:
        return value
    is_array = isinstance(value, np.ndarray | np.generic)
    array = native(np.asarray(value)) if is_array else array_of(value, f"the value fed to {ref.name}", dtype == STRING)
    if dtype is None:
        is_literal = isinstance(ref.checked, Tensor)
        floating = is_float(array.dtype) or (is_literal and is_float(ref.checked.dtype))
        dtype = (FLOAT64 if floating else INT64) if is_literal else _natural_dtype(array)
    try:
        array = convert(array, dtype, f"the value fed to {ref.name}")
    except TflError as error:
        raise error_at(ref.node, error.first.message, "change the value, or the node's type", "feed") from None
    shape = declared_shape(ref)
    if shape and array.shape == (0,) and len(shape) > 1:  # `[]` cannot spell the later axes.
        return array.reshape([0, *(0 if is_symbolic(size) else size for size in shape[1:])])
    return array


def _natural_dtype(array: Array) -> DType:
    return {FLOAT64: FLOAT32, INT64: INT32}.get(array.dtype, array.dtype)


def bind_dimensions(shapes: Mapping[Ref, Shape], given: Mapping[str, int]) -> dict[str, int]:
    """Checks the fed shapes against the declared ones, and gives each named dimension's size."""
    sizes: dict[str, int] = {}
    sized_by: dict[str, Ref] = {}
    for ref, shape in shapes.items():
        declared = declared_shape(ref)
        if declared is None:
            continue
        if len(declared) != len(shape) or any(map(differ, declared, shape)):
            message = f"{ref.name} has shape {format_shape(declared)}, and was fed {format_shape(shape)}"
            raise error_at(ref.node, message, "feed a value of that shape", "feed")
        for name, size in zip(map(dimension_name, declared), shape, strict=True):
            if name and sizes.setdefault(name, size) != size and not _is_imported(ref):
                message = f"the dimension {name} is {sizes[name]} in {sized_by[name].name} and {size} in {ref.name}"
                raise error_at(ref.node, message, "a named dimension is equal wherever it appears", "feed")
            sized_by.setdefault(name or "", ref)
    return {**given, **sizes}


def _is_imported(ref: Ref) -> bool:
    """Other runtimes take a dimension's name for a comment, so exporters give one name to different lengths."""
    return bool(ref.node.location and ref.node.location.source.imported)


def fitted_shape(shape: Shape, declared: Shape) -> Shape | None:
    """The shape in which data can stand for `declared`, if only flattening or axes of size 1 differ."""
    if len(shape) == len(declared) and not any(map(differ, shape, declared)):
        return shape
    open_axes = [size for size in declared if is_symbolic(size)]
    if len(open_axes) > 1:
        sizes = [size for size in shape if size != 1]
        slots = [size for size in declared if size != 1]
        if len(sizes) != len(slots) or any(map(differ, sizes, slots)):
            return None
        remaining = iter(sizes)
        return tuple(1 if size == 1 else next(remaining) for size in declared)
    fixed = math.prod(size for size in declared if not is_symbolic(size))
    target = tuple(math.prod(shape) // max(fixed, 1) if is_symbolic(size) else size for size in declared)
    ours, theirs = (set(itertools.accumulate(sizes, operator.mul, initial=1)) for sizes in (shape, target))
    return target if math.prod(target) == math.prod(shape) and (ours <= theirs or theirs <= ours) else None


def parse_feed(graph: Graph, name: str, text: str) -> Any:
    """The value of `--feed NAME=TEXT`: a literal, or bare text for a string."""
    if declared_dtype(feed_target(graph, name)) == STRING and not text.startswith(("[", "'", '"')):
        return text
    return parse_literal(text, f"--feed {name}")
