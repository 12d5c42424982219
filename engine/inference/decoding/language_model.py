"""Turns a conversation or a text, with the user's options, into work for the generator.

`tfl chat`, `tfl predict`, `tfl serve` and `api`'s `generate` all come through here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from tfl.engine.graph.nodes import Graph, Ref
from tfl.engine.inference.decoding.completion import AnswerText, Completion
from tfl.engine.inference.decoding.decoder import Decoder
from tfl.engine.inference.decoding.files import DecoderFiles
from tfl.engine.inference.decoding.generator import USUAL_ROWS, Generator
from tfl.engine.inference.decoding.rules import Rule
from tfl.engine.inference.decoding.sampling import Sampling
from tfl.engine.inference.decoding.settings import Config, Settings, settings_of
from tfl.engine.model.model import Model
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.session import Session
from tfl.graphio.data.text.chat import Message, chat_template_of
from tfl.graphio.data.text.columns import TUNED_RAW
from tfl.graphio.data.text.tokenizer import ModelTokenizer
from tfl.graphio.diagnostics import TflError

Given = str | Sequence[Message] | Sequence[int]  # A text, a conversation, or the ids of a text.

TASK = "text_generation"
_USUAL_ANSWER = 1024  # Tokens, in a conversation. A text that is continued seldom ends by itself, and gets fewer.
_USUAL_TOP_K = 50  # As in transformers.
_CONTEXT = 8  # Tokens of the prompt that may decide how the next one is spelled.
_MOST_CHARACTERS_A_TOKEN = 256  # A prompt with more is refused before it is tokenized, which would take long.
_MOST_STOPS, _LONGEST_STOP = 16, 256
# Ways of sampling that are not computed, each with the value that switches it off.
_OTHER_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def _is_number(least: float, most: float = math.inf, whole: bool = False) -> Callable[[Any], bool]:
    kinds: Any = (int, np.integer) if whole else (int, float, np.integer, np.floating)
    return lambda x: isinstance(x, kinds) and not isinstance(x, bool) and least <= x <= most and x != math.inf


def _are_stops(stops: Any) -> bool:
    is_list = isinstance(stops, list | tuple) and len(stops) <= _MOST_STOPS
    return is_list and all(isinstance(stop, str) and 0 < len(stop) <= _LONGEST_STOP for stop in stops)


_VALID: dict[str, tuple[Callable[[Any], bool], str]] = {
    "max_tokens": (_is_number(1, whole=True), "a whole number from 1"),
    "temperature": (_is_number(0, 1e6), "a number from 0"),
    "top_k": (_is_number(0, whole=True), "a whole number from 0"),
    "top_p": (_is_number(0, 1), "a number from 0 to 1"),
    "stop": (_are_stops, f"up to {_MOST_STOPS} texts, each of 1 to {_LONGEST_STOP} characters"),
    "seed": (_is_number(0, whole=True), "a whole number from 0"),
    "schema": (lambda schema: isinstance(schema, Mapping), "a mapping, as JSON Schema has it"),
    "system": (lambda text: isinstance(text, str), "text"),
    "raw": (lambda raw: isinstance(raw, bool), "true or false"),
}


@dataclass(frozen=True)
class Options:
    """One that is None has the model's own default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    stop: Sequence[str] | None = None
    seed: int | None = None
    schema: Mapping[str, Any] | None = None
    system: str | None = None  # For a conversation that has no system message of its own.
    raw: bool | None = None  # Whether a text is continued as it is, though the model has a chat template.

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", [self.stop])
        for name, (is_valid, expected) in _VALID.items():
            if (value := getattr(self, name)) is not None and not is_valid(value):
                raise TflError(f"{name} must be {expected}, and is {repr(value)[:60]}", code="argument")
        if self.stop and self.schema is not None:
            raise TflError("a stop could cut an answer that is held to a schema", help="give one", code="argument")


OPTION_NAMES = tuple(field.name for field in fields(Options))


def is_language_model(graph: Graph) -> bool:
    return graph.document.task is not None and graph.document.task.name == TASK


