"""Opens a data source, whatever its format."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tfl.graphio.data.examples import Need, Values, in_memory
from tfl.graphio.data.folders import FileList, folder_labels, kind_of, list_folder
from tfl.graphio.data.media.sounds import Sounds, is_wav, parse_wav, shaped
from tfl.graphio.data.tables.cells import clean, decimal_marks, number_of
from tfl.graphio.data.tables.columns import column_values, read_columns
from tfl.graphio.data.tables.grid import Grid
from tfl.graphio.data.tables.headers import holds_names
from tfl.graphio.data.tables.records import RECORD_SUFFIXES, is_parquet, record_grids
from tfl.graphio.data.tables.separators import read_grid
from tfl.graphio.data.tables.table import Table, is_column_number, read_table
from tfl.graphio.data.tensors.file_bytes import Contents, binary_format, file_contents
from tfl.graphio.data.tensors.literals import array_of
from tfl.graphio.data.tensors.readers import (
    BINARY_SUFFIXES,
    Array,
    format_suffix,
    looks_like_json,
    native,
    parse_tensors,
    pick,
)
from tfl.graphio.data.text.tokenizer import Texts
from tfl.graphio.data.text.tokens import Tokens
from tfl.graphio.data.windows import check_order, windows_of
from tfl.graphio.diagnostics import Location, SourceFile, TflError, suggest
from tfl.graphio.files import confined_path, read_bytes, require_inside
from tfl.graphio.syntax.classes import Classes
from tfl.graphio.syntax.data_source import Source, read_source, split_key
from tfl.graphio.text import decode_text, text_pieces

TABLE_SUFFIXES = (".csv", ".tsv", *RECORD_SUFFIXES)
Opened = dict[tuple[object, ...], Grid | FileList]  # Tables that are split already, and folders that are listed.


def parse_source(text: str, origin: str) -> Source:
    """A source on the command line: `FILE`, `FILE:KEY`, `FOLDER` or `{file: FILE, ...}`."""
    if text.startswith("{"):
        from tfl.graphio.syntax.yaml_reader import read_tree

        if tree := read_tree(SourceFile(origin, text)):
            return read_source(tree)
    location = Location(SourceFile(origin, text), 1, 1, len(text))
    return (
        Source(folder=text, location=location) if os.path.isdir(text) else Source(*split_key(text), location=location)
    )


def open_source(source: Source, folder: Path, as_text: bool, classes: Classes) -> Array:
    """All the source's values at once."""
    return in_memory(Reader(folder).open(source, Need(as_text, classes)))


def is_table(source: Source) -> bool:
    """As far as its name and settings tell."""
    suffix = format_suffix(source.file)
    if suffix in TABLE_SUFFIXES:
        return True
    is_other = not source.file or suffix in (*BINARY_SUFFIXES, ".json") or kind_of(source.file) in ("picture", "sound")
    return not is_other and bool(
        source.columns or (source.file == "-" and not source.is_tokenized and not source.window)
    )


def companions(source: Source, values: Values) -> dict[str, Values]:
    """What the source gives to further placeholders, by their names."""
    if isinstance(values, Tokens):
        return {name: values.companion(key) for name, key in source.companions.items()}
    return {name: np.full(values.shape, key == "mask", np.int32) for name, key in source.companions.items()}


def read_contents(path: Path) -> dict[str, Array]:
    """A table's columns, or a file's one tensor, by name. Empty for a file of named tensors."""
    data = file_contents(path)
    if binary_format(data) in ("npy", "idx"):
        return {Path(path.name.removesuffix(".gz")).stem: native(pick(parse_tensors(data, str(path)), str(path), None))}
    source = Source(str(path))
    grid = _parse(data, source, str(path), Need()) if format_suffix(path) in TABLE_SUFFIXES else None
    return column_values(read_table(grid, source)) if isinstance(grid, Grid) else {}


