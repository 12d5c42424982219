"""Random ops. They draw from tfl's generator, since no two runtimes draw alike."""

from __future__ import annotations

from typing import Any

from tfl.graphio.importers.onnx.protos import dtype_name
from tfl.graphio.importers.onnx.rules import Node, rule
from tfl.graphio.importers.onnx.values import Value, call, quoted

RANDOM_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


def _seed(n: Node, seed: float | None) -> str | None:
    """Nodes with one seed draw alike, as they do in onnxruntime."""
    key = n.writer.draw_key(n.name) if seed is None else f"seed {seed}"
    return key and quoted(key)


def _drawn(
    n: Node, function: str, like: Value | None, shape: Any, dtype: int | None, seed: Any, *parameters: float
) -> str:
    word = like.dtype if like and dtype is None else dtype_name(dtype or 0)
    return call(function, f"shape({like})" if like else shape, *parameters, word, seed=_seed(n, seed))


@rule("RandomNormal", "RandomNormalLike")
def _normal(
    n: Node,
    like: Value | None = None,
    *,
    mean: float,
    scale: float,
    shape: Any = (),
    dtype: Any = None,
    seed: Any = None,
) -> str:
    return _drawn(n, "random_normal", like, shape, dtype, seed, mean, scale)


@rule("RandomUniform", "RandomUniformLike")
def _uniform(
    n: Node, like: Value | None = None, *, low: float, high: float, shape: Any = (), dtype: Any = None, seed: Any = None
) -> str:
    return _drawn(n, "random_uniform", like, shape, dtype, seed, low, high)


@rule("Bernoulli")
def _bernoulli(n: Node, chances: Value, *, dtype: int | None = None, seed: Any = None) -> str:
    draws = _drawn(n, "random_uniform", chances, (), None, seed, 0, 1)
    return call("cast", f"{draws} < {chances}", dtype_name(dtype) if dtype else chances.dtype)


@rule("Multinomial")
def _multinomial(n: Node, logits: Value, *, dtype: int, sample_size: int, seed: Any = None) -> str:
    repeated = f"tile({logits}[:, None], [1, {sample_size}, 1])"
    return call("categorical", repeated, dtype=dtype_name(dtype), seed=_seed(n, seed))