class LanguageModel:
    def __init__(
        self, model: Model, session: Session, rows: int | None = None, feeds: Mapping[Ref, Array] | None = None
    ) -> None:
        """`rows` is how many answers share a step."""
        decoder = Decoder(session, feeds)
        model.require_trained([decoder.logits], [*session.state.written, *(ref.name for ref in decoder.feeds)])
        self.files, self.generator = DecoderFiles(model, decoder), Generator(decoder, rows or USUAL_ROWS)
        if not isinstance(tokenizer := self.files.tokenizer, ModelTokenizer):
            raise TflError(f"the task {TASK} needs a tokenizer_config.json as its tokenizer", code="format")
        self.tokenizer, self.template = tokenizer, chat_template_of(tokenizer)
        self._was_tuned_raw = any(TUNED_RAW in source.learnt for source in model.graph.document.inputs.values())
        self._config, self._seed = self.files.generation_config("eos_token_id"), model.graph.document.given_seed

    def compile(self, options: Options) -> None:
        """Does beforehand all that the first answer with these options would wait for, or fail on."""
        _sampling(self._config, options)
        _, settings, _ = self.check("Hello", options)
        if options.schema is not None:
            self._schema_rule(options.schema, settings, 0)
        self.generator.compile()

    def complete(self, given: Given, options: Options, number: int = 0) -> Completion:
        """Hands the generator an answer to write. With one seed, each `number` draws its own tokens."""
        ids, settings, is_chat = self.check(given, options)
        seed = self._seed if options.seed is None else options.seed
        random = np.random.default_rng(None if seed is None else [seed, number])
        text = AnswerText(self.tokenizer, [] if is_chat else ids[-_CONTEXT:], options.stop or ())
        rules = [] if options.schema is None else [self._schema_rule(options.schema, settings, len(ids))]
        return self.generator.submit(Completion(ids, settings, _sampling(self._config, options), random, text, rules))

    def check(self, given: Given, options: Options) -> tuple[list[int], Settings, bool]:
        """The prompt's ids, its settings and whether it is a conversation, if it can be answered."""
        prompt = self._prompt(given, options)
        is_chat, ids = _is_conversation(prompt), self._ids(prompt)
        settings = self._settings(options, is_chat)
        if (longest := settings.longest(len(ids))) <= len(ids):
            raise self._too_long(f"{len(ids):,} tokens", longest)
        return ids, settings, is_chat

    def _prompt(self, given: Any, options: Options) -> Any:
        """A text becomes a user's turn if the model has a chat template, and was not tuned on texts without it."""
        if isinstance(given, str) and self._was_tuned_raw and options.system is None:
            return given
        if self.template and not options.raw and (isinstance(given, str) or _is_conversation(given)):
            messages = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
            lacks_system = options.system is not None and all(message["role"] != "system" for message in messages)
            return [{"role": "system", "content": options.system}] * lacks_system + messages
        if _is_conversation(given) or options.system is not None:
            cause = "--no-template leaves the chat template out" if self.template else "the model has no chat template"
            help = "give it a plain text as the prompt, and no system message"
            raise TflError(f"{cause}, so it can only continue a text", help=help, code="data")
        return given

    def _ids(self, prompt: Any) -> list[int]:
        length = sum(len(message["content"]) for message in prompt) if _is_conversation(prompt) else len(prompt)
        if (most := self.files.max_positions) and length > most * _MOST_CHARACTERS_A_TOKEN:
            raise self._too_long(f"{length:,} characters", most)
        if isinstance(prompt, str):
            ids = self.tokenizer.encode_prompt(prompt.encode(errors="replace").decode())
        else:
            ids = self.template.encode(prompt) if self.template and _is_conversation(prompt) else list(prompt)
        if not ids:
            raise TflError("the prompt has no tokens", help="give it a word", code="data")
        vocabulary = self.generator.decoder.vocabulary
        if (unknown := next((id for id in ids if not 0 <= id < vocabulary), None)) is not None:
            raise TflError(f"the prompt has the token {unknown:,}, and the model knows {vocabulary:,}", code="data")
        return ids

    def _too_long(self, length: str, most: int) -> TflError:
        message = f"the prompt has {length}, and leaves no room for an answer within the model's {most:,} tokens"
        return TflError(message, help="shorten it", code="context")

    def _settings(self, options: Options, is_chat: bool) -> Settings:
        config, values = self._config, dict(self._config.values) | {"do_sample": False}
        if options.temperature is None and config.count("num_beams", 1) > 1:
            help = "pass --temperature 0 to take the likeliest tokens"
            raise config.error("num_beams", "and tfl has no beams for this kind of model", help)
        if options.max_tokens or (is_chat and not values.get("max_length") and not values.get("max_new_tokens")):
            values["max_new_tokens"] = int(options.max_tokens or _USUAL_ANSWER)
        if is_chat:
            values["eos_token_id"] = [*config.tokens("eos_token_id"), *self._ends_of_turn]
        return settings_of(replace(config, values=values), self.files.max_positions)

    @functools.cached_property
    def _ends_of_turn(self) -> list[int]:
        """A model that was tuned for chat from a base may have only the base's end in its settings."""
        found = self.template.end_of_turn() if self.template else None
        return [found] if found is not None and found < self.generator.decoder.vocabulary else []

    def _schema_rule(self, schema: Mapping[str, Any], settings: Settings, prompt_length: int) -> Rule:
        from tfl.engine.inference.decoding.schemas import SchemaRule, schema_tokens

        tokens = schema_tokens(self.tokenizer, self.generator.decoder.vocabulary, tuple(settings.eos_token_id))
        return SchemaRule(schema, tokens, prompt_length)


def _is_conversation(given: Given) -> bool:
    return bool(given) and isinstance(given[0], Mapping)


def _sampling(config: Config, options: Options) -> Sampling:
    """A temperature switches sampling on, as does a top_k or top_p that leaves tokens out. One of 0 switches it off.

    Many clients send a top_p of 1 with every request.
    """
    is_asked = options.temperature or options.top_k or options.top_p not in (None, 1)
    if options.temperature == 0 or not (is_asked or config.values.get("do_sample")):
        return Sampling()
    config.refuse(_OTHER_SAMPLING)
    own = Sampling(
        config.get("temperature", 1, *_VALID["temperature"]),
        config.get("top_k", _USUAL_TOP_K, *_VALID["top_k"]),
        config.get("top_p", 1, *_VALID["top_p"]),
        config.get("min_p", 0, *_VALID["top_p"]),
    )
    return own._replace(**{name: x for name in Sampling._fields if (x := getattr(options, name, None)) is not None})
