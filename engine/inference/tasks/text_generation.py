"""The task of a language model, whose `answer` follows a conversation or a text."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfl.engine.inference.decoding.completion import Completion
from tfl.engine.inference.decoding.language_model import OPTION_NAMES, LanguageModel, Options
from tfl.engine.inference.predictions import Prediction
from tfl.engine.inference.tasks.texts import announce_cut
from tfl.graphio.data.conversations import Part, Prompt, read_prompts
from tfl.graphio.data.outputs.rows import Rows
from tfl.graphio.data.sources import Reader
from tfl.graphio.diagnostics import TflError, announce
from tfl.graphio.syntax.data_source import Source


class TextGeneration(Prediction):
    OPTIONS = OPTION_NAMES

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.language_model = LanguageModel(self.model, self.session, self.batch_size, self.feeds)
        self.chosen = Options(**self.options)

    def rows(self, place: Source, roots: Sequence[Path] | None = None) -> Iterator[Rows]:
        if place.max_length:
            raise TflError("max_length would cut a prompt's end off", place.location, "leave it out", "data")
        source, done, cut = self._as_records(place).following(self.language_model.files.source), 0, list[int]()
        for part in read_prompts(Reader(Path(), roots), source):
            kept, names = self._kept_cells(part, place), {} if self.keep else part.names or {}
            for row, completion in enumerate(self._completions(part.prompts, done, place)):
                made = {name: cells[row] for name, cells in names.items()}
                made["predicted_answer" if "answer" in kept else "answer"] = completion.taken()
                cut += [done + row] * (completion.ending == "length")
                own = {name: [cells[row]] for name, cells in kept.items()}
                yield Rows(own, {name: np.array([cell], object) for name, cell in made.items()})
            done += len(part.prompts)
        announce_cut(cut, place, self.language_model.files.max_positions)

    def _kept_cells(self, part: Part, place: Source) -> Mapping[str, Any]:
        if self.keep and part.table is None:
            raise TflError(f"--keep names a table's columns, and {place} is no table", code="data")
        return self._kept(part.table.grid, [part.table.source], len(part.prompts)) if part.table and self.keep else {}

    def _completions(self, prompts: Sequence[Prompt], first: int, place: Source) -> Iterator[Completion]:
        """In their own order. Every prompt is checked before the first answer is begun."""
        generator, begun = self.language_model.generator, collections.deque[Completion]()
        for prompt in prompts if len(prompts) > generator.rows else ():
            with _blaming(prompt):
                self.language_model.check(_question(prompt, place), self.chosen)
        waiting = collections.deque(enumerate(prompts, first))
        for prompt in prompts:
            while not begun or not begun[0].ending:
                while waiting and generator.in_hand < generator.rows:
                    number, next_prompt = waiting.popleft()
                    with _blaming(next_prompt):
                        begun.append(self.language_model.complete(_question(next_prompt, place), self.chosen, number))
                generator.step()
            with _blaming(prompt):
                if (ended := begun.popleft()).error:
                    raise ended.error
            yield ended


def _question(prompt: Prompt, place: Source) -> Any:
    """Chats that were written for training end with the answer that is wanted."""
    if isinstance(prompt.given, str) or len(prompt.given) < 2 or prompt.given[-1]["role"] != "assistant":
        return prompt.given
    announce(f"a chat of {place} ends with the assistant's message, so the model answers in place of that")
    return prompt.given[:-1]


@contextlib.contextmanager
def _blaming(prompt: Prompt) -> Iterator[None]:
    try:
        yield
    except TflError as error:
        if error.first.code not in ("schema", "unsupported"):
            error.first.notes += (f"for {prompt.where}",)
        raise
