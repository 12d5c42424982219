"""A graph's `inputs`, for a file that will lie far from the published model that it was made of."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path

from tfl.graphio.data.sources import Reader
from tfl.graphio.data.tensors.settings import optional_settings
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.syntax.document import Document

_GENERATING = ("config.json", "generation_config.json", "tokenizer_config.json")  # What a generator reads.


def portable_inputs(document: Document) -> dict[str, Source]:
    """Each holds its model's tokenizer, settings or preprocessor itself, as a trained model's inputs do."""
    inputs, reader = dict(document.inputs), Reader(document.folder, document.roots)
    for name, source in inputs.items():
        if source.has_model_tokenizer or source.preprocessor:
            with contextlib.suppress(TflError):  # The model still runs on numbers, and reading a file will explain.
                own = replace(source, learnt=dict(source.learnt))
                reader.read_tokenizer(own)
                reader.read_preprocessor(own)
                for file in _GENERATING if document.task and own.has_model_tokenizer else ():
                    if file not in own.learnt:
                        path = Path(reader.path(os.path.join(os.path.dirname(own.tokenizer or ""), file)))
                        own.learnt[file] = json.dumps(optional_settings(path))
                inputs[name] = replace(own, tokenizer=_bare(own.tokenizer), preprocessor=_bare(own.preprocessor))
    return inputs


def _bare(path: str | None) -> str | None:
    return path and os.path.basename(path)
