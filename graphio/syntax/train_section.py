"""The `train` section of a graph file."""

from __future__ import annotations

from dataclasses import dataclass, field

from tfl.graphio.diagnostics import Location, TflError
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
)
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
    if "shuffle" in entries:
        section.shuffle = fields.boolean(entries["shuffle"], "shuffle")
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
