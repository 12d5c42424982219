"""A graph's `inputs`, for a file that will lie far from the published model that it was made of."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from tfl.graphio.data.sources import Reader
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.syntax.document import Document


def portable_inputs(document: Document) -> dict[str, Source]:
    """Each holds its model's tokenizer or preprocessor itself, as a trained model's inputs do."""
    inputs, reader = dict(document.inputs), Reader(document.folder, document.roots)
    for name, source in inputs.items():
        if source.has_model_tokenizer or source.preprocessor:
            with contextlib.suppress(TflError):  # The model still runs on numbers, and reading a file will explain.
                own = replace(source, learnt=dict(source.learnt))
                reader.read_tokenizer(own)
                reader.read_preprocessor(own)
                inputs[name] = replace(own, tokenizer=_bare(own.tokenizer), preprocessor=_bare(own.preprocessor))
    return inputs


def _bare(path: str | None) -> str | None:
    return path and os.path.basename(path)
