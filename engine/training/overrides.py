"""What the command line says in place of the train section. A training folder says it again by itself."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tfl.engine.model.run_record import Record
from tfl.engine.model.training_folder import way
from tfl.engine.training.splits import Fold
from tfl.graphio.data.sources import Opened
from tfl.graphio.diagnostics import Location, SourceFile, TflError, announce
from tfl.graphio.syntax.data_source import Source, read_source
from tfl.graphio.syntax.tree import tree_of

_RECORDED = Location(SourceFile("the run", "its data"), 1, 1, len("its data"))


@dataclass
class Overrides:
    data: Mapping[str, Source] = field(default_factory=dict)
    validation: Mapping[str, Source] = field(default_factory=dict)
    data_folder: Path | None = None
    batch_size: int | None = None
    epochs: int | None = None
    steps: int | None = None
    opened: Opened | None = None  # What readers have made of the sources, if several of them are to share it.
    fold: Fold | None = None

    def folder_of(self, source: Source) -> Path:
        """What a source of the command line is relative to."""
        folder = self.data_folder
        return folder if folder and (folder / (source.file or source.folder or "")).exists() else Path()

    def recorded(self, origin: Path) -> Record:
        """Paths are as the train section would have them, whose graph lies in `origin`. So they move with the rest."""

        def place(source: Source) -> dict[str, Any] | None:
            if source.records is not None or source.file == "-":
                return None
            start, base = self.data_folder or origin, self.folder_of(source)
            return _moved(source.given(), lambda name: way(start, base / os.path.expanduser(name)).as_posix())

        sources = {key: {name: place(x) for name, x in getattr(self, key).items()} for key in ("data", "validation")}
        return sources | ({"folder": way(origin, self.data_folder).as_posix()} if self.data_folder else {})

    def as_in_run(self, record: Record, origin: Path, *keys: str) -> Overrides:
        """With the run's `data` or `validation` wherever it has none of its own."""
        recorded = record.get("sources", {})
        folder = self.data_folder or (origin / recorded["folder"] if "folder" in recorded else None)

        def source(key: str, name: str) -> Source:
            if (place := recorded[key][name]) is None:
                message = f"the run's {key} for {name} came from Python or a pipe, so it cannot be read again"
                raise TflError(message, help=f"pass --{key} {name}=SOURCE", code="missing-feed")
            moved = _moved(place, lambda path: os.path.normpath((folder or origin) / path))
            found = read_source(tree_of(moved, _RECORDED), follows_model=True)
            announce(f"using --{key} {name}={found}, as the run did")
            return found

        given = {key: dict(getattr(self, key)) for key in keys}
        for key, sources in given.items():
            sources |= {name: source(key, name) for name in recorded.get(key, {}) if name not in sources}
        return replace(self, data_folder=folder, **given)  # type: ignore[arg-type]


def _moved(source: Mapping[str, Any], moved: Callable[[str], str]) -> dict[str, Any]:
    return {key: moved(value) if key in ("file", "folder") else value for key, value in source.items()}
