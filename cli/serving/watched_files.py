"""Tells when a served model's files have changed, and whether loading it again gave another model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tfl.engine.model.training_folder import CHECKPOINTS, GRAPH, METRICS, MODEL, TUNING_RUN

Stamps = dict[Path, tuple[int, int, int] | None]  # None for a file that is missing.

_MAY_APPEAR = ("*.safetensors", "*config.json")  # At the top of a folder.


class WatchedFiles:
    def __init__(self, named: Sequence[Path]) -> None:
        """`named` are the files and folders that the command line gave as the model."""
        self.named = [Path(os.path.abspath(path)) for path in named]
        self._served: Stamps = {}  # The files that the served model was read from, as they were then.
        self._tried: set[Path] = set()  # Those that the last loading asked for, even if it failed.

    def stamps(self) -> Stamps:
        """Of the files whose change is a reason to load again. There are none while a model is missing or unfinished.

        A training writes checkpoints all along, so it is its model.safetensors that says when to look at those.
        """
        if not all(path.exists() and not _is_unfinished(path) for path in self.named):
            return {}
        at_top = [file for path in self.named for name in _MAY_APPEAR for file in path.glob(name)]
        read = [path for path in (*self._served, *self._tried) if not self._is_written_by_training(path)]
        return _stamps_of([*at_top, *read, *(path for path in self.named if path.is_file())])

    def note_attempt(self, read: Iterable[str], before: Stamps) -> Stamps:
        """Gives the stamps that the attempt stands for. A file that changed meanwhile keeps its stamp from `before`."""
        self._tried = {path for path in map(Path, read) if path.name != METRICS and not path.is_dir()}
        return before and self.stamps() | before

    def adopt_attempt(self, before: Stamps) -> bool:
        """False if it read the same files as the served model did, none of which has changed."""
        is_new = not self._served or self._served != _stamps_of(self._served)
        # Outside the model's folder, a loading that finds its graph in the cache may read other files.
        is_new = is_new or any(map(self._within_named, self._tried - self._served.keys()))
        if is_new:
            self._served = {path: before.get(path, stamp) for path, stamp in _stamps_of(self._tried).items()}
        return is_new

    @property
    def weights(self) -> list[str]:
        """The served model's, within its folder."""
        return sorted("/".join(self._within_named(p)) or p.name for p in self._served if p.suffix == ".safetensors")

    def _within_named(self, path: Path) -> tuple[str, ...]:
        return next((path.relative_to(top).parts for top in self.named if path.is_relative_to(top)), ())

    def _is_written_by_training(self, path: Path) -> bool:
        return not {CHECKPOINTS, GRAPH}.isdisjoint(self._within_named(path))


def _is_unfinished(folder: Path) -> bool:
    return any((run / GRAPH).is_dir() and not (run / MODEL).exists() for run in (folder, folder / TUNING_RUN))


def _stamps_of(paths: Iterable[Path]) -> Stamps:
    def stamp(path: Path) -> tuple[int, int, int] | None:
        try:
            status = path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    return {path: stamp(path) for path in paths}
