"""OpenAI's interface, for the models that it fits: chat, completions, embeddings and transcriptions."""

from __future__ import annotations

import asyncio
import base64
import json
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from tfl.cli.serving.deployment import DEPLOYMENT, Deployment
from tfl.cli.serving.guards import BODY_SECONDS, Refusal, json_body, require_few
from tfl.cli.serving.metrics import METRICS
from tfl.cli.serving.openai_parameters import GENERATING, generation_options, given_parameters, typed
from tfl.cli.serving.rounds import Answer
from tfl.cli.serving.served_generator import ServedGenerator, Writing
from tfl.cli.serving.served_predictions import ServedPredictions
from tfl.engine.inference.decoding.completion import Completion
from tfl.engine.inference.decoding.language_model import Given
from tfl.engine.inference.serving.instances import require_short_texts
from tfl.graphio.data.tensors.literals import json_value
from tfl.graphio.data.text.chat import checked_messages
from tfl.graphio.diagnostics import TflError

_MOST_FIELDS = 32  # Of a form.


def model_entry(deployment: Deployment) -> dict[str, Any]:
    return {"id": deployment.name, "object": "model", "created": deployment.created, "owned_by": "tfl"}


async def models(request: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [model_entry(request.app[DEPLOYMENT])]})


def _unfit(request: web.Request, kind: str) -> Refusal:
    name = request.app[DEPLOYMENT].name
    return Refusal(400, f"{name} is no {kind}; ask /v1/models/{name}:predict", "model_not_supported", "model")


def _with_warnings(body: dict[str, Any], answer: Answer) -> web.Response:
    return web.json_response(body | ({"warnings": answer.warnings} if answer.warnings else {}))


async def chat(request: web.Request) -> web.StreamResponse:
    given = given_parameters(await json_body(request), ("messages", *GENERATING))
    return await _generate(request, given, [checked_messages(given.get("messages"), "messages")], is_chat=True)


async def completions(request: web.Request) -> web.StreamResponse:
    given = given_parameters(await json_body(request), ("prompt", *GENERATING))

    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and all(type(id) is int for id in value))

    prompts = [prompt] if is_prompt(prompt := given.get("prompt")) else prompt
    if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
        raise Refusal(400, "prompt must be a text, a list of ids, or a list of those", param="prompt")
    return await _generate(request, given, prompts, is_chat=False)


@dataclass
class _Reply:
    """The forms of one reply, whole or in chunks."""

    model: str
    is_chat: bool
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    def body(self, choices: Sequence[Any], is_chunk: bool, **more: Any) -> dict[str, Any]:
        kind = "text_completion" if not self.is_chat else "chat.completion.chunk" if is_chunk else "chat.completion"
        head = {"id": f"{'chat' * self.is_chat}cmpl-{self.id}", "object": kind, "created": self.created}
        return head | {"model": self.model, "choices": choices} | more

    def choice(self, index: int, text: str, ending: str | None, key: str, is_first: bool = True) -> dict[str, Any]:
        said = (
            {key: ({"role": "assistant"} if is_first else {}) | {"content": text}} if self.is_chat else {"text": text}
        )
        return {"index": index, **said, "logprobs": None, "finish_reason": ending}


def _usage(answers: Sequence[Completion], each: int) -> dict[str, Any]:
    """A prompt counts once, however many answers it has."""
    asked, written = sum(one.prompt_length for one in answers[::each]), sum(one.answer_length for one in answers)
    return {"prompt_tokens": asked, "completion_tokens": written, "total_tokens": asked + written}


