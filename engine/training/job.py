"""A training job, with everything checked that can be before its first step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tfl.engine.graph.nodes import Graph, Ref, error_at
from tfl.engine.graph.objective import Objective, require_train_section
from tfl.engine.inference.dataset import Dataset
from tfl.engine.inference.evaluation import measures, not_means
from tfl.engine.model.recipe import adopt
from tfl.engine.model.run_record import Record, run_record
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.ir import Tensor
from tfl.engine.program.static_values import constant_value
from tfl.engine.runtime.feeds import declared_shape
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.lowering.traces import Traces
from tfl.engine.runtime.session import Session
from tfl.engine.training.job_sources import located_sources, open_dataset
from tfl.engine.training.overrides import Overrides
from tfl.engine.training.previews import Preview, preview
from tfl.engine.training.splits import Split
from tfl.engine.training.steps import training_mode
from tfl.engine.training.stopping import direction_in
from tfl.graphio.data.checkpoints import Checkpoint
from tfl.graphio.diagnostics import Diagnostic, TflError, counted, listed, warning
from tfl.graphio.syntax.train_section import DEFAULT_BATCH_SIZE, Phase

_MOST_FAULTS = 100
Warn = Callable[[Diagnostic], None]


@dataclass
class Job:
    graph: Graph
    objective: Objective
    data: Dataset
    validation: Dataset | None
    batch_size: int
    steps: int | None  # One of these two is set.
    epochs: int | None
    without_gradient: list[str]
    unwritten: set[str]  # The variables that no training step changes.
    pooled: list[str]  # The metrics that are no means over examples.
    stopping_mode: str | None  # Whether the figure that early stopping watches is best at its `min` or its `max`.
    origins: Record  # Where the data came from, and the share of it that was held out.
    test: Dataset | None = None  # Of a fold. Nothing is decided by it.

    @property
    def has_whole_batches(self) -> bool:
        is_asked = self.objective.section.drop_remainder and len(self.data) >= self.batch_size
        return is_asked or bool(self.data.fixed_batch_size)

    @property
    def steps_per_epoch(self) -> int:
        return ceil_div(self.data.usable(self.batch_size, self.has_whole_batches), self.batch_size)

    def faults(self) -> list[Diagnostic]:
        return _faults(self.data, self.validation)

    def require_an_update(self, steps: int) -> None:
        """Accumulated gradients change nothing until the last of their steps."""
        for phase in self.objective.phases:
            given = phase.update.node.args.get("gradient_accumulation_steps")
            count = (
                constant_value(given.checked) if isinstance(given, Ref) and isinstance(given.checked, Tensor) else given
            )
            if isinstance(count, int | np.ndarray) and 0 < steps < count:
                message = f"a run of {counted(steps, 'step')} would train nothing, since an update takes {count}"
                raise error_at(
                    phase.update.node, message, "train longer, or lower gradient_accumulation_steps", "argument"
                )

    def record(self, seed: int, learning_rate: float | None) -> Record:
        """`learning_rate` is the command line's."""
        given = {} if learning_rate is None else {"learning_rate": str(learning_rate)}
        optimizers = [_described(phase, given) for phase in self.objective.section.phases]
        return run_record(self.graph.document, seed) | {
            "optimizer": ", then ".join(optimizers),
            "learning_rate": learning_rate,
            "batch_size": self.batch_size,
            "data": self.data.fingerprints(),
            **self.origins,
            **self._for_comparing(),
        }

    def _for_comparing(self) -> Record:
        """For `tfl runs`: the graph's name and its top-level numbers."""
        graph, section = self.graph, self.objective.section
        nodes = {name: ref.node for name in graph.top_level if (ref := graph.find(name))}
        values = {name: node.args["value"] for name, node in nodes.items() if node.op.name == "literal"}
        numbers = {name: str(value) for name, value in values.items() if isinstance(value, int | float)}
        frozen = {"freeze": ",".join(self.objective.frozen.patterns)} if section.freeze else {}
        return {"graph": graph.document.name, "values": numbers | frozen}

    def unreached(self, severity: str) -> list[Diagnostic]:
        """A diagnostic for each trained variable that no gradient reaches."""
        help = "look for stop_gradient, argmax, rounding or an integer on the way, or freeze it"
        found = [
            error_at(self.graph.variables[name], f"no gradient of the loss reaches {name}", help, "no-gradient").first
            for name in self.without_gradient
        ]
        return [replace(diagnostic, severity=severity) for diagnostic in found]


