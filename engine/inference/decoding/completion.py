"""One answer while it is being written: its tokens, its text, and why it ended."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tfl.engine.inference.decoding.rules import Rule, rules_of
from tfl.engine.inference.decoding.sampling import Sampling
from tfl.engine.inference.decoding.settings import Settings
from tfl.engine.inference.decoding.token_cache import Stretch
from tfl.engine.program.dtypes import Array
from tfl.graphio.data.text.tokenizer import Tokenizer
from tfl.graphio.diagnostics import TflError

Ending = Literal["stop", "length", "cancelled", "error"]


class AnswerText:
    """The text of tokens as they come. It ends before the first stop, so what may begin one is held back."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], stops: Sequence[str]) -> None:
        """`context` is what the text goes on from, which decides whether its first token keeps a leading space."""
        self._tokenizer, self._context, self._stops = tokenizer, list(context), stops
        self._stream, self._ids, self._decoded, self._held = tokenizer.stream(context), list[int](), 0, ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        self._ids.append(token)
        return self._released(self._stream([token]), is_last=False)

    def rest(self) -> str:
        """With any bytes that are only the beginning of a character."""
        whole, before = (self._tokenizer.decode(ids) for ids in (self._context + self._ids, self._context))
        return "" if self.has_stopped else self._released(whole[len(before) + self._decoded :], is_last=True)

    def _released(self, added: str, is_last: bool) -> str:
        self._decoded, text = self._decoded + len(added), self._held + added
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        begun = (i for i in range(len(text)) if not is_last and any(stop.startswith(text[i:]) for stop in self._stops))
        end = next(begun, len(text))
        self._held = text[end:]
        return text[:end]


class Completion:
    """The generator's thread writes it. Any other may take its `pieces`, and `cancel` it."""

    def __init__(
        self,
        prompt: Sequence[int],
        settings: Settings,
        sampling: Sampling,
        random: np.random.Generator,
        text: AnswerText,
        further_rules: Sequence[Rule] = (),
    ) -> None:
        self.prompt_length, self._longest = len(prompt), settings.longest(len(prompt))
        self._ends, self._rules = settings.eos_token_id, rules_of(settings, len(prompt), further_rules)
        self._sampling, self._random, self._text = sampling, random, text
        self.tokens = np.array(prompt, np.int32)  # The prompt, and then the answer.
        self.slots = np.empty(0, np.int32)  # Of the first tokens, which the cache holds.
        self.shared_length = 0  # How many of the prompt's tokens the cache held already.
        self.pieces = collections.deque[str]()  # Of text that nobody has taken yet.
        self.ending: Ending | None = None
        self.error: Exception | None = None

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_reading(self) -> bool:
        """Whether the cache lacks more than its last token."""
        return len(self.tokens) - len(self.slots) > 1

    @property
    def stretch(self) -> Stretch:
        return Stretch(self.tokens[: len(self.slots)], self.slots)

    def advance(self, logits: Array) -> None:
        """Chooses the next token. A fault ends this answer and no other."""
        try:
            token = self._chosen(logits.astype(np.float32)[None])
            self.tokens = np.append(self.tokens, np.int32(token))
            self._give("" if token in self._ends else self._text.add(token))
            has_stopped = token in self._ends or self._text.has_stopped
            if has_stopped or len(self.tokens) >= self._longest:
                self._give(self._text.rest())
                self.ending = self.ending or ("stop" if has_stopped else "length")
        except TflError as error:
            self.fail(error)

    def _chosen(self, scores: Array) -> int:
        if not np.isfinite(scores.max()):
            raise TflError("the model's logits are NaN or infinite", help="check its weights", code="not-finite")
        for rule in self._rules:
            rule(scores, self.tokens[None])
        if scores.max() == -np.inf:
            raise TflError("the generation settings forbid every token", help="loosen them", code="data")
        return self._sampling.choose(scores[0], self._random)

    def _give(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece)

    def fail(self, error: Exception) -> None:
        self.error, self.ending = error, "error"

    def cancel(self) -> None:
        self.ending = self.ending or "cancelled"

    def taken(self) -> str:
        """The text that has come since the last call. It raises the answer's fault, if there was one."""
        if self.error:
            raise self.error
        return "".join(self.pieces.popleft() for _ in range(len(self.pieces)))
