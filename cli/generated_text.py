"""`tfl run`'s text: prompts on their way in, and ids printed as text while they are generated."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfl.cli.output.terminal import printable
from tfl.engine.model.inputs import ModelInputs
from tfl.graphio.data.examples import in_memory
from tfl.graphio.data.sources import Reader
from tfl.graphio.data.text.tokenizer import TextStream, Tokenizer
from tfl.graphio.data.text.tokens import tokenizer_of
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import Source

Results = dict[str, Any]


class TextCoder:
    """Uses `--tokenizer`, or else the model's own, or else the `tokenizer.json` beside its weights."""

    def __init__(self, inputs: ModelInputs, file: str | None, restore: Path | None) -> None:
        self.inputs = inputs
        train = inputs.graph.document.train
        names = [*inputs.document.inputs, *(train.data if train else ())]
        self._own = [name for name in names if (source := inputs.settings(name)) and source.is_tokenized]
        beside = restore and (restore if restore.is_dir() else restore.parent) / "tokenizer.json"
        self._file = file or (str(beside) if not self._own and beside and beside.is_file() else None)
        self._learnt: dict[str, str] = {}

    def _source(self, name: str | None, text: str) -> Source:
        if self._file is None and name not in self._own:
            help = "pass --tokenizer FILE, naming the model's tokenizer.json"
            raise TflError(f"nothing says how text becomes ids{f' for {name}' if name else ''}", help=help, code="feed")
        source = Source(text=text, tokenizer=self._file, learnt=self._learnt)
        Reader(Path()).read_tokenizer(source)
        return source

    def feeds(self, texts: Mapping[str, str]) -> dict[str, Any]:
        feeds: dict[str, Any] = {}
        for name, text in texts.items():
            found = self.inputs.read(name, self._source(name, text))
            feeds |= {key: in_memory(values) for key, values in found.items()}
        return feeds

    def tokenizer(self) -> Tokenizer:
        name = next(iter(self._own), None)
        source = self._source(name, "")
        if name and not self._file:
            source = self.inputs.followed(name, source, Reader(Path()))
        return tokenizer_of(source, self.inputs.document.classes.get(name or "", {}))


def decoded(steps: Iterable[Results], name: str, tokenizer: Tokenizer, prompt: Any) -> Iterator[Results]:
    """The steps' results, with a list of texts in place of the ids `name`: what each of its rows has added."""
    streams: list[TextStream] = []
    for results in steps:
        ids = results[name]
        if not isinstance(ids, np.ndarray) or ids.dtype.kind not in "iu" or ids.ndim > 2 or (ids < 0).any():
            help = "name the node that holds the chosen tokens, such as an argmax"
            raise TflError(
                f"--decode needs ids from 0, along one or two axes, and {name} is not that", help=help, code="type"
            )
        rows = np.atleast_2d(ids).tolist()
        before = np.ravel(prompt).tolist() if prompt is not None and len(rows) == 1 else []
        streams += [TextStream(tokenizer, before) for _ in rows[len(streams) :]]
        yield results | {name: [stream.add(row) for stream, row in zip(streams, rows, strict=False)]}
    if any(rest := [stream.finish() for stream in streams]):
        yield {name: rest}


def print_text(steps: Iterable[Results], name: str) -> None:
    """One text is printed as it grows. Several are printed at the end, each on its line."""
    lines: dict[int, str] = {}
    for results in steps:
        for row, piece in enumerate(results[name]):
            if row == 0:
                sys.stdout.write(printable(piece))
                sys.stdout.flush()
            else:
                lines[row] = lines.get(row, "") + piece
    print(*("", *map(printable, lines.values())), sep="\n")
