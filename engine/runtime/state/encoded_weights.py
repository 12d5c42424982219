"""Puts weights into their storage formats, and holds the results for a session's steps."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tfl.engine.program.dtypes import INT32, Array
from tfl.engine.program.storage_formats import LANES, MOST_SPOILED, Encoding, encode, is_discrete, spoiled_share
from tfl.engine.runtime.device import Stored, to_host
from tfl.engine.runtime.lowering.traces import Traces
from tfl.engine.runtime.state.variable_bindings import Words
from tfl.graphio.data.tensors.file_bytes import page_out
from tfl.graphio.diagnostics import TflError, listed

_PIECE = 2**17  # Weights that are encoded at a time. Their temporary arrays then stay in a core's cache.
_THREADS = 4  # More would only wait for the interpreter's lock.


class Unstorable(TflError):
    """A step was compiled to read variables in a format that would spoil them. `EncodedWeights.kept` now has them."""


def encoded(weight: Array, encoding: Encoding) -> Array | None:
    """None if the format would spoil it."""
    if is_discrete(weight, encoding.format):
        return None
    matrix, words = encoding.matrix_of(weight), np.empty(encoding.stored_shape, INT32)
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


class EncodedWeights:
    """The variables themselves stay as they are, so that saving them loses nothing."""

    def __init__(self) -> None:
        self.words: Words = {}
        self.kept: tuple[str, ...] = ()  # The variables that steps must read as they are.
        self._sources: dict[tuple[str, Encoding], Stored] = {}

    def of(self, encodings: Mapping[str, Encoding], variables: Mapping[str, Stored], traces: Traces) -> Words:
        """First encodes the variables that are new, or that have been written since."""
        stale = {key[0]: key for key in encodings.items() if self._sources.get(key) is not variables[key[0]]}
        if not stale:
            return self.words
        weights = {name: to_host(variables[name]) for name in stale}

        def afresh() -> dict[str, Array]:
            found = {name: encoded(weight, encodings[name]) for name, weight in weights.items()}
            return {name: np.empty(0) if words is None else words for name, words in found.items()}

        def key() -> object:
            with ThreadPoolExecutor(_THREADS) as threads:
                return list(stale.values()), list(threads.map(_digest, weights.values()))

        # A weight that a session writes will change again, so only its first form is worth keeping on disk.
        is_first = traces.keeps_any and self._sources.keys().isdisjoint(stale.values())
        found = traces.values_or(key(), afresh) if is_first else afresh()
        for name in (name for name, words in found.items() if words.size):
            self.words[stale[name]], self._sources[stale[name]] = found[name], variables[name]
        if spoiled := [name for name, words in found.items() if not words.size]:
            self.kept += tuple(spoiled)
            message = f"{listed(spoiled)} would lose too much as {encodings[spoiled[0]].format}"
            raise Unstorable(message, help="use --quantize bfloat16, or leave --quantize out", code="quantize")
        return self.words
