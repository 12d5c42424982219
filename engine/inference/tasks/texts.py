"""What the tasks that point into a text, or write one, share."""

from __future__ import annotations

from collections.abc import Sequence

from tfl.engine.graph.nodes import Ref
from tfl.engine.inference.dataset import Dataset
from tfl.graphio.data.text.tokenizer import ModelTokenizer
from tfl.graphio.data.text.tokens import Tokens
from tfl.graphio.diagnostics import TflError, announce, counted, listed
from tfl.graphio.syntax.data_source import Source


def texts_of(data: Dataset) -> tuple[Ref, Tokens, ModelTokenizer]:
    """The placeholder for the ids, its texts, and their tokenizer."""
    ref, column = next(iter(data.columns.items()))
    if not isinstance(tokens := column.values, Tokens) or not isinstance(tokens.tokenizer, ModelTokenizer):
        message = f"this model's task needs texts and a tokenizer_config.json, and {column.source} gives none"
        raise TflError(message, help="to get the graph's own outputs, name them with --fetch", code="data")
    if tokens.tokenizer.prompt(column.source.prompt):
        raise TflError("this model's task points into a text, so that cannot have a prompt", code="data")
    return ref, tokens, tokens.tokenizer


def announce_cut(examples: Sequence[int], place: Source, room: int | None) -> None:
    """`examples` count from 0. `room` is how many tokens the model has positions for."""
    if examples:
        numbers = listed([f"{example + 1:,}" for example in examples], most=5)
        message = f"the limit on tokens cut off {counted(len(examples), 'answer')}: of example {numbers} of {place}"
        announce(message, "raise --max-tokens" + f"; the model has room for about {room}" * bool(room))
