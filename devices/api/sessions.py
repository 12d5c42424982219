"""What the commands can do with a model, for Python programs."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np

from tfl.api.arguments import Names, PathName, model_files, names_of, source_of, whole
from tfl.devices.loading import Runtime
from tfl.engine.inference.generation import TextCoder, decoded, run_steps, usual_roles
from tfl.engine.model.model import Model
from tfl.engine.program.storage_formats import FORMATS
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.graphio.data.tensors.literals import json_value
from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.input_watch import InputWatch, watching_inputs

_MODES = {training: Mode(training) for training in (False, True)}
_USUAL_TOKENS = 50  # For a model that does not say when it has finished.


class Session:
    """A model, with a state and compiled steps. `load` makes one. Threads may share it, and their steps take turns."""

    def __init__(self, model: Model, runtime: Runtime, watch: InputWatch) -> None:
        self._model, self._watch = model, watch
        self._session = runtime.start(model, expected_steps=None, opening=Opening.LENGTHS)

    @property
    def outputs(self) -> list[str]:
        return list(self._model.graph.outputs)

    @property
    def classes(self) -> dict[str, dict[str, list[str]]]:
        """The class lists, by placeholder and then by column."""
        return copy.deepcopy(self._model.graph.document.classes)

    def run(
        self, feeds: Mapping[str, Any] | None = None, fetch: Names | None = None, training: bool = False
    ) -> dict[str, Any]:
        """Runs one step, and gives each fetched node's array by name."""
        names = self.outputs if fetch is None else names_of(fetch)
        copies = {}
        for name, value in feeds.items() if feeds else ():
            if hasattr(value, "columns"):
                help = "give it to predict, which matches its columns by name, or feed its to_numpy()"
                raise TflError(f"run takes arrays, and {name} was fed a DataFrame", help=help, code="feed")
            copies[name] = _own(value)  # A variable may come to hold it.
        with watching_inputs(self._watch), self._session.lock:
            results = self._session.run(names, copies, _MODES[bool(training)])
            return {name: _own(value) for name, value in results.items()}

    def predict(
        self,
        records: Any,
        *,
        keep: Names = (),
        fetch: Names | None = None,
        feeds: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        beams: int | None = None,
        task: str | None = None,
        language: str | None = None,
    ) -> list[dict[str, Any]]:
        """The rows of `tfl predict --json`, for a list of mappings of raw cells, a DataFrame or a path."""
        from tfl.engine.inference.tasks import prediction_for

        batch_size = whole("batch_size", batch_size, 1)
        counts = {"max_tokens": whole("max_tokens", max_tokens, 1), "beams": whole("beams", beams, 1)}
        options = counts | {"task": task, "language": language}
        with watching_inputs(self._watch):
            kind = prediction_for(self._model.graph, names_of(fetch))
            prediction = kind(self._model, self._session, names_of(fetch), feeds, names_of(keep), batch_size, options)
            return prediction.records(source_of(records, "records"))

    def evaluate(self, records: Any = None, *, batch_size: int | None = None) -> dict[str, Any]:
        """What `tfl eval --json` gives: for `records` with their labels, or else for the validation data."""
        from tfl.engine.training.held_out import evaluate_model
        from tfl.engine.training.overrides import Overrides

        batch_size = whole("batch_size", batch_size, 1)
        with watching_inputs(self._watch):
            source = None if records is None else source_of(records, "records")
            found = evaluate_model(self._model, self._session.fork(), Overrides(batch_size=batch_size), source)
        return {
            "examples": found.examples,
            **found.figures,
            **{name: json_value(x) for name, x in found.tables.items()},
        }

    @overload
    def generate(self, prompt: str, *, stream: Literal[False] = False, **options: Any) -> str: ...
    @overload
    def generate(self, prompt: str, *, stream: Literal[True], **options: Any) -> Iterator[str]: ...
    def generate(self, prompt: str, *, stream: bool = False, **options: Any) -> str | Iterator[str]:
        """The text that follows `prompt`, or with `stream` its pieces as they are made. Each call starts afresh."""
        if unknown := sorted(options.keys() - inspect.signature(self._pieces).parameters):
            help = f"a node of the graph is set when it is loaded, as in load(..., set={{{unknown[0]!r}: VALUE}})"
            raise TflError(f"generate has no keyword {unknown[0]}", help=help, code="argument")
        pieces = self._pieces(prompt, **options)
        return pieces if stream else "".join(pieces)

    def _pieces(
        self,
        prompt: str,
        max_tokens: int | None = None,
        tokenizer: PathName | None = None,
        feed: str | None = None,
        decode: str | None = None,
        carry: Mapping[str, str] | None = None,
        until: str | None = None,
    ) -> Iterator[str]:
        max_tokens = whole("max_tokens", max_tokens, 0)
        if not isinstance(prompt, str):
            raise TflError(f"the prompt must be text, and is {type(prompt).__name__}", code="argument")
        model, session = self._model, self._session.fork(with_locals=False)
        feed, decode, carried, usual_until = usual_roles(model.graph, feed, decode)
        model.require_trained([model.graph.require(decode, "decode")], session.state.written)
        with watching_inputs(self._watch):
            coder = TextCoder(model, None if tokenizer is None else os.fspath(tokenizer))
            feeds, decoder = coder.feeds({feed: prompt}, are_prompts=True), coder.tokenizer()

        def run(fetches: list[str], fed: Mapping[str, Any]) -> dict[str, Any]:
            with watching_inputs(self._watch), session.expecting(None, Opening.CARRIED):
                return session.run(fetches, fed)

        until = until or usual_until
        count = _USUAL_TOKENS if max_tokens is None and until is None else max_tokens
        steps = run_steps(run, [decode], feeds, count, carried | dict(carry or {}), until)
        return (piece for results in decoded(steps, decode, decoder, feeds[feed]) if (piece := results[decode][0]))

    def fork(self) -> Session:
        """A session with variables of its own, as they are now. The weights and compiled steps are shared."""
        other = copy.copy(self)
        other._session = self._session.fork()
        return other

    def reset(self) -> None:
        """The variables tagged `local_variables`, such as a conversation's cache, start afresh."""
        self._session.reset_locals()

    def variables(self) -> dict[str, Any]:
        with watching_inputs(self._watch), self._session.lock:
            values = self._session.values()
            return {name: _own(value) for name, value in values.items() if name in self._model.graph.variables}

    def save(self, path: PathName) -> None:
        """Writes a checkpoint that `restore` and `--restore` read."""
        from tfl.engine.model.saving import save_session

        with watching_inputs(self._watch):
            save_session(self._session, os.fspath(path))


def _own(value: Any) -> Any:
    """A copy, so that the caller and the session never share an array."""
    if isinstance(value, list):
        return [_own(item) for item in value] if any(isinstance(item, np.ndarray) for item in value) else value
    return value.copy() if isinstance(value, np.ndarray) else value


def load(
    path: PathName,
    *,
    device: str = "auto",
    devices: Sequence[str] = (),
    restore: PathName | None = None,
    seed: int | None = None,
    set: Mapping[str, object] | None = None,
    roots: Sequence[PathName] = (),
    quantize: str | None = None,
    precision: str | None = None,
    restore_skip: Names = (),
) -> Session:
    """Opens a training folder, a graph or a model file. The keywords are the command line's options."""
    if quantize is not None and quantize not in FORMATS:
        raise TflError(f"quantize must be {listed(FORMATS, 'or')}, and is {quantize}", code="argument")
    runtime = Runtime(device, names_of(devices), quantize=quantize, precision=precision)
    with watching_inputs() as watch:
        return Session(runtime.open(model_files(path, restore, restore_skip, seed, set, roots)), runtime, watch)
