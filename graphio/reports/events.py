"""Writes TensorBoard's event files."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.reports.drawing.scopes import DrawnNode
from tfl.graphio.writer import writing


@contextlib.contextmanager
def _hiding(package: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    modules.setdefault(package, None)
    try:
        yield
    finally:
        if modules[package] is None:
            del modules[package]


with _hiding("torch"):  # tensorboardX imports it wherever it is installed, which takes two seconds.
    from tensorboardX.crc32c import crc_update
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.graph_pb2 import GraphDef

_MOST_IMAGES = 16
_BUCKETS = 30


def event_path(folder: Path) -> Path:
    return folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"


class Summed(NamedTuple):
    """Bytes with their CRC-32C. That is slow to compute in Python, so a large graph's is kept with it."""

    data: bytes
    crc: int

    def extended(self, more: bytes) -> Summed:
        return Summed(self.data + more, crc_update(self.crc, more))

    def masked_crc(self) -> bytes:
        """As a record of TensorFlow's has it."""
        return (((self.crc >> 15 | self.crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


_NOTHING = Summed(b"", 0)


class EventFile:
    def __init__(self, path: Path, file: BinaryIO, first_step: int | None = None) -> None:
        self.path, self._file = path, file
        self._write(Event(file_version="brain.Event:2"))
        # TensorBoard drops what earlier files say from this step on, so a resumed run draws one line.
        if first_step is not None:
            self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def _write(self, event: Any, start: Summed = _NOTHING) -> None:
        """`start` holds further fields of the event."""
        event.wall_time = time.time()
        whole = start.extended(event.SerializeToString())
        with writing(self.path):
            for part in (_NOTHING.extended(len(whole.data).to_bytes(8, "little")), whole):
                self._file.write(part.data + part.masked_crc())

    def flush(self) -> None:
        with writing(self.path):
            self._file.flush()

    def close(self) -> None:
        with writing(self.path):
            self._file.close()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        event = Event(step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._write(event)

    def tensor(self, step: int, tag: str, values: Array, may_be_images: bool) -> None:
        """Logs [count, height, width, 1, 3 or 4] as a sheet of images, and anything else as a histogram."""
        finite = values[np.isfinite(values)].astype(np.float64)
        if finite.size == 0:
            return
        event = Event(step=step)
        entry = event.summary.value.add(tag=tag)
        if may_be_images and values.ndim == 4 and values.shape[-1] in (1, 3, 4):
            _fill_image(entry.image, values[:_MOST_IMAGES], finite.min(), finite.max())
        else:
            counts, edges = np.histogram(finite, _BUCKETS if np.ptp(finite) > 1e-9 * np.abs(finite).max() else 1)
            histogram = entry.histo
            histogram.min, histogram.max, histogram.num = finite.min(), finite.max(), finite.size
            histogram.sum, histogram.sum_squares = finite.sum(), finite @ finite
            histogram.bucket_limit.extend(edges[1:])
            histogram.bucket.extend(counts)
        self._write(event)

    def graph(self, drawing: Summed) -> None:
        self._write(Event(), drawing)


def graph_drawing(nodes: Iterable[DrawnNode]) -> Summed:
    def path(name: str) -> str:  # TensorBoard folds names at slashes.
        return name.replace(".", "/")

    graph = GraphDef()
    graph.versions.producer = 22
    for node in nodes:
        drawn = graph.node.add(name=path(node.name), op=node.op)
        drawn.input.extend([*map(path, node.inputs), *(f"^{path(name)}" for name in node.after)])
        if node.shape is not None:
            shape = drawn.attr["_output_shapes"].list.shape.add()
            for size in node.shape:
                shape.dim.add(size=size)
    return _NOTHING.extended(Event(graph_def=graph.SerializeToString()).SerializeToString())


def _fill_image(image: Any, values: Array, least: float, most: float) -> None:
    from PIL import Image

    least, most = (0, 1) if least >= 0 and most <= 1 else (least, max(most, least + 1e-9))
    pixels = (
        (np.nan_to_num((values.astype(np.float64) - least) / (most - least)).clip(0, 1) * 255).round().astype(np.uint8)
    )
    sheet, png = np.concatenate(list(pixels), axis=1), io.BytesIO()
    Image.fromarray(sheet[..., 0] if sheet.shape[-1] == 1 else sheet).save(png, "PNG")
    image.height, image.width, image.colorspace = sheet.shape
    image.encoded_image_string = png.getvalue()
