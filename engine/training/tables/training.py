"""Looks at a table, says what it makes of it, and gives the run that trains a model of one column."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tfl.engine.model.model import ModelFiles
from tfl.engine.model.training_folder import TABLE_GRAPH, way
from tfl.engine.program.dtypes import Array
from tfl.engine.training.splits import Split
from tfl.engine.training.tables.graph_text import DESCRIPTION, HELD_OUT, Target, graph_text
from tfl.engine.training.tables.leaks import gives_away
from tfl.engine.training.training_run import TrainingRun
from tfl.graphio.data.examples import Need, in_memory
from tfl.graphio.data.sources import Reader
from tfl.graphio.data.tables.column_kinds import (
    CATEGORY,
    IGNORE,
    KINDS,
    NUMBER,
    Profile,
    decide,
    profile_of,
    share_of_words,
)
from tfl.graphio.data.tables.table import Table
from tfl.graphio.diagnostics import SourceFile, TflError, announce, counted, listed, suggest
from tfl.graphio.files import read_bytes
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.syntax.document import Document, parse_document
from tfl.graphio.text import decode_text
from tfl.graphio.writer import write_text

_LEAST_ROWS, _MOST_CLASSES = 20, 200
_MOST_NUMBERED_CLASSES = 10  # More whole numbers than this are a quantity.
_NO_CLASS = ("na", "n/a", "#n/a", "null", "nan", "?", "\\n", "<na>")  # Unlike "none" or "-", which may be classes.


class TableFiles(ModelFiles):
    """A graph file that is written only once its run has begun, so that a table which is refused replaces nothing."""

    def __init__(self, given: ModelFiles, path: Path, text: str, table: str) -> None:
        roots = (*given.options.roots, Path(os.path.realpath(table)).parent)
        super().__init__(str(path), replace(given.options, roots=roots))
        self.text = text

    def as_written(self, trainable: bool = False) -> Document:
        document = parse_document(SourceFile(self.graph_file, self.text), Path(self.graph_file).parent)
        document.roots = self.roots
        return document

    def on_begun(self) -> None:
        path = Path(self.graph_file)
        if (old := _text_of(path)) not in (None, self.text):  # It may hold the user's edits.
            names = (path.with_suffix(f".previous{f'-{n}' * (n > 1)}.yaml") for n in itertools.count(1))
            kept = next(name for name in names if _text_of(name) in (None, old))
            write_text(kept, old or "", is_update=True)
            announce(f"the graph that {path} held before is kept as {kept}")
        write_text(path, self.text, is_update=True)


@dataclass
class TablePlan:
    files: TableFiles
    columns: list[Profile]  # With the target.
    baseline: dict[str, float]  # The validation figures of always giving the usual answer.

    def summary(self) -> dict[str, Any]:
        kinds = {column.name: column.kind for column in self.columns}
        return {"graph": self.files.graph_file, "columns": kinds, "baseline": self.baseline}


def plan_table(run: TrainingRun, place: Source, target: str | None, chosen: Mapping[str, str], out: Path) -> TablePlan:
    """`chosen` are the kinds that the user has given to columns."""
    reader = Reader(Path(), None, run.overrides.opened)
    if place.file == "-" or place.records is not None:
        raise TflError("the graph names its table, so that must be a file", help="save it first", code="argument")
    table = reader.table(replace(place, columns=(target,) if target else ()))
    if target is None:
        names = listed(map(table.column_name, range(table.width)), most=30)
        raise TflError(
            f"nothing says which column to learn; {place} has {names}", help="pass --target COLUMN", code="argument"
        )
    if not table.header:
        raise TflError(f"the columns of {place} need names", help="give it a header", code="data")
    kinds, (position,) = _chosen_kinds(table, chosen), table.select([target])
    used = table.select(place.columns) or [column for column in range(table.width) if table.header[column]]
    own, values, described = _target(reader, table, position, kinds.get(position))
    columns = [_column(table, column, kinds.get(column), values, own) for column in used if column != position]
    if not (inputs := [column for column in columns if column.kind != IGNORE]):
        raise TflError(f"{place} has no column to learn from", help="choose some with --column NAME=KIND", code="data")
    file = way(Path(os.path.realpath(out)), Path(os.path.realpath(place.file))).as_posix()
    named = replace(place, file=file, location=None)
    own = own._replace(source=replace(own.source, file=file, header=place.header, date_format=None, location=None))
    text = graph_text(table_name(place), named, len(values), inputs, own, run.overrides)
    files = TableFiles(run.files, path := out / TABLE_GRAPH, text, place.file)
    if (old := _text_of(path)) is not None and DESCRIPTION not in old:
        raise TflError(f"{path} is in the way", help="move it, or choose another --out", code="used-folder")
    if run.resume and old is not None:
        asked, files.text = _columns_read(files), old
        if _columns_read(files) != asked:
            message = f"the run in {out} reads another table, target or columns than this one would"
            help = f"go on with it by tfl train {out} --resume, or start afresh with --overwrite"
            raise TflError(message, help=help, code="used-folder")
    return TablePlan(files, [described, *columns], _baseline(values, len(own.classes)))


def _text_of(path: Path) -> str | None:
    return decode_text(read_bytes(path), str(path)) if path.exists() else None


def _columns_read(files: TableFiles) -> object:
    section = files.as_written().train
    return section and {name: (x.file, x.key, x.columns, x.classes) for name, x in section.data.items()}


def table_name(place: Source) -> str:
    return Path(place.file).name.partition(".")[0] or "table"


def _chosen_kinds(table: Table, chosen: Mapping[str, str]) -> dict[int, str]:
    for kind in (kind for kind in chosen.values() if kind not in KINDS):
        raise TflError(f"a column is {listed(KINDS, 'or')}, and not {kind}", help=suggest(kind, KINDS), code="argument")
    return dict(zip(table.select(list(chosen)), chosen.values(), strict=True))


def _column(table: Table, position: int, kind: str | None, values: Array, target: Target) -> Profile:
    decide(column := profile_of(table, position), kind, table.grid.name)
    if column.kind != IGNORE and gives_away(column.keys, values, bool(target.classes)):
        help = f"if it is not known when you predict, leave it out with --column '{column.name}=ignore'"
        announce(f"{column.name} alone gives {target.name} away", help)
    column.keys = column.keys if column.kind == CATEGORY else np.empty(0)  # A large table's would fill the memory.
    return column


def _target(reader: Reader, table: Table, position: int, kind: str | None) -> tuple[Target, Array, Profile]:
    """Also gives each row's number or class number, with NaN for a gap."""
    if kind not in (None, NUMBER, CATEGORY):
        raise TflError(f"the target can be a {NUMBER} or a {CATEGORY}, and not {kind}", code="argument")
    column = profile_of(table, position)
    is_asked = kind is not None
    if kind is None:
        known = column.keys[~np.isnan(column.keys)]
        is_few = column.distinct <= (_MOST_NUMBERED_CLASSES if (known == np.rint(known)).all() else 2)
        kind = NUMBER if share_of_words(column) < 0.5 and not is_few else CATEGORY
    spelled = _gap_words(table, position) if kind == CATEGORY and not is_asked else ()
    gaps = (*(table.source.missing or ()), *spelled)
    source = replace(
        table.source, columns=(column.name,), classes=kind == CATEGORY, missing=gaps or None, skip_gaps=True
    )
    values = (
        in_memory(reader.open(replace(source, learnt={}), need := Need(shape=(None,)))).reshape(-1).astype(np.float64)
    )
    classes, known = need.classes.get("0", []), values[~np.isnan(values)]
    if len(known) < _LEAST_ROWS:
        message = (
            f"{counted(len(known), 'row')} of {table.grid.name} give {column.name}, and learning takes {_LEAST_ROWS}"
        )
        raise TflError(message, code="data")
    if np.isinf(known).any():
        place = table.place(int(np.isinf(values).argmax()))
        raise TflError(f"row {place.line}, {table.described(position)} is infinite", place, "correct it", "data")
    if np.ptp(known) == 0:
        raise TflError(f"every row has the same {column.name}, so there is nothing to learn", code="data")
    if len(classes) > min(_MOST_CLASSES, len(known) // 2):
        message = f"{column.name} has {len(classes):,} classes in {len(known):,} rows, such as {classes[0]!r}"
        help = (
            f"a table's model has up to {_MOST_CLASSES}, with two rows each; if these are amounts, save them as numbers"
        )
        raise TflError(message, help=help, code="data")
    column.kind, column.reason = (
        "target",
        f"{len(classes)} classes: {listed(classes, most=5)}" if classes else "a number",
    )
    if spelled:
        help = f"if that is a class, pass --column '{column.name}=category'"
        announce(f"{listed(map(repr, spelled))} in {column.name} is taken as a gap", help)
    is_coarse = not classes and np.abs(known).max() * np.finfo(np.float32).eps > known.std() / 1000
    return Target(source, column.name, classes, float(known[0]) if is_coarse else 0), values, column


def _gap_words(table: Table, position: int) -> list[str]:
    """The words by which a column of classes marks its gaps."""
    distinct, codes = table.texts([position])
    cells = {distinct[code].strip() for code in np.unique(codes).tolist()}
    return sorted(cell for cell in cells if cell.lower() in _NO_CLASS)


def _baseline(values: Array, class_count: int) -> dict[str, float]:
    taught, held = (part[~np.isnan(part)] for part in map(values.__getitem__, Split(HELD_OUT, True).parts(len(values))))
    if not class_count:
        errors = held - taught.mean()
        return {"rmse": math.sqrt(np.mean(np.square(errors))), "mae": float(np.mean(np.abs(errors)))}
    shares = np.bincount(taught.astype(np.int64), minlength=class_count) / len(taught)
    log_loss = -np.mean(np.log(np.maximum(shares[held.astype(np.int64)], 1e-15)))
    return {"log_loss": float(log_loss), "accuracy": float(np.mean(held == shares.argmax()))}
