"""Puts weights into their storage formats, and holds the results for a session's steps."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tfl.engine.program.dtypes import INT32, Array
from tfl.engine.program.storage_formats import (
    LANES,
    MOST_SPOILED,
    Encoding,
    encode,
    is_discrete,
    move_into,
    spoiled_share,
)
from tfl.engine.runtime.device import Stored, to_host, viewed
from tfl.engine.runtime.lowering.traces import Traces
from tfl.engine.runtime.state.narrow_weights import Narrow
from tfl.graphio.data.tensors.file_bytes import page_out
from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.data.tensors.pieces import aligned_empty
from tfl.graphio.diagnostics import TflError, listed

_PIECE = 2**17  # Weights that are encoded at a time. Their temporary arrays then stay in a core's cache.
_THREADS = 4  # More would only wait for the interpreter's lock.

Forms = Mapping[str, Encoding | None]  # How a step reads each variable. None stands for a narrow one's widened copy.
Words = dict[tuple[str, Encoding | None], Stored]


class Unstorable(TflError):
    """A step was compiled to read variables in a format that would spoil them. `EncodedWeights.kept` now has them."""


def encoded(weight: Array, encoding: Encoding) -> Array | None:
    """None if the format would spoil it."""
    if is_discrete(weight, encoding.format):
        return None
    matrix, words = encoding.matrix_of(weight), aligned_empty(encoding.stored_shape, INT32)
    panels = max(1, _PIECE // (LANES * matrix.shape[1]))

    def fill(first: int) -> float:
        piece = matrix[first * LANES :][: panels * LANES]
        if (share := spoiled_share(piece, encoding.format)) <= 1:
            words[first : first + panels] = encode(piece, encoding.format)
        page_out(piece)
        return share * len(piece) / len(matrix)

    with ThreadPoolExecutor(_THREADS) as threads:
        spoiled = sum(threads.map(fill, range(0, len(words), panels)))
    page_out(weight)
    words.flags.writeable = False  # So that a device need not copy it.
    return words if spoiled <= MOST_SPOILED else None


def _digest(weight: Array) -> bytes:
    data, digest = np.ascontiguousarray(weight).reshape(-1).view(np.uint8), hashlib.sha256()
    for start in range(0, len(data), 32 * _PIECE):
        digest.update((piece := data[start : start + 32 * _PIECE]).data)
        page_out(piece)
    return digest.digest()


def _own_format(value: Stored) -> str:
    return value.stored.storage.format if isinstance(value, Narrow) else str(value.dtype.name)


def _as_stored(value: Stored) -> Array:
    return value.stored.read() if isinstance(value, Narrow) else viewed(value)


def _as_floats(value: Stored) -> Array:
    return stored if is_float((stored := _as_stored(value)).dtype) else to_host(value)


def _moved(value: Stored, encoding: Encoding) -> Array:
    """The words of a weight that is in the encoding's format already."""
    stored, words = _as_stored(value), aligned_empty(encoding.stored_shape, INT32)
    matrix = encoding.matrix_of(stored) if is_float(stored.dtype) else stored
    panels = max(1, 2 * _PIECE // words[0].size)
    for first in range(0, len(words), panels):
        move_into(words[first : first + panels], matrix[first * LANES :][: panels * LANES], encoding.format)
    page_out(stored)
    words.flags.writeable = False  # So that a device need not copy it.
    return words


def words_of(value: Stored, encoding: Encoding) -> Array | None:
    """None if the format would spoil the variable."""
    return _moved(value, encoding) if encoding.format == _own_format(value) else encoded(_as_floats(value), encoding)


class EncodedWeights:
    """The variables themselves stay as they are, so that saving them loses nothing."""

    def __init__(self) -> None:
        self.words: Words = {}
        self.kept: tuple[str, ...] = ()  # The variables that steps must read as they are.
        self._sources: dict[tuple[str, Encoding | None], Stored] = {}

    def of(self, forms: Forms, variables: Mapping[str, Stored], quantize: str | None, traces: Traces) -> Words:
        """First encodes the variables that are new, or that have been written since."""
        stale = {name: how for name, how in forms.items() if self._sources.get((name, how)) is not variables[name]}
        encodings = {name: how for name, how in stale.items() if how}
        rounded = {name: how for name, how in encodings.items() if how.format != _own_format(variables[name])}
        found: dict[str, Array | None] = {name: to_host(variables[name]) for name in stale.keys() - encodings.keys()}
        # Moving a weight's own bits into place takes little longer than checking a cached copy would.
        exact = sorted(encodings.keys() - rounded.keys(), key=lambda name: -encodings[name].nbytes)
        with ThreadPoolExecutor(_THREADS) as threads:
            found |= zip(exact, threads.map(lambda name: _moved(variables[name], encodings[name]), exact), strict=True)
        # A step may read a variable in the format that it was restored in, and another step may have written it since.
        asked = {quantize, "int8"} if quantize == "int4" else {quantize}
        allowed = {name: how for name, how in rounded.items() if how.format in asked}
        found |= dict.fromkeys(rounded) | self._rounded(allowed, variables, traces)
        for name, words in found.items():
            if words is not None:
                self.words[name, stale[name]], self._sources[name, stale[name]] = words, variables[name]
        if spoiled := [name for name, words in found.items() if words is None]:
            self.kept += tuple(spoiled)
            message = f"{listed(spoiled)} would lose too much as {encodings[spoiled[0]].format}"
            raise Unstorable(message, help="use --quantize bfloat16, or leave --quantize out", code="quantize")
        return self.words

    def _rounded(
        self, encodings: Mapping[str, Encoding], variables: Mapping[str, Stored], traces: Traces
    ) -> dict[str, Array | None]:
        def afresh() -> dict[str, Array]:
            found = {name: words_of(variables[name], how) for name, how in encodings.items()}
            return {name: np.empty(0) if words is None else words for name, words in found.items()}

        def key() -> object:
            with ThreadPoolExecutor(_THREADS) as threads:
                digests = list(threads.map(lambda name: _digest(_as_stored(variables[name])), encodings))
            return list(encodings.items()), [_own_format(variables[name]) for name in encodings], digests

        # A weight that a session writes will change again, so only its first form is worth keeping on disk.
        is_first = bool(encodings) and traces.keeps_any and self._sources.keys().isdisjoint(encodings.items())
        found = traces.values_or(key(), afresh) if is_first else afresh()
        return {name: words if words.size else None for name, words in found.items()}
