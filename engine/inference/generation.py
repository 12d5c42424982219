"""Steps that feed one another, and the text that goes into and comes out of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfl.engine.graph.nodes import Graph
from tfl.engine.model.model import Model
from tfl.engine.runtime.feeds import declared_dtype
from tfl.graphio.diagnostics import TflError, listed

if TYPE_CHECKING:  # A plain step needs no reader of text.
    from tfl.graphio.data.text.tokenizer import TextStream, Tokenizer
    from tfl.graphio.syntax.data_source import Source

Results = dict[str, Any]
Runner = Callable[[list[str], Mapping[str, Any]], Results]


def run_steps(
    run: Runner,
    fetches: Sequence[str],
    feeds: Mapping[str, Any],
    count: int | None,
    carried: Mapping[str, str],
    until: str | None,
) -> Iterator[Results]:
    """`carried` names, for some feeds, the result of the step before. The last step is that in which `until` holds."""
    everything = list(dict.fromkeys([*fetches, *carried.values(), *([until] if until else [])]))
    for _ in itertools.count() if count is None else range(count):
        results = run(everything, feeds)
        stop = results[until] if until else np.array(False)
        if not isinstance(stop, np.ndarray) or stop.dtype != bool or stop.size != 1:
            raise TflError(
                f"--until needs one boolean, and {until} is not one", help="compare it, or use reduce_all", code="type"
            )
        yield {name: results[name] for name in fetches}
        if stop:
            return
        feeds = {**feeds, **{feed: results[fetch] for feed, fetch in carried.items()}}


def usual_roles(graph: Graph, feed: str | None, decode: str | None) -> tuple[str, str, dict[str, str], str | None]:
    """A language model's prompt, its chosen token, what it carries and when it stops, by their usual names."""

    def only(role: str, usual: str, names: Iterable[str]) -> str:
        dtypes = {name: declared_dtype(graph.require(name, role)) for name in names}
        found = [name for name, dtype in dtypes.items() if dtype is not None and dtype.kind in "iu"]
        if usual not in found and len(found) != 1:
            help = f"call it {usual}, or pass {role}=NAME" + f", which is one of {listed(found, 'or')}" * bool(found)
            raise TflError(f"nothing says which node of {graph.document.name} to {role}", help=help, code="argument")
        return usual if usual in found else found[0]

    placeholders = [node.name for node in graph.nodes if node.op.name == "placeholder"]
    feed, decode = feed or only("feed", "tokens", placeholders), decode or only("decode", "next", graph.outputs)
    carried = {name: part for name in placeholders if graph.find(part := f"{decode}.{name}")}
    return feed, decode, carried | {feed: decode}, "finished" if graph.find("finished") else None


class TextCoder:
    """Uses the tokenizer `file`, or else the model's own, or else the `tokenizer.json` beside its weights."""

    def __init__(self, model: Model, file: str | None) -> None:
        self.recipe, weights = model.recipe, model.restored_from
        self._own = [name for name in self.recipe.names if (found := self.recipe.settings(name)) and found.is_tokenized]
        beside = weights and (weights if weights.is_dir() else weights.parent) / "tokenizer.json"
        self._file = file or (str(beside) if not self._own and beside and beside.is_file() else None)
        self._learnt: dict[str, str] = {}

    def _source(self, name: str | None, text: str, is_prompt: bool = False) -> Source:
        from tfl.graphio.data.sources import Reader
        from tfl.graphio.syntax.data_source import Source

        if self._file is None and name not in self._own:
            help = "pass --tokenizer FILE, naming the model's tokenizer.json"
            raise TflError(f"nothing says how text becomes ids{f' for {name}' if name else ''}", help=help, code="feed")
        source = Source(text=text, tokenizer=self._file, is_prompt=is_prompt, learnt=self._learnt)
        Reader(Path()).read_tokenizer(source)
        return source

    def feeds(self, texts: Mapping[str, str], are_prompts: bool) -> dict[str, Any]:
        from tfl.graphio.data.examples import in_memory

        for name, text in texts.items() if are_prompts else ():
            if not self.tokenizer().encode([text], None)[0].ids:  # It would be continued from the id of padding.
                help = "give it a word, or spell the model's start token"
                raise TflError(f"the prompt for {name} has no tokens", help=help, code="feed")
        found = (self.recipe.read(name, self._source(name, text, are_prompts)) for name, text in texts.items())
        return {key: in_memory(values) for part in found for key, values in part.items()}

    def tokenizer(self) -> Tokenizer:
        from tfl.graphio.data.sources import Reader
        from tfl.graphio.data.text.tokens import tokenizer_of

        name = next(iter(self._own), None)
        source = self._source(name, "")
        if name and not self._file:
            source = self.recipe.followed(name, source, Reader(Path()))
        return tokenizer_of(source, self.recipe.classes.get(name or "", {}))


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
        streams += [tokenizer.stream(before) for _ in rows[len(streams) :]]
        yield results | {name: [add(row) for add, row in zip(streams, rows, strict=False)]}
