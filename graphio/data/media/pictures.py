"""Reads pictures as they are shown, in the size that a placeholder takes, and writes one."""

from __future__ import annotations

import functools
import io
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tfl.graphio.data.examples import Examples
from tfl.graphio.data.folders import FileList
from tfl.graphio.data.media.picture_preprocessor import PicturePreprocessor
from tfl.graphio.data.media.preprocessors import preprocessor_of
from tfl.graphio.data.media.sample_depths import unreadable, with_8_bits
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import TflError, announce
from tfl.graphio.files import read_bytes, reading
from tfl.graphio.limits import MAX_PICTURE_PIXELS
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.writer import atomic_file

Image.MAX_IMAGE_PIXELS = None  # tfl has a limit of its own, with a message that names the file.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF")  # Pillow knows others, some of which start programs.
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ORIENTATION = 0x0112  # Its tag in EXIF.
_SMOOTHING = Image.Resampling.BILINEAR  # With antialiasing, as in torchvision.
_THREADED_BYTES = 8000  # Smaller files spend their time in Python, where threads only wait for each other.
_MOST_THREADS = 8  # Each may hold a picture of the largest size.


class Layout(NamedTuple):
    height: int | None = None
    width: int | None = None
    channels: int | None = None
    channels_first: bool = False
    has_channel_axis: bool = True


def layout_for(shape: tuple[int | None, ...] | None) -> Layout:
    """What a placeholder's shape says. One that says nothing gets pictures as they are."""
    if shape is None or len(shape) not in (3, 4):
        return Layout()
    first, middle, last = shape[-3:]
    if last in _MODES:
        return Layout(first, middle, last)
    if first in _MODES and (len(shape) == 4 or first != 1):
        return Layout(middle, last, first, channels_first=True)
    return Layout(first, middle) if len(shape) == 4 else Layout(middle, last, 1, has_channel_axis=False)


@functools.cache
def _decoders() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))


class Pictures(Examples):
    """Bytes from 0 to 255, or what a published model's preprocessor makes of them. Only a batch is ever held."""

    def __init__(self, files: FileList, source: Source, shape: tuple[int | None, ...] | None) -> None:
        self.files, self.resize, self.dtype = (
            files,
            source.resize,
            np.dtype(np.float32 if source.preprocessor else np.uint8),
        )
        self.preprocess = source.preprocessor and PicturePreprocessor(preprocessor_of(source), source.preprocessor)
        self.layout = layout_for(shape)
        if source.size:
            self.layout = self.layout._replace(height=source.size[0], width=source.size[1])
        if (self.layout.height or 1) * (self.layout.width or 1) > MAX_PICTURE_PIXELS:
            raise TflError(f"pictures cannot be resized past the limit of {MAX_PICTURE_PIXELS:,} pixels", code="limit")
        self.shape = (len(files), *self._read(0).shape)
        self.is_ragged = None in self.layout[:2] and (shape is None or None in shape[1:])
        self._is_threaded = os.path.getsize(files.path(0)) > _THREADED_BYTES

    def checksum(self) -> int:
        return self.files.checksum()

    def __getitem__(self, rows: Array) -> Array:
        pictures = list((_decoders().map if self._is_threaded else map)(self._read, rows.tolist()))
        shape = pictures[0].shape if self.is_ragged else self.shape[1:]
        for row, picture in zip(rows, pictures, strict=True):
            if picture.shape != shape:
                message = f"{self.files.path(row)} has shape {list(picture.shape)}, and others have {list(shape)}"
                help = "give the placeholder a height, width and channels, or the source size: [HEIGHT, WIDTH]"
                raise TflError(message, help=help, code="data")
        return np.stack(pictures)

    def _read(self, row: int) -> Array:
        path, layout = self.files.unchanged_path(row), self.layout
        with reading(path), open(path, "rb") as file:
            try:
                image = _as_shown(Image.open(file, formats=_FORMATS), path)
                if self.preprocess:  # Like transformers, it takes the colours that lie under what is transparent.
                    return self.preprocess(image.convert(_MODES[layout.channels or 3]))
                pixels = np.asarray(self._fitted(_with_channels(image, layout.channels)))
            except (TflError, MemoryError):
                raise
            except Exception as error:  # Pillow's decoders raise errors of many kinds.
                if isinstance(error, UnidentifiedImageError) and read_bytes(Path(path), 2) in (b"II", b"MM"):
                    raise unreadable(path, "is a TIFF that is damaged, or whose samples tfl cannot decode") from None
                cause = "it is no PNG, JPEG or the like" if isinstance(error, UnidentifiedImageError) else error
                help = "get or save it again, or remove it"
                raise TflError(f"the picture {path} is damaged: {cause}", help=help, code="damaged") from None
        pixels = pixels[..., None] if pixels.ndim == 2 and layout.has_channel_axis else pixels
        return pixels.transpose(2, 0, 1) if layout.channels_first else pixels

    def _fitted(self, image: Image.Image) -> Image.Image:
        if image.size == (size := self._size(*image.size)):
            return image
        if self.resize == "crop":
            return ImageOps.fit(image, size, _SMOOTHING)
        return ImageOps.pad(image, size, _SMOOTHING) if self.resize == "pad" else image.resize(size, _SMOOTHING)

    def _size(self, width: int, height: int) -> tuple[int, int]:
        """Where only one side is fixed, the other keeps the proportions."""
        wanted = self.layout
        scale = wanted.height / height if wanted.height else wanted.width / width if wanted.width else 1
        return wanted.width or max(1, round(width * scale)), wanted.height or max(1, round(height * scale))


