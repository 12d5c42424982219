"""Graphs that run as they are, and the small data that they use."""

from __future__ import annotations

import re
from pathlib import Path

_FOLDER = Path(__file__).parent


def sample_graphs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("[!_]*.yaml"))}


def sample_files(name: str) -> list[Path]:
    """A sample's graph, and the files beside it that it names."""
    files = [sample_graphs()[name]]
    for path in files:
        words = re.findall(r"[\w-]+\.\w+", path.read_text("utf-8")) if path.suffix == ".yaml" else []
        files += [
            _FOLDER / word
            for word in dict.fromkeys(words)
            if (_FOLDER / word).is_file() and _FOLDER / word not in files
        ]
    return files
