"""Writes the graph file for a table, as a person would: an ensemble of small networks on binned numbers (TabM)."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.program.dims import ceil_div
from tfl.engine.training.overrides import Overrides
from tfl.graphio.data.tables.column_kinds import CATEGORY, DATE, NUMBER, TEXT, Profile
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.syntax.definitions import definition_key
from tfl.graphio.syntax.printer import yaml_text

HELD_OUT = 0.1
DESCRIPTION = "Predicts a column of a table by an ensemble of small networks"
_DATE_PARTS = ("days", "month", "day", "weekday", "hour")
_MOST_WORDS, _LONGEST_TEXT = 20_000, 256
_LEAST_COUNT = 3  # Of a category or a word. Rarer ones train the slot for what is unseen.
_UNITS, _LAYERS = 128, 2
_LEARNING = {"drop_rate": 0.1, "rate": 0.008, "decay": 0.05}
# The multiply-adds of the forward passes of one run on 10,000 rows. Two cores take about 15 seconds for them.
_BUDGET = 2.2e11
_USUAL_EPOCHS = 50

_CLASSES_COMMENT = "# If the table gains a class, add it here, and its probability to the nodes and the outputs.\n"

Nodes = dict[str, Any]


class Target(NamedTuple):
    source: Source
    name: str
    classes: list[str]  # Empty for a number.
    offset: float  # Of a number whose values differ by less than float32 can show, as times in seconds may. Else 0.


class Sizes(NamedTuple):
    depth: int
    members: int
    batch_size: int
    epochs: int
    patience: int
    averaged_steps: int


def sizes_for(rows: int, features: int, asked: Overrides) -> Sizes:
    """A larger table gets fewer networks and fewer passes, so that its time grows far more slowly than it does."""
    depth = 16 if features <= 16 else 8 if features <= 100 else 4
    batch_size = min(1024, max(16, 2 ** round(math.log2(2 * math.sqrt(rows)))))
    member_passes = (
        _BUDGET * math.sqrt(max(rows / 10_000, 1)) / (rows * _UNITS * (features * depth + _UNITS * (_LAYERS - 1)))
    )
    members = min(32, max(4, 2 ** int(math.log2(max(member_passes / _USUAL_EPOCHS, 1)))))
    steps = max(1, int(rows * (1 - HELD_OUT)) // batch_size)
    epochs = min(ceil_div(4000, steps) + _USUAL_EPOCHS, max(3, round(member_passes / members)))
    # The average of the weights must have forgotten their start when the run ends, however short the user makes that.
    averaged = max(2, min(max(2 * steps, 30), 300, (asked.steps or steps * (asked.epochs or epochs)) // 6))
    return Sizes(depth, members, batch_size, epochs, max(3, ceil_div(200, steps)), averaged)


def graph_text(
    name: str, place: Source, rows: int, columns: Sequence[Profile], target: Target, asked: Overrides
) -> str:
    """`place` is the table, as the file is to name it."""
    inputs, vectors, sources = _inputs(place, columns)
    features = sum({DATE: len(_DATE_PARTS), TEXT: 2}.get(column.kind, 1) for column in columns)
    sizes = sizes_for(rows, features, asked)
    settings = {"members": sizes.members, "layers": _LAYERS, "units": _UNITS, "depth": sizes.depth, "bins": 24}
    head, measures, outputs = (_of_classes if target.classes else _of_number)(target)
    dtype = "int32" if target.classes else "float64" if target.offset else "float32"
    inputs["label"] = f"placeholder({dtype}, [batch])"
    model = {"features": vectors[0] if len(vectors) == 1 else f"concat([{', '.join(vectors)}], 1)", **head}
    nodes = {
        "The size of the model, and how it learns. Try others with --set, or with tfl sweep.": settings | _LEARNING,
        "A placeholder is as wide as its source under train says.": inputs,
        "The model": model,
        "Each network learns by itself. The other figures are those of their mean answer.": measures,
    }
    own = _renaming(target.name, [name for part in nodes.values() for name in part])
    train = {
        "loss": own("loss"),
        "metrics": list(map(own, measures))[1:],
        "data": {own(key): source.given() for key, source in (sources | {"label": target.source}).items()},
        "validation": HELD_OUT,
        "optimizer": {"name": "adamw", "learning_rate": own("rate"), "weight_decay": own("decay"), "beta_2": 0.99}
        | {"use_ema": True, "ema_momentum": round(1 - 1 / sizes.averaged_steps, 3)},
        "batch_size": sizes.batch_size,
        "drop_remainder": True,
        "epochs": sizes.epochs,
        "early_stopping": {"monitor": own(list(measures)[1]), "patience": sizes.patience},
    }
    written = {definition_key(name): own(text) for name, text in outputs.items()}
    parts = [
        yaml_text({"name": name, "description": DESCRIPTION}),
        "nodes:\n" + "\n".join(f"  # {comment}\n{own(yaml_text(part, '  '))}" for comment, part in nodes.items()),
        "  # What predict writes\n" + yaml_text(written, "  ") + yaml_text({"outputs": list(outputs)}),
        yaml_text({"train": train}),
        *[_CLASSES_COMMENT + yaml_text({"classes": {own("label"): target.classes}})] * bool(target.classes),
        own(Path(__file__).with_name("blocks.yaml").read_text("utf-8")),
    ]
    return "\n".join(parts)


def _renaming(target: str, names: Sequence[str]) -> Callable[[str], str]:
    """The output has the target's name. A node that would have it too gets an underscore. Comments and quotes stay."""
    word = re.compile(rf"(#.*|, ['\"].*|node\('+\w+)|(?<![\w.]){re.escape(target)}(?![\w(])")
    return lambda text: word.sub(lambda found: found[1] or f"{target}_", text) if target in names else text


