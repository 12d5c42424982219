"""Runs a decoder's graph a token at a time. The graph is a pure function, and the caches are kept here.

    decoder_input_ids   Placeholder, [rows, new]. The rows of one input, such as its beams, are neighbours.
                        A graph that has no encoder calls it input_ids.
    history             Placeholder, [rows, earlier]. The cache's slot of each earlier token, after any blanks (-1).
    logits              [rows, new, vocabulary]
    next_logits         [rows, vocabulary]: those after the last token. Only a graph that has no encoder needs it.
    encoded             Collection: all that the decoder needs of the encoder. It is computed once, and then fed.
    caches              Collection of placeholders, [1, slots, ...]: what each layer keeps of the earlier tokens.
    cache_entries       Collection, [rows, new, ...]: what each layer keeps of the new tokens.

A slot is written once. So beams that share a beginning share its slots, and choosing beams copies only `history`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tfl.engine.graph.nodes import Ref
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import declared_dtype, declared_shape
from tfl.engine.runtime.lowering.dynamic_shapes import Opening, axis_names
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.graphio.diagnostics import TflError

Encoded = Mapping[Ref, Array]

COLLECTIONS = ("encoded", "caches", "cache_entries")
_PURPOSE = "generating"
_EXPECTED_STEPS = 1000  # Enough that the steps are compiled.
_BLANK_HISTORY = 2  # Sizes of 0 and 1 are compiled on their own, so a history starts with two blanks.
_FIRST_CAPACITY = 64  # Tokens of each row.


class Decoder:
    def __init__(self, session: Session, feeds: Mapping[Ref, Array] | None = None) -> None:
        """`feeds` are the same for every step."""
        self.session, self.feeds, graph = session, dict(feeds or {}), session.graph
        self.tokens = graph.find("decoder_input_ids") or graph.require("input_ids", _PURPOSE)
        self.history, self.logits = graph.require("history", _PURPOSE), graph.require("logits", _PURPOSE)
        self.encoded, self.caches, self.entries = (
            [Ref(node) for node in graph.collection(name)] for name in COLLECTIONS
        )
        if not self.caches or len(self.caches) != len(self.entries):
            message = f"the graph has {len(self.caches)} caches and {len(self.entries)} cache_entries"
            raise TflError(message, help="to generate, every layer needs one node with each tag", code="format")
        self.vocabulary = int((declared_shape(self.logits) or (0,))[-1])

    def encode(self, inputs: Mapping[Ref, Array]) -> Encoded:
        return dict(zip(self.encoded, self.evaluate(self.encoded, inputs), strict=True))

    def evaluate(
        self, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], fixed: Sequence[int | None] = (None, None)
    ) -> list[Array]:
        """`fixed` are those of the tokens' sizes for which the step gets kernels of its own."""
        sizes = tuple((name, size) for name, size in zip(axis_names(self.tokens, 2), fixed, strict=True) if size)
        with self.session.expecting(_EXPECTED_STEPS, Opening.LENGTHS):
            return self.session.evaluate(fetches, {**self.feeds, **feeds}, Mode(fixed_sizes=sizes), commit=False)


class Sequences:
    """Rows of tokens that grow in step, with their cache."""

    def __init__(self, decoder: Decoder, encoded: Encoded, rows: int) -> None:
        self.decoder, self.encoded = decoder, encoded
        self.tokens = np.empty((rows, 0), np.int32)
        self.logits = np.empty((rows, 0), np.float32)  # Of the token that follows.
        self._history = np.full((rows, _BLANK_HISTORY), -1, np.int32)
        self._used = 0
        self._caches = [
            np.zeros((1, rows * _FIRST_CAPACITY, *(declared_shape(ref) or ())[2:]), declared_dtype(ref))
            for ref in decoder.caches
        ]

    def extend(self, prompt: Sequence[int]) -> Sequences:
        """Gives every row the same tokens."""
        for token in prompt:
            self.append(np.full(len(self.tokens), token))
        return self

    def append(self, tokens: Array, parents: Array | None = None) -> None:
        """Adds a token to each row. With `parents`, each row first becomes a copy of the row that it names."""
        if parents is not None:
            self.tokens, self._history = self.tokens[parents], self._history[parents]
        decoder, column = self.decoder, tokens.astype(np.int32)[:, None]
        feeds = {decoder.tokens: column, decoder.history: self._history, **self.encoded}
        feeds.update(zip(decoder.caches, self._caches, strict=True))
        logits, *entries = decoder.evaluate([decoder.logits, *decoder.entries], feeds)
        self.tokens, self.logits = np.hstack([self.tokens, column]), logits[:, -1]
        self._store(entries)

    def _store(self, entries: Sequence[Array]) -> None:
        start, self._used = self._used, self._used + len(self.tokens)
        if self._used > self._caches[0].shape[1]:
            self._caches = [np.concatenate([cache, np.zeros_like(cache)], 1) for cache in self._caches]
        for cache, entry in zip(self._caches, entries, strict=True):
            cache[0, start : self._used] = entry[:, 0]
        self._history = np.hstack([self._history, np.arange(start, self._used, dtype=np.int32)[:, None]])
