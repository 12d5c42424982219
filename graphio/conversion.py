"""Converts a graph file between YAML and JSON. Its blocks and expressions stay as they are; comments are lost."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

from tfl.graphio.data.gguf.header import parts_named_by
from tfl.graphio.data.outputs.results import contents_of
from tfl.graphio.files import is_gguf, reading
from tfl.graphio.importers.formats import WEIGHTS
from tfl.graphio.input_watch import is_input
from tfl.graphio.limits import MAX_FILE_BYTES
from tfl.graphio.syntax.data_source import split_key
from tfl.graphio.syntax.document import FORMAT_VERSION, Document
from tfl.graphio.syntax.printer import moved_path, plain_data, with_paths_moved
from tfl.graphio.syntax.yaml_reader import read_tree
from tfl.graphio.writer import atomic_file, in_the_way, make_folder

_READERS = ("load", "setting")
_LOAD = re.compile(r"""\b(load|setting)\(\s*(?:file\s*=\s*)?(['"])(.*?)\2""")


def tensor_file_beside(target: Path, mark: str) -> str:
    """A name for a graph's tensors that is not that of someone's weights: a new one, or one that `target` owns.

    The file's metadata holds its owner's name under `mark`. Releases 0.1 and 0.2 wrote 1 there.
    """
    for name in (f"{target.stem}.safetensors", f"{target.stem}.constants.safetensors", f"{target.name}.safetensors"):
        path = target.with_name(name)
        owner = old[1].get(mark) if (old := contents_of(path)) else None
        is_own = owner == target.name or (owner == "1" and target.exists())
        if not path.exists() or (is_own and not is_input(path) and not _is_named_elsewhere(name, target)):
            return name
    raise in_the_way(path)


def copy_published(source: Path, target: Path) -> Path:
    """Makes a published model's files reachable from the graph file `target`. Gives their folder, as seen from that.

    A graph may read only what lies below its own folder, so files from elsewhere are copied.
    """
    from tfl.graphio.importers.published.folders import files_of

    if source.resolve().is_relative_to(target.parent.resolve()):
        return source.resolve().relative_to(target.parent.resolve())
    copy = target.with_name(f"{target.stem}.files")
    if copy.exists() and not (target.is_file() and os.fsencode(copy.name) in target.read_bytes()):
        raise in_the_way(copy)
    if is_gguf(source):
        _copy_files(source.parent, parts_named_by(source.name), copy)
        return Path(copy.name, source.name)
    names = files_of(source)
    if copy.exists() and set(files_of(copy)) - set(names):  # Another model's settings would change this one's results.
        raise in_the_way(copy)
    _copy_files(source, names, copy)
    return Path(copy.name)


def _copy_files(source: Path, names: list[str], copy: Path) -> None:
    for name in names:
        make_folder((copy / name).parent)
        with reading(source / name):
            original = open(source / name, "rb")  # noqa: SIM115
        with original, atomic_file(copy / name) as file:
            shutil.copyfileobj(original, file)


def _is_named_elsewhere(name: str, target: Path) -> bool:
    """By a graph beside `target`, such as an earlier one that was renamed or copied."""
    word = re.compile(rb"(?<![\w.-])" + re.escape(os.fsencode(name)))
    for path in (path for path in target.parent.iterdir() if path.suffix.lower() in (".yaml", ".yml", ".json")):
        with contextlib.suppress(OSError):
            if path != target and 0 < path.stat().st_size <= MAX_FILE_BYTES and word.search(path.read_bytes()):
                return True
    return False


def document_data(
    document: Document, folder: Path, tensor_file: str = WEIGHTS, files_in: Path | None = None
) -> dict[str, Any]:
    """The file's data, with its paths as seen from `folder`. An imported model's weights will be in `tensor_file`, and
    a published model's files in `files_in`, which is relative to `folder`."""

    def moved(name: str) -> str:
        if files_in is not None:
            return (files_in / name).as_posix()
        if name in document.unsaved:
            return tensor_file
        file, key = split_key(name)
        return moved_path(file, document.folder, folder) + (f":{key}" if key else "")

    def with_loads_moved(value: Any) -> Any:
        if isinstance(value, dict):
            file = {"file": moved(str(value["file"]))} if value.get("op") in _READERS and "file" in value else {}
            if value.get("op") in _READERS and not file and isinstance(inputs := value.get("inputs"), list) and inputs:
                return value | {"inputs": [moved(str(inputs[0])), *inputs[1:]]}
            return {key: with_loads_moved(item) for key, item in value.items()} | file
        if isinstance(value, list):
            return [with_loads_moved(item) for item in value]
        return _LOAD.sub(lambda match: f"{match[1]}({moved(match[3])!r}", value) if isinstance(value, str) else value

    tree = read_tree(document.source)
    data: dict[str, Any] = {"version": FORMAT_VERSION, **(plain_data(tree) if tree else {})}
    data |= {"classes": document.classes} if document.classes else {}  # A class such as 007 stays text.
    if document.folder.resolve() == folder.resolve() and not document.unsaved:
        return data
    data |= {key: with_loads_moved(data[key]) for key in ("nodes", "blocks") if key in data}
    if document.weights and document.weights.file:  # By its folder, since an index of shards may stand in for it.
        weights = Path(document.weights.file)
        data["weights"]["file"] = Path(moved(str(weights.parent)), weights.name).as_posix()
    if includes := data.get("include"):
        data["include"] = [moved(str(name)) for name in (includes if isinstance(includes, list) else [includes])]
    sections = [(data.get("train") or {}).get(key) for key in ("data", "validation")] + [data.get("inputs")]
    for sources in (section for section in sections if isinstance(section, dict)):
        for name, source in sources.items():
            sources[name] = with_paths_moved(source, moved) if isinstance(source, dict) else moved(str(source))
    return data
