"""Chooses the tokens that follow a prompt: the likeliest at each step, or the best of several beams."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfl.engine.inference.decoding.decoder import Sequences
from tfl.engine.inference.decoding.rules import Rule, normalize, rules_of
from tfl.engine.inference.decoding.settings import Settings
from tfl.engine.program.dtypes import Array
from tfl.graphio.diagnostics import TflError

_HOPELESS = -1e9  # The score of a beam that is only a copy of the first. Its tokens still keep their order.


class Answer(NamedTuple):
    tokens: list[int]  # Without the prompt, and without the token that ends it.
    is_cut: bool  # Whether a limit ended it, and not the model.


def search(sequences: Sequences, settings: Settings, further_rules: Sequence[Rule] = ()) -> list[Answer]:
    """An answer for each input. `sequences` holds the prompt, in `settings.num_beams` rows an input."""
    prompt_length = sequences.tokens.shape[1]
    if (longest := settings.longest(prompt_length)) <= prompt_length:
        message = f"the prompt has {prompt_length} tokens, and leaves no room for an answer within {longest}"
        raise TflError(message, code="limit")
    choose = _greedy if settings.num_beams == 1 else _with_beams
    found = choose(sequences, settings, rules_of(settings, prompt_length, further_rules), longest)
    return [_answer(tokens[prompt_length:], len(tokens) == longest, settings) for tokens in found]


def _answer(tokens: list[int], is_at_limit: bool, settings: Settings) -> Answer:
    has_ended = tokens[-1] in settings.eos_token_id
    is_cut = is_at_limit and (bool(settings.forced_eos_token_id) or not has_ended)
    return Answer(tokens[:-1] if has_ended else tokens, is_cut)


def _scores(sequences: Sequences, rules: Sequence[Rule], as_log_probabilities: bool) -> Array:
    scores = sequences.logits.astype(np.float32)
    if not np.isfinite(scores.max(1)).all():
        raise TflError("the model's logits are NaN or infinite", help="check its weights", code="not-finite")
    if as_log_probabilities:
        normalize(scores)
    for rule in rules:
        rule(scores, sequences.tokens)
    return scores


def _greedy(sequences: Sequences, settings: Settings, rules: Sequence[Rule], longest: int) -> list[list[int]]:
    ended: dict[int, list[int]] = {}
    while True:
        chosen = _scores(sequences, rules, as_log_probabilities=False).argmax(1)
        is_last = sequences.tokens.shape[1] + 1 == longest
        for row, token in enumerate(chosen.tolist()):
            if row not in ended and (is_last or token in settings.eos_token_id):
                ended[row] = [*sequences.tokens[row].tolist(), token]
        if len(ended) == len(chosen):
            return [ended[row] for row in range(len(chosen))]
        sequences.append(chosen)


def _with_beams(sequences: Sequences, settings: Settings, rules: Sequence[Rule], longest: int) -> list[list[int]]:
    width, (rows, prompt_length) = settings.num_beams, sequences.tokens.shape
    searches = {start: _Beams(settings, prompt_length, longest) for start in range(0, rows, width)}
    while True:
        scores = _scores(sequences, rules, as_log_probabilities=True)
        parents, chosen = np.arange(rows), sequences.tokens[:, -1].copy()  # The rows of a finished input run idle.
        for start, beams in searches.items():
            if not beams.is_done:
                own = slice(start, start + width)
                origins, chosen[own] = beams.advance(scores[own], sequences.tokens[own])
                parents[own] = start + origins
        if all(beams.is_done for beams in searches.values()):
            return [beams.best() for beams in searches.values()]
        sequences.append(chosen, parents)


class _Beams:
    """The search for one input."""

    def __init__(self, settings: Settings, prompt_length: int, longest: int) -> None:
        self.settings, self.prompt_length, self.longest = settings, prompt_length, longest
        self.width, self.is_done = settings.num_beams, False
        self.totals = np.array([0] + [_HOPELESS] * (self.width - 1), np.float32)  # Of each beam's log probabilities.
        self.finished: list[tuple[float, list[int]]] = []  # The best first.

    def advance(self, scores: Array, tokens: Array) -> tuple[Array, Array]:
        """Gives each new beam's parent and token."""
        ends, length = self.settings.eos_token_id, tokens.shape[1] + 1
        totals = (scores + self.totals[:, None]).ravel()
        ranked = largest(totals, self.width * (1 + max(1, len(ends))))  # So many that `width` of them do not end.
        parents, chosen = np.divmod(ranked, scores.shape[1])
        has_ended = np.isin(chosen, ends) | (length == self.longest)
        for rank in np.flatnonzero(has_ended[: self.width]):
            if (total := totals[ranked[rank]]) > -np.inf:
                self.finished.append(
                    (self._penalized(total, length), [*tokens[parents[rank]].tolist(), int(chosen[rank])])
                )
        self.finished = sorted(self.finished, key=lambda found: -found[0])[: self.width]
        going_on = np.argsort(has_ended, kind="stable")[: self.width]
        self.totals = totals[ranked[going_on]]
        self.is_done = length == self.longest or not self._may_improve(length)
        return parents[going_on], chosen[going_on]

    def _penalized(self, total: float, length: int) -> float:
        return float(total / (length - self.prompt_length) ** self.settings.length_penalty)

    def _may_improve(self, length: int) -> bool:
        if len(self.finished) < self.width:
            return True
        if self.settings.early_stopping is True:
            return False
        looks_to_the_limit = self.settings.early_stopping == "never" and self.settings.length_penalty > 0
        return self._penalized(self.totals[0], self.longest if looks_to_the_limit else length) > self.finished[-1][0]

    def best(self) -> list[int]:
        if not self.finished:
            raise TflError("the generation settings forbid every answer", help="loosen them", code="data")
        return self.finished[0][1]


def largest(values: Array, count: int) -> Array:
    """The places of the `count` largest, the largest first."""
    count = min(count, len(values))
    least = np.partition(values, -count)[-count]  # Far quicker than partitioning the places.
    above = np.flatnonzero(values > least)
    places = np.concatenate([above, np.flatnonzero(values == least)[: count - len(above)]])
    return places[np.argsort(-values[places], kind="stable")]
