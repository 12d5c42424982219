"""Turns a conversation into ids by the model's own chat template, which runs in Jinja's sandbox."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from tfl.graphio.data.text.tokenizer import ModelTokenizer
from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.extras import needing_extra

Message = dict[str, Any]  # With a `role` and a `content`, both text.

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_EXAMPLE = 'write [{"role": "user", "content": "Hello"}]'
_GENERATION_TAG = re.compile(r"(?<=\{%)(-?\s*)(end)?generation(?=\s*-?%\})")  # transformers' mark around an answer.
_MOST_ADDED = 2**20  # Characters that a template may add to a conversation.


def checked_messages(found: object, where: str) -> list[Message]:
    """A content that is a list of parts becomes one text."""
    if not isinstance(found, list | tuple) or not found or not all(isinstance(one, Mapping) for one in found):
        raise TflError(f"{where} is no list of messages", help=_EXAMPLE, code="data")
    return [_checked(message, f"message {number} of {where}") for number, message in enumerate(found, 1)]


def _checked(message: Mapping[str, Any], where: str) -> Message:
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role.lower() not in _ROLES:
        problem = f"has the role {role[:40]!r}" if isinstance(role, str) else "has no role"
        raise TflError(f"{where} {problem}", help=f"a role is {listed(_ROLES, 'or')}", code="data")
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise TflError(f"{where} has a part that is not text", help="the model reads only text", code="data")
        content = "".join(map(str, parts))
    if not isinstance(content, str):
        raise TflError(f"{where} has no text as its content", help=_EXAMPLE, code="data")
    given = {key: value for key, value in message.items() if value is not None}  # Parquet fills absent keys with null.
    return given | {"role": _ROLES[role.lower()], "content": content.encode(errors="replace").decode()}


def chat_template_of(tokenizer: ModelTokenizer) -> ChatTemplate | None:
    return ChatTemplate(tokenizer) if "chat_template" in tokenizer.settings else None


class ChatTemplate:
    """Only the template makes special tokens. While it runs, a message's spellings of them are hidden by stand-ins."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self.tokenizer, self._template = tokenizer, _compiled(tokenizer.settings["chat_template"])
        self._mark = f"\ue000{secrets.token_hex(8)}"  # No user can know it.
        self._stand_in = re.compile(f"{self._mark}([0-9a-f]+)\ue000")

    def encode(self, messages: Sequence[Message], opens_answer: bool = True) -> list[int]:
        """With `opens_answer`, the ids end where the assistant's next turn begins."""
        return self.ids_of(self.render(messages, opens_answer))

    def ids_of(self, rendered: str) -> list[int]:
        return self.tokenizer.encode_marked(
            rendered, lambda text: self._stand_in.sub(lambda found: bytes.fromhex(found[1]).decode(), text)
        )

    def render(self, messages: Sequence[Message], opens_answer: bool = True) -> str:
        """With the stand-ins."""
        hidden = _with_texts(list(messages), self.hidden)
        variables = self.tokenizer.settings["chat_tokens"] | {"tools": None, "documents": None}
        pieces, room = [], _MOST_ADDED + 4 * len(str(hidden))
        try:
            for piece in self._template.generate(messages=hidden, add_generation_prompt=opens_answer, **variables):
                pieces.append(piece)
                if (room := room - len(piece)) < 0:
                    _refuse("its text has no end")
        except Exception as error:  # A template can fail in any of Python's ways.
            raise TflError(f"the model's chat template refuses this conversation: {error}", code="data") from None
        return "".join(pieces)

    def end_of_turn(self) -> int | None:
        """The special token that the template puts straight after an answer, if there is one."""
        with contextlib.suppress(TflError):
            chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": self._mark}]
            after = self.render(chat, opens_answer=False).partition(self._mark)[2].lstrip()
            if found := self.tokenizer.special_spelling.match(after):
                return self.tokenizer.special_ids[found[0]]
        return None

    def hidden(self, text: str) -> str:
        """With stand-ins for the special tokens that it spells."""
        return self.tokenizer.special_spelling.sub(lambda found: f"{self._mark}{found[0].encode().hex()}\ue000", text)


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_with_texts(key, change): _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@functools.cache
def _compiled(source: str) -> Any:
    """With the settings and functions that transformers gives to templates."""
    with needing_extra("a chat template", "text"):
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
    try:
        return sandbox.from_string(_GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source))
    except (TemplateError, RecursionError) as error:
        raise TflError(f"the model's chat template is not valid: {error}", code="damaged") from None
