"""What `tfl run` does, for Python programs."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from tfl.cli.model_settings import ModelSettings
from tfl.devices.plugins.loading import load_installed
from tfl.engine.model.restoring import class_lists, saved_session
from tfl.engine.program.storage_formats import FORMATS
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.graphio.data.checkpoints import write_checkpoint
from tfl.graphio.diagnostics import TflError, listed


class Session:
    """A graph with its variables and compiled steps. `load` makes one."""

    def __init__(self, path: str, settings: ModelSettings) -> None:
        self._session, checkpoint = settings.open_for_running(path), settings.checkpoint()
        self._graph = self._session.graph
        self._classes = class_lists(self._graph, checkpoint)
        self._session.step = checkpoint.state.get("step", 0) if checkpoint else 0
        self._session.expected_steps, self._session.opening = None, Opening.LENGTHS

    @property
    def outputs(self) -> list[str]:
        return list(self._graph.outputs)

    @property
    def classes(self) -> dict[str, dict[str, list[str]]]:
        """The class lists, by placeholder and then by column."""
        return copy.deepcopy(self._classes)

    def run(
        self, feeds: Mapping[str, Any] | None = None, fetch: Sequence[str] | None = None, training: bool = False
    ) -> dict[str, Any]:
        """Runs one step, and gives each fetched node's array by name."""
        names = self.outputs if fetch is None else [fetch] if isinstance(fetch, str) else fetch
        copies = {name: _own(value) for name, value in (feeds or {}).items()}  # A variable may come to hold one.
        return {name: _own(value) for name, value in self._session.run(names, copies, Mode(training)).items()}

    def variables(self) -> dict[str, Any]:
        return {name: _own(value) for name, value in self._session.values().items() if name in self._graph.variables}

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a checkpoint that `restore` and `--restore` read."""
        write_checkpoint(Path(path), saved_session(self._session, self._classes))


def _own(value: Any) -> Any:
    """A copy, so that the caller and the session never share an array."""
    if isinstance(value, list):
        return [_own(item) for item in value] if any(isinstance(item, np.ndarray) for item in value) else value
    return value.copy() if isinstance(value, np.ndarray) else value


def load(
    path: str | PathLike[str],
    *,
    device: str = "auto",
    devices: Sequence[str] = (),
    restore: str | PathLike[str] | None = None,
    seed: int | None = None,
    set: Mapping[str, object] | None = None,
    roots: Sequence[str | PathLike[str]] = (),
    quantize: str | None = None,
) -> Session:
    """Reads and checks a graph or model file. The keywords are the command line's options."""
    if quantize is not None and quantize not in FORMATS:
        raise TflError(f"quantize must be {listed(FORMATS, 'or')}, and is {quantize}", code="argument")
    load_installed()
    settings = ModelSettings(
        device=device,
        device_list=list(devices),
        restore=None if restore is None else Path(restore),
        seed=seed,
        replacements={name: str(value) for name, value in (set or {}).items()},
        roots=[Path(root) for root in roots],
        quantize=quantize,
    )
    return Session(fspath(path), settings)
