"""Turns the `train` section into nodes, so that a training step is an ordinary step."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from tfl.engine.graph.nodes import Graph, Node, Ref, Value, needed_by
from tfl.engine.ops.arguments import WORDS, find_word
from tfl.engine.ops.calculus import matches
from tfl.engine.ops.optimizers import OPTIMIZERS
from tfl.engine.ops.registry import OPS
from tfl.graphio.diagnostics import Location, TflError, did_you_mean, suggest
from tfl.graphio.syntax.train_section import Phase, TrainSection

OPTIMIZER_SCOPE = "train/optimizer"  # Its state is kept under this name in checkpoints.
LOSS_CHECK = "train/loss"
POOLING_OPS = ("sum_batches", "concat_batches")


class TrainingPhase(NamedTuple):
    loss: Ref
    update: Ref  # Checks the loss, minimizes it, and yields it.
    also: list[Ref]  # The nodes tagged `updates` that run with it.
    learning_rate: Ref | float


class Freeze(NamedTuple):
    patterns: tuple[str, ...]

    def __call__(self, name: str) -> bool:
        return any(matches(name, pattern) for pattern in self.patterns)


@dataclass
class Objective:
    section: TrainSection
    phases: list[TrainingPhase]
    metrics: dict[str, Ref]  # Those that one batch gives.
    frozen: Freeze
    idle: list[Node]  # The updates that no phase runs, though they are not frozen.

    def fetches(self, index: int) -> list[Ref]:
        """What a phase runs: its loss, its learning rate if that varies, in the first the metrics, then updates."""
        phase = self.phases[index]
        rate = [phase.learning_rate] if isinstance(phase.learning_rate, Ref) else []
        return [phase.update, *rate, *(self.metrics.values() if index == 0 else ()), *phase.also]

    @property
    def all_fetches(self) -> list[Ref]:
        return [ref for index in range(len(self.phases)) for ref in self.fetches(index)]


def require_train_section(graph: Graph) -> TrainSection:
    if graph.document.train is None:
        help = "add one, such as train: {loss: loss, optimizer: adam}"
        raise TflError(f"{graph.document.source.path} has no train section", help=help, code="format")
    return graph.document.train


def build_objective(graph: Graph, learning_rate: float | None = None, check_loss: bool = True) -> Objective:
    """Without `check_loss`, a loss that is not finite does not stop a step, as made-up inputs need."""
    section = require_train_section(graph)
    for pattern, location in section.freeze:
        if not any(matches(name, pattern) for name in graph.names):
            help = did_you_mean(pattern, [*graph.top_level, *graph.variables])
            raise TflError(f"freeze names {pattern}, which matches nothing", location, help, "unknown-name")
    frozen = Freeze(tuple(pattern.name for pattern in section.freeze))
    waiting = [node for node in graph.collection("updates") if not _is_frozen(node, frozen)]
    awaited = {node: _awaited_phase(graph, [Ref(node)]) for node in waiting}
    phases = []
    for index, (phase, settings) in enumerate(zip(section.phases, graph.settings, strict=True)):
        loss = graph.require(phase.loss.name, "the loss", phase.loss.location)
        if _awaited_phase(graph, [loss]) > index:
            message = f"the loss {phase.loss.name} needs a node that runs after its optimizer"
            raise TflError(message, phase.loss.location, "let only updates and metrics wait for it", "cycle")
        due = updates_for(loss, [node for node in waiting if not awaited[node]])
        due += [node for node in waiting if awaited[node] == index + 1]
        waiting = [node for node in waiting if node not in due]
        settings = settings | ({} if learning_rate is None else {"learning_rate": learning_rate})
        phases.append(_phase(phase, loss, settings, due, _suffix(index), check_loss))
        if mark := _optimizer_mark(graph, index):
            mark.follows += (phases[-1].update.node,)
    metrics = {name: graph.require(name, "a metric", location) for name, location in section.metrics}
    return Objective(section, phases, {n: ref for n, ref in metrics.items() if not is_pooled(ref)}, frozen, waiting)


def is_pooled(metric: Ref) -> bool:
    """Whether it is computed once, from the whole set."""
    return any(node.op.name in POOLING_OPS for node in needed_by([metric]))


def _optimizer_mark(graph: Graph, index: int) -> Node | None:
    """The empty group that stands for a phase's optimizer in the graph, if an `after` names it."""
    ref = graph.names.get(OPTIMIZER_SCOPE + _suffix(index))
    return ref.node if ref and ref.node.op.name == "group" else None


def _awaited_phase(graph: Graph, refs: list[Ref]) -> int:
    """The last phase, counted from 1, whose optimizer these must run after. 0 if there is none."""
    marks = {mark: index + 1 for index in range(len(graph.settings)) if (mark := _optimizer_mark(graph, index))}
    return max((marks.get(node, 0) for node in needed_by(refs)), default=0) if marks else 0


def _suffix(index: int) -> str:
    return f"_{index + 1}" if index else ""


def _node(name: str, op: str, location: Location | None, **args: Value) -> Ref:
    return Ref(Node(name, OPS[op], args, location))


def _phase(
    phase: Phase, loss: Ref, settings: dict[str, Value], updates: list[Node], suffix: str, check_loss: bool
) -> TrainingPhase:
    name, location = phase.optimizer
    optimizer = find_word("OptimizerName", name)
    if optimizer is None:
        raise TflError(
            f"there is no optimizer called {name}", location, suggest(name, WORDS["OptimizerName"]), "argument"
        )
    if reserved := settings.keys() & OPS["minimize"].named.keys():
        raise TflError(
            f"{reserved.pop()} is not a setting of the optimizer", location, "move it up, under train", "argument"
        )
    checked = _node(LOSS_CHECK + suffix, "check_numerics", phase.loss.location, tensor=loss) if check_loss else loss
    patterns = [pattern.name for pattern in phase.variables] or None
    update = _node(
        OPTIMIZER_SCOPE + suffix,
        "minimize",
        location,
        loss=checked,
        optimizer=optimizer,
        variables=patterns,
        **settings,
    )
    rate: Value = settings.get("learning_rate", OPTIMIZERS[optimizer].defaults["learning_rate"])
    rate = (
        float(rate)
        if type(rate) in (int, float)
        else _node(f"train/learning_rate{suffix}", "multiply", location, x=rate, y=1.0)  # A float, even if it is whole.
    )
    return TrainingPhase(loss, update, [_runner(node) for node in updates], rate)


def _runner(update: Node) -> Ref:
    """Runs an update without bringing its value to the host."""
    runner = Node(f"{update.name}/run", OPS["group"], {"inputs": [Ref(update)]}, update.location)
    return Ref(runner)


def _is_frozen(update: Node, frozen: Freeze) -> bool:
    target = update.args.get("ref")
    return frozen(update.name) or (isinstance(target, Ref) and frozen(target.name))


def updates_for(loss: Ref, updates: list[Node]) -> list[Node]:
    """Those at the top level, and those under a name prefix from which the loss needs some node."""
    names = {node.owner for node in needed_by([loss]) if not node.is_variable}
    prefixes = {"", *names, *(name[: dot.start()] for name in names for dot in re.finditer(r"\.", name))}
    return [node for node in updates if node.owner.rpartition(".")[0] in prefixes]