def _faults(data: Dataset, validation: Dataset | None) -> list[Diagnostic]:
    """Of the pictures and sounds that cannot be read. It reads them all."""
    found = data.faults() + (validation.faults() if validation and validation.columns is not data.columns else [])
    more = Diagnostic(f"{len(found) - _MOST_FAULTS:,} more files cannot be read", code="data")
    return [*found[:_MOST_FAULTS], more] if len(found) > _MOST_FAULTS else found


@contextlib.contextmanager
def naming_all_faults(data: Dataset, validation: Dataset | None) -> Iterator[None]:
    """An error about one file becomes one about all such files, so that mending them takes one round."""
    try:
        yield
    except TflError as error:
        faults = _faults(data, validation) if error.first.code in ("damaged", "data", "file") else []
        raise TflError.of(faults) if any(fault.message == error.first.message for fault in faults) else error from None


def _described(phase: Phase, given: Mapping[str, str]) -> str:
    settings = ", ".join(f"{key}={text}" for key, text in sorted({**phase.written, **given}.items()))
    return f"{phase.optimizer.name.lower()}({settings})"


def batch_size_for(graph: Graph, data: Dataset, given: int | None, what: str = "data") -> int:
    fixed, asked = data.fixed_batch_size, given or require_train_section(graph).batch_size
    if fixed is None:
        return asked or DEFAULT_BATCH_SIZE
    help = "name the placeholders' first dimension, as in [batch, ...]"
    if asked not in (None, fixed) or not 0 < fixed <= len(data):
        cause = (
            f"the batch size is {asked}"
            if asked not in (None, fixed)
            else f"the {what} has {counted(len(data), 'example')}"
        )
        raise TflError(
            f"the placeholders take exactly {fixed} examples, and {cause}",
            require_train_section(graph).location,
            help,
            "data",
        )
    return fixed


def check_data(
    graph: Graph, data: Dataset, fetches: Sequence[Ref], batch_size: int, mode: Mode, session: Session | None = None
) -> Preview:
    """Traces the step for a real batch, and checks every index and label in the data against it."""
    found = preview(graph, fetches, data.take(data.rows[:batch_size]), mode, session)
    data.check_bounds(found.bounds)
    return found


