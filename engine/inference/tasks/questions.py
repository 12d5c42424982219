"""The task `question_answering`. The graph gives `start_logits` and `end_logits`, of an answer within a context."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfl.engine.inference.dataset import Dataset, columns_of, dataset_of
from tfl.engine.inference.predictions import Prediction
from tfl.engine.inference.tasks.texts import texts_of
from tfl.engine.program.dtypes import STRING, Array
from tfl.graphio.data.text.tokenizer import Encoded, ModelTokenizer, Passage
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import Source

_LONGEST_ANSWER = 15  # In tokens.
_QUESTIONS_AT_ONCE = 512


class _Answer(NamedTuple):
    score: float = 0
    start: int = 0
    end: int = 0


class Answers(Prediction):
    needs = ("start_logits", "end_logits")

    def results(self, data: Dataset, place: Source, earlier: int) -> Iterator[tuple[Array, dict[str, Array]]]:
        """A long context is read in overlapping windows, and the likeliest answer of any of them counts."""
        ref, tokens, tokenizer = texts_of(data)
        source = data.columns[ref].source
        for rows in np.split(data.rows, range(_QUESTIONS_AT_ONCE, len(data), _QUESTIONS_AT_ONCE)):
            windows = [
                (row, passage)
                for row in rows.tolist()
                for passage in _windows(tokenizer, tokens.given[row], tokens.longest, source, earlier + row)
            ]
            own = tokens.holding([Encoded(passage.ids, passage.types, False) for _, passage in windows])
            best = dict.fromkeys(rows.tolist(), _Answer())
            for numbers, results in super().results(
                dataset_of(columns_of(self.model.graph, ref, source, own)), place, earlier
            ):
                for number, starts, ends in zip(numbers, results["start_logits"], results["end_logits"], strict=True):
                    row, passage = windows[number]
                    best[row] = max(best[row], _likeliest(passage, starts, ends), key=lambda answer: answer.score)
            texts = [tokens.given[row][1][answer.start : answer.end] for row, answer in best.items()]
            scores, starts, ends = map(np.array, zip(*best.values(), strict=True))
            yield (
                rows,
                {"answer": np.array(texts, STRING), "score": scores.astype(np.float32), "start": starts, "end": ends},
            )


def _windows(
    tokenizer: ModelTokenizer, pair: str | tuple[str, str], longest: int | None, source: Source, row: int
) -> list[Passage]:
    if isinstance(pair, str):
        raise TflError(f"{source} has no question and context", help="say pairs: true in the source", code="data")
    overlap = 0
    if longest:
        room = longest - len(tokenizer.passages((pair[0], ""), None)[0].ids)
        if room < 2:
            message = f"question {row + 1:,} of {source} leaves no room for its context in {longest} tokens"
            raise TflError(message, help="the question comes first, and the context second", code="data")
        overlap = min(source.overlap or 0, longest // 2)
        overlap = overlap if overlap < room else room // 2
    return tokenizer.passages(pair, longest, overlap)


def _likeliest(passage: Passage, start_logits: Array, end_logits: Array) -> _Answer:
    """It is widened to whole words."""
    inside = [at for at, part in enumerate(passage.parts) if part == 1]
    if not inside:
        return _Answer()

    def chances(logits: Array) -> Array:
        """The first token stands for there being no answer, and so takes its share."""
        chosen = logits[[0, *inside]].astype(np.float64)
        if not np.isfinite(chosen).all():
            raise TflError("the model's scores are not finite, so there is no answer to give", code="not-finite")
        powers = np.exp(chosen - chosen.max())
        return np.asarray(powers[1:] / powers.sum())

    spans = np.tril(np.triu(np.outer(chances(start_logits), chances(end_logits))), _LONGEST_ANSWER - 1)
    first, last = (passage.words[inside[at]] for at in np.unravel_index(spans.argmax(), spans.shape))
    start = next(passage.spans[at][0] for at in inside if passage.words[at] == first)
    end = next(passage.spans[at][1] for at in reversed(inside) if passage.words[at] == last)
    return _Answer(float(spans.max()), start, end)
