"""`tfl run --session`: answers each line of standard input with a line."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tfl.cli.cluster.ranks import current_world
from tfl.cli.output.terminal import print_json
from tfl.engine.graph.nodes import Graph
from tfl.engine.model.inputs import ModelInputs
from tfl.graphio.data.examples import in_memory
from tfl.graphio.data.outputs.results import RESULT_SUFFIXES, write_results
from tfl.graphio.data.sources import parse_source
from tfl.graphio.data.tensors.readers import read_archive
from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.files import confined_path, require_writable

_KINDS = {"id": str | int | float | None, "feed": dict | str, "fetch": list | str, "output": str}
_FORM = 'a line must have the form {"feed": {NAME: VALUE}, "fetch": [NAME]}, and may have an "id" and an "output" too'


@dataclass
class Server:
    graph: Graph
    run: Callable[[list[str], Mapping[str, Any]], dict[str, Any]]
    fetches: list[str]  # For a request that names none.
    feeds: Mapping[str, Any]  # For every request, unless it has its own.
    inputs: ModelInputs
    roots: Sequence[Path]  # Where files may lie, apart from the working directory.
    sample_rate: int | None

    def serve(self) -> None:
        for line in filter(bytes.strip, sys.stdin.buffer):
            echo = {}
            try:
                request = _parsed(line)
                echo = {"id": request["id"]} if isinstance(request.get("id", []), _KINDS["id"]) else {}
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
        fetch = request.get("fetch", [])
        fetches = [fetch] if isinstance(fetch, str) else fetch or self.fetches
        if not all(isinstance(name, str) for name in fetches):
            raise TflError(_FORM, code="format")
        output = self._output_path(request["output"]) if "output" in request else None
        if "id" in request and "id" in fetches and not output:
            help = 'fetch it as "id:0", or give the request no id'
            raise TflError("the answer cannot hold both the request's id and the node id", help=help, code="format")
        results = self.run(fetches, {**self.feeds, **self._fed(request.get("feed", {}))})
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
        path = confined_path(name, Path(), self.roots)
        require_writable(path)
        return path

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
        return {key: np.array(in_memory(values)) for key, values in self.inputs.read(name, source, self.roots).items()}


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        request = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise TflError(f"this line is not valid JSON: {error}", code="syntax") from None
    if not isinstance(request, dict):
        raise TflError(_FORM, code="format")
    return request
