"""Log-mel spectrograms, as a speech model's preprocessor_config.json describes them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from tfl.graphio.data.examples import Examples
from tfl.graphio.data.folders import FileList
from tfl.graphio.data.media.preprocessors import preprocessor_of
from tfl.graphio.data.media.sounds import MAX_RATE, read_sound
from tfl.graphio.data.tensors.file_bytes import file_contents
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import TflError, announce
from tfl.graphio.syntax.data_source import Source

# Settings that would change the spectrogram, each with the only value that is computed.
_FIXED = {"feature_extractor_type": "WhisperFeatureExtractor", "dither": 0, "padding_value": 0, "padding_side": "right"}
_LARGEST = {"sampling_rate": MAX_RATE, "chunk_length": 600}
_LARGEST_OTHERWISE = 2**14
_HIGHEST_HERTZ = 8000
_LEAST_POWER, _DECADES = 1e-10, 8  # Powers more than `_DECADES` below the sound's greatest are raised to that.
_FRAMES_AT_ONCE = 512  # So that a long sound takes little more memory than its result.

# Slaney's mel scale is linear up to 1,000 Hz, which is 15 mels. Then each 27 mels multiply the frequency by 6.4.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


@dataclass(frozen=True)
class LogMel:
    feature_size: int = 80  # The number of bands.
    sampling_rate: int = 16_000
    hop_length: int = 160
    n_fft: int = 400
    chunk_length: int = 30  # Seconds. A shorter sound is padded with silence.

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], file: str) -> LogMel:
        for key, value in _FIXED.items():
            if settings.get(key) not in (None, value):
                message = f"{key} is {settings[key]} in {file}, and tfl computes only {value}"
                raise TflError(message, code="unsupported")
        given = {field.name: settings[field.name] for field in fields(cls) if settings.get(field.name) is not None}
        for key, value in given.items():
            largest = _LARGEST.get(key, _LARGEST_OTHERWISE)
            if type(value) is not int or not 1 <= value <= largest:
                raise TflError(
                    f"{key} is {value} in {file}, and must be a whole number from 1 to {largest:,}", code="data"
                )
        return cls(**given)

    @property
    def chunk_frames(self) -> int:
        return self.chunk_length * self.sampling_rate // self.hop_length

    def __call__(self, samples: Array) -> Array:
        """[bands, frames] for one channel at `sampling_rate`. There are at least `chunk_frames`."""
        samples = np.pad(samples, (0, max(0, self.chunk_length * self.sampling_rate - len(samples))))
        centred = np.pad(samples, self.n_fft // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, self.n_fft)[:: self.hop_length][:-1]
        hann = np.hanning(self.n_fft + 1)[:-1].astype(np.float32)
        powers = np.empty((self.feature_size, len(frames)), np.float32)
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            spectra = np.fft.rfft(frames[start : start + _FRAMES_AT_ONCE] * hann)
            powers[:, start : start + _FRAMES_AT_ONCE] = self._filters @ (spectra.real**2 + spectra.imag**2).T
        levels = np.log10(np.maximum(powers, _LEAST_POWER))
        return np.asarray(np.maximum(levels, levels.max() - _DECADES) / 4 + 1)

    @functools.cached_property
    def _filters(self) -> Array:
        """[bands, frequencies]: overlapping triangles of equal area, evenly spaced in mels."""
        mels = np.linspace(0, _KNEE_MELS + np.log(_HIGHEST_HERTZ / _KNEE_HERTZ) / _LOG_STEP, self.feature_size + 2)
        corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP))
        hertz = np.linspace(0, self.sampling_rate // 2, self.n_fft // 2 + 1)
        triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
        return np.array([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in triangles], np.float32)


class Spectrograms(Examples):
    """[sounds, bands, frames], with each file's channels mixed into one."""

    def __init__(self, files: FileList, source: Source) -> None:
        self.files, self.dtype = files, np.dtype(np.float32)
        self.log_mel = LogMel.from_settings(preprocessor_of(source), str(source.preprocessor))
        self.shape = (len(files), self.log_mel.feature_size, self.log_mel.chunk_frames)

    def checksum(self) -> int:
        return self.files.checksum()

    def whole(self, row: int) -> Array:
        """One sound, however long it is."""
        path = self.files.unchanged_path(row)
        sound = read_sound(file_contents(path, may_map=False), path)
        mixed = sound._replace(samples=sound.samples.mean(axis=1))
        return self.log_mel(mixed.at_rate(self.log_mel.sampling_rate, path))

    def __getitem__(self, rows: Array) -> Array:
        spectrograms, frames = [self.whole(row) for row in rows.tolist()], self.shape[2]
        if any(spectrogram.shape[1] > frames for spectrogram in spectrograms):
            announce(
                f"sounds are cut to the model's {self.log_mel.chunk_length} seconds", "tfl predict hears them whole"
            )
        return np.stack([spectrogram[:, :frames] for spectrogram in spectrograms])
