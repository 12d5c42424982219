"""Finds which tokens of a conversation are the answers', for a model that is to learn them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tfl.graphio.data.text.chat import ChatTemplate, Message
from tfl.graphio.data.text.tokenizer import ModelTokenizer
from tfl.graphio.diagnostics import TflError

_SAMPLE = "\ue001answer\ue001"


class Transcript(NamedTuple):
    ids: list[int]
    answers: list[tuple[int, int]]  # The start and the end of each stretch that is to be learnt.


def completed(tokenizer: ModelTokenizer, prompt: str, completion: str) -> Transcript:
    """Plain text. The prompt has the tokens that it would have alone, as it will when it is continued."""
    start, whole = tokenizer.encode_prompt(prompt), tokenizer.encode_prompt(prompt + completion)
    if whole[: len(start)] != start:
        whole = start + tokenizer.encode_marked(completion, str)
    ids = with_ending(tokenizer, whole)
    return Transcript(ids, [(len(start), len(ids))])


def with_ending(tokenizer: ModelTokenizer, ids: list[int]) -> list[int]:
    """With the token that ends a text, so that the model learns to stop."""
    end = tokenizer.settings.get("ending")
    end = tokenizer.inner.token_to_id(end) if isinstance(end, str) else end
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


class ChatAnswers:
    """Each answer follows exactly the ids that the model would be given to write it, and has its end-of-turn token."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    def transcripts(self, messages: Sequence[Message], turns: Sequence[int]) -> list[Transcript]:
        """`turns` are the places of the answers. They share one transcript, unless the template rewrites an earlier
        turn once another follows it, as those do that drop a model's reasoning."""
        found: list[Transcript] = []
        for turn in turns:
            prompt, whole = self._prompt_and_whole(messages[: turn + 1])
            is_continued = bool(found) and prompt[: len(found[-1].ids)] == found[-1].ids
            earlier = found.pop().answers if is_continued else []
            found.append(Transcript(whole, [*earlier, (len(prompt), len(whole))]))
        return found

    def _prompt_and_whole(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        template, (closing, after) = self.template, self._closing
        before, text = template.render(messages[:-1]), template.render(messages, opens_answer=False)
        if text.startswith(before):
            answer = text[len(before) :].removesuffix(after)
        else:  # It opens an answer that is still to be written in another way than one that is given.
            answer = template.hidden(messages[-1]["content"]) + closing
        prompt, whole = template.ids_of(before), template.ids_of(before + answer)
        return prompt, whole if whole[: len(prompt)] == prompt else prompt + template.ids_of(answer)

    @functools.cached_property
    def _closing(self) -> tuple[str, str]:
        """What follows an answer, up to the first special token and after it. The model never writes the second."""
        sample = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _SAMPLE}]
        _, found, rest = self.template.render(sample, opens_answer=False).rpartition(_SAMPLE)
        if not found:
            raise TflError("the model's chat template leaves the assistant's answers out", code="unsupported")
        special = self.template.tokenizer.special_spelling.search(rest)
        return (rest[: special.end()], rest[special.end() :]) if special else (rest, "")
