"""How a model's publisher wants tokens to be chosen: the settings of generation_config.json, checked."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tfl.graphio.diagnostics import TflError

_T = TypeVar("_T")

USUAL_NEW_TOKENS = 256  # Where neither the model nor the user sets a limit.
_MOST_BEAMS = 64

# Settings that would change the answer and are not computed, each with the value that switches it off.
_NOT_COMPUTED: dict[str, object] = {
    "do_sample": False,
    "num_return_sequences": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "force_words_ids": None,
    "constraints": None,
    "dola_layers": None,
    "stop_strings": None,
    "max_time": None,
    "token_healing": False,
    "watermarking_config": None,
    "condition_on_prev_tokens": False,
    "no_speech_threshold": None,
    "logprob_threshold": None,
    "compression_ratio_threshold": None,
    "force_unique_generate_call": False,
}


@dataclass(frozen=True)
class Config:
    """A JSON mapping whose values are checked as they are read. Null counts as missing."""

    values: Mapping[str, Any]
    file: str
    vocabulary: int

    def error(self, key: str, fault: str, help: str | None = None) -> TflError:
        value = json.dumps(self.values.get(key))
        shown = value if len(value) <= 60 else f"{value[:57]}..."
        return TflError(f"{key} is {shown} in {self.file}, {fault}", help=help, code="unsupported" if help else "data")

    def refuse(self, not_computed: Mapping[str, object]) -> None:
        """Each of these settings must be missing, or have the value that switches it off."""
        for key, off in not_computed.items():
            if self.values.get(key) not in (None, off, [], {}):
                help = (
                    "pass --beams 1 to take the likeliest tokens" if key == "do_sample" else "remove it from that file"
                )
                raise self.error(key, "which would change the answer, and tfl does not compute it", help)

    def get(self, key: str, default: object, is_valid: Callable[[Any], bool], expected: str) -> Any:
        if (value := self.values.get(key)) is None:
            return default
        if not is_valid(value):
            raise self.error(key, f"and must be {expected}")
        return value

    def count(self, key: str, default: _T, least: int = 0) -> int | _T:
        found = self.get(key, None, lambda n: type(n) is int and n >= least, f"a whole number from {least}")
        return default if found is None else int(found)

    def number(self, key: str, default: float, above: float = -math.inf) -> float:
        expected = "a number" + f" above {above}" * (above > -math.inf)
        return float(self.get(key, default, lambda x: type(x) in (int, float) and above < x < math.inf, expected))

    def is_token(self, value: object) -> bool:
        return type(value) is int and 0 <= value < self.vocabulary

    def token(self, key: str) -> int | None:
        found = self.get(key, None, self.is_token, f"a token's id, below {self.vocabulary:,}")
        return None if found is None else int(found)

    def tokens(self, key: str) -> list[int]:
        """One id, or a list of them."""
        expected = f"ids of tokens, below {self.vocabulary:,}"
        return _listed(self.get(key, [], lambda ids: all(map(self.is_token, _listed(ids))), expected))

    def suppressed(self, key: str) -> list[int]:
        """Small models inherit such lists from larger ones, so an id that the model lacks is no fault."""
        ids = self.get(key, [], lambda ids: all(type(i) is int for i in _listed(ids)), "ids of tokens")
        return list(filter(self.is_token, _listed(ids)))

    def phrases(self, key: str) -> list[list[int]]:
        def is_valid(found: object) -> bool:
            return all(isinstance(ids, list) and ids and all(map(self.is_token, ids)) for ids in _listed(found))

        return list(self.get(key, [], is_valid, "a list of lists of tokens' ids"))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Settings:
    """The names are those of generation_config.json. A `length` counts the prompt, and `new_tokens` do not."""

    eos_token_id: list[int]
    max_length: int | None
    max_new_tokens: int | None
    min_length: int
    min_new_tokens: int | None
    max_positions: int | None  # The longest sequence that the decoder has positions for.
    num_beams: int
    length_penalty: float
    early_stopping: bool | str
    repetition_penalty: float
    no_repeat_ngram_size: int
    bad_words_ids: list[list[int]]
    forced_bos_token_id: int | None
    forced_eos_token_id: list[int]
    suppress_tokens: list[int]
    begin_suppress_tokens: list[int]
    renormalize_logits: bool

    def shortest(self, prompt_length: int) -> int:
        return self.min_length if self.min_new_tokens is None else prompt_length + self.min_new_tokens

    def longest(self, prompt_length: int) -> int:
        by_length = self.max_length or prompt_length + USUAL_NEW_TOKENS
        wanted = prompt_length + self.max_new_tokens if self.max_new_tokens else by_length
        return min(wanted, self.max_positions or wanted)


def start_token(config: Config) -> int:
    """What the decoder of an encoder-decoder is given first."""
    starts = (config.token(key) for key in ("decoder_start_token_id", "bos_token_id"))
    if (start := next((token for token in starts if token is not None), None)) is None:
        raise TflError(f"{config.file} has no decoder_start_token_id", help="add it there", code="data")
    return start


def settings_of(config: Config, max_positions: int | None) -> Settings:
    config.refuse(_NOT_COMPUTED)
    if (beams := config.count("num_beams", 1, least=1)) > _MOST_BEAMS:
        raise TflError(f"{beams} beams are too many", help=f"pass --beams with at most {_MOST_BEAMS}", code="limit")
    ends = config.tokens("eos_token_id")
    return Settings(
        eos_token_id=ends,
        max_length=config.count("max_length", None, least=2),
        max_new_tokens=config.count("max_new_tokens", None, least=1),
        min_length=config.count("min_length", 0, least=-1),
        min_new_tokens=config.count("min_new_tokens", None),
        max_positions=max_positions,
        num_beams=beams,
        length_penalty=config.number("length_penalty", 1),
        early_stopping=config.get(
            "early_stopping", False, lambda how: type(how) is bool or how == "never", 'true, false or "never"'
        ),
        repetition_penalty=config.number("repetition_penalty", 1, above=0),
        no_repeat_ngram_size=config.count("no_repeat_ngram_size", 0),
        bad_words_ids=[ids for ids in config.phrases("bad_words_ids") if len(ids) > 1 or ids[0] not in ends],
        forced_bos_token_id=config.token("forced_bos_token_id"),
        forced_eos_token_id=config.tokens("forced_eos_token_id"),
        suppress_tokens=config.suppressed("suppress_tokens"),
        begin_suppress_tokens=config.suppressed("begin_suppress_tokens"),
        renormalize_logits=bool(config.values.get("renormalize_logits")),
    )
