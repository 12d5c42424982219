"""Opens a data source, whatever its format."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tfl.graphio.data.examples import Need, Values
from tfl.graphio.data.folders import FileList, folder_labels, kind_of, list_folder
from tfl.graphio.data.media.log_mel import Spectrograms
from tfl.graphio.data.media.preprocessors import read_preprocessor
from tfl.graphio.data.media.sounds import Sounds, is_sound, rate_for, read_sound, shaped, takes_clips
from tfl.graphio.data.tables.cells import clean, decimal_marks, number_of
from tfl.graphio.data.tables.columns import column_values, read_columns, read_texts
from tfl.graphio.data.tables.grid import Grid
from tfl.graphio.data.tables.headers import holds_names
from tfl.graphio.data.tables.parquet import is_parquet
from tfl.graphio.data.tables.parts import TABLE_SUFFIXES, TYPED_SUFFIXES, TableFile
from tfl.graphio.data.tables.records import is_json_table, json_texts, python_grid, spelled_texts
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
from tfl.graphio.data.text.columns import begins_as_table, text_table
from tfl.graphio.data.text.published import folder_tokenizer
from tfl.graphio.data.text.tokenizer import Texts
from tfl.graphio.data.text.tokens import Tokens
from tfl.graphio.data.windows import check_order, windows_of
from tfl.graphio.diagnostics import Location, SourceFile, TflError, announce, counted, suggest
from tfl.graphio.files import confined_path, read_bytes, require_inside
from tfl.graphio.input_watch import note_input
from tfl.graphio.syntax.data_source import Source, read_source, split_key
from tfl.graphio.text import decode_text

Opened = dict[tuple[object, ...], Any]  # Tables that are split already, folders that are listed, and standard input.


def parse_source(text: str, origin: str) -> Source:
    """A source on the command line: `FILE`, `FILE:KEY`, `FOLDER` or `{file: FILE, ...}`."""
    if text.startswith("{"):
        from tfl.graphio.syntax.yaml_reader import read_tree

        try:
            if tree := read_tree(SourceFile(origin, text)):
                return read_source(tree, follows_model=True)
        except TflError as error:
            if re.match(r"""\{\s*text:\s*[^\s"']""", text):
                error.first.help = 'put a text that has punctuation in quotes, as in {text: "Good, but dear"}'
            raise
    location = Location(SourceFile(origin, text), 1, 1, len(text))
    return (
        Source(folder=text, location=location) if os.path.isdir(text) else Source(*split_key(text), location=location)
    )


def is_bytes(source: Source, path: str) -> bool:
    """Whether its windows are of a file's bytes or tokens, unless that turns out to hold tensors or a sound."""
    return bool(source.window) and not source.columns and format_suffix(path) not in TABLE_SUFFIXES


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
            if source.max_length and not source.is_tokenized:
                raise TflError("max_length is for tokens, and there is no tokenizer or vocabulary", code="format")
            self.read_tokenizer(source)
            self.read_preprocessor(source)
            source = source if grid else self.with_text_columns(source)
            values = self._from_table(read_table(grid, source), need) if grid else self._values(source, need)
            if isinstance(values, np.ndarray) and values.dtype.kind in "TUS" and not need.as_text:
                values = _numbers_for_text(native(values), source, need)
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
            if source.has_model_tokenizer:
                folder = os.path.dirname(source.tokenizer)
                found = folder_tokenizer(
                    lambda name: Path(self.path(os.path.join(folder, name))), source.first_position
                )
                source.learnt["tokenizer"], source.learnt["adjustments"] = found
                return
            path = self.path(source.tokenizer)
            path = os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path
            source.learnt["tokenizer"] = decode_text(read_bytes(path), path) or "nothing"

    def read_preprocessor(self, source: Source) -> None:
        """Its settings go into what the source has learnt, as a tokenizer does."""
        if source.preprocessor and "preprocessor" not in source.learnt:
            source.learnt["preprocessor"] = read_preprocessor(source.preprocessor, lambda name: Path(self.path(name)))

    def is_table(self, source: Source) -> bool:
        """As far as its name and settings tell, and for JSON or a pipe its first characters."""
        suffix = format_suffix(source.file)
        if source.records is not None or suffix in TABLE_SUFFIXES:
            return True
        if suffix == ".json":
            return bool(source.targets) or is_json_table(self._bytes(path := self.path(source.file)), path, source)
        if (
            source.file
            and not suffix
            and source.has_model_tokenizer
            and begins_as_table(self._bytes(self.path(source.file)))
        ):
            return True
        is_other = not source.file or suffix in BINARY_SUFFIXES or kind_of(source.file) in ("picture", "sound")
        return not is_other and bool(
            source.columns or (source.file == "-" and not source.is_tokenized and not source.window)
        )

    def with_text_columns(self, source: Source) -> Source:
        """A published model knows no column's name, so its texts are looked for. That is settled by a table's start."""
        if not source.has_model_tokenizer or source.columns or not self.is_table(source):
            return source
        try:
            return text_table(next(self.table_parts(source, False)), source)
        except TflError as error:
            raise error.at(source.location) from None

    def table(self, source: Source) -> Table:
        try:
            if not isinstance(grid := self._contents(source, Need()), Grid):
                raise TflError(f"{source} is no table", help="save it as .csv, .xlsx, .parquet or .jsonl", code="data")
            return read_table(grid, source)
        except TflError as error:
            raise error.at(source.location) from None

    def table_parts(self, source: Source, is_whole: bool) -> Iterator[Grid]:
        if source.records is not None:
            return iter([python_grid(source.records, source.file)])
        file = TableFile(self._bytes(path := self.path(source.file)), path, source)
        return iter([file.whole()]) if is_whole else file.parts()

    def as_trained(self, source: Source, trained: Source, by_name: bool = True) -> Source:
        """`source`, read as `trained` was. Ready numbers are left alone, and a table with no header is taken whole.

        So is one whose header has other names, unless its columns must be matched `by_name`.
        """
        if source.text is not None:
            return source.following(replace(trained, columns=(), window=None))
        if not source.file or kind_of(source.file) in ("picture", "sound", "text" if trained.is_tokenized else ""):
            return source.following(replace(trained, columns=source.columns))
        if format_suffix(source.file) in (*BINARY_SUFFIXES, ".json") and not self.is_table(source):
            return source
        if source.columns:
            return source.following(trained.meanings())
        if trained.names:
            with contextlib.suppress(TflError):  # Opening it will explain.
                followed = self.written_as(source, trained)
                if not isinstance(grid := self._contents(followed, Need()), Grid):
                    return source
                if _has_columns(grid, trained) or (by_name and read_table(grid, source).header):
                    return followed
        return source.following(trained.meanings())

    def written_as(self, source: Source, trained: Source) -> Source:
        """`source` with all the settings of `trained`, unless another separator than that one's fits its header."""
        followed = source.following(trained)
        if trained.separator and trained.names and not source.separator and self.is_table(followed):
            with contextlib.suppress(TflError):
                if _has_columns(next(self.table_parts(other := replace(followed, separator=None), False)), trained):
                    return other
        return followed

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
            return from_texts([source.text], source, need)
        if source.records is not None:
            return self._from_table(read_table(python_grid(source.records, source.file), source), need)
        if not source.file:
            files = self.files(source.folder or "")
            source.learnt.setdefault("files", files.kind)
            return folder_labels(files, need.classes) if source.labels else _from_files(files, source, need)
        path = self.path(source.file)
        if kind_of(path) == "picture":
            return _from_files(FileList("", [path], "picture"), source, need)
        if kind_of(path) == "sound" and not source.window and (source.preprocessor or takes_clips(need.shape)):
            return _from_files(FileList("", [path], "sound"), source, need)
        if source.is_tokenized and not source.columns and not self.is_table(source):
            source.learnt.setdefault("files", "text")
            is_one_text = source.window or len(need.shape or ()) == 1
            return from_texts([self._text(source)] if is_one_text else self.texts(source), source, need)
        found = self._contents(source, need)
        return self._from_table(read_table(found, source), need) if isinstance(found, Grid) else found

    def texts(self, source: Source) -> list[str]:
        """Each line of a file that is not blank, each item of a JSON list, or each file of a folder."""
        if not source.file:
            return _file_texts(self.files(source.folder or ""), source)
        if (suffix := format_suffix(source.file)) == ".json":
            lines = json_texts(self._bytes(path := self.path(source.file)), path, source)
        else:
            text = self._text(source)
            lines = (source.has_model_tokenizer and not suffix and spelled_texts(text)) or _lines(text, source)
        if not lines:
            raise TflError(f"{source} is empty", help="export or save it again", code="data")
        return lines

    def whole_texts(self, source: Source) -> list[str]:
        """A file's one, or each of a folder's."""
        return [source.text] if source.text is not None else [self._text(source)] if source.file else self.texts(source)

    def _text(self, source: Source) -> str:
        return decode_text(bytes(self._bytes(path := self.path(source.file))), path, source.encoding)

    def _bytes(self, path: str) -> Contents:
        """Standard input, or any other pipe, can be read only once."""
        if path != "-" and os.path.isfile(path):
            return file_contents(path)
        if ("pipe", path) not in self.opened:
            self.opened["pipe", path] = file_contents(path)
        contents: Contents = self.opened["pipe", path]
        return contents

    def _contents(self, source: Source, need: Need) -> Array | Grid:
        if source.records is not None:
            return python_grid(source.records, source.file)
        path = self.path(source.file)
        key: tuple[object, ...] = (
            path if path == "-" else os.path.realpath(path),
            source.key,
            is_bytes(source, path),
            source.encoding,
            source.separator,
            source.quotes,
        )
        key += (*source.names,) if format_suffix(path) == ".xlsx" else ()  # They may choose the sheet.
        if not isinstance(found := self.opened.get(key), Grid):
            if not isinstance(parsed := _parse(self._bytes(path), source, path, need), Grid):
                return parsed
            self.opened[key] = found = parsed
        return found

    def _from_table(self, table: Table, need: Need) -> Values:
        source = table.source
        if source.window and not source.is_tokenized:
            check_order(table)
        if usual := None if source.columns or table.width == 1 else _usual_column(source):
            table = read_table(table.grid, source := replace(source, columns=(usual,)))
        if source.is_tokenized:
            cells = read_texts(table, need)
            if len(cells[0]) > 2:
                help = "name the column, or the two of a pair, with columns: [...] in the source"
                raise TflError(
                    f"{source} has {len(cells[0])} columns, which are no text or pair", help=help, code="data"
                )
            if source.has_model_tokenizer and (blank := sum(not "".join(row).strip() for row in cells)):
                announce(f"the text is blank in {counted(blank, 'row')} of {source}", "their answers mean nothing")
            return from_texts([row[0] if len(row) == 1 else (row[0], row[1]) for row in cells], source, need)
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
        beside = str(self.folder) if source.records is not None else os.path.dirname(self.path(source.file))
        folder = beside if source.folder is None else self._folder(source.folder)
        names = [distinct[code].strip().replace("\\", "/") for code in codes[:, 0].tolist()]
        files = FileList(folder, names, kind)
        for row, name in enumerate(names):
            if not os.path.isfile(path := files.path(row)):
                place, problem = table.place(row), f"names {path}, which is no file" if name else "names no file"
                help = "paths are relative to the table, or to folder: DIR in the source"
                raise TflError(f"row {place.line} of {table.grid.name} {problem}", place, help, "file")
            self._guard(path)
        return files


def _lines(text: str, source: Source) -> list[str]:
    lines = [line for line in text.split("\n") if line.strip()]
    if source.has_model_tokenizer and lines and (blank := text.rstrip().count("\n") + 1 - len(lines)):
        announce(f"left out {counted(blank, 'blank line')} of {source}", "to keep empty texts, put them in a table")
    return lines


def _usual_column(source: Source) -> str | None:
    """Of a table that is given to a model which was trained on files, and so knows no column's name."""
    return "label" if source.labels else {"text": "text", "sound": "path"}.get(source.learnt.get("files", ""))


def _has_columns(grid: Grid, source: Source) -> bool:
    return any(holds_names(row.cells, grid.settle(source).names) for row in grid.first_rows())


def _from_files(files: FileList, source: Source, need: Need) -> Values:
    for row in range(len(files)):
        note_input(files.path(row))
    if files.kind == "picture":
        from tfl.graphio.data.media.pictures import Pictures

        return Pictures(files, source, need.shape)
    if files.kind == "sound":
        return Spectrograms(files, source) if source.preprocessor else Sounds(files, source, need.shape)
    return from_texts(_file_texts(files, source), source, need)


def _file_texts(files: FileList, source: Source) -> list[str]:
    paths = map(files.path, range(len(files)))
    return [decode_text(read_bytes(path), path, source.encoding).removesuffix("\n") for path in paths]


def from_texts(texts: Texts, source: Source, need: Need) -> Values:
    if not texts:
        raise TflError(f"{source} is empty", help="export or save it again", code="data")
    if source.pairs is not None and source.pairs == isinstance(texts[0], str):
        takes, has = ("pairs of texts", "single ones") if source.pairs else ("single texts", "pairs")
        help = f"use a table, and choose {'two columns' if source.pairs else 'one column'} with columns: [...]"
        raise TflError(f"the model takes {takes}, and {source} has {has}", help=help, code="data")
    if source.is_tokenized:
        return Tokens(texts, source, need)
    if not need.as_text:
        help = "give the source tokenizer: FILE, or vocabulary: SIZE to learn one"
        raise TflError(f"{source} holds text, and nothing says how to turn it into numbers", help=help, code="data")
    return np.array(texts, "T")


def _parse(data: Contents, source: Source, path: str, need: Need) -> Array | Grid:
    name, suffix = "standard input" if path == "-" else path, format_suffix(path)
    if is_sound(data) or kind_of(path) == "sound":
        sound = read_sound(data, name)
        samples = sound.at_rate(rate_for(source, sound), name)
        return shaped(samples, need.shape[1:] if source.window and need.shape else need.shape, name)
    if (
        suffix in TYPED_SUFFIXES
        or is_parquet(data)
        or (not is_bytes(source, path) and is_json_table(data, name, source))
    ):
        return TableFile(data, path, source).whole()
    is_json = suffix not in TABLE_SUFFIXES and not source.window and looks_like_json(data)
    if binary_format(data) or suffix in (*BINARY_SUFFIXES, ".json") or is_json:
        if source.encoding and not binary_format(data):
            data = decode_text(bytes(data), name, source.encoding).encode(errors="replace")
        values = pick(parse_tensors(data, name), name, source.key)
        return _numbered_columns(values, source) if source.columns else values
    if source.key is not None:
        help = f"for a table's column, write {{file: {source.file}, columns: [{source.key}]}}"
        raise TflError(f"{name} has no entry called {source.key}", help=help, code="data")
    if is_bytes(source, path):
        return np.frombuffer(data, np.uint8)
    return TableFile(data, path, source).whole()


def _numbered_columns(values: Array, source: Source) -> Array:
    if values.ndim != 2 or not all(is_column_number(str(name), values.shape[1]) for name in source.columns):
        raise TflError(
            f"{source} has shape {list(values.shape)}, so columns must be numbers from 0 that fit it", code="data"
        )
    return values[:, [int(name) for name in source.columns]]


def _numbers_for_text(values: Array, source: Source, need: Need) -> Array:
    """Class numbers, unless the text is numbers in quotes."""
    items, classes = values.ravel().tolist(), need.classes
    distinct = dict.fromkeys(items)
    if "0" not in classes and all("." in decimal_marks(clean(item)) for item in distinct):
        return array_of([number_of(clean(item)) for item in items], str(source)).reshape(values.shape)
    if "0" not in classes:
        need.require_learning(f"class list for the text in {source}")
    number = {name: i for i, name in enumerate(classes.setdefault("0", sorted(distinct)))}
    for name in (name for name in distinct if name not in number):
        message = f"element {items.index(name)} of {source} is {name!r}, a class that training did not see"
        raise TflError(message, help=suggest(name, number), code="data")
    return np.array([number[name] for name in items], np.int64).reshape(values.shape)
