"""What `predict` does for a graph's `task`, where the answer takes more than the graph's outputs."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from tfl.engine.inference.predictions import Prediction
from tfl.engine.model.model import Model
from tfl.engine.runtime.session import Session
from tfl.graphio.diagnostics import TflError, suggest

# Each task's module in this folder, and its subclass of Prediction.
TASKS: dict[str, str] = {
    "text_generation": "text_generation.TextGeneration",
    "text_to_text": "generated_answers.TextToText",
    "speech_to_text": "generated_answers.SpeechToText",
    "entities": "entities.Entities",
    "question_answering": "questions.Answers",
}


def prediction_for(
    model: Model,
    session: Session,
    fetches: Sequence[str] = (),
    feeds: Mapping[str, Any] | None = None,
    keep: Sequence[str] = (),
    batch_size: int | None = None,
    options: Mapping[str, Any] | None = None,
) -> Prediction:
    """Nodes that the user fetches are given as they are."""
    task, kind = model.graph.document.task, Prediction
    if task is not None and not fetches:
        if task.name not in TASKS:
            help = suggest(task.name, TASKS)
            raise TflError(f"there is no task called {task.name}", task.location, help, "unknown-name")
        module, _, name = TASKS[task.name].partition(".")
        kind = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return kind(model, session, fetches, feeds, keep, batch_size, options)
