"""The primitives that only the host has: decompositions, strings and `bitcast`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tfl.engine.program.dtypes import STRING, Array, misfit
from tfl.engine.program.ir import Instr
from tfl.engine.program.reference import Kernel
from tfl.engine.program.storage_formats import decode
from tfl.graphio.data.tensors.floats import is_float


def _decomposition(function: Callable[..., Any], needs_finite: bool = False) -> Kernel:
    """A kernel that gives NaN for each matrix that LAPACK cannot handle."""

    def attempt(instr: Instr, operands: list[Array]) -> list[Array]:
        if needs_finite and not np.isfinite(operands[0]).all():
            raise np.linalg.LinAlgError
        result = function(instr, *operands)
        return list(result) if len(instr.outputs) > 1 else [result]

    def kernel(instr: Instr, *operands: Array) -> Any:
        try:
            results = attempt(instr, list(operands))
        except np.linalg.LinAlgError:
            results = [np.full(output.shape, np.nan, output.dtype) for output in instr.outputs]
            for index in np.ndindex(operands[0].shape[:-2]):
                with contextlib.suppress(np.linalg.LinAlgError):
                    for result, part in zip(results, attempt(instr, [x[index] for x in operands]), strict=True):
                        result[index] = part
        return results if len(results) > 1 else results[0]

    return kernel


def _svd(instr: Instr, matrix: Array) -> list[Array]:
    u, s, vh = np.linalg.svd(matrix, full_matrices=instr.outputs[1].shape[-1] != instr.outputs[2].shape[-1])
    return [s, u, vh.swapaxes(-1, -2)]


def _qr(instr: Instr, matrix: Array) -> Any:
    return np.linalg.qr(matrix, "complete" if instr.output.shape[-1] > matrix.shape[-1] else "reduced")


def _each(function: Callable[[Any], Any], values: Array, dtype: Any) -> Array:
    return np.array([function(value) for value in values.ravel().tolist()], dtype).reshape(values.shape)


def _format(instr: Instr, values: Array) -> Array:
    pattern = instr.attrs["pattern"]
    return _each(lambda value: pattern % (str(value).lower() if isinstance(value, bool) else value), values, STRING)


def _parse(instr: Instr, texts: Array) -> list[Array]:
    dtype = instr.output.dtype

    def number(text: str) -> float | None:
        with contextlib.suppress(ValueError, OverflowError):
            value = float(text) if is_float(dtype) else int(text)
            if "_" not in text and (
                is_float(dtype) or misfit(np.array(value, np.uint64 if value > 0 else np.int64), dtype) is None
            ):
                return value
        return None

    return [_each(lambda text: number(text) or 0, texts, dtype), _each(lambda text: number(text) is None, texts, bool)]


HOST_KERNELS: dict[str, Kernel] = {
    "solve": _decomposition(lambda instr, matrix, right: np.linalg.solve(matrix, right)),
    "det": _decomposition(lambda instr, matrix: np.linalg.det(matrix)),
    "cholesky": _decomposition(lambda instr, matrix: np.linalg.cholesky(matrix)),
    "qr": _decomposition(_qr),
    "svd": _decomposition(_svd, needs_finite=True),
    "eigh": _decomposition(lambda instr, matrix: np.linalg.eigh(matrix), needs_finite=True),
    "decode": lambda instr, words: decode(words, instr.attrs["format"], instr.output.shape),
    "bitcast": lambda instr, x: x.view(instr.output.dtype),
    "format": _format,
    "parse": _parse,
    "string_length": lambda instr, x: _each(
        lambda text: len(text.encode() if instr.attrs["in_bytes"] else text), x, np.int32
    ),
}