async def _generate(
    request: web.Request, given: Mapping[str, Any], prompts: Sequence[Given], is_chat: bool
) -> web.StreamResponse:
    served, each = request.app[DEPLOYMENT].model(given.get("model")), typed(given, "n", int, 1)
    if not isinstance(served, ServedGenerator):
        raise _unfit(request, "language model")
    require_few(len(prompts) * max(each, 0), "answers to write")
    require_short_texts(prompts)
    defaults = served.prediction.chosen
    options = generation_options(given, replace(defaults, raw=not is_chat, system=defaults.system if is_chat else None))
    streams, reply = typed(given, "stream", bool, False), _Reply(request.app[DEPLOYMENT].name, is_chat)
    has_usage = typed(typed(given, "stream_options", dict, {}), "include_usage", bool, False)

    def begin(add: Callable[[Completion], None]) -> None:
        for number in range(len(prompts) * each):
            add(served.model.complete(prompts[number // each], options, number))

    async with served.writing(Writing(begin, streams)) as writing:
        answers = writing.completions
        try:
            if streams:
                return await _stream(request, writing, reply, (lambda: _usage(answers, each)) if has_usage else None)
            texts = await writing.texts()
        finally:
            request.app[METRICS].tokens.inc(sum(one.answer_length for one in answers))
    choices = [reply.choice(i, text, answers[i].ending, "message") for i, text in enumerate(texts)]
    return web.json_response(reply.body(choices, False, usage=_usage(answers, each)))


async def _stream(
    request: web.Request, writing: Writing, reply: _Reply, usage: Callable[[], Any] | None
) -> web.StreamResponse:
    """As server-sent events. A fault after the first of them can only be a further event."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await response.prepare(request)
    going, begun = dict(enumerate(writing.completions)), set[int]()
    while going:
        await writing.more()
        events = []
        try:
            for index, answer in list(going.items()):
                ending, text = answer.ending, answer.taken()  # In this order, so that no text comes after the end.
                if text or ending:
                    events.append(reply.body([reply.choice(index, text, ending, "delta", index not in begun)], True))
                    begun.add(index)
                if ending:
                    del going[index]
            events += [reply.body([], True, usage=usage())] if usage and not going else []
        except Exception as error:
            refusal = Refusal.of(error) if isinstance(error, TflError) else Refusal(500, "internal error")
            events, going = [*events, refusal.as_openai()], {}
        lines = [*map(json.dumps, events), *["[DONE]"] * (not going)]
        await response.write("".join(f"data: {line}\n\n" for line in lines).encode())
    await response.write_eof()
    return response


async def embeddings(request: web.Request) -> web.Response:
    given = given_parameters(await json_body(request), ("input", "encoding_format", "dimensions"))
    served = request.app[DEPLOYMENT].model(given.get("model"))
    if not (
        isinstance(served, ServedPredictions) and served.reader.takes_texts and "embedding" in served.prediction.fetches
    ):
        raise _unfit(request, "model that gives a text an embedding")
    texts = [text] if isinstance(text := given.get("input"), str) else text
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise Refusal(400, "input must be a text or a list of texts; ids may be another tokenizer's", param="input")
    if (form := given.get("encoding_format", "float")) not in ("float", "base64"):
        raise Refusal(400, "encoding_format must be float or base64", param="encoding_format")
    require_few(len(texts), "texts")
    answer = await served.predict(texts)
    vectors = [vector for rows in answer.rows for vector in rows.made["embedding"]]
    if given.get("dimensions", len(vectors[0])) != len(vectors[0]):
        raise Refusal(400, f"the model's embeddings have {len(vectors[0])} dimensions", param="dimensions")
    spelled = (json_value(x) if form == "float" else base64.b64encode(x.astype("<f4").data).decode() for x in vectors)
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(spelled)]
    usage = {"prompt_tokens": answer.tokens, "total_tokens": answer.tokens}
    return _with_warnings(
        {"object": "list", "data": data, "model": request.app[DEPLOYMENT].name, "usage": usage}, answer
    )


async def transcriptions(request: web.Request) -> web.Response:
    given = given_parameters(await _form(request), ("file", "language", "response_format"))
    served = request.app[DEPLOYMENT].model(given.get("model"))
    if not (isinstance(served, ServedPredictions) and served.reader.takes_sounds):
        raise _unfit(request, "model that hears speech")
    if not isinstance(given.get("file"), bytes):
        raise Refusal(400, "the form must have the sound as its file", param="file")
    if (form := given.get("response_format", "json")) not in ("json", "text"):
        raise Refusal(400, "response_format must be json or text", "unsupported_parameter", "response_format")
    options = {"language": given["language"]} if given.get("language") else {}
    options |= {"task": "translate"} if request.path.endswith("translations") else {}
    answer = await served.predict([given["file"]], **options)
    text = str(answer.rows[0].made["answer"][0])
    return web.Response(text=f"{text}\n") if form == "text" else _with_warnings({"text": text}, answer)


async def _form(request: web.Request) -> dict[str, Any]:
    """The `file` as bytes, and the other fields as text."""
    if request.content_type != "multipart/form-data":
        raise Refusal(400, "the body must be multipart/form-data, as curl -F sends it")
    fields, size = dict[str, Any](), 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in await request.multipart():
                if (
                    not isinstance(part, BodyPartReader)
                    or not part.name
                    or part.name in fields
                    or len(fields) == _MOST_FIELDS
                ):
                    raise ValueError("a part is nested, has no name of its own, or is one too many")
                data = bytearray()
                while chunk := await part.read_chunk(2**16):
                    data += chunk
                    if (size := size + len(chunk)) > request.client_max_size:
                        raise web.HTTPRequestEntityTooLarge(request.client_max_size, size)
                fields[part.name] = bytes(data) if part.name == "file" else data.decode()
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError) as error:
        raise Refusal(400, f"the form is damaged: {error}") from None
    return fields


routes = [
    web.get("/v1/models", models),
    web.post("/v1/chat/completions", chat),
    web.post("/v1/completions", completions),
    web.post("/v1/embeddings", embeddings),
    web.post("/v1/audio/transcriptions", transcriptions),
    web.post("/v1/audio/translations", transcriptions),
]
