"""Writes many answers at once with a language model's graph. decoder.py describes the nodes that it feeds and fetches.

A step reads a piece of one prompt, or gives each answer in hand a token. An answer that waits joins as soon as another
has ended. Only the number of rows is compiled in, so a few steps serve every length.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from tfl.engine.inference.decoding.completion import Completion
from tfl.engine.inference.decoding.decoder import Decoder
from tfl.engine.inference.decoding.token_cache import Stretch, TokenCache, shared_length
from tfl.engine.program.dtypes import Array

USUAL_ROWS = 8
_PROMPT_PIECE = 256  # Tokens: enough for products to run at full speed, and few enough that other answers hardly stall.
_HISTORY_STRIDE = 16  # A history is filled up with blanks to a multiple of this, so that most steps resize nothing.
_LEAST_SHARED_ROWS = 4  # A step of so many takes little longer than one of two, since it mostly waits for the weights.
_SHARE_OF_MEMORY = 0.5


class Generator:
    """Any thread may `submit` and `step`."""

    def __init__(self, decoder: Decoder, rows: int = USUAL_ROWS) -> None:
        self.decoder, self.rows, self._turn = decoder, rows, threading.Lock()
        self._logits = decoder.session.graph.require("next_logits", "generating")
        self.cache = TokenCache(decoder.caches, int(decoder.session.devices.host.memory_bytes * _SHARE_OF_MEMORY))
        self._waiting, self._active = collections.deque[Completion](), list[Completion]()
        self._ended = collections.deque[Stretch](maxlen=rows)  # A conversation's next turn begins with its last.
        self._row_counts = sorted({1, min(rows, _LEAST_SHARED_ROWS), rows})
        self._is_within_prompt = False

    @property
    def in_hand(self) -> int:
        return sum(not one.ending for one in (*self._waiting.copy(), *self._active))

    def submit(self, completion: Completion) -> Completion:
        self._waiting.append(completion)
        return completion

    def fail(self, error: Exception) -> None:
        """Ends every answer in hand."""
        for one in (*self._waiting.copy(), *self._active):
            one.fail(error)

    def compile(self) -> None:
        """Runs each kind of step once, so that no answer has to wait for a compiler."""
        for rows, new in [(1, 2), *((rows, 1) for rows in self._row_counts)]:
            self._run([], np.zeros((rows, new), np.int32))

    def pieces(self, completion: Completion) -> Iterator[str]:
        """Takes steps until this answer has ended. Closing the iterator cancels it."""
        try:
            while True:
                has_ended = bool(completion.ending)
                if text := completion.taken():
                    yield text
                if has_ended:
                    return
                self.step()
        finally:
            completion.cancel()

    def step(self) -> None:
        with self._turn:
            self._admit()
            reading = next((one for one in self._active if one.is_reading), None)
            writing = [one for one in self._active if not one.is_reading]
            # Between the pieces of a long prompt, the other answers get a token.
            if reading and not (writing and self._is_within_prompt):
                self._share_beginning(reading)
                count = min(len(reading.tokens) - len(reading.slots), _PROMPT_PIECE)
                self._is_within_prompt = len(reading.slots) + count < len(reading.tokens)
                self._extend([reading], 1, count)
            elif writing:
                self._is_within_prompt = False
                self._extend(writing, next(rows for rows in self._row_counts if rows >= len(writing)), 1)

    def _admit(self) -> None:
        for ended in (one for one in self._active if one.ending and not one.error):
            self._remember(ended.stretch)
        self._active = [one for one in self._active if not one.ending]
        while self._waiting and len(self._active) < self.rows:
            if not (one := self._waiting.popleft()).ending:
                self._active.append(one)

    def _remember(self, stretch: Stretch) -> None:
        others = [old for old in self._ended if shared_length(old.tokens, stretch.tokens) < len(old.tokens)]
        self._ended = collections.deque([*others, stretch], self.rows)

    def _stretches(self) -> Iterator[Stretch]:
        yield from self._ended
        yield from (one.stretch for one in self._active if not one.error)

    def _share_beginning(self, completion: Completion) -> None:
        """Its last token is always run, since that gives the logits."""
        for stretch in self._stretches():
            if (length := shared_length(stretch.tokens, completion.tokens[:-1])) > len(completion.slots):
                completion.shared_length += length - len(completion.slots)
                completion.slots = stretch.slots[:length]

    def _extend(self, completions: Sequence[Completion], rows: int, count: int) -> None:
        """Runs each one's next `count` tokens. Any further rows are idle."""
        ids = np.zeros((rows, count), np.int32)
        for row, one in enumerate(completions):
            ids[row] = one.tokens[len(one.slots) :][:count]
        try:
            slots = self._free_slots(len(completions) * count)
            logits, *entries = self._run([one.slots for one in completions], ids)
        except Exception as error:
            for one in completions:
                one.fail(error)
            return
        self.cache.store(slots, entries)
        for row, one in enumerate(completions):
            one.slots = np.concatenate([one.slots, slots[row * count :][:count]])
            if len(one.slots) == len(one.tokens):
                one.advance(logits[row])

    def _free_slots(self, count: int) -> Array:
        if sum(len(stretch.slots) for stretch in self._stretches()) + count >= self.cache.most_tokens:
            self._ended.clear()
        return self.cache.take(count, self._stretches())

    def _run(self, earlier: Sequence[Array], ids: Array) -> list[Array]:
        decoder, (rows, count) = self.decoder, ids.shape
        longest = max([2, *map(len, earlier)])  # Sizes of 0 and 1 would be compiled on their own.
        history = np.full((rows, longest + -(longest + count) % _HISTORY_STRIDE), -1, np.int32)
        for row, slots in enumerate(earlier):
            history[row, history.shape[1] - len(slots) :] = slots
        feeds = {decoder.tokens: ids, decoder.history: history, **self.cache.feeds}
        return decoder.evaluate([self._logits, *decoder.entries], feeds, fixed=(rows, 1 if count == 1 else None))
