"""The rules that penalize, forbid or force the next token. Each changes the scores, [rows, vocabulary], in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tfl.engine.inference.decoding.settings import Settings
from tfl.engine.program.dtypes import Array

Rule = Callable[[Array, Array], None]  # Of the scores, and of each row's tokens so far, with the prompt.


def rules_of(settings: Settings, prompt_length: int, further: Sequence[Rule] = ()) -> list[Rule]:
    """Those that the settings ask for. The order matters, and is that of transformers."""
    first_is_forced = prompt_length == 1 and settings.forced_bos_token_id is not None
    first_free, last = prompt_length + first_is_forced, settings.longest(prompt_length) - 1
    table: list[tuple[object, Rule]] = [
        (settings.repetition_penalty != 1, partial(_penalize_repeats, settings.repetition_penalty)),
        (settings.no_repeat_ngram_size, partial(_forbid_repeated_ngrams, settings.no_repeat_ngram_size)),
        (settings.bad_words_ids, partial(_forbid_phrases, settings.bad_words_ids)),
        (settings.eos_token_id, partial(_forbid, settings.eos_token_id, range(settings.shortest(prompt_length)))),
        (first_is_forced, partial(_force, [settings.forced_bos_token_id or 0], 1)),
        (settings.forced_eos_token_id, partial(_force, settings.forced_eos_token_id, last)),
        (settings.suppress_tokens, partial(_forbid, settings.suppress_tokens, range(last + 1))),
        (
            settings.begin_suppress_tokens,
            partial(_forbid, settings.begin_suppress_tokens, range(first_free, first_free + 1)),
        ),
        *((True, rule) for rule in further),
        (settings.renormalize_logits, lambda scores, tokens: normalize(scores)),
    ]
    return [rule for is_wanted, rule in table if is_wanted]


def log_sum_exp(scores: Array) -> Array:
    """Along the last axis, which is kept. It is -inf where all the scores are."""
    largest = np.maximum(scores.max(-1, keepdims=True), np.finfo(scores.dtype).min)
    with np.errstate(divide="ignore"):
        return np.asarray(largest + np.log(np.exp(scores - largest).sum(-1, keepdims=True)))


def normalize(scores: Array) -> None:
    """Makes them logarithms of probabilities."""
    with np.errstate(invalid="ignore"):
        scores -= log_sum_exp(scores)


def _penalize_repeats(penalty: float, scores: Array, tokens: Array) -> None:
    seen = np.take_along_axis(scores, tokens, 1)
    np.put_along_axis(scores, tokens, np.where(seen < 0, seen * penalty, seen / penalty), 1)


def _forbid_repeated_ngrams(size: int, scores: Array, tokens: Array) -> None:
    if (length := tokens.shape[1]) >= size:
        ngrams = np.lib.stride_tricks.sliding_window_view(tokens, size, 1)
        rows, starts = np.nonzero((ngrams[..., :-1] == tokens[:, None, length - size + 1 :]).all(-1))
        scores[rows, ngrams[rows, starts, -1]] = -np.inf


def _forbid_phrases(phrases: Sequence[Sequence[int]], scores: Array, tokens: Array) -> None:
    length = tokens.shape[1]
    for *beginning, last in phrases:
        if len(beginning) < length:
            scores[(tokens[:, length - len(beginning) :] == beginning).all(1), last] = -np.inf


def _forbid(ids: Sequence[int], positions: range, scores: Array, tokens: Array) -> None:
    if tokens.shape[1] in positions:
        scores[:, ids] = -np.inf


def _force(ids: Sequence[int], position: int, scores: Array, tokens: Array) -> None:
    if tokens.shape[1] == position:
        scores.fill(-np.inf)
        scores[:, ids] = 0
