"""Transcribes a spectrogram of any length with a model that hears one window at a time, in Whisper's manner.

The prompt names the language and the task. In a sound that is longer than the window, the model also writes a
timestamp around each phrase, and the next window starts where the last whole phrase ended.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tfl.engine.graph.nodes import Ref
from tfl.engine.inference.decoding.decoder import Decoder, Sequences
from tfl.engine.inference.decoding.languages import language_code
from tfl.engine.inference.decoding.rules import log_sum_exp
from tfl.engine.inference.decoding.search import Answer, search
from tfl.engine.inference.decoding.settings import Config, Settings, start_token
from tfl.engine.program.dtypes import Array
from tfl.graphio.diagnostics import TflError, listed

_FRAMES_A_TIMESTAMP = 2
_DETECTED = -1  # Stands in a prompt for the language, until the sound has been heard.


class Transcriber:
    def __init__(self, decoder: Decoder, features: Ref, window: int, settings: Settings, config: Config) -> None:
        """The placeholder `features` takes [1, mel bands, `window`]."""
        self.decoder, self.features, self.window, self.settings, self.config = (
            decoder,
            features,
            window,
            settings,
            config,
        )
        self.no_timestamps = config.token("no_timestamps_token_id")
        self.first_timestamp = decoder.vocabulary if self.no_timestamps is None else self.no_timestamps + 1
        self.latest_start = config.count("max_initial_timestamp_index", None)
        self.languages = list(_named_tokens(config, "lang_to_id").values())
        self.prompt = _prompt(config, start_token(config))

    def transcribe(self, spectrogram: Array) -> Answer:
        frames = spectrogram.shape[1]
        is_timed = frames > self.window or bool(self.config.values.get("return_timestamps"))
        if is_timed and self.no_timestamps is None:
            message = f"a long sound needs timestamps, and {self.config.file} has no no_timestamps_token_id"
            raise TflError(
                message, help="copy generation_config.json from the model that it was tuned from", code="data"
            )
        tokens, is_cut, start, prompt = list[int](), False, 0, self.prompt
        while start < frames:
            heard = spectrogram[:, start : start + self.window]
            padded = np.pad(heard, [(0, 0), (0, self.window - heard.shape[1])])
            encoded = self.decoder.encode({self.features: padded[None]})
            sequences = Sequences(self.decoder, encoded, self.settings.num_beams).extend(prompt[:1])
            if not start:
                prompt = self._completed_prompt(sequences.logits[0], is_timed)
            answer = self._search(sequences.extend(prompt[1:]), is_timed)
            phrases, end = _whole_phrases(answer.tokens, self.first_timestamp)
            tokens += [token for token in phrases if token < self.first_timestamp]
            is_cut |= answer.is_cut and not end  # Otherwise the next window hears what was cut off.
            start += end or self.window
        return Answer(tokens, is_cut)

    def _completed_prompt(self, first_logits: Array, is_timed: bool) -> list[int]:
        """With the language that the model finds likeliest, unless the prompt names one."""
        start, *rest = self.prompt
        if rest[:1] in ([], [_DETECTED]):
            rest[:1] = [self.languages[first_logits[self.languages].argmax()]] if self.languages else []
        rest = [token for token in rest if token not in (_DETECTED, self.no_timestamps)]
        return [start, *rest, *([] if is_timed or self.no_timestamps is None else [self.no_timestamps])]

    def _search(self, sequences: Sequences, is_timed: bool) -> Answer:
        prompt_length, settings = sequences.tokens.shape[1], self.settings
        if settings.max_length:  # For speech, it does not count the prompt.
            settings = replace(settings, max_length=settings.max_length + prompt_length)
        return search(sequences, settings, [partial(self._keep_time, prompt_length)] if is_timed else [])[0]

    def _keep_time(self, prompt_length: int, scores: Array, tokens: Array) -> None:
        """The rule that each phrase lies between two timestamps, and that time does not run backwards."""
        first, first_special = self.first_timestamp, min(self.settings.eos_token_id, default=0)
        scores[:, first - 1] = -np.inf  # The token that says "no timestamps".
        for row, written in zip(scores, tokens[:, prompt_length:], strict=True):
            is_time = written >= first
            if not len(written):
                row[:first] = -np.inf
                row[len(row) if self.latest_start is None else first + self.latest_start + 1 :] = -np.inf
            elif is_time[-2:].all():  # A phrase has begun, so words follow.
                row[first:] = -np.inf
            elif is_time[-1]:  # A phrase has ended. The next may begin at the same time, or the answer ends.
                row[:first_special] = row[first : written[-1]] = -np.inf
            elif is_time.any():
                row[first : written[is_time][-1] + 1] = -np.inf
            if log_sum_exp(row[first:]) > row[:first].max():  # Some timestamp is likelier than any one word.
                row[:first] = -np.inf


def _whole_phrases(tokens: list[int], first_timestamp: int) -> tuple[list[int], int]:
    """The tokens to keep, and the frame at which they end, which is 0 if they cover the whole window."""
    is_time = [token >= first_timestamp for token in tokens]
    joints = [i for i in range(len(tokens) - 1) if is_time[i] and is_time[i + 1]]
    if not joints or is_time[-2:] == [False, True] or tokens[joints[-1]] == first_timestamp:
        return tokens, 0
    return tokens[: joints[-1] + 1], (tokens[joints[-1]] - first_timestamp) * _FRAMES_A_TIMESTAMP


def _prompt(config: Config, start: int) -> list[int]:
    language, task = config.values.get("language"), config.values.get("task")
    if language is None and task is None:
        return [start, *_forced_tokens(config)]
    spoken = (
        _DETECTED if language is None else _token_for(config, "lang_to_id", "language", language_code(str(language)))
    )
    return [start, spoken, _token_for(config, "task_to_id", "task", str(task or "transcribe"))]


def _forced_tokens(config: Config) -> list[int]:
    """Older models give their prompt as pairs of a position and a token, with null for the language."""

    def is_valid(pairs: Any) -> bool:
        return isinstance(pairs, list) and all(
            isinstance(pair, list)
            and len(pair) == 2
            and pair[0] == at
            and (pair[1] is None or config.is_token(pair[1]))
            for at, pair in enumerate(pairs, 1)
        )

    pairs = config.get("forced_decoder_ids", [], is_valid, "pairs of a position, counting up from 1, and a token's id")
    return [_DETECTED if token is None else token for _, token in pairs]


def _named_tokens(config: Config, key: str) -> dict[str, int]:
    def is_valid(table: object) -> bool:
        return isinstance(table, dict) and all(map(config.is_token, table.values()))

    table = config.get(key, {}, is_valid, "a mapping of names to tokens' ids")
    return {name.strip("<|>"): token for name, token in table.items()}


def _token_for(config: Config, key: str, what: str, name: str) -> int:
    if name not in (table := _named_tokens(config, key)):
        help = f"choose one of {listed(sorted(table), 'or')}" if table else f"it has no choice of {what}"
        raise TflError(f"the model has no {what} called {name}", help=help, code="argument")
    return table[name]
