"""Reads and writes WAV files. Samples run from -1 to 1."""

from __future__ import annotations

import io
import struct
import wave
from typing import NamedTuple

import numpy as np

from tfl.graphio.data.examples import Examples
from tfl.graphio.data.folders import FileList
from tfl.graphio.data.tensors.file_bytes import Contents, file_contents, parsing
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import TflError, announce
from tfl.graphio.files import atomic_file
from tfl.graphio.syntax.data_source import Source

MAX_RATE = 768_000  # The highest that equipment uses. It bounds what converting the rate can allocate.
_LEAST_RATE = 1000
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_UNKNOWN_SIZE = 0x7FFF0000  # A program that writes to a pipe gives a size of about 2**31 or 2**32.
_MOST_CHANNELS = 8
_LOUDEST = 2**31  # Some programs write floats on the scale of integers.


class Sound(NamedTuple):
    samples: Array  # [time, channels]
    rate: int

    def at_rate(self, rate: int | None, name: str) -> Array:
        """Keeps the frequencies that both rates can hold. A second of silence keeps the two ends apart."""
        if rate in (None, self.rate) or not len(self.samples):
            return self.samples
        if not _LEAST_RATE <= min(rate, self.rate) <= max(rate, self.rate) <= MAX_RATE:
            message = f"cannot convert {name} from {self.rate:,} to {rate:,} samples a second"
            raise TflError(message, help=f"both must lie between {_LEAST_RATE:,} and {MAX_RATE:,}", code="limit")
        seconds = len(self.samples) // self.rate + 2
        spectrum = np.fft.rfft(self.samples, seconds * self.rate, axis=0)
        converted = np.fft.irfft(spectrum, seconds * rate, axis=0)[: round(len(self.samples) * rate / self.rate)]
        return np.asarray(converted * (rate / self.rate), np.float32)


def is_wav(data: Contents) -> bool:
    return data[:4] == b"RIFF" and data[8:12] == b"WAVE"


