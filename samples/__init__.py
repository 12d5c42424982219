"""Graphs that run as they are, and the small data that they use."""

from __future__ import annotations

import re
import zipfile
from pathlib import Path

_FOLDER = Path(__file__).parent
# A sample without a graph, since a published model brings its own.
CHATS, CHATS_DESCRIPTION = "chats", "Chats to fine-tune a language model on, and questions to try it with"


def sample_graphs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("[!_]*.yaml"))}


def sample_files(name: str) -> dict[str, bytes]:
    """A sample's graph, and the files beside it that it names. A folder that it names is shipped as a zip file."""
    if name == CHATS:
        return {file: (_FOLDER / file).read_bytes() for file in ("chats.jsonl", "questions.txt")}
    graph = sample_graphs()[name]
    files, waiting = {graph.name: graph.read_bytes()}, [graph]
    for path in waiting:
        text = path.read_text("utf-8")
        for word in dict.fromkeys(re.findall(r"[\w-]+\.\w+", text)):
            if (_FOLDER / word).is_file() and word not in files:
                files[word] = (_FOLDER / word).read_bytes()
                waiting += [_FOLDER / word] if word.endswith(".yaml") else []
        for folder in dict.fromkeys(re.findall(r"folder: (\w+)", text)):
            with zipfile.ZipFile(_FOLDER / f"{folder}.zip") as archive:
                files |= {member: archive.read(member) for member in archive.namelist()}
    return files
