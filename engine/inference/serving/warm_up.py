"""Compiles the steps that requests will need, on made-up inputs, before the first request comes."""

from __future__ import annotations

import contextlib
import io
import wave
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfl.engine.graph.nodes import Ref
from tfl.engine.inference.predictions import Prediction
from tfl.engine.inference.serving.instances import InstanceReader
from tfl.engine.inference.serving.joining import answered_alone
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import declared_dtype, declared_shape
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.graphio.data.uploads import UploadReader
from tfl.graphio.diagnostics import TflError

_COUNTS = (1, 2, 3)  # One example gets kernels of its own, and those for two should serve all other counts.
_LENGTHS = (32, 8, 224, 2, 3, 1, 65, 128, 512)  # A graph may need other kernels beyond some length.
_MOST_STEPS = 4  # A graph that needs kernels for every length would never be done.


def warm_up(reader: InstanceReader, compiled: Callable[[], int]) -> None:
    """`compiled` counts the session's steps. A graph that takes each batch size as a new one gets one at a time."""
    prediction = reader.prediction
    for count in _COUNTS if not reader.takes_sounds else _COUNTS[:1]:
        before = compiled()
        _run_samples(reader, count)
        if not prediction.generates:
            for names in dict.fromkeys((tuple(reader.inputs), tuple(reader.required))):
                _compile_lengths(prediction, [reader.inputs[name] for name in names], count, compiled)
        if count == _COUNTS[-1] and compiled() > before and not prediction.generates:
            prediction.batch_size = prediction.batch_size or 1


def _run_samples(reader: InstanceReader, count: int) -> None:
    """That also imports the readers, and builds the tokenizer."""
    for instance in _samples(reader):
        with contextlib.closing(UploadReader()) as uploads, contextlib.suppress(TflError):
            list(answered_alone(reader.prediction, reader.read([instance] * count, uploads)))
            return


def _samples(reader: InstanceReader) -> Iterator[Any]:
    """Instances that the model may take."""
    if reader.takes_texts:
        yield from ("Good morning.", ["Who is there?", "It is only me."])
    elif reader.file_kind == "sound":
        with wave.open(data := io.BytesIO(), "wb") as sound:
            sound.setparams((1, 2, 16_000, 0, "NONE", ""))
            sound.writeframes(bytes(16_000))
        yield data.getvalue()
    elif reader.file_kind == "picture":
        from PIL import Image

        Image.new("RGB", (64, 64), "grey").save(data := io.BytesIO(), "PNG")
        yield data.getvalue()
    else:
        yield dict.fromkeys(reader.columns, 1)


def _compile_lengths(prediction: Prediction, inputs: Sequence[Ref], count: int, compiled: Callable[[], int]) -> None:
    session, first, has_run = prediction.session, compiled(), False
    shapes = {ref: shape for ref in inputs if (shape := declared_shape(ref))}
    has_lengths = any(is_symbolic(size) for shape in shapes.values() for size in shape[1:])
    for length in _LENGTHS[: None if has_lengths else 1] if len(shapes) == len(inputs) else ():
        feeds = prediction.with_feeds({ref: _ones(ref, shape, count, length) for ref, shape in shapes.items()})
        # The graph may refuse these sizes or values, as it would a request's.
        with contextlib.suppress(TflError), session.expecting(None, Opening.ALL):
            before = compiled()
            session.prepare(prediction.refs, feeds)
            if compiled() > before or not has_run:  # The first run packs the weights.
                session.evaluate(prediction.refs, feeds, commit=False)
            has_run = True
        if compiled() - first >= _MOST_STEPS:
            return


def _ones(ref: Ref, shape: Sequence[int], count: int, length: int) -> Array:
    sizes = [(length if axis else count) if is_symbolic(size) else size for axis, size in enumerate(shape)]
    return np.ones(sizes, declared_dtype(ref))