class Reader:
    """Opens sources whose paths are relative to one folder.

    With `roots`, they must lie below one of those, the folder or the working directory. Readers that share `opened`
    split a table and list a folder once.
    """

    def __init__(self, folder: Path, roots: Sequence[Path] | None = None, opened: Opened | None = None) -> None:
        self.folder, self.roots, self.opened = folder, roots, {} if opened is None else opened

    def open(self, source: Source, need: Need, grid: Grid | None = None) -> Values:
        """The values, with examples along the first axis. `grid` stands in for the source's file."""
        try:
            self.read_tokenizer(source)
            values = self._from_table(read_table(grid, source), need) if grid else self._values(source, need)
            if isinstance(values, np.ndarray) and values.dtype.kind in "TUS" and not need.as_text:
                values = _numbers_for_text(native(values), source, need.classes)
            if not source.window:
                return values
            if not isinstance(values, Tokens | np.ndarray):
                raise TflError(f"window needs a series, and {source} holds files", code="data")
            return windows_of(values.flat if isinstance(values, Tokens) else values, source, source.window)
        except TflError as error:
            raise error.at(source.location) from None

    def read_tokenizer(self, source: Source) -> None:
        """The file goes into what the source has learnt, so that the model needs it no longer."""
        if source.tokenizer and "tokenizer" not in source.learnt:
            path = self.path(source.tokenizer)
            path = os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path
            source.learnt["tokenizer"] = decode_text(read_bytes(path), path) or "nothing"

    def as_trained(self, source: Source, trained: Source) -> Source:
        """`source`, read as `trained` was. Ready numbers, and a table without the same columns, are left alone."""
        if source.text is not None:
            return source.following(replace(trained, columns=(), window=None))
        if not source.file or kind_of(source.file) in ("picture", "sound", "text" if trained.is_tokenized else ""):
            return source.following(replace(trained, columns=source.columns))
        if source.file == "-" or source.key or format_suffix(source.file) in (*BINARY_SUFFIXES, ".json"):
            return source
        if source.columns:
            return source.following(trained.meanings())
        if trained.names and format_suffix(source.file) in TABLE_SUFFIXES:
            try:
                grid = self._contents(followed := source.following(trained), Need())
            except TflError:  # It is written in another way, or opening it will explain.
                return source
            rows = grid.first_rows() if isinstance(grid, Grid) else []
            if any(holds_names(row.cells, trained.names) for row in rows):
                return followed
        return source.following(trained.meanings())

    def path(self, name: str) -> str:
        if name == "-":
            return name
        if self.roots is None:  # After `NAME=@`, the shell leaves a ~ as it is.
            return str(self.folder / (Path.home() / name[2:] if name.startswith("~/") else name))
        return str(confined_path(name, self.folder, self.roots))

    def files(self, name: str) -> FileList:
        """Those below a folder."""
        path = self._folder(name)
        found = self.opened.get((path,))
        self.opened[path,] = found = found if isinstance(found, FileList) else list_folder(path, self._guard)
        return found

    def _folder(self, name: str) -> str:
        path = self.path(name) if self.roots is None else str(self.folder / name.replace("\\", "/"))
        self._guard(path)
        return path

    def _guard(self, path: str) -> None:
        if self.roots is not None:
            require_inside(path, Path(path), self.folder, self.roots)

    def _values(self, source: Source, need: Need) -> Values:
        if source.text is not None:
            return _from_texts([source.text], source, need)
        if not source.file:
            files = self.files(source.folder or "")
            return folder_labels(files, need.classes) if source.labels else _from_files(files, source, need)
        path = self.path(source.file)
        if kind_of(path) == "picture":
            return _from_files(FileList("", [path], "picture"), source, need)
        if source.is_tokenized and not source.columns and format_suffix(path) not in TABLE_SUFFIXES:
            text = decode_text(bytes(file_contents(path)), path, source.encoding)
            is_one_text = source.window or len(need.shape or ()) == 1
            return _from_texts([text] if is_one_text else list(filter(str.strip, text.split("\n"))), source, need)
        found = self._contents(source, need)
        return self._from_table(read_table(found, source), need) if isinstance(found, Grid) else found

    def _contents(self, source: Source, need: Need) -> Array | Grid:
        path = self.path(source.file)
        is_bytes = bool(source.window) and not source.columns and format_suffix(path) not in TABLE_SUFFIXES
        key = (path, source.key, is_bytes, source.encoding, source.separator, source.quotes)
        if not isinstance(found := self.opened.get(key), Grid):
            if not isinstance(parsed := _parse(file_contents(path), source, path, need), Grid):
                return parsed
            self.opened[key] = found = parsed
        return found

    def _from_table(self, table: Table, need: Need) -> Values:
        source = table.source
        if source.window:
            check_order(table)
        if source.is_tokenized:
            cells = read_columns(table, Need(as_text=True))
            if cells.shape[1] > 2:
                help = "name the column, or the two of a pair, with columns: [...] in the source"
                raise TflError(
                    f"{source} has {cells.shape[1]} columns, which are no text or pair", help=help, code="data"
                )
            return _from_texts([row[0] if len(row) == 1 else tuple(row) for row in cells.tolist()], source, need)
        # A placeholder for more than one number, and a single column of files' names, mean those files.
        chosen = table.select(source.columns) or range(table.width)
        kinds = {c: kind for c in chosen if (kind := next((kind_of(row[c]) for row in table.sample if row[c]), None))}
        shape = (need.shape or ())[1:]
        is_single = len(chosen) == 1 or (len(kinds) == 1 and not source.columns and len(shape) > 1)
        takes_files = source.folder is not None or (kinds and any(size != 1 for size in shape) and not source.window)
        if is_single and takes_files and not need.as_text:
            return _from_files(
                self._named_files(table, *next(iter(kinds.items()), (chosen[0], "picture"))), source, need
            )
        return read_columns(table, need)

    def _named_files(self, table: Table, column: int, kind: str) -> FileList:
        """Paths in a table are relative to the source's folder if it has one, and else to the table."""
        source, (distinct, codes) = table.source, table.texts([column])
        folder = os.path.dirname(self.path(source.file)) if source.folder is None else self._folder(source.folder)
        names = [distinct[code].strip().replace("\\", "/") for code in codes[:, 0].tolist()]
        files = FileList(folder, names, kind)
        for row, name in enumerate(names):
            if not os.path.isfile(path := files.path(row)):
                place, problem = table.place(row), f"names {path}, which is no file" if name else "names no file"
                help = "paths are relative to the table, or to folder: DIR in the source"
                raise TflError(f"row {place.line} of {table.grid.name} {problem}", place, help, "file")
            self._guard(path)
        return files


