"""The `train` section of a graph file."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tfl.graphio.diagnostics import Location, TflError
from tfl.graphio.syntax import fields
from tfl.graphio.syntax.definitions import read_expression
from tfl.graphio.syntax.expressions import Expression
from tfl.graphio.syntax.fields import Reference
from tfl.graphio.syntax.tree import Mapping, Scalar, Tree
from tfl.graphio.text import is_encoding

PHASE_KEYS = ("loss", "variables", "optimizer")
TRAIN_KEYS = (
    *PHASE_KEYS,
    *("metrics", "freeze", "phases", "data", "validation", "batch_size", "epochs", "steps", "shuffle", "summaries"),
)
_COLUMN_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")
DEFAULT_OPTIMIZER = "sgd"
DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Source:
    """Where a placeholder's values come from."""

    file: str
    key: str | None = None
    columns: tuple[str | int, ...] = ()  # Text in quotes stays text, even if it is digits.
    header: bool | None = None
    fill: str | None = None
    window: int | None = None
    offset: int = 0
    decimal: str | None = None
    missing: tuple[str, ...] | None = None
    encoding: str | None = None
    separator: str | None = None
    quotes: bool | None = None
    tidy: bool | None = None
    location: Location | None = None

    @property
    def names(self) -> list[str]:
        """The columns that only a header can name."""
        return [name for name in self.columns if isinstance(name, str) and not name.isdecimal()]

    def __str__(self) -> str:
        return self.file if self.key is None else f"{self.file}:{self.key}"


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


def read_source(tree: Tree) -> Source:
    if not isinstance(tree, Mapping):
        return Source(*split_key(fields.text(tree, "a data source")), location=tree.location)
    entries = fields.mapping(tree, "a data source", SOURCE_KEYS).entries
    if "file" not in entries:
        raise TflError("a data source needs a file", tree.location, "write {file: table.csv, columns: [a]}", "format")
    if "offset" in entries and "window" not in entries:
        raise TflError("offset shifts windows, and there is no window", tree.keys["offset"], "add window", "format")
    file, key = split_key(fields.text(entries["file"], "file"))
    given = {name: read(entries[name], name) for name, read in _SOURCE_FIELDS.items() if name in entries}
    return Source(file, **{"key": key, **given}, location=tree.location)


def _columns(tree: Tree, what: str) -> tuple[str | int, ...]:
    names = [reference.name for reference in fields.references(tree, what)]
    are_bare = [isinstance(item, Scalar) and not item.quoted for item in fields.items(tree)]
    return tuple(
        int(name) if is_bare and _COLUMN_NUMBER.fullmatch(name) else name
        for name, is_bare in zip(names, are_bare, strict=True)
    )


def _text_that(is_right: Callable[[str], bool], expected: str) -> Callable[[Tree, str], str]:
    def read(tree: Tree, what: str) -> str:
        if not is_right(text := fields.text(tree, what)):
            raise fields.wrong_value(tree, what, expected)
        return text

    return read


_SOURCE_FIELDS: dict[str, Callable[[Tree, str], Any]] = {
    "key": fields.text,
    "columns": _columns,
    "window": lambda tree, what: fields.integer(tree, what, 1),
    "offset": lambda tree, what: fields.integer(tree, what, 0),
    "header": fields.boolean,
    "fill": fields.text,
    "decimal": _text_that(lambda text: text in (".", ","), "'.' or ','"),
    "missing": lambda tree, what: tuple(word.name for word in fields.references(tree, what)),
    "encoding": _text_that(is_encoding, "the name of an encoding, such as cp1251 or shift_jis"),
    "separator": _text_that(
        lambda text: text == "\t" or (len(text) == 1 and text.isprintable() and text not in '"\\'),
        'one character, such as ";" or "\\t"',
    ),
    "quotes": fields.boolean,
    "tidy": fields.boolean,
}
SOURCE_KEYS = ("file", *_SOURCE_FIELDS)


def split_key(text: str) -> tuple[str, str | None]:
    """Splits `FILE:KEY`, leaving alone the colons of drive letters and of keys such as `parts:1`."""
    match = re.fullmatch(r"(.+?\.(?:npz|safetensors|json|csv|tsv)(?:\.gz)?):(.+)", text, re.IGNORECASE)
    return (match[1], match[2]) if match else (text, None)
