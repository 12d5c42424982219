"""What the commands can do with a model, for Python programs."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from tfl.api.arguments import Names, PathName, model_files, names_of, source_of, whole
from tfl.devices.loading import Runtime
from tfl.engine.inference.generation import TextCoder, decoded, run_steps, usual_roles
from tfl.engine.model.model import Model
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.input_watch import InputWatch, watching_inputs

if TYPE_CHECKING:
    from tfl.engine.inference.decoding.language_model import LanguageModel

Prompt = str | Sequence[Mapping[str, Any]]
_MODES = {training: Mode(training) for training in (False, True)}
_USUAL_TOKENS = 50  # For a model that does not say when it has finished.


class Session:
    """A model, with a state and compiled steps. `load` makes one. Threads may share it, and their steps take turns."""

    def __init__(self, model: Model, runtime: Runtime, watch: InputWatch) -> None:
        self._model, self._runtime, self._watch = model, runtime, watch
        self._session = runtime.start(model, expected_steps=None, opening=Opening.LENGTHS)
        self._language_model: LanguageModel | None = None  # It keeps its cache from call to call.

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
        **options: Any,
    ) -> list[dict[str, Any]]:
        """The rows of `tfl predict --json`, for a list of mappings of raw cells, a DataFrame or a path.

        `options` are those of the model's task, such as `max_tokens`.
        """
        from tfl.engine.inference.tasks import prediction_for

        batch_size = whole("batch_size", batch_size, 1)
        options |= {name: whole(name, options.get(name), 1) for name in ("max_tokens", "beams")}
        with watching_inputs(self._watch):
            fetches, kept = names_of(fetch), names_of(keep)
            prediction = prediction_for(self._model, self._session, fetches, feeds, kept, batch_size, options)
            return prediction.records(source_of(records, "records"))

    def evaluate(self, records: Any = None, *, batch_size: int | None = None, raw: bool = False) -> dict[str, Any]:
        """What `tfl eval --json` gives: for `records` with their labels, or else for the validation data."""
        from tfl.engine.inference.evaluation import evaluate
        from tfl.engine.training.held_out import held_out_data
        from tfl.engine.training.insights import figures_of
        from tfl.engine.training.language_tuning import measurable
        from tfl.engine.training.overrides import Overrides

        batch_size = whole("batch_size", batch_size, 1)
        with watching_inputs(self._watch):
            source = None if records is None else source_of(records, "records")
            source = replace(source, raw=True) if source and raw else source
            model = measurable(self._model, self._runtime.build)
            session = self._session.fork()
            if model is not self._model:
                session, state = self._runtime.start(model, expected_steps=None), session.state
                session.state = state
            found = evaluate(session, *held_out_data(model, Overrides(batch_size=batch_size), source, False))
        return figures_of(model.graph, found)

    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[False] = False, **options: Any) -> str: ...
    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[True], **options: Any) -> Iterator[str]: ...
    def generate(self, prompt: Prompt, *, stream: bool = False, **options: Any) -> str | Iterator[str]:
        """The answer to a text or to a list of messages, or with `stream` its pieces as they are made."""
        from tfl.engine.inference.decoding.language_model import OPTION_NAMES, is_language_model

        has_task = is_language_model(self._model.graph)
        if unknown := sorted(
            options.keys() - (OPTION_NAMES if has_task else inspect.signature(self._pieces).parameters)
        ):
            by_node = f"a node of the graph is set when it is loaded, as in load(..., set={{{unknown[0]!r}: VALUE}})"
            help = f"it has {listed(OPTION_NAMES, most=len(OPTION_NAMES))}" if has_task else by_node
            raise TflError(f"generate has no keyword {unknown[0]}", help=help, code="argument")
        pieces = self._answer(prompt, options) if has_task else self._pieces(prompt, **options)
        return pieces if stream else "".join(pieces)

    def _answer(self, prompt: Prompt, options: Mapping[str, Any]) -> Iterator[str]:
        from tfl.engine.inference.decoding.language_model import LanguageModel, Options
        from tfl.graphio.data.text.chat import checked_messages

        given = prompt if isinstance(prompt, str) else checked_messages(prompt, "the prompt")
        with watching_inputs(self._watch), self._session.lock:
            model = self._language_model = self._language_model or LanguageModel(self._model, self._session)
        pieces = model.generator.pieces(model.complete(given, Options(**options)))

        def next_piece() -> str:
            with watching_inputs(self._watch):
                return next(pieces, "")

        return (piece for piece in iter(next_piece, ""))

    def _pieces(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        tokenizer: PathName | None = None,
        feed: str | None = None,
        decode: str | None = None,
        carry: Mapping[str, str] | None = None,
        until: str | None = None,
    ) -> Iterator[str]:
        """For a graph that chooses its tokens itself, and keeps its own cache."""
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
        other._session, other._language_model = self._session.fork(), None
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
    runtime = Runtime(device, names_of(devices), quantize=quantize, precision=precision)
    with watching_inputs() as watch:
        return Session(runtime.open(model_files(path, restore, restore_skip, seed, set, roots)), runtime, watch)
