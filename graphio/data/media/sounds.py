"""Reads sounds through libsndfile, and writes WAV files. Samples run from -1 to 1."""

from __future__ import annotations

import io
import re
from typing import NamedTuple

import numpy as np

from tfl.graphio.data.examples import Examples
from tfl.graphio.data.folders import FileList
from tfl.graphio.data.tensors.file_bytes import Contents, file_contents, parsing
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import TflError, announce
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.writer import atomic_file

MAX_RATE = 768_000  # The highest that equipment uses. It bounds what converting the rate can allocate.
_LEAST_RATE = 1000
_UNKNOWN_SIZE = 0x7FFF0000  # A program that writes to a pipe gives a size of about 2**31 or 2**32.
_MOST_CHANNELS = 8
_LOUDEST = 2**31  # Some programs write floats on the scale of integers.
_BLOCK = 2**20  # Samples that are read at a time, since a header may promise any number.


class Sound(NamedTuple):
    samples: Array  # [time, channels]
    rate: int

    def at_rate(self, rate: int, name: str) -> Array:
        if rate == self.rate or not len(self.samples):
            return self.samples
        if not _LEAST_RATE <= min(rate, self.rate) <= max(rate, self.rate) <= MAX_RATE:
            message = f"cannot convert {name} from {self.rate:,} to {rate:,} samples a second"
            raise TflError(message, help=f"both must lie between {_LEAST_RATE:,} and {MAX_RATE:,}", code="limit")
        import soxr

        return np.asarray(soxr.resample(self.samples, self.rate, rate))


def is_sound(data: Contents) -> bool:
    return data[:4] in (b"fLaC", b"OggS") or (data[:4] == b"RIFF" and data[8:12] == b"WAVE")


def read_sound(data: Contents, name: str) -> Sound:
    import soundfile

    with parsing(name):
        try:
            with soundfile.SoundFile(io.BytesIO(data)) as file:
                blocks = [file.read(_BLOCK, "float32", always_2d=True)]
                while len(blocks[-1]) == _BLOCK:
                    blocks.append(file.read(_BLOCK, "float32", always_2d=True))
                rate, log = file.samplerate, file.extra_info
        except soundfile.LibsndfileError as error:
            raise ValueError(error.error_string) from None
        # The library reads as much as there is of a file that is cut short, and says so only in its log.
        if (sizes := re.search(r"^data : (\d+) \(should be (\d+)\)", log, re.M)) and int(sizes[1]) < _UNKNOWN_SIZE:
            raise ValueError(f"it promises {int(sizes[1]):,} bytes, and holds {int(sizes[2]):,}")
        if not (np.abs(samples := np.concatenate(blocks)) <= _LOUDEST).all():
            raise ValueError("it has a sample that is NaN or vast")
    return Sound(samples, rate)


def rate_for(source: Source, sound: Sound) -> int:
    """That of the first sound that training read, unless the source names one."""
    with parsing("the model's sample rate"):
        return source.rate or int(source.learnt.setdefault("rate", str(sound.rate)))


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


def takes_clips(shape: tuple[int | None, ...] | None) -> bool:
    """Whether a placeholder is a batch of sounds of one fixed length."""
    sizes = [size for size in (shape or ())[1:] if size != 1]
    return len(sizes) == 1 and shape is not None and shape[0] is None and (sizes[0] or 0) > _MOST_CHANNELS


class Sounds(Examples):
    """One channel of each file, at one rate, padded with silence to the placeholder's length or the batch's longest."""

    def __init__(self, files: FileList, source: Source, shape: tuple[int | None, ...] | None) -> None:
        self.files, self.dtype = files, np.dtype(np.float32)
        self.rate = rate_for(source, read_sound(file_contents(files.path(0)), files.path(0)))
        self.axes = [1 if size == 1 else -1 for size in (shape or (None, None))[1:]]
        if self.axes.count(-1) != 1:
            raise TflError(f"the sounds of {source} need a placeholder of shape [batch, time]", code="data")
        self.length = shape[1 + self.axes.index(-1)] if shape else None
        self.is_ragged = self.length is None
        self.shape = (len(files), *self[np.arange(1)].shape[1:])

    def checksum(self) -> int:
        return self.files.checksum()

    def __getitem__(self, rows: Array) -> Array:
        paths = map(self.files.unchanged_path, rows.tolist())
        sounds = [
            read_sound(file_contents(path, may_map=False), path).at_rate(self.rate, path).mean(axis=1) for path in paths
        ]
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
    import soundfile

    soundfile.write(data := io.BytesIO(), samples.astype(np.int16), rate, "PCM_16", format="WAV")
    with atomic_file(path) as file:
        file.write(data.getvalue())