def parse_wav(data: Contents, name: str) -> Sound:
    """By hand, since Python's reader refuses floats, and the header that more than 16 bits usually come with."""
    with parsing(name):
        if not is_wav(data):
            raise ValueError("it is no WAV file")
        chunks, start = {}, 12
        while b"data" not in chunks:
            kind, size = struct.unpack_from("<4sI", data, start)
            is_endless = kind == b"data" and (size == 0 or size >= _UNKNOWN_SIZE)
            chunks[kind] = memoryview(data)[start + 8 : None if is_endless else start + 8 + size]
            if len(chunks[kind]) < size and not is_endless:
                raise ValueError(f"it promises {size:,} bytes, and holds {len(chunks[kind]):,}")
            start += 8 + size + size % 2
        coding, channels, rate, _, frame, _ = struct.unpack_from("<HHIIHH", chunks[b"fmt "])
        coding = struct.unpack_from("<H", chunks[b"fmt "], 24)[0] if coding == _EXTENSIBLE else coding
        width = frame // max(channels, 1)
        if width not in {_PCM: (1, 2, 3, 4), _FLOAT: (4, 8)}.get(coding, ()):
            raise TflError(f"{name} is a compressed WAV file", help="save it as 16-bit PCM", code="data")
        raw = np.frombuffer(chunks[b"data"], np.uint8, len(chunks[b"data"]) // frame * frame)
        return Sound(_samples(raw, coding, width).reshape(-1, channels), rate)


def _samples(raw: Array, coding: int, width: int) -> Array:
    if coding == _FLOAT:
        if not (np.abs(floats := raw.view(f"<f{width}")) <= _LOUDEST).all():
            raise ValueError("it has a sample that is NaN or vast")
        return floats.astype(np.float32)
    if width == 1:
        return (raw.astype(np.float32) - 128) / 128
    if width == 3:
        raw, width = np.pad(raw.reshape(-1, 3), [(0, 0), (1, 0)]).reshape(-1), 4
    return np.asarray(raw.view(f"<i{width}").astype(np.float32) / 2 ** (8 * width - 1))


def shaped(samples: Array, shape: tuple[int | None, ...] | None, name: str) -> Array:
    """[time, channels] in the rank of `shape`. Channels for which it has no axis are mixed into one."""
    channels = samples.shape[1]
    if shape is None or not shape:
        return samples[:, 0] if channels == 1 else samples
    if channels > 1 and len(shape) > 1 and channels in shape[-2:]:
        samples = samples if shape[-1] == channels else samples.T
        return samples.reshape(*[1] * (len(shape) - 2), *samples.shape)
    if channels > 1:
        announce(f"the {channels} channels of {name} are mixed into one", "to keep them, give the placeholder an axis")
    axis = max((axis for axis, size in enumerate(shape) if size != 1), default=0)
    return np.asarray(samples.mean(axis=1)).reshape([-1 if i == axis else 1 for i in range(len(shape))])


class Sounds(Examples):
    """One channel of each file, at one rate, padded with silence to the placeholder's length or the batch's longest."""

    def __init__(self, files: FileList, source: Source, shape: tuple[int | None, ...] | None) -> None:
        self.files, self.dtype = files, np.dtype(np.float32)
        first = parse_wav(file_contents(files.path(0)), files.path(0))
        with parsing("the model's sample rate"):
            self.rate = source.rate or int(source.learnt.setdefault("rate", str(first.rate)))
        self.axes = [1 if size == 1 else -1 for size in (shape or (None, None))[1:]]
        if self.axes.count(-1) != 1:
            raise TflError(f"the sounds of {source} need a placeholder of shape [batch, time]", code="data")
        self.length = shape[1 + self.axes.index(-1)] if shape else None
        self.is_ragged = self.length is None
        self.shape = (len(files), *self[np.arange(1)].shape[1:])

    def checksum(self) -> int:
        return self.files.checksum()

    def __getitem__(self, rows: Array) -> Array:
        paths = map(self.files.path, rows.tolist())
        sounds = [parse_wav(file_contents(path), path).at_rate(self.rate, path).mean(axis=1) for path in paths]
        longest = max(map(len, sounds))
        if longest > (length := self.length or max(longest, 1)):
            announce(f"sounds in {self.files.folder} are cut to the placeholder's {length:,} samples")
        padded = [np.pad(sound[:length], (0, max(0, length - len(sound)))) for sound in sounds]
        return np.stack(padded).reshape(len(rows), *self.axes)


def write_wav(path: str, name: str, values: Array, rate: int) -> None:
    """As 16-bit PCM, which everything plays."""
    samples = np.atleast_1d(values.squeeze())
    samples = samples.T if samples.ndim == 2 and len(samples) < samples.shape[1] else samples
    is_pcm = samples.dtype == np.int16
    if samples.ndim > 2 or samples.shape[1:] > (_MOST_CHANNELS,) or (samples.dtype.kind in "iubT" and not is_pcm):
        help = f"it must be floats or int16, along one axis of time and at most one of up to {_MOST_CHANNELS} channels"
        raise TflError(f"{name} has shape {list(values.shape)}, and is not one sound", help=help, code="output")
    if not is_pcm:
        samples = samples.astype(np.float32)
        if not np.isfinite(samples).all():
            raise TflError(
                f"{name} holds NaN or an infinity, which is no sound", help="write it as .npy", code="output"
            )
        if (peak := np.abs(samples).max(initial=0)) > 1:
            announce(f"{name} reaches {peak:.3g}, and is clipped to the range from -1 to 1")
        samples = np.rint(samples * 2**15).clip(-(2**15), 2**15 - 1)
    data = io.BytesIO()
    with wave.open(data, "wb") as writer:
        writer.setnchannels(samples.shape[1] if samples.ndim == 2 else 1)
        writer.setsampwidth(2)
        writer.setframerate(rate)
        writer.writeframes(samples.astype(np.int16).tobytes())
    with atomic_file(path) as file:
        file.write(data.getvalue())
