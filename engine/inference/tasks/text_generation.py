"""The task of a language model, whose `answer` follows a conversation or a text."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfl.engine.inference.decoding.completion import Completion
from tfl.engine.inference.decoding.language_model import OPTION_NAMES, LanguageModel, Options
from tfl.engine.inference.predictions import Prediction
from tfl.engine.inference.tasks.texts import announce_cut
from tfl.graphio.data.conversations import Prompt, read_prompts
from tfl.graphio.data.outputs.rows import Rows
from tfl.graphio.data.sources import Reader
from tfl.graphio.diagnostics import TflError, announce
from tfl.graphio.syntax.data_source import Source


class TextGeneration(Prediction):
    OPTIONS, generates = OPTION_NAMES, True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.language_model = LanguageModel(self.model, self.session, self.batch_size, self.feeds)
        self.chosen = Options(**self.options)

    def rows(self, place: Source, roots: Sequence[Path] | None = None) -> Iterator[Rows]:
        """In their own order. Every prompt of a part is checked before the first answer is begun."""
        done, cut = 0, list[int]()
        for part in self.prompts(place, Reader(Path(), roots)):
            for prompt, _ in part if len(part) > self.language_model.generator.rows else ():
                with _blaming(prompt):
                    self.language_model.check(_question(prompt, place), self.chosen)
            for (prompt, cells), completion in zip(part, self._completions(part, done, place), strict=True):
                with _blaming(prompt):
                    row = self.row(cells, completion.taken())
                cut += [done] * (completion.ending == "length")
                done += 1
                yield row
        announce_cut(cut, place, self.language_model.files.max_positions)

    def prompts(self, place: Source, reader: Reader) -> Iterator[list[tuple[Prompt, Rows]]]:
        """A part of a table at a time. Each prompt comes with the cells that go beside its answer."""
        if place.max_length:
            raise TflError("max_length would cut a prompt's end off", place.location, "leave it out", "data")
        for prompts, table, names in read_prompts(
            reader, self.as_records(place).following(self.language_model.files.source)
        ):
            if self.keep and table is None:
                raise TflError(f"--keep names a table's columns, and {place} is no table", code="data")
            kept = self._kept(table.grid, [table.source], len(prompts)) if table and self.keep else {}
            named = {name: np.array(cells, object) for name, cells in (names or {}).items()}
            yield [
                (prompt, Rows({k: [x[row]] for k, x in kept.items()}, {k: x[row : row + 1] for k, x in named.items()}))
                for row, prompt in enumerate(prompts)
            ]

    def begin(self, prompt: Prompt, place: Source, number: int) -> Completion:
        with _blaming(prompt):
            return self.language_model.complete(_question(prompt, place), self.chosen, number)

    @staticmethod
    def row(cells: Rows, answer: str) -> Rows:
        name = "predicted_answer" if "answer" in cells.kept else "answer"
        return Rows(cells.kept, {**cells.made, name: np.array([answer], object)})

    def _completions(self, part: Sequence[tuple[Prompt, Rows]], first: int, place: Source) -> Iterator[Completion]:
        """Each once it has ended. Meanwhile, the later ones keep the generator's rows filled."""
        generator, begun = self.language_model.generator, collections.deque[Completion]()
        waiting = collections.deque(enumerate((prompt for prompt, _ in part), first))
        while waiting or begun:
            while waiting and generator.in_hand < generator.rows:
                number, prompt = waiting.popleft()
                begun.append(self.begin(prompt, place, number))
            generator.step()
            while begun and begun[0].ending:
                yield begun.popleft()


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
