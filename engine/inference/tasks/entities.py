"""The task `entities`. The graph gives each token's likeliest label as `tags`, and its probability as `scores`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.inference.dataset import Dataset
from tfl.engine.inference.predictions import Prediction
from tfl.engine.inference.tasks.texts import texts_of
from tfl.engine.program.dtypes import Array
from tfl.graphio.data.tensors.literals import json_value
from tfl.graphio.data.text.tokenizer import Passage
from tfl.graphio.syntax.data_source import Source

_OUTSIDE = "O"  # The tag of a word that is in no entity.


class _Word(NamedTuple):
    start: int
    end: int
    tag: str
    score: float


class Entities(Prediction):
    needs = ("tags", "scores")

    def results(self, data: Dataset, place: Source, earlier: int) -> Iterator[tuple[Array, dict[str, Array]]]:
        _, tokens, tokenizer = texts_of(data)
        for rows, results in super().results(data, place, earlier):
            found = np.empty(len(rows), object)
            for i, row in enumerate(rows):
                text = str(tokens.given[row])
                passage = tokenizer.passages(text, tokens.longest)[0]
                words = _words(text, passage, tokenizer.knows_words, results["tags"][i], results["scores"][i])
                found[i] = _entities(text, words)
            yield rows, {"entities": found}


def _words(text: str, passage: Passage, knows_words: bool, tags: Array, scores: Array) -> list[_Word]:
    """A word has the tag of its first token. Where the tokenizer knows no words, spaces divide them."""
    words: list[_Word] = []
    for at, (start, end) in enumerate(passage.spans):
        if passage.parts[at] is None:
            continue
        if knows_words:
            goes_on = passage.words[at] == passage.words[at - 1]
        else:
            goes_on = start > 0 and " " not in text[start - 1 : start + 1]
        if words and goes_on:
            words[-1] = words[-1]._replace(end=end)
        else:
            words.append(_Word(start, end, str(tags[at]), float(scores[at])))
    return words


def _entities(text: str, words: list[_Word]) -> list[dict[str, Any]]:
    """Neighbouring words of one label are one entity, unless the later one's tag says that it begins another."""
    groups: list[tuple[str, list[_Word]]] = []
    for word in words:
        label = word.tag[2:] if word.tag.startswith(("B-", "I-")) else word.tag
        if not groups or groups[-1][0] != label or word.tag.startswith("B-"):
            groups.append((label, []))
        groups[-1][1].append(word)
    return [
        {
            "text": text[group[0].start : group[-1].end],
            "label": label,
            "start": group[0].start,
            "end": group[-1].end,
            "score": json_value(np.float32(np.mean([word.score for word in group]))),
        }
        for label, group in groups
        if label != _OUTSIDE
    ]
