"""Makes an ordinary graph file out of an architecture's file, those that it extends, and the head that a model has.

The result is as if it lay in the model's folder, so its paths are relative to that.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tfl.graphio.data.tensors.settings import optional_settings, read_settings
from tfl.graphio.data.text.columns import TUNED_ON, TUNED_RAW
from tfl.graphio.data.text.published import folder_tokenizer
from tfl.graphio.diagnostics import Location, SourceFile, TflError, listed
from tfl.graphio.files import confined_path, is_gguf, read_bytes
from tfl.graphio.importers.published.adapters import LORA_SCALE, Adapter
from tfl.graphio.importers.published.folders import CONFIG, SAFETENSORS, SHIPPED, TUNED_INPUT, family_folders, family_of
from tfl.graphio.syntax import fields
from tfl.graphio.syntax.document import TOP_LEVEL_KEYS, Document, parse_document
from tfl.graphio.syntax.printer import plain_data, yaml_text
from tfl.graphio.syntax.tree import tree_of
from tfl.graphio.syntax.yaml_reader import read_tree
from tfl.graphio.text import decode_text

Data = dict[str, Any]
_SECTIONS = ("description", "task", "weights", "inputs", "blocks", "nodes", "outputs")  # As they are written out.


def published_document(folder: Path, roots: Sequence[Path] = ()) -> Document:
    data = graph_data(folder, architecture_of(folder, roots))
    if isinstance(tuned := optional_settings(folder / CONFIG).get(TUNED_INPUT), dict) and data.get("inputs"):
        source = next(iter(data["inputs"].values()))
        names = {"columns": list(map(str, tuned.get("columns") or ())), "target": str(tuned.get("target") or "")}
        source["learnt"] = {TUNED_RAW: "yes"} if tuned.get("raw") else {TUNED_ON: json.dumps(names)}
        source |= {"max_length": tuned["max_length"]} if tuned.get("max_length") else {}
    document = document_in(folder, data, roots)
    if is_gguf(folder):
        _take_vocabulary(document)
    return document


def _take_vocabulary(document: Document) -> None:
    """It takes long to make a tokenizer of a GGUF file's lists. As part of the graph, that is cached with it."""
    from tfl.graphio.data.gguf.header import Header
    from tfl.graphio.data.gguf.vocabulary import has_vocabulary
    from tfl.graphio.data.sources import Reader

    for source in document.inputs.values() if has_vocabulary(Header(document.folder)) else ():
        Reader(document.folder, document.roots).read_tokenizer(source)


def document_in(folder: Path, data: Data, roots: Sequence[Path] = ()) -> Document:
    document = parse_document(SourceFile(str(folder / f"{data['name']}.yaml"), yaml_text(data)), folder)
    document.roots = tuple(roots)
    return document


def architecture_of(folder: Path, roots: Sequence[Path] = ()) -> str:
    """The name of the class that saved the model."""
    modules = confined_path("modules.json", folder, roots)
    listed_modules = read_settings(modules) if modules.exists() else []
    if isinstance(listed_modules, list) and len(listed_modules) > 1:
        return "SentenceTransformer"
    names = optional_settings(folder / CONFIG).get("architectures")
    return str(names[0]) if isinstance(names, list) and names else "Model"


def graph_data(folder: Path, architecture: str) -> Data:
    """The mapping of a graph file that needs no other."""
    file = family_of(folder)
    data = _extended(file, ())
    heads = {patterns: head for patterns, head in data.pop("heads", {}).items() if head is not None}
    fitting = (key for key in heads if any(fnmatchcase(architecture, part.strip()) for part in key.split(",")))
    if heads and (chosen := next(fitting, None)):
        data = _merged(data, heads[chosen])
    elif heads:
        message = f"{folder} is a {architecture[:60]}, and of {file.stem} tfl computes {listed(heads, most=len(heads))}"
        raise TflError(message, help="export it to ONNX", code="unsupported")
    data = _merged({"name": file.stem, "weights": {"file": "." if is_gguf(folder) else SAFETENSORS}}, data)
    return {key: data[key] for key in ("name", *_SECTIONS) if key in data} | data


