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
    """Each holds its model's tokenizer itself, as a trained model's inputs do."""
    inputs = dict(document.inputs)
    for name, source in inputs.items():
        if source.has_model_tokenizer:
            with contextlib.suppress(TflError):  # The model still runs on ids, and reading a text will explain.
                own = replace(source, learnt=dict(source.learnt))
                Reader(document.folder, document.roots).read_tokenizer(own)
                inputs[name] = replace(own, tokenizer=os.path.basename(own.tokenizer or ""))
    return inputs
