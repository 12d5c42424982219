"""The Document: a graph file's syntax, with the line and column of everything in it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfl.graphio.diagnostics import Diagnostic, Location, SourceFile, TflError, byte_size, suggest
from tfl.graphio.files import confined_path, read_bytes
from tfl.graphio.limits import MAX_FILE_BYTES, MAX_NESTING
from tfl.graphio.syntax import fields
from tfl.graphio.syntax.classes import Classes, read_classes
from tfl.graphio.syntax.data_source import WIDTH, Source, read_inputs
from tfl.graphio.syntax.definitions import Block, Definition, read_block, read_definitions
from tfl.graphio.syntax.expressions import parse_argument
from tfl.graphio.syntax.fields import Reference
from tfl.graphio.syntax.markdown import unfenced
from tfl.graphio.syntax.train_section import TrainSection, read_train_section
from tfl.graphio.syntax.tree import Mapping, Tree
from tfl.graphio.syntax.weights_section import Weights, read_weights
from tfl.graphio.text import decode_text

FORMAT_VERSION = 1
TOP_LEVEL_KEYS = (
    "nodes",
    "outputs",
    "blocks",
    "include",
    "train",
    "inputs",
    "classes",
    "weights",
    "task",
    "seed",
    "version",
    "name",
    "description",
)


@dataclass(eq=False)
class Document:
    source: SourceFile
    folder: Path  # What its paths are relative to.
    roots: tuple[Path, ...]  # Further folders that it may read.
    name: str
    description: str = ""
    seed: int = 0
    given_seed: int | None = None  # In place of the file's, from `--seed` or a restored run.
    moved_from: Path | None = None  # If it is a training folder's copy: the folder of the original.
    run_folder: Path = field(default_factory=Path)  # What the paths in a restored run's `--set` values are relative to.
    definitions: list[Definition] = field(default_factory=list)
    blocks: dict[str, Block] = field(default_factory=dict)
    includes: list[Document] = field(default_factory=list)
    outputs: tuple[Reference, ...] | None = None
    train: TrainSection | None = None
    classes: dict[str, Classes] = field(default_factory=dict)  # By placeholder.
    inputs: dict[str, Source] = field(default_factory=dict)  # How each placeholder's data is read.
    weights: Weights | None = None
    task: Reference | None = None  # What `predict` makes of the outputs.
    replaced: dict[str, str] = field(default_factory=dict)  # What `--set` gave.
    # Faults that left the rest readable. They are reported together with those that checking finds.
    errors: list[Diagnostic] = field(default_factory=list)
    # Files of tensors that `load` should find although they are not written yet, by name.
    unsaved: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def data_folder(self) -> Path:
        """What its data sources are relative to."""
        return self.moved_from or self.folder

    @property
    def widths(self) -> dict[str, int]:
        """Of the placeholders that took theirs from the training data."""
        learnt = {name: source.learnt.get(WIDTH, "") for name, source in self.inputs.items()}
        return {name: int(text) for name, text in learnt.items() if text.isdecimal()}

    def with_includes(self) -> list[Document]:
        """Itself and all that it includes, nearest first."""
        queue = [self]
        for current in queue:
            queue += [included for included in dict.fromkeys(current.includes) if included not in queue]
        return queue

    def essence(self) -> object:
        """All of it that has a say in how its graph is built, as plain data."""
        files = [(one.source.path, one.source.text) for one in self.with_includes()]
        changed = (d.expression for d in self.definitions if d.names[0] in self.replaced)
        settings = [
            (expression.location.source.path, expression.location.source.text) for expression in changed if expression
        ]
        return (
            files,
            list(self.replaced),
            settings,
            self.roots,
            self.classes,
            self.widths,
            [output.name for output in self.outputs or ()],
        )

    def keep_only(self, names: Sequence[str]) -> None:
        """Makes `names` the outputs, if there are any."""
        self.outputs = tuple(map(Reference, names)) or self.outputs

    def replace_node(self, name: str, text: str, folder: Path | str = "") -> None:
        """Gives a top-level node another expression, as `--set` does. Its paths are relative to `folder`."""
        for definition in self.definitions:
            if definition.names == (name,):
                definition.expression = parse_argument(text, str(Path(folder, f"--set {name}")))
                self.replaced[name] = text
                return
        names = [definition.names[0] for definition in self.definitions if len(definition.names) == 1]
        raise TflError(
            f"--set names {name}, which is no top-level node", help=suggest(name, names), code="unknown-name"
        )


def read_graph_file(path: str | Path, roots: Sequence[Path] = ()) -> Document:
    """Reads a graph file, or standard input for `-`, and the files that it includes."""
    return _Reader(tuple(roots)).read(path)


def parse_document(source: SourceFile, folder: Path = Path()) -> Document:
    return _Reader(()).parse(source, folder)


class _Reader:
    def __init__(self, roots: tuple[Path, ...]) -> None:
        self.roots = roots
        self.finished: dict[str, Document] = {}
        self.reading: list[str] = []

    def read(self, path: str | Path) -> Document:
        real = os.path.realpath(path)
        if real in self.reading:
            raise TflError(f"{path} includes itself", help="move the shared blocks to a third file", code="cycle")
        if len(self.reading) >= MAX_NESTING:
            raise TflError(f"includes are nested deeper than the limit of {MAX_NESTING}", code="limit")
        if real not in self.finished:
            too_large = os.path.isfile(path) and os.path.getsize(path) > MAX_FILE_BYTES
            data = b"" if too_large else read_bytes(path, MAX_FILE_BYTES + 1)
            if too_large or len(data) > MAX_FILE_BYTES:
                message = f"{path} is larger than the limit of {byte_size(MAX_FILE_BYTES)} for a graph file"
                raise TflError(message, help="keep large constants in files, and `load` them", code="limit")
            name = "<stdin>" if str(path) == "-" else str(path)
            self.reading.append(real)
            try:
                self.finished[real] = self.parse(SourceFile(name, unfenced(decode_text(data, name))), Path(path).parent)
            finally:
                self.reading.pop()
        return self.finished[real]

    def parse(self, source: SourceFile, folder: Path) -> Document:
        from tfl.graphio.syntax.yaml_reader import read_tree  # A warm start needs no YAML library.

        top = read_tree(source)
        if not isinstance(top, Mapping):
            help = "a graph file begins with `nodes:`; `tfl new dataflow` gives an example"
            raise TflError(f"{source.path} holds no graph", Location(source, 1, 1), help, "format")
        entries = {key: tree for key, tree in top.entries.items() if not fields.is_null(tree)}
        if "version" in entries:
            _check_version(entries["version"])
        document = Document(source, folder, self.roots, Path(source.path).stem.strip("<>"))
        with _collecting(document):
            fields.mapping(top, "a graph file", TOP_LEVEL_KEYS)
        for key, tree in entries.items():
            with _collecting(document):
                self._read_entry(document, key, tree)
        return document

    def _read_entry(self, document: Document, key: str, tree: Tree) -> None:
        match key:
            case "name":
                document.name = fields.text(tree, key)
            case "description":
                document.description = fields.text(tree, key)
            case "seed":
                document.seed = fields.integer(tree, key, 0)
            case "nodes":
                document.definitions = read_definitions(fields.mapping(tree, key), document.errors)
            case "outputs":
                document.outputs = fields.references(tree, key)
            case "train":
                document.train = read_train_section(tree)
            case "classes":
                document.classes = read_classes(tree)
            case "inputs":
                document.inputs = read_inputs(tree)
            case "weights":
                document.weights = read_weights(tree)
            case "task":
                document.task = Reference(fields.text(tree, key), tree.location)
            case "blocks":
                _read_blocks(document, fields.mapping(tree, key))
            case "include":
                for name, location in fields.references(tree, key):
                    with _collecting(document, location):
                        included = self.read(confined_path(name, document.folder, self.roots))
                        document.includes.append(included)
                        document.errors += [error for error in included.errors if error not in document.errors]


def _check_version(tree: Tree) -> None:
    version = fields.integer(tree, "version", 1)
    if version > FORMAT_VERSION:
        message = f"this file has format version {version}, and this tfl reads up to {FORMAT_VERSION}"
        raise TflError(message, tree.location, "upgrade tfl", "version")


def _read_blocks(document: Document, blocks: Mapping) -> None:
    for signature, body in blocks.entries.items():
        with _collecting(document):
            block = read_block(signature, blocks.keys[signature], body, document.errors)
            if block.name in document.blocks:
                help = f"the first is at {document.blocks[block.name].location}"
                raise TflError(f"the block {block.name} is defined twice", block.location, help, "repeated-key")
            document.blocks[block.name] = block


@contextlib.contextmanager
def _collecting(document: Document, location: Location | None = None) -> Iterator[None]:
    try:
        yield
    except TflError as error:
        document.errors += error.at(location).diagnostics
