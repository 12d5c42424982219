"""Holds an answer to a JSON Schema, by forbidding each token that would break it. llguidance knows which those are."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfl.engine.program.dtypes import Array
from tfl.graphio.data.text.tokenizer import ModelTokenizer
from tfl.graphio.diagnostics import TflError
from tfl.graphio.extras import needing_extra

with needing_extra("a schema", "text"):
    import llguidance

# Free spaces would let a model write nothing but those.
_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@functools.lru_cache(maxsize=4)
def schema_tokens(tokenizer: ModelTokenizer, vocabulary: int, ends: tuple[int, ...]) -> llguidance.LLTokenizer:
    """It takes a while to make, and serves every schema."""
    try:
        return llguidance.LLTokenizer(tokenizer.inner.to_str(), max(vocabulary, tokenizer.size), list(ends) or None)
    except ValueError as error:
        raise TflError(f"a schema cannot be used with this tokenizer: {error}", code="unsupported") from None


class SchemaRule:
    """The rule for one answer. It sees each chosen token when it is asked about the next."""

    def __init__(self, schema: Mapping[str, Any], tokens: llguidance.LLTokenizer, prompt_length: int) -> None:
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_STYLE)
        except (ValueError, TypeError, RecursionError) as error:
            raise TflError(f"the schema is not valid: {error}", code="schema") from None
        self._matcher, self._seen = llguidance.LLMatcher(tokens, grammar, log_level=0), prompt_length
        self._ends = tokens.eos_tokens
        self._require_sound("the schema cannot be used")

    def __call__(self, scores: Array, tokens: Array) -> None:
        self._matcher.consume_tokens(tokens[0, self._seen :].tolist())
        self._seen = tokens.shape[1]
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        self._require_sound("the answer cannot be held to the schema")
        allowed[self._ends] = self._matcher.is_accepting()
        scores[:, allowed[: scores.shape[1]] == 0] = -np.inf

    def _require_sound(self, problem: str) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().partition("\n")[0]
            raise TflError(f"{problem}: {cause[:300]}", code="schema")
