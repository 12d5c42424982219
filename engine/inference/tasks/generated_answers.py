"""The tasks of encoder-decoders, whose `answer` is a text that the model generates from a text or a sound."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tfl.engine.graph.nodes import Ref
from tfl.engine.inference.dataset import Dataset
from tfl.engine.inference.decoding.decoder import Decoder, Sequences
from tfl.engine.inference.decoding.files import CONFIG, TOKENIZER_CONFIG, DecoderFiles
from tfl.engine.inference.decoding.search import Answer, search
from tfl.engine.inference.decoding.settings import Config, Settings, settings_of, start_token
from tfl.engine.inference.decoding.speech import Transcriber
from tfl.engine.inference.predictions import Prediction
from tfl.engine.inference.tasks.texts import announce_cut
from tfl.engine.model.recipe import Recipe
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import declared_shape
from tfl.graphio.data.folders import kind_of
from tfl.graphio.data.media.log_mel import Spectrograms
from tfl.graphio.data.sources import Reader
from tfl.graphio.data.tensors.readers import BINARY_SUFFIXES, format_suffix
from tfl.graphio.data.text.tokens import Tokens
from tfl.graphio.diagnostics import TflError, suggest
from tfl.graphio.syntax.data_source import Source

_ROWS_A_STEP = 16  # Texts times beams. A step of so many still spends much of its time on reading the weights.
_BATCHES_SORTED_TOGETHER = 16
_LOOSE_SPACE = re.compile(r" (?=[.?!,]|n't|'(?:m|s|ve|re))")

Results = Iterator[tuple[Array, dict[str, Array]]]


def _kind_of_files(place: Source, reader: Reader) -> str | None:
    return reader.files(place.folder).kind if place.folder is not None and not place.file else kind_of(place.file)


class _Generating(Prediction):
    generates = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.decoder = Decoder(self.session, self.feeds)
        self.fetches, self.refs = ["answer"], self.decoder.encoded  # The data is only for the encoder.
        self.files = DecoderFiles(self.model, self.decoder)
        self.tokenizer, self.model_config = self.files.tokenizer, self.files.model_config
        self.config = self._generation_config()
        self.settings: Settings = settings_of(self.config, self.files.max_positions)

    def _generation_config(self) -> Config:
        """The user's options come last."""
        config = self.files.generation_config("decoder_start_token_id", "forced_decoder_ids")
        values = {**config.values, **self._settings_of_task()}
        if "max_tokens" in self.options:
            values["max_new_tokens"] = self.options["max_tokens"]
        if "beams" in self.options:
            values |= {"num_beams": self.options["beams"], "do_sample": False}
        return replace(config, values=values)

    def _settings_of_task(self) -> Mapping[str, Any]:
        raise NotImplementedError

    @functools.cached_property
    def _cleans_spaces(self) -> bool:
        """Only a tokenizer that cannot give a text's own spaces back is followed by this."""
        is_asked = self.files.settings(TOKENIZER_CONFIG).get("clean_up_tokenization_spaces")
        return bool(is_asked) and not self.tokenizer.is_bpe

    def _column(self, answers: Sequence[Answer]) -> dict[str, Array]:
        texts = [self.tokenizer.decode(answer.tokens) for answer in answers]
        if self._cleans_spaces:
            texts = [_LOOSE_SPACE.sub("", text.replace(" ' ", "'")) for text in texts]
        return {"answer": np.array([text.strip() for text in texts], object)}


class TextToText(_Generating):
    OPTIONS = ("max_tokens", "beams", "task")

    def _settings_of_task(self) -> Mapping[str, Any]:
        if (name := self.options.get("task")) is None:
            return {}
        tasks = self.model_config.get("task_specific_params")
        tasks = {key: own for key, own in tasks.items() if isinstance(own, dict)} if isinstance(tasks, dict) else {}
        if name not in tasks:
            help = suggest(name, tasks) if tasks else f"its {CONFIG} has no task_specific_params"
            raise TflError(f"the model has no task called {name}", help=help, code="argument")
        return {"max_new_tokens": None, **tasks[name]} if "max_length" in tasks[name] else dict(tasks[name])

    def _sources(self, recipe: Recipe, place: Source, reader: Reader) -> dict[Ref, Source]:
        """A prefix of mere spaces is left over from an old tokenizer, and says nothing to the model."""
        if (kind := _kind_of_files(place, reader)) in ("sound", "picture"):
            raise TflError(f"the model reads texts, and {place} holds a {kind}", help="give it texts", code="data")
        prefix = str(self.config.values.get("prefix") or self.model_config.get("prefix") or "")
        sources = super()._sources(recipe, place, reader)
        return {ref: replace(source, prefix=prefix if prefix.strip() else "") for ref, source in sources.items()}

    def results(self, data: Dataset, place: Source, earlier: int) -> Results:
        size = self.batch_size or max(1, _ROWS_A_STEP // self.settings.num_beams)
        size = min(size, 1 << (len(data) - 1).bit_length())  # Each size is compiled, so there are few.
        texts = next(iter(data.columns.values())).values
        lengths = texts.lengths if isinstance(texts, Tokens) else np.zeros(len(data))
        for start in range(0, len(data), size * _BATCHES_SORTED_TOGETHER):
            rows = data.rows[start : start + size * _BATCHES_SORTED_TOGETHER]
            by_length, found = rows[np.argsort(lengths[rows], kind="stable")], dict[int, Answer]()
            for batch in np.split(by_length, range(size, len(rows), size)):
                found.update(zip(batch.tolist(), self._answers(data.take(np.resize(batch, size)), size), strict=False))
            announce_cut([earlier + row for row in sorted(found) if found[row].is_cut], place, self.files.max_positions)
            yield rows, self._column([found[row] for row in rows.tolist()])

    def _answers(self, inputs: Mapping[Ref, Array], count: int) -> list[Answer]:
        sequences = Sequences(self.decoder, self.decoder.encode(inputs), count * self.settings.num_beams)
        return search(sequences.extend([start_token(self.config)]), self.settings)


class SpeechToText(_Generating):
    OPTIONS = ("max_tokens", "beams", "task", "language")

    def _settings_of_task(self) -> Mapping[str, Any]:
        return {name: self.options[name] for name in ("task", "language") if name in self.options}

    def _sources(self, recipe: Recipe, place: Source, reader: Reader) -> dict[Ref, Source]:
        is_other = not reader.is_table(place) and format_suffix(place.file) not in BINARY_SUFFIXES
        if place.file == "-" or (is_other and _kind_of_files(place, reader) != "sound"):
            help = "name a .wav, .flac, .ogg, .opus or .mp3 file, a folder of them, or a table of their paths"
            raise TflError(f"the model hears sounds, and {place} is none that tfl reads", help=help, code="data")
        return super()._sources(recipe, place, reader)

    def results(self, data: Dataset, place: Source, earlier: int) -> Results:
        (features, column), *others = data.columns.items()
        if others:
            raise TflError("a graph for speech_to_text takes one input, the spectrogram", code="format")
        window = (declared_shape(features) or column.values.shape)[-1]
        transcriber = Transcriber(self.decoder, features, window, self.settings, self.config)
        for row in data.rows.tolist():
            sounds, rows = column.values, np.array([row])
            answer = transcriber.transcribe(
                sounds.whole(row) if isinstance(sounds, Spectrograms) else data.take(rows)[features][0]
            )
            announce_cut([earlier + row] * answer.is_cut, place, self.files.max_positions)
            yield rows, self._column([answer])
