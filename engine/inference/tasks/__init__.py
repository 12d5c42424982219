"""What `predict` does for a graph's `task`, where the answer takes more than the graph's outputs."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

from tfl.engine.graph.nodes import Graph
from tfl.engine.inference.predictions import Prediction
from tfl.graphio.diagnostics import TflError, suggest

# Each task's module in this folder, and its subclass of Prediction.
TASKS: dict[str, str] = {
    "text_to_text": "generated_answers.TextToText",
    "speech_to_text": "generated_answers.SpeechToText",
    "entities": "entities.Entities",
    "question_answering": "questions.Answers",
}


def prediction_for(graph: Graph, fetches: Sequence[str] = ()) -> type[Prediction]:
    """Nodes that the user fetches are given as they are."""
    task = graph.document.task
    if task is None or fetches:
        return Prediction
    if task.name not in TASKS:
        raise TflError(f"there is no task called {task.name}", task.location, suggest(task.name, TASKS), "unknown-name")
    module, _, name = TASKS[task.name].partition(".")
    found: type[Prediction] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return found
