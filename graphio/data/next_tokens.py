"""Reads what a language model is to learn: `messages`, a `prompt` with its `completion`, or plain text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tfl.graphio.data.conversations import Cell, cells_of, require_texts, row_name, system_texts, with_system
from tfl.graphio.data.sources import Reader
from tfl.graphio.data.tables.grid import Grid
from tfl.graphio.data.tables.headers import holds_names
from tfl.graphio.data.tables.table import read_table
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.data.text.answers import ChatAnswers, Transcript, completed, with_ending
from tfl.graphio.data.text.chat import Message, chat_template_of
from tfl.graphio.data.text.columns import TUNED_RAW
from tfl.graphio.data.text.tokenizer import ModelTokenizer
from tfl.graphio.data.text.tokens import NO_TARGET, NextTokens, tokenizer_of
from tfl.graphio.diagnostics import TflError, announce, counted, listed
from tfl.graphio.syntax.data_source import Source

_TEXT_WINDOW = 512  # Tokens, unless the source has a max_length.
_LEAST_CONTEXT = 4  # A window that starts in mid-conversation gives at least a quarter of itself to what came before.
# The usual names of columns. The first that a table has counts.
_ANSWERS = ("completion", "response", "answer")
_COLUMNS = (("messages", "completion"), ("messages",), *(("prompt", name) for name in _ANSWERS), ("text",))
_TELLING = ("messages", "prompt", *_ANSWERS, "instruction", "input", "output", "context", "question")
_Window = tuple[Array, Array]  # Ids, and the target for each.


def read_next_tokens(reader: Reader, source: Source) -> NextTokens:
    """Readers that share what they have opened tokenize a source once."""
    key = ("next tokens", str(source), source.text, id(source.records), source.columns, source.raw, source.max_length)
    if key not in reader.opened:
        try:
            reader.read_tokenizer(source)
            reader.opened[key] = _Examples(source).read(reader)
        except TflError as error:
            raise error.at(source.location) from None
    found: NextTokens = reader.opened[key]
    return found


class _Examples:
    def __init__(self, source: Source) -> None:
        if not source.has_model_tokenizer:
            raise TflError("targets needs a published model's tokenizer_config.json as the tokenizer", code="format")
        tokenizer = tokenizer_of(source, {})
        assert isinstance(tokenizer, ModelTokenizer)
        template = None if source.raw else chat_template_of(tokenizer)
        self.source, self.tokenizer, self.chats = source, tokenizer, ChatAnswers(template) if template else None
        self.limit = min(filter(None, (source.max_length, tokenizer.longest)), default=2**31)
        self.windows: list[_Window] = []
        self.too_long: list[str] = []  # Where the conversations are that do not fit.

    def read(self, reader: Reader) -> NextTokens:
        source = self.source
        if reader.is_table(source):
            for cells, system, where in _rows(reader, source):
                self._add_row(cells, system, where)
        else:
            require_texts(reader, source)
            for text in reader.whole_texts(source):
                self._add_text(self.tokenizer.encode_prompt(text) if text.strip() else [])
        if not self.windows:
            raise TflError(f"{source} holds no text to learn from", help="export or save it again", code="data")
        if long := self.too_long:
            message = (
                f"{counted(len(long), 'example')}, first {long[0]}, would take more than {self.limit:,} tokens, so "
                "each answer follows only as much as fits"
            )
            announce(message, "shorten them, or raise max_length in the source if the model takes more")
        return NextTokens(self.windows, self.tokenizer)

    def _add_text(self, ids: list[int]) -> None:
        tokens, size = np.array(ids, np.int32), min(self.limit, self.source.max_length or _TEXT_WINDOW)
        self.windows += [(tokens[:-1][i : i + size], tokens[1:][i : i + size]) for i in range(0, len(ids) - 1, size)]

    def _add_row(self, cells: dict[str, Cell], system: str | None, where: str) -> None:
        if empty := [name for name, cell in cells.items() if cell is None]:
            raise TflError(f"{where} has no {empty[0]}", help="fill it in, or remove the row", code="data")
        given = [cell for cell in cells.values() if cell is not None]
        texts = [cell for cell in given if isinstance(cell, str)]
        if len(given) == len(texts) == 1:
            self._add_text(with_ending(self.tokenizer, self.tokenizer.encode_prompt(texts[0])))
            return
        if system is not None and not self.chats:
            help = "rename or remove the column system"
            raise TflError(f"{where} has a system message, and {self._why_plain}", help=help, code="data")
        given[0] = with_system(given[0], system, where)
        is_plain = len(texts) == 2 and (not self.chats or (TUNED_RAW in self.source.learnt and system is None))
        transcripts = [completed(self.tokenizer, *texts)] if is_plain else self._of_chat(given, where)
        self.too_long += [where] * any(len(one.ids) > self.limit + 1 for one in transcripts)
        self.windows += [window for one in transcripts for window in _windows_of(one, self.limit)]

    @property
    def _why_plain(self) -> str:
        return "--no-template takes plain text" if self.source.raw else "the model has no chat template"

    def _of_chat(self, cells: Sequence[str | list[Message]], where: str) -> list[Transcript]:
        """Of whole conversations, or of a prompt and a completion, of which only the second has answers."""
        if self.chats is None:
            other = "leave --no-template out" if self.source.raw else "the model's instruction-tuned kin"
            help = f"use the columns prompt and completion with a text in each, or {other}"
            raise TflError(f"{where} holds messages, and {self._why_plain}", help=help, code="data")
        roles = zip(cells, ("user", "assistant"), strict=False)
        parts = [[{"role": role, "content": cell}] if isinstance(cell, str) else cell for cell, role in roles]
        messages = [message for part in parts for message in part]
        places = range(max(1, len(messages) - len(parts[-1])), len(messages))
        turns = [i for i in places if _is_learnt(messages[i], f"message {i + 1} of {where}")]
        if not turns:
            help = "end it with a message whose role is assistant, or remove the row"
            raise TflError(f"{where} has no answer to learn", help=help, code="data")
        try:
            return self.chats.transcripts(messages, turns)
        except TflError as error:
            raise TflError(f"{where}: {error}", help=error.first.help, code=error.first.code) from None


def _is_learnt(message: Message, where: str) -> bool:
    if message["role"] != "assistant" or (weight := message.get("weight", 1)) == 0:
        return False
    if weight != 1:
        raise TflError(f"{where} has the weight {weight!r:.40}", help="a weight is the number 0 or 1", code="data")
    if not message["content"] and not message.get("tool_calls"):
        raise TflError(f"{where} is an empty answer", help='fill it in, or give it "weight": 0', code="data")
    return True


def _windows_of(transcript: Transcript, limit: int) -> Iterator[_Window]:
    """Each token of an answer is a target in exactly one, after as much of what precedes it as fits."""
    ids = np.array(transcript.ids, np.int32)
    targets = np.full_like(ids, NO_TARGET)
    for first, end in transcript.answers:
        targets[first:end] = ids[first:end]
    done = 1  # Nothing predicts the first token.
    for first, end in transcript.answers:
        while (due := max(first, done)) < end:
            start = max(0, min(end - 1 - limit, due - max(1, limit // _LEAST_CONTEXT)))
            own = targets[start + 1 : start + 1 + limit].copy()
            own[: due - start - 1] = NO_TARGET
            # An answer that this window would cut waits for its own.
            cut = next((a for a, b in transcript.answers if due < a <= start + limit < b - 1), start + 1 + limit)
            own = own[: np.flatnonzero(own[: cut - start - 1] != NO_TARGET)[-1] + 1]
            yield ids[start : start + len(own)], own
            done = start + 1 + len(own)


def _rows(reader: Reader, source: Source) -> Iterator[tuple[dict[str, Cell], str | None, str]]:
    for grid in reader.table_parts(source, False):
        source = _with_columns(grid, source)
        table = read_table(grid, source)
        columns = {table.column_name(column): cells_of(table, column) for column in table.select(source.columns)}
        for row, (system, *cells) in enumerate(zip(system_texts(table), *columns.values(), strict=True)):
            yield dict(zip(columns, cells, strict=True)), system, row_name(table, row)


def _with_columns(grid: Grid, source: Source) -> Source:
    if len(source.columns) > 2:
        message = f"{len(source.columns)} columns are named, and an example is one, or a prompt and its completion"
        raise TflError(message, code="data")
    top = [row.cleaned().cells for row in grid.first_rows()][:1]
    usual = next((names for names in _COLUMNS if any(holds_names(row, names) for row in top)), ())
    place = source.file if source.records is None else "FILE"
    if not source.columns and not usual:
        message = (
            f"{grid.name} has {listed(top[0] if top else ()) or 'no columns'}, "
            "and a language model learns from messages, prompt and completion, or text"
        )
        help = f"rename the columns, or choose them with '{{file: {place}, columns: [PROMPT, COMPLETION]}}'"
        raise TflError(message, help=help, code="data")
    if not source.columns and (passed := [n for n in _TELLING if n not in usual and holds_names(top[0], [n])]):
        help = f"put all that the model should see into those, or choose with '{{file: {place}, columns: [...]}}'"
        announce(f"reading {listed(usual)} of {grid.name}, and not {listed(passed)}", help)
    return replace(source, columns=source.columns or usual)