def _inputs(place: Source, columns: Sequence[Profile]) -> tuple[Nodes, list[str], dict[str, Source]]:
    """The placeholders, the expression of each one's features, and its source."""

    def source(chosen: Sequence[Profile], **settings: Any) -> Source:
        date_format = place.date_format if settings.get("dates") else None
        return replace(place, columns=tuple(column.name for column in chosen), date_format=date_format, **settings)

    nodes, vectors, sources = Nodes(), [], {}
    if numbers := [column for column in columns if column.kind in (NUMBER, DATE)]:
        gaps = dict.fromkeys([*(place.missing or ()), *(word for column in numbers for word in column.gap_words)])
        parts = _DATE_PARTS if any(column.kind == DATE for column in numbers) else ()
        sources["numbers"] = source(numbers, fill="nan", missing=tuple(gaps) or None, dates=parts)
        nodes["numbers"] = "placeholder(float32, [batch, number_count])"
        vectors.append("flatten(binned(numbers))")
    if categories := [column for column in columns if column.kind == CATEGORY]:
        sources["categories"] = source(categories, classes=True, unseen="(other)", min_count=_LEAST_COUNT)
        nodes["categories"] = "placeholder(int32, [batch, category_count])"
        rows = sum(_common_values(column) + 4 for column in categories)  # With room for the unseen, and for gaps.
        vectors.append(f"flatten(embedded(categories, {rows}))")
    for number, column in enumerate((column for column in columns if column.kind == TEXT), 1):
        texts = [re.findall(r"\w+|\S", text.lower()) for text, _ in column.others.most_common(5000)]
        lengths = [max(len(words), sum(map(len, words)) // 4) for words in texts]
        length = min(_LONGEST_TEXT, 8 * ceil_div(int(np.percentile(lengths or [1], 98)) + 1, 8))
        words = min(_MOST_WORDS, 2 * len({word for words in texts for word in words}) + 1000)
        sources[f"text_{number}"] = source([column], vocabulary=words, min_count=_LEAST_COUNT, max_length=length)
        nodes[f"text_{number}"] = f"placeholder(int32, [batch, {length}])"
        vectors.append(f"worded(text_{number}, {words})")
    return nodes, vectors, sources


def _common_values(column: Profile) -> int:
    return int((np.unique(column.keys, return_counts=True)[1] >= _LEAST_COUNT).sum())


def _of_classes(target: Target) -> tuple[Nodes, Nodes, Nodes]:
    """The model's last nodes, its loss and metrics, and its outputs. The first metric decides when to stop."""
    head = {"logits": "ensemble(features, class_count(label))", "probabilities": "reduce_mean(softmax(logits), 1)"}
    measures = {
        "loss": "reduce_mean(sparse_softmax_cross_entropy_with_logits(tile(label[:, None], [1, members]), logits))",
        "log_loss": "-reduce_mean(log(maximum(gather(probabilities, label, axis=1, batch_dims=1), 1e-15)))",
        "accuracy": "accuracy(label, probabilities)",
        **({"auc": "auc(label, probabilities)"} if len(target.classes) == 2 else {}),
        "confusion": "confusion_matrix(label, probabilities)",
    }
    each = {f"probability_{name}": f"probabilities[:, class_number(label, {name!r})]" for name in target.classes}
    return head, measures, {target.name: "class_name(argmax(probabilities), label)", **each}


def _of_number(target: Target) -> tuple[Nodes, Nodes, Nodes]:
    label, guess = "label", "reduce_mean(guesses, 1) * scaled.deviation + scaled.mean"
    if target.offset:
        label, guess = f"cast(label - {target.offset!r}, float32)", f"cast({guess}, float64) + {target.offset!r}"
    head = {"scaled": f"standardize({label}[:, None])", "guesses": "ensemble(features, 1)[:, :, 0]"}
    answer = f"node({target.name!r})"
    measures = {
        "loss": "reduce_mean(square(guesses - scaled))",
        "rmse": f"sqrt(reduce_mean(square({answer} - label)))",
        "mae": f"reduce_mean(abs({answer} - label))",
    }
    return head, measures, {target.name: guess}
