"""The `train` section of a graph file."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tfl.graphio.diagnostics import Location, TflError, listed, suggest
from tfl.graphio.syntax import fields
from tfl.graphio.syntax.data_source import Source, read_source
from tfl.graphio.syntax.definitions import read_expression
from tfl.graphio.syntax.expressions import Expression
from tfl.graphio.syntax.fields import Reference
from tfl.graphio.syntax.tree import Mapping, Scalar, Tree

PHASE_KEYS = ("loss", "variables", "optimizer")
TRAIN_KEYS = (
    *PHASE_KEYS,
    *("metrics", "freeze", "phases", "data", "validation", "batch_size", "epochs", "steps", "shuffle", "summaries"),
    *("early_stopping", "precision", "group_by_length", "drop_remainder"),
)
TRAINING_PRECISIONS = ("float32", "bfloat16")
DEFAULT_OPTIMIZER = "sgd"
DEFAULT_BATCH_SIZE = 32


@dataclass
class Phase:
    """One loss and how it is minimized."""

    loss: Reference
    variables: tuple[Reference, ...]
    optimizer: Reference
    settings: dict[str, Expression]
    written: dict[str, str]  # The settings as text.


@dataclass
class EarlyStopping:
    location: Location
    monitor: str = "loss"
    patience: int = 0  # As in Keras.
    min_delta: float = 0.0
    mode: str | None = None


@dataclass
class TrainSection:
    location: Location
    phases: list[Phase]
    metrics: tuple[Reference, ...] = ()
    freeze: tuple[Reference, ...] = ()
    summaries: tuple[Reference, ...] = ()
    data: dict[str, Source] = field(default_factory=dict)
    validation: dict[str, Source] = field(default_factory=dict)
    held_out_share: float = 0.0
    batch_size: int | None = None
    epochs: int | None = None
    steps: int | None = None
    shuffle: bool = True
    group_by_length: bool = False
    drop_remainder: bool = False
    early_stopping: EarlyStopping | None = None
    precision: str | None = None


def read_train_section(tree: Tree) -> TrainSection:
    train = fields.mapping(tree, "train", TRAIN_KEYS)
    entries = {key: value for key, value in train.entries.items() if not fields.is_null(value)}
    for one, other in (("loss", "phases"), ("variables", "phases"), ("epochs", "steps")):
        if one in entries and other in entries:
            raise TflError(f"train has both {one} and {other}", train.keys[other], "keep one of them", "format")
    phases = [fields.mapping(item, "a phase", PHASE_KEYS) for item in fields.items(entries.get("phases"))]
    section = TrainSection(
        train.location,
        [_read_phase(phase, entries.get("optimizer")) for phase in phases or [train]],
        fields.references(entries.get("metrics"), "metrics"),
        fields.references(entries.get("freeze"), "freeze"),
        fields.references(entries.get("summaries"), "summaries"),
    )
    for key in ("batch_size", "epochs", "steps"):
        if key in entries:
            setattr(section, key, fields.integer(entries[key], key, 1))
    for key in ("shuffle", "group_by_length", "drop_remainder"):
        if key in entries:
            setattr(section, key, fields.boolean(entries[key], key))
    if "precision" in entries:
        section.precision = fields.text(entries["precision"], "precision")
        if section.precision not in TRAINING_PRECISIONS:
            raise fields.wrong_value(entries["precision"], "precision", " or ".join(TRAINING_PRECISIONS))
    if "early_stopping" in entries:
        figures = ["loss", *(name for name, _ in section.metrics), *(p.loss.name for p in section.phases if phases[1:])]
        section.early_stopping = _read_early_stopping(entries["early_stopping"], figures)
    if "data" in entries:
        section.data = _read_sources(entries["data"], "data")
    match entries.get("validation"):
        case Mapping() as sources:
            section.validation = _read_sources(sources, "validation")
        case Scalar(int() | float() as share) if 0 <= share < 1:
            section.held_out_share = share
        case wrong if wrong is not None:
            raise fields.wrong_value(wrong, "validation", "a mapping like data, or a share between 0 and 1")
    return section


def _read_early_stopping(tree: Tree, figures: list[str]) -> EarlyStopping:
    entries = fields.mapping(tree, "early_stopping", ("monitor", "patience", "min_delta", "mode")).entries
    rule = EarlyStopping(tree.location)
    if monitor := entries.get("monitor"):
        name = fields.text(monitor, "monitor")
        rule.monitor = name if name in figures else name.removeprefix("val_")  # Keras's spelling.
        if rule.monitor not in figures:
            message = f"monitor names {name}, which is neither the loss nor listed under metrics"
            raise TflError(message, monitor.location, suggest(name, figures), "unknown-name")
    if "patience" in entries:
        rule.patience = fields.integer(entries["patience"], "patience", 0)
    match entries.get("min_delta"):
        case Scalar(int() | float() as delta) if 0 <= delta < math.inf:
            rule.min_delta = delta
        case wrong if wrong is not None:
            raise fields.wrong_value(wrong, "min_delta", "a number of at least 0")
    if mode := entries.get("mode"):
        rule.mode = fields.text(mode, "mode")
        if rule.mode not in ("min", "max"):
            raise fields.wrong_value(mode, "mode", "min or max")
    return rule


def _read_phase(phase: Mapping, default_optimizer: Tree | None) -> Phase:
    if fields.is_null(phase.entries.get("loss")):
        raise TflError("train needs a loss", phase.location, "add `loss: NODE`, naming a scalar node", "format")
    loss = Reference(fields.text(phase.entries["loss"], "loss"), phase.entries["loss"].location)
    optimizer = phase.entries.get("optimizer", default_optimizer)
    settings: dict[str, Expression] = {}
    written: dict[str, str] = {}
    if isinstance(optimizer, Mapping):
        if "name" not in optimizer.entries:
            help = "write {name: adam, learning_rate: 1e-3}"
            raise TflError("the optimizer needs a name", optimizer.location, help, "format")
        settings = {key: read_expression(value) for key, value in optimizer.entries.items() if key != "name"}
        written = {key: str(value.value) for key in settings if isinstance(value := optimizer.entries[key], Scalar)}
        optimizer = optimizer.entries["name"]
    if optimizer is None:
        name = Reference(DEFAULT_OPTIMIZER, phase.location)
    else:
        name = Reference(fields.text(optimizer, "optimizer"), optimizer.location)
    return Phase(loss, fields.references(phase.entries.get("variables"), "variables"), name, settings, written)


def _read_sources(tree: Tree, what: str) -> dict[str, Source]:
    return {name: read_source(value) for name, value in fields.mapping(tree, what).entries.items()}


def require_training_precision(precision: str | None) -> None:
    if precision not in (None, *TRAINING_PRECISIONS):
        message = f"training takes the precision {listed(TRAINING_PRECISIONS, 'or')}, and not {precision}"
        raise TflError(message, help="int8 is for weights that a step does not write", code="argument")
