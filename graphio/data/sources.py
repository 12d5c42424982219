"""Opens a data source, whatever its format."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfl.graphio.data.cells import clean, decimal_marks, number_of
from tfl.graphio.data.columns import column_values, read_columns
from tfl.graphio.data.file_bytes import binary_format, file_contents
from tfl.graphio.data.grid import Grid
from tfl.graphio.data.literals import array_of
from tfl.graphio.data.separators import read_grid
from tfl.graphio.data.tables import is_column_number, read_table
from tfl.graphio.data.tensors import BINARY_SUFFIXES, Array, format_suffix, looks_like_json, native, parse_tensors, pick
from tfl.graphio.diagnostics import Location, SourceFile, TflError, suggest
from tfl.graphio.files import confined_path
from tfl.graphio.syntax.classes import Classes
from tfl.graphio.syntax.train_section import Source, read_source, split_key
from tfl.graphio.text import decode_text, text_pieces

TABLE_SUFFIXES = (".csv", ".tsv")
Grids = dict[tuple[object, ...], Grid]  # Tables that are split already, by their file and how they were split.


def parse_source(text: str, origin: str) -> Source:
    """A source on the command line: `FILE`, `FILE:KEY` or `{file: FILE, ...}`."""
    if text.startswith("{"):
        from tfl.graphio.syntax.yaml_reader import read_tree

        if tree := read_tree(SourceFile(origin, text)):
            return read_source(tree)
    return Source(*split_key(text), location=Location(SourceFile(origin, text), 1, 1, len(text)))


def open_source(
    source: Source,
    folder: Path,
    as_text: bool,
    classes: Classes,
    roots: Sequence[Path] | None = None,
    grids: Grids | None = None,
) -> Array:
    """The source's values, with examples along the first axis. Text is turned into class numbers unless `as_text`.

    With `roots`, it must lie below one of them, `folder` or the working directory. Sources that share `grids` split a
    table once.
    """
    try:
        values = _read(source, _path_of(source, folder, roots), as_text, classes, {} if grids is None else grids)
        if values.dtype.kind in "TUS" and not as_text:
            values = _numbers_for_text(native(values), source, classes)
        return _windows(values, source, source.window) if source.window else values
    except TflError as error:
        raise error.at(source.location) from None


def read_contents(path: Path) -> dict[str, Array]:
    """A table's columns, or a file's one tensor, by name. Empty for a file of named tensors."""
    data = file_contents(path)
    if binary_format(data) in ("npy", "idx"):
        return {Path(path.name.removesuffix(".gz")).stem: native(pick(parse_tensors(data, str(path)), str(path), None))}
    if format_suffix(path) not in TABLE_SUFFIXES:
        return {}
    source = Source(str(path))
    return column_values(read_table(read_grid(text_pieces(bytes(data), str(path)), str(path), source), source))


def _path_of(source: Source, folder: Path, roots: Sequence[Path] | None) -> str:
    if source.file == "-":
        return "-"
    if roots is None:  # After `NAME=@`, the shell leaves a ~ as it is.
        return str(folder / (Path.home() / source.file[2:] if source.file.startswith("~/") else source.file))
    return str(confined_path(source.file, folder, roots))


def _read(source: Source, path: str, as_text: bool, classes: Classes, grids: Grids) -> Array:
    key = (path, source.key, source.window, source.encoding, source.separator, source.quotes)
    found = grids.get(key) or _parse(source, path)
    if not isinstance(found, Grid):
        return found
    grids[key] = found
    return read_columns(read_table(found, source), as_text, classes)


def _parse(source: Source, path: str) -> Array | Grid:
    data, name = file_contents(path), "standard input" if path == "-" else path
    suffix = format_suffix(path)
    is_json = suffix not in TABLE_SUFFIXES and not source.window and looks_like_json(data)
    if binary_format(data) or suffix in (*BINARY_SUFFIXES, ".json") or is_json:
        if source.encoding and not binary_format(data):
            data = decode_text(bytes(data), name, source.encoding).encode(errors="replace")
        values = pick(parse_tensors(data, name), name, source.key)
        return _numbered_columns(values, source) if source.columns else values
    if source.key is not None:
        help = f"for a table's column, write {{file: {source.file}, columns: [{source.key}]}}"
        raise TflError(f"{name} has no entry called {source.key}", help=help, code="data")
    if source.window and suffix not in TABLE_SUFFIXES:
        return np.frombuffer(data, np.uint8)
    data = bytes(data)  # Lets go of a mapping.
    return read_grid(text_pieces(data, name, source.encoding), name, source)


def _numbered_columns(values: Array, source: Source) -> Array:
    if values.ndim != 2 or not all(is_column_number(str(name), values.shape[1]) for name in source.columns):
        raise TflError(
            f"{source} has shape {list(values.shape)}, so columns must be numbers from 0 that fit it", code="data"
        )
    return values[:, [int(name) for name in source.columns]]


def _numbers_for_text(values: Array, source: Source, classes: Classes) -> Array:
    """Class numbers, unless the text is numbers in quotes."""
    items = values.ravel().tolist()
    distinct = dict.fromkeys(items)
    if "0" not in classes and all("." in decimal_marks(clean(item)) for item in distinct):
        return array_of([number_of(clean(item)) for item in items], str(source)).reshape(values.shape)
    number = {name: i for i, name in enumerate(classes.setdefault("0", sorted(distinct)))}
    for name in (name for name in distinct if name not in number):
        message = f"element {items.index(name)} of {source} is {name!r}, a class that training did not see"
        raise TflError(message, help=suggest(name, number), code="data")
    return np.array([number[name] for name in items], np.int64).reshape(values.shape)


def _windows(values: Array, source: Source, window: int) -> Array:
    if values.ndim == 0 or values.size != len(values):
        raise TflError(
            f"window needs a one-dimensional source, and {source} has shape {list(values.shape)}", code="data"
        )
    count = (len(values) - source.offset) // window
    if count <= 0:
        raise TflError(f"{source} has {len(values)} elements, too few for a window of {window}", code="data")
    return values.reshape(-1)[source.offset : source.offset + count * window].reshape(count, window)
