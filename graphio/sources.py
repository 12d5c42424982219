"""Opens a data source, whatever its format."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tfl.graphio.columns import Classes, read_columns
from tfl.graphio.diagnostics import Location, SourceFile, TflError
from tfl.graphio.files import decode_text
from tfl.graphio.tables import read_table
from tfl.graphio.tensors import Array, binary_format, file_contents, parse_tensors, pick
from tfl.graphio.train_section import Source, read_source, split_key
from tfl.graphio.tree import read_tree

_TENSOR_SUFFIXES = (".npy", ".npz", ".safetensors", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")


def parse_source(text: str, origin: str) -> Source:
    """A source on the command line: `FILE`, `FILE:KEY` or `{file: FILE, ...}`."""
    tree = read_tree(SourceFile(origin, text)) if text.startswith("{") else None
    return (
        read_source(tree)
        if tree
        else Source(*split_key(text), location=Location(SourceFile(origin, text), 1, 1, len(text)))
    )


def open_source(source: Source, folder: Path, as_text: bool, classes: Classes) -> Array:
    """The source's values, with examples along the first axis. Text is turned into class numbers unless `as_text`."""
    try:
        values = _read(source, "-" if source.file == "-" else str(folder / source.file), as_text, classes)
        if values.dtype.kind in "TUS" and not as_text:
            values = _class_numbers(values.astype("T"), source, classes)
        return _windows(values, source, source.window) if source.window else values
    except TflError as error:
        raise error.at(source.location) from None


def _read(source: Source, path: str, as_text: bool, classes: Classes) -> Array:
    if "\0" in path:
        raise TflError(f"{source.file!r} is not a file name", code="path")
    data, name = file_contents(path), "standard input" if path == "-" else path
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    looks_like_json = (
        suffix not in _TABLE_SUFFIXES and not source.window and bytes(data[:64]).lstrip()[:1] in (b"[", b"{")
    )
    if binary_format(data) or suffix in _TENSOR_SUFFIXES or looks_like_json:
        values = pick(parse_tensors(data, name), name, source.key)
        return _numbered_columns(values, source) if source.columns else values
    if source.window and suffix not in _TABLE_SUFFIXES:
        return np.frombuffer(data, np.uint8)
    table = read_table(SourceFile(name, decode_text(bytes(data), name)), source.columns, source.header)
    return read_columns(table, source, as_text, classes)


def _numbered_columns(values: Array, source: Source) -> Array:
    if values.ndim != 2 or not all(name.isdecimal() and int(name) < values.shape[1] for name in source.columns):
        raise TflError(
            f"{source} has shape {list(values.shape)}, so columns must be numbers from 0 that fit it", code="data"
        )
    return values[:, [int(name) for name in source.columns]]


def _class_numbers(values: Array, source: Source, classes: Classes) -> Array:
    names = classes.setdefault("0", sorted(set(values.ravel().tolist())))
    number = {name: i for i, name in enumerate(names)}
    for position, name in enumerate(values.ravel().tolist()):
        if name not in number:
            raise TflError(
                f"element {position} of {source} is {name!r}, a class that training did not see", code="data"
            )
    return np.array([number[name] for name in values.ravel().tolist()], np.int64).reshape(values.shape)


def _windows(values: Array, source: Source, window: int) -> Array:
    if values.ndim == 0 or values.size != len(values):
        raise TflError(
            f"window needs a one-dimensional source, and {source} has shape {list(values.shape)}", code="data"
        )
    count = (len(values) - source.offset) // window
    if count <= 0:
        raise TflError(f"{source} has {len(values)} elements, too few for a window of {window}", code="data")
    return values.reshape(-1)[source.offset : source.offset + count * window].reshape(count, window)