def plan_job(
    graph: Graph, objective: Objective, overrides: Overrides, warn: Warn, session: Session | None = None
) -> Job:
    """The document's class lists and inputs are used, and completed. `session` is the one that will run the job."""
    section, measured = objective.section, list(measures(graph).values())
    document, mode = graph.document, _stopping_mode(graph, overrides)
    is_split = not section.validation and not overrides.validation
    fold = overrides.fold  # A fold's run needs a share for validation only if that decides when it stops.
    split = Split(section.held_out_share * (is_split and (not fold or bool(mode))), section.shuffle, fold=fold)
    sources = located_sources(graph, section.data, overrides.data, overrides, document.inputs)
    data = open_dataset(graph, sources, [*objective.all_fetches, *measured], "data", split, True)
    document.inputs = document.inputs | {name: source for name, (source, _) in sources.items()}
    test = fold and replace(data, rows=fold.test)
    data, validation = split.of(data) if split.holds_out else (data, None)
    validation = validation or None
    if held_out := located_sources(graph, section.validation, overrides.validation, overrides, document.inputs):
        validation = open_dataset(graph, held_out, measured, "validation", Split(), True)
    batch_size = batch_size_for(graph, data, overrides.batch_size)
    data = replace(data, grouped_by=batch_size) if section.group_by_length else data
    if dropped := len(data) - data.usable(batch_size):
        message = f"the placeholders take exactly {batch_size} examples, so the last {dropped} of the data are dropped"
        warn(warning(message, help="name the placeholders' first dimension, as in [batch, ...]", code="dropped"))
    with naming_all_faults(data, validation):
        previews = [
            check_data(graph, data, objective.fetches(i), batch_size, training_mode(objective), session)
            for i in range(len(objective.phases))
        ]
        if validation:
            size = batch_size_for(graph, validation, batch_size, "validation data")
            check_data(graph, validation, measured, size, Mode(), session)
    steps, epochs = (
        (overrides.steps, overrides.epochs)
        if overrides.epochs or overrides.steps is not None
        else (section.steps, section.epochs)
    )
    idle = [name for step in previews for name in step.without_gradient]
    written = {name for step in previews for name in (graph.variables if step.written is None else step.written)}
    unwritten = graph.variables.keys() - written
    epochs = None if steps is not None else epochs or 1
    pooled = _pooled_metrics(graph, data, session.traces if session else Traces())
    origins = {"sources": overrides.recorded(document.data_folder), "held_out": split.share}
    origins |= {"held_out": 0, "fold": fold.checksum} if fold else {}
    return Job(
        graph, objective, data, validation, batch_size, steps, epochs, idle, unwritten, pooled, mode, origins, test
    )


def _pooled_metrics(graph: Graph, data: Dataset, traces: Traces) -> list[str]:
    if not (metrics := dict(require_train_section(graph).metrics)):
        return []
    key = "pooled", [(ref.name, x.dtype, x.shape) for ref, x in data.sample.items()], len(data), data.is_ragged
    return traces.facts_or(key, lambda: [name for name in not_means(graph, data) if name in metrics])


def _stopping_mode(graph: Graph, overrides: Overrides) -> str | None:
    section = require_train_section(graph)
    if (rule := section.early_stopping) is None:
        return None
    if not (section.validation or section.held_out_share or overrides.validation):
        help = "add validation under train, such as validation: 0.2"
        raise TflError("early_stopping watches the validation data, and there is none", rule.location, help, "format")
    if rule.monitor != "loss" and declared_shape(graph.require(rule.monitor, "monitor")):
        raise TflError(f"monitor needs one number, and {rule.monitor} is several", rule.location, code="shape")
    if (mode := rule.mode or direction_in(graph, rule.monitor)) is None:
        message = f"early_stopping cannot tell whether {rule.monitor} should fall or rise"
        raise TflError(message, rule.location, "add mode: min or mode: max", "format")
    return mode


def plan_fine_tuning(
    session: Session, objective: Objective, overrides: Overrides, restored: Checkpoint, is_whole: bool, warn: Warn
) -> Job:
    """A model that is restored whole keeps what it learnt if the data fits that. A new head may have new classes."""
    graph, document = session.graph, session.graph.document
    own = document.classes, document.inputs
    adopt(document, restored)
    inherited = document.classes
    # Ids mean nothing under another vocabulary, so that stays with the weights which were trained on it.
    words = {
        name: inherited[name] for name, source in document.inputs.items() if source.vocabulary and name in inherited
    }
    if is_whole and (inherited or restored.state.get("inputs")):
        with contextlib.suppress(TflError):
            return plan_job(graph, objective, overrides, warn, session)
    document.classes, document.inputs = words | own[0], own[1]
    session.forget_plans()  # Whatever it has traced has the inherited classes.
    job = plan_job(graph, objective, overrides, warn, session)
    if changed := [name for name, classes in document.classes.items() if inherited.get(name, classes) != classes]:
        message = f"the classes or columns of {listed(changed)} are numbered afresh, and not as in the restored run"
        warn(warning(message, help="to choose their numbers, list them under classes: in the graph", code="classes"))
    return job
