"""The tokenizer and the settings of a model that generates. They lie beside the tokenizer that its `inputs` name."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from tfl.engine.inference.decoding.decoder import Decoder
from tfl.engine.inference.decoding.settings import Config
from tfl.engine.model.model import Model
from tfl.graphio.data.sources import Reader
from tfl.graphio.data.tensors.settings import optional_settings
from tfl.graphio.data.text.tokenizer import Tokenizer
from tfl.graphio.data.text.tokens import tokenizer_of
from tfl.graphio.diagnostics import TflError

CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"


class DecoderFiles:
    def __init__(self, model: Model, decoder: Decoder) -> None:
        document, source = model.graph.document, model.recipe.settings(decoder.tokens.name)
        if source is None or not source.tokenizer:
            help = f"add inputs: {{{decoder.tokens.name}: {{tokenizer: {TOKENIZER_CONFIG}}}}}"
            raise TflError("nothing says how the model's tokens become text", help=help, code="format")
        self._reader, self._folder = Reader(document.folder, document.roots), os.path.dirname(source.tokenizer)
        self._reader.read_tokenizer(source)
        self.source, self._vocabulary = source, decoder.vocabulary
        self.tokenizer: Tokenizer = tokenizer_of(source, {})
        self.model_config = self.settings(CONFIG)
        limits = map(self.model_config.get, ("max_target_positions", "max_position_embeddings", "n_positions"))
        self.max_positions: int | None = next((limit for limit in limits if type(limit) is int), None)

    def settings(self, name: str) -> dict[str, Any]:
        if name in self.source.learnt:  # An adapter's own, or what a rewritten graph has taken along.
            return dict(json.loads(self.source.learnt[name]))
        return optional_settings(Path(self._reader.path(os.path.join(self._folder, name))))

    def generation_config(self, *inherited: str) -> Config:
        """Older models have these settings in config.json, and newer ones may still have the `inherited` there."""
        values, file = self.settings(GENERATION_CONFIG), GENERATION_CONFIG
        if not values:
            values, file = self.model_config, CONFIG
        values = values | {key: self.model_config.get(key) for key in inherited if values.get(key) is None}
        return Config(values, file, self._vocabulary)
