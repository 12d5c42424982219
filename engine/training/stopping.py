"""Early stopping: it watches a validation figure, and keeps the variables with which that was best."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from tfl.engine.graph.nodes import Graph
from tfl.engine.graph.objective import require_train_section
from tfl.engine.model.training_folder import BEST_SCOPE
from tfl.engine.program.dtypes import Array
from tfl.graphio.data.checkpoints import Checkpoint
from tfl.graphio.data.tensors.pieces import read_only_copy
from tfl.graphio.syntax.train_section import EarlyStopping

_RISING = {"accuracy", "acc", "auc", "precision", "recall", "f1", "r2", "iou", "dice"}
_FALLING = {"loss", "error", "mse", "mae", "rmse", "mape", "entropy", "perplexity"}


def _direction(name: str) -> str | None:
    """`min` or `max`, if a figure's name says which is better."""
    words = set(re.split(r"[\W_]+", name.lower()))
    return "min" if words & _FALLING else "max" if words & _RISING else None


def direction_in(graph: Graph, name: str) -> str | None:
    """By its name, or else by the block that computes it."""
    ref = graph.find(name)
    inner = [ref.node, *(other.node for other in ref.node.inputs)] if ref and ref.node.op.name == "identity" else []
    calls = next((node.calls for node in [*inner, *([ref.node] if ref else [])] if node.calls), None)
    while calls and calls.parent:
        calls = calls.parent
    return _direction(name) or (_direction(calls.block) if calls else None)


def deciding_figure(graph: Graph) -> tuple[str, int]:
    """The figure that early stopping watches, or else the loss. With it comes 1 if less is better, and otherwise -1."""
    rule = require_train_section(graph).early_stopping
    return (
        (rule.monitor, -1 if (rule.mode or direction_in(graph, rule.monitor)) == "max" else 1) if rule else ("loss", 1)
    )


class Watch:
    """Only the ends of epochs count, so that a run which is cut into parts decides as an unbroken one does."""

    def __init__(self, rule: EarlyStopping, mode: str, resumed: Checkpoint | None) -> None:
        self.rule, self.sign = rule, 1 if mode == "min" else -1
        state = resumed.state.get("stopping", {}) if resumed else {}
        state = state if rule.monitor in state.get("figures", {}) else {}  # The file may have changed.
        self.judged: int = state.get("judged", 0)  # The last step whose validation was seen.
        self.waited: int = state.get("waited", 0)
        self.step: int = state.get("step", 0)
        self.figures: dict[str, float] = state.get("figures", {})
        self.variables = {
            name.removeprefix(BEST_SCOPE): value
            for name, value in (resumed.tensors.items() if resumed and state else ())
            if name.startswith(BEST_SCOPE)
        }
        self.last: dict[str, float] | None = None  # The figures of a last, unfinished epoch that beat all others.

    @property
    def is_over(self) -> bool:
        return self.waited >= max(self.rule.patience, 1)

    def _is_better(self, figures: Mapping[str, float]) -> bool:
        new, old = figures[self.rule.monitor], self.figures.get(self.rule.monitor, math.nan)
        is_sound = math.isfinite(figures["loss"]) and not math.isnan(new)
        return is_sound and not self.sign * new >= self.sign * old - self.rule.min_delta

    def judge(self, step: int, figures: dict[str, float], variables: Callable[[], Mapping[str, Array]]) -> None:
        self.judged = step
        if self._is_better(figures):
            self.waited, self.step, self.figures = 0, step, figures
            better = variables()
            self.variables = {}  # The old ones go first, so that there are never two sets.
            self.variables = {name: read_only_copy(value) for name, value in better.items()}
        elif self.figures:
            self.waited += 1

    def measure_again(self, figures: dict[str, float], step: int) -> None:
        """Takes the best variables' figures on the present data. On other data than before, the wait begins anew."""
        if not math.isclose(figures[self.rule.monitor], self.figures[self.rule.monitor], rel_tol=1e-4, abs_tol=1e-7):
            self.waited, self.judged = 0, self.judged if self.step == step else 0
        self.figures = figures

    def judge_last(self, figures: dict[str, float]) -> None:
        self.last = figures if self._is_better(figures) else None

    def tensors(self) -> dict[str, Array]:
        return {BEST_SCOPE + name: value for name, value in self.variables.items()}

    def state(self) -> dict[str, Any]:
        counts = {"judged": self.judged, "waited": self.waited, "step": self.step}
        return counts | {"figures": self.figures, "last_is_best": self.last is not None}
