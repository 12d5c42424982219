"""`tfl run --session`: answers each line of standard input with a line."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tfl.cli.cluster.ranks import current_world
from tfl.cli.output.terminal import print_json
from tfl.engine.inference.generation import Runner
from tfl.engine.inference.predictions import records_source
from tfl.engine.inference.tasks import prediction_for
from tfl.engine.model.model import Model
from tfl.engine.runtime.session import Session
from tfl.graphio.data.examples import in_memory
from tfl.graphio.data.outputs.results import RESULT_SUFFIXES, write_results
from tfl.graphio.data.sources import parse_source
from tfl.graphio.data.tensors.readers import read_archive
from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.files import confined_path
from tfl.graphio.input_watch import current_watch, watching_inputs
from tfl.graphio.writer import require_writable

_KINDS = {
    "id": str | int | float | None,
    "feed": dict | str,
    "fetch": list | str,
    "output": str,
    "records": list,
    "keep": list | str,
    "reset": bool,
}
_FORM = (
    'a line must have the form {"feed": {NAME: VALUE}, "fetch": [NAME]} or {"records": [{COLUMN: CELL}]}'
    ', and may have an "id", an "output", "keep" and "reset": true too'
)


@dataclass
class Server:
    model: Model
    session: Session
    run: Runner
    fetches: list[str]  # For a request that names none.
    feeds: Mapping[str, Any]  # For every request, unless it has its own.
    roots: Sequence[Path]  # Where files may lie, apart from the working directory.
    sample_rate: int | None
    batch_size: int | None

    def serve(self) -> None:
        for line in filter(bytes.strip, sys.stdin.buffer):
            echo = {}
            try:
                request = _parsed(line)
                echo = {"id": request["id"]} if isinstance(request.get("id", []), _KINDS["id"]) else {}
                with watching_inputs(current_watch()):  # What one request reads, the next may write.
                    answer = self._answer(request)
            except TflError as error:
                answer = {
                    "error": str(error),
                    "diagnostics": [diagnostic.to_json() for diagnostic in error.diagnostics],
                }
            print_json(echo | answer)

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """Whatever can be refused is refused before the step runs, since that may change variables."""
        if not all(key in _KINDS and isinstance(value, _KINDS[key]) for key, value in request.items()):
            raise TflError(_FORM, code="format")
        fetches, keep = _names(request.get("fetch", [])) or self.fetches, _names(request.get("keep", []))
        if "output" in request if "records" in request else keep:
            raise TflError(
                '"records" are answered in the line itself, and only they have columns to "keep"', code="format"
            )
        feeds = {**self.feeds, **self._fed(request.get("feed", {}))}
        output = self._output_path(request["output"]) if "output" in request else None
        require_writable(output)
        if request.get("reset"):
            self.session.reset_locals()
            if request.keys() <= {"id", "reset"}:
                return {"reset": True}
        if "records" in request:
            prediction = prediction_for(self.model, self.session, fetches, feeds, keep, self.batch_size)
            return {"predictions": prediction.records(records_source(request["records"]), self.roots)}
        fetches = fetches or self.model.graph.outputs
        if "id" in request and "id" in fetches and not output:
            help = 'fetch it as "id:0", or give the request no id'
            raise TflError("the answer cannot hold both the request's id and the node id", help=help, code="format")
        results = self.run(fetches, feeds)
        if output is None:
            return results
        if not current_world().rank:
            write_results(str(output), results, self.sample_rate or 0)
        return {"output": request["output"]}

    def _output_path(self, name: str) -> Path:
        if Path(name).suffix.lower() not in RESULT_SUFFIXES:
            raise TflError(f"the output {name} must end in {listed(RESULT_SUFFIXES, 'or')}", code="format")
        if name.lower().endswith(".wav") and not self.sample_rate:
            raise TflError(f"the output {name} needs a rate", help="start with --sample-rate N", code="format")
        return confined_path(name, Path(), self.roots)

    def _fed(self, feed: dict[str, Any] | str) -> dict[str, Any]:
        """Nothing stays mapped, since a variable may come to hold it, and the client may write the file again."""
        if isinstance(feed, str):
            archive = read_archive(confined_path(feed, Path(), self.roots), may_map=False)
            return {name: archive.get(name) for name in archive.entries}
        fed: dict[str, Any] = {}
        for name, value in feed.items():
            fed |= self._read(name, value) if isinstance(value, dict) else {name: value}
        return fed

    def _read(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        source = parse_source(json.dumps(settings, ensure_ascii=False), f"the feed {name}")
        if source.file == "-":
            raise TflError(f"{name} cannot be fed from standard input, which holds the requests", code="feed")
        return {
            key: np.array(in_memory(values)) for key, values in self.model.recipe.read(name, source, self.roots).items()
        }


def _names(value: list[Any] | str) -> list[str]:
    if not all(isinstance(name, str) for name in value):
        raise TflError(_FORM, code="format")
    return [value] if isinstance(value, str) else value


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        request = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise TflError(f"this line is not valid JSON: {error}", code="syntax") from None
    if not isinstance(request, dict):
        raise TflError(_FORM, code="format")
    return request