def with_parts(data: Data, name: str, parts: Sequence[str] = (), sections: Data | None = None) -> Data:
    """`data`, with the shared file of that name, those of its `heads`, and then `sections` on top."""
    own = _extended(SHIPPED / "shared" / name, ())
    heads = own.pop("heads", {})
    del own["description"]
    return functools.reduce(_merged, [own, *(heads[part] for part in parts), sections or {}], data)


def with_lora(data: Data, rank: int) -> Data:
    return with_parts(data, "lora.yaml", (), {"nodes": {"lora_rank": rank, "lora_scale": LORA_SCALE}})


def changed(document: Document, change: Callable[[Data], Data]) -> Document:
    """Another graph for the same files, with the same `--set` values and all that its inputs have learnt."""
    tree = read_tree(document.source)
    assert tree
    other = parse_document(SourceFile(document.source.path, yaml_text(change(plain_data(tree)))), document.folder)
    other.roots, other.unsaved, other.moved_from = document.roots, document.unsaved, document.moved_from
    for name, source in document.inputs.items():
        other.inputs[name].learnt.update(source.learnt)
    for name, text in document.replaced.items():
        other.replace_node(name, text)
    return other


def generates_text(document: Document) -> bool:
    return document.task is not None and document.task.name == "text_generation"


def adapted_document(base: Document, adapter: Adapter) -> Document:
    """The adapter's own tokenizer, chat template and settings for generating count, if it has them."""
    if not generates_text(base):
        message = f"{adapter.folder} is an adapter, and tfl runs those only on language models"
        raise TflError(message, help="merge it into its base with peft", code="unsupported")
    document = changed(base, lambda data: with_lora(data, adapter.rank))

    def find(name: str) -> Path:
        own = confined_path(name, adapter.folder, base.roots)
        return own if own.exists() else confined_path(name, base.folder, base.roots)

    for source in document.inputs.values():
        if any(find(name).parent == adapter.folder for name in ("tokenizer_config.json", "chat_template.jinja")):
            source.learnt["tokenizer"], source.learnt["adjustments"] = folder_tokenizer(find, source.first_position)
        if (settings := find("generation_config.json")).parent == adapter.folder:
            source.learnt[settings.name] = json.dumps(optional_settings(settings))
        if adapter.is_raw:
            source.learnt[TUNED_RAW] = "yes"
    return document


def _extended(file: Path, extending: tuple[Path, ...]) -> Data:
    """A file's sections, on top of those of the files that it extends."""
    source = SourceFile(str(file), decode_text(read_bytes(file), str(file)))
    tree = read_tree(source) or tree_of({}, Location(source, 1, 1))
    top = fields.mapping(tree, "an architecture's file", [*TOP_LEVEL_KEYS, "extends", "heads"])
    for head in fields.mapping(top.entries["heads"], "heads").entries.values() if "heads" in top.entries else ():
        if not fields.is_null(head):
            fields.mapping(head, "a head", TOP_LEVEL_KEYS)
    data: Data = {}
    for name, location in fields.references(top.entries.get("extends"), "extends"):
        paths = (folder / name for folder in (file.parent, *family_folders()))
        path = next((path for path in paths if path.is_file() and path not in (file, *extending)), None)
        if path is None:
            raise TflError(f"there is no other file called {name} to extend", location, code="file")
        data = _merged(data, _extended(path, (*extending, file)))
    return _merged(data, {key: value for key, value in plain_data(top).items() if key != "extends"})


def _merged(base: Data, own: Data) -> Data:
    """Mappings are joined entry by entry, except that a block or a node replaces the one of its name whole."""
    merged = base | own
    for key, value in own.items():
        if isinstance(value, dict) and isinstance(old := base.get(key), dict):
            if key == "blocks":
                names = {signature.partition("(")[0] for signature in value}
                old = {signature: body for signature, body in old.items() if signature.partition("(")[0] not in names}
            merged[key] = old | value if key in ("blocks", "nodes") else _merged(old, value)
    return merged
