"""Reads the parameters of OpenAI's requests. One that would change the answer, and that tfl lacks, is refused."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tfl.cli.serving.guards import Refusal
from tfl.engine.inference.decoding.language_model import Options
from tfl.graphio.diagnostics import TflError

_WITHOUT_EFFECT = ("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# Those that tfl lacks, each with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "min_p"), (0,)),
    **dict.fromkeys(("best_of", "repetition_penalty"), (1,)),
    **dict.fromkeys(("tools", "functions", "logit_bias"), ([], {})),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("suffix", "prompt"), ("",)),
    **dict.fromkeys(("logprobs", "echo"), (False,)),
    "parallel_tool_calls": (True, False),
    "modalities": (["text"],),
    "temperature": (0, "0", "0.0"),
    "stream": (False, "false"),
}
_OPTIONS = ("max_tokens", "max_completion_tokens", "temperature", "top_p", "top_k", "stop", "seed")
GENERATING = (*_OPTIONS, "n", "stream", "stream_options", "response_format")


def given_parameters(body: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Null counts as missing."""
    given = {name: value for name, value in body.items() if value is not None}
    for name, value in given.items():
        # Python takes 0 for False, and `logprobs: 0` asks for those of the chosen tokens.
        is_neutral = any(value == x and isinstance(value, bool) == isinstance(x, bool) for x in _NEUTRAL.get(name, ()))
        if name not in known and name not in _WITHOUT_EFFECT and not is_neutral:
            message = f"tfl lacks the parameter {name[:60]}, which could change the answer; leave it out"
            raise Refusal(400, message, "unsupported_parameter", name[:60])
    return given


def typed(given: Mapping[str, Any], name: str, kind: type, default: Any) -> Any:
    if type(value := given.get(name, default)) is not kind:
        expected = {bool: "true or false", int: "a whole number", dict: "an object", str: "a text"}[kind]
        raise Refusal(400, f"{name} must be {expected}", param=name)
    return value


def generation_options(given: Mapping[str, Any], defaults: Options) -> Options:
    """An answer that the request holds to a schema is not cut by the server's own stops."""
    schema = _schema(given["response_format"]) if "response_format" in given else defaults.schema
    options = replace(defaults, schema=None, stop=defaults.stop if schema is None else None)
    for name in (name for name in _OPTIONS if name in given):
        value = given[name] % 2**64 if name == "seed" and type(given[name]) is int else given[name]
        try:
            options = replace(options, **{name.replace("_completion", ""): value})
        except TflError as error:
            raise Refusal(400, error.first.message, param=name) from None
    return replace(options, schema=schema)


def _schema(response_format: Any) -> Mapping[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    message = 'response_format must have the type "text", "json_object", or "json_schema" with json_schema.schema'
    raise Refusal(400, message, param="response_format")