def _from_files(files: FileList, source: Source, need: Need) -> Values:
    if files.kind == "picture":
        from tfl.graphio.data.media.pictures import Pictures

        return Pictures(files, source, need.shape)
    if files.kind == "sound":
        return Sounds(files, source, need.shape)
    paths = map(files.path, range(len(files)))
    return _from_texts([decode_text(read_bytes(path), path, source.encoding).strip() for path in paths], source, need)


def _from_texts(texts: Texts, source: Source, need: Need) -> Values:
    if not texts:
        raise TflError(f"{source} is empty", help="export or save it again", code="data")
    if source.is_tokenized:
        return Tokens(texts, source, need)
    if not need.as_text:
        help = "give the source tokenizer: FILE, or vocabulary: SIZE to learn one"
        raise TflError(f"{source} holds text, and nothing says how to turn it into numbers", help=help, code="data")
    return np.array(texts, "T")


def _parse(data: Contents, source: Source, path: str, need: Need) -> Array | Grid:
    name, suffix = "standard input" if path == "-" else path, format_suffix(path)
    if is_wav(data) or suffix == ".wav":
        samples = parse_wav(data, name).at_rate(source.rate, name)
        return shaped(samples, need.shape[1:] if source.window and need.shape else need.shape, name)
    if suffix in RECORD_SUFFIXES or is_parquet(data):
        (grid,) = record_grids(data, path, name, source, None)
        return grid
    is_json = suffix not in TABLE_SUFFIXES and not source.window and looks_like_json(data)
    if binary_format(data) or suffix in (*BINARY_SUFFIXES, ".json") or is_json:
        if source.encoding and not binary_format(data):
            data = decode_text(bytes(data), name, source.encoding).encode(errors="replace")
        values = pick(parse_tensors(data, name), name, source.key)
        return _numbered_columns(values, source) if source.columns else values
    if source.key is not None:
        help = f"for a table's column, write {{file: {source.file}, columns: [{source.key}]}}"
        raise TflError(f"{name} has no entry called {source.key}", help=help, code="data")
    if source.window and not source.columns and suffix not in TABLE_SUFFIXES:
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
