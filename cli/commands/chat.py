"""`tfl chat`."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from tfl.cli.command_context import Shared, task_options
from tfl.cli.options import GENERATING, GRAPH, RESTORING, SESSION, shared_options
from tfl.cli.output.terminal import note, print_diagnostics, print_json, printable
from tfl.graphio.diagnostics import TflError, announce

if TYPE_CHECKING:
    from tfl.engine.inference.decoding.completion import Completion
    from tfl.engine.inference.decoding.language_model import LanguageModel, Options
    from tfl.graphio.data.text.chat import Message

_CLEAR, _EXITS = "/clear", ("/exit", "/quit")


@click.command("chat")
@click.argument("file", metavar="MODEL")
@shared_options(*GENERATING, *RESTORING, "device", *GRAPH, "quantize", *SESSION)
def chat_command(file: str, **options: Any) -> None:
    """Talk with a language model. From a pipe, each line is a turn, and only the answers are printed.

    \b
    Example:
      tfl chat hf:HuggingFaceTB/SmolLM2-135M-Instruct --system "Answer in one sentence."
    """
    from tfl.engine.inference.decoding.language_model import LanguageModel, Options, is_language_model

    chosen, shared = Options(**task_options(options)), Shared(**options)
    model = shared.runtime().open(shared.files(file))
    if not is_language_model(model.graph):
        raise TflError(f"{file} is no language model", help="use tfl predict, or tfl run", code="unsupported")
    language_model = LanguageModel(model, shared.start(model), rows=1)
    if language_model.template is None:
        help = f"use a model that was tuned for chat, or continue a text: tfl predict {file} '{{text: Once upon}}'"
        raise TflError(f"{file} has no chat template", help=help, code="unsupported")
    chat = _Chat(language_model, chosen, shared.as_json)
    if sys.stdin.isatty():
        _talk(chat)
    else:
        for line in _piped_lines():
            if not chat.take(line):
                return


class _Chat:
    def __init__(self, model: LanguageModel, options: Options, as_json: bool) -> None:
        self.model, self.options, self.as_json = model, options, as_json
        self.messages: list[Message] = []
        self.turns, self.may_interrupt = 0, False

    def take(self, line: str) -> bool:
        """Follows a command, or answers a turn. False if the line ends the chat."""
        if line.strip() in _EXITS:
            return False
        if line.strip() == _CLEAR:
            self.messages = []
        elif line.strip():
            self._answer(line)
        return True

    def _answer(self, line: str) -> None:
        asked = [*self.messages, {"role": "user", "content": line}]
        completion, self.turns = self.model.complete(asked, self.options, self.turns), self.turns + 1
        pieces = []
        with _cancelled_by_ctrl_c(completion) if self.may_interrupt else contextlib.nullcontext():
            for piece in self.model.generator.pieces(completion):
                pieces.append(piece)
                if not self.as_json:
                    print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        if self.as_json:
            print_json({"answer": "".join(pieces)})
        else:
            print(flush=True)
        if completion.ending == "length":
            announce(f"the limit on tokens cut off answer {self.turns}", "raise --max-tokens")
        if pieces or completion.ending != "cancelled":
            self.messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


@contextlib.contextmanager
def _cancelled_by_ctrl_c(completion: Completion) -> Iterator[None]:
    before = signal.signal(signal.SIGINT, lambda number, frame: completion.cancel())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _piped_lines() -> Iterator[str]:
    """Each as soon as it has come, so that a program can wait for one answer before it asks again."""
    for number, data in enumerate(sys.stdin.buffer, 1):
        try:
            line = data.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise TflError(f"line {number} of standard input is not UTF-8", help="convert it", code="data") from None
        yield line


def _talk(chat: _Chat) -> None:
    with contextlib.suppress(ImportError):  # Importing it gives `input` editing and a history. Windows has its own.
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # So that pasted lines are one turn.
    chat.model.compile(chat.options)
    chat.may_interrupt = True
    note(f"Ctrl-C stops an answer, {_CLEAR} starts a new conversation, and Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if sys.stdout.isatty() else "").encode(errors="replace").decode()
            if not chat.take(line):
                return
        except EOFError:
            note("")
            return
        except KeyboardInterrupt:
            note("")
        except TflError as error:
            if error.first.code == "context" and chat.messages:
                error.first.help = f"type {_CLEAR} to start a new conversation"
            print_diagnostics(error.diagnostics)