def _as_shown(image: Image.Image, path: str) -> Image.Image:
    if image.width * image.height > MAX_PICTURE_PIXELS:
        message = f"{path} has {image.width:,} x {image.height:,} pixels, past the limit of {MAX_PICTURE_PIXELS:,}"
        raise TflError(message, help="save it in a smaller size", code="limit")
    # A JPEG is decoded whole. Pillow's `draft` is quicker, but moves colours at sharp edges by up to 24 levels.
    is_turned = "exif" in image.info and image.getexif().get(_ORIENTATION, 1) != 1
    image = with_8_bits(image, path)
    return ImageOps.exif_transpose(image) if is_turned else image


def _with_channels(image: Image.Image, channels: int | None) -> Image.Image:
    mode = _MODES[channels] if channels else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if mode != "RGBA" and image.has_transparency_data:  # As on a white page. What lies under it is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def write_picture(path: str, name: str, values: Array) -> None:
    pixels = values
    while pixels.ndim > 3 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 3 and pixels.shape[2] not in _MODES and len(pixels) in _MODES:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2:] not in ((), (1,), (3,), (4,)) or pixels.ndim < 2 or not pixels.size or pixels.dtype.kind == "T":
        help = "it must be numbers of shape [height, width], with 1, 3 or 4 channels first or last"
        raise TflError(f"{name} has shape {list(values.shape)}, which is not one picture", help=help, code="output")
    numbers = pixels.astype(np.float32)
    if np.isnan(numbers).any():
        raise TflError(f"{name} holds NaN, which is no colour", help="write it as .npy", code="output")
    if pixels.dtype.kind == "b":
        numbers *= 255
    elif pixels.dtype.kind not in "iu" and 0 < numbers.max() < 2:  # A model's results overshoot 1 a little.
        announce(f"{name} is taken to run from 0 to 1", "multiply it by 255, or cast it to uint8")
        numbers *= 255
    numbers = np.rint(numbers.clip(0, 255)).astype(np.uint8)
    image, data = Image.fromarray(numbers[..., 0] if numbers.shape[2:] == (1,) else numbers), io.BytesIO()
    if Path(path).suffix.lower() == ".png":
        image.save(data, "PNG")
    else:
        _with_channels(image, None).save(data, "JPEG", quality=95)
    with atomic_file(path) as file:
        file.write(data.getvalue())
