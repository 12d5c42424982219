"""Reads a request's records, whose pictures and sounds come with them. Nothing in a request can name another file."""

from __future__ import annotations

import io
import os
import re
import tempfile
from pathlib import Path

from tfl.graphio.data.folders import FileList, kind_of
from tfl.graphio.data.media.sounds import is_sound
from tfl.graphio.data.sources import Reader
from tfl.graphio.data.tables.table import Table
from tfl.graphio.diagnostics import TflError

# A few megabytes of a compressed sound can stand for days of it.
MOST_SOUND_SECONDS, _MOST_SAMPLES = 1800, 2**27
_MP3 = re.compile(rb"ID3|\xff[\xe2-\xff]")
_HELP = 'send a picture or a sound itself, as {"b64": "..."}'


class UploadReader(Reader):
    """The uploads lie in a private folder, which goes with `close`."""

    def __init__(self) -> None:
        super().__init__(Path())
        self._private: tempfile.TemporaryDirectory[str] | None = None
        self._names: set[str] = set()

    def add(self, data: bytes, takes_sounds: bool = False) -> str:
        """Gives the name by which a cell can stand for these bytes."""
        is_heard = takes_sounds or is_sound(data) or bool(_MP3.match(data))
        name = f"upload-{len(self._names) + 1}{'.wav' if is_heard else '.png'}"  # The decoders go by the contents.
        if is_heard:
            _require_short(data, name)
        self._private = self._private or tempfile.TemporaryDirectory(prefix="tfl-uploads-")
        Path(self._private.name, name).write_bytes(data)
        self._names.add(name)
        return name

    def without_paths(self, text: str) -> str:
        """A message as the client should see it."""
        text = (
            text.replace(self._private.name + os.sep, "").replace(self._private.name, "the request")
            if self._private
            else text
        )
        return re.sub(r"\bupload-(\d+)\.(?:wav|png)", r"upload \1", text)

    def close(self) -> None:
        if self._private:
            self._private.cleanup()

    def path(self, name: str) -> str:
        raise TflError("a request cannot name a file", help=_HELP, code="data")

    def files(self, name: str) -> FileList:
        raise TflError("a request cannot name a folder", help=_HELP, code="data")

    def _named_files(self, table: Table, column: int, kind: str) -> FileList:
        distinct, codes = table.texts([column])
        names = [distinct[code] for code in codes[:, 0].tolist()]
        if self._private is None or not self._names.issuperset(names):
            raise TflError("a request cannot name a file", help=_HELP, code="data")
        return FileList(self._private.name, names, kind_of(names[0]) or kind)


def _require_short(data: bytes, name: str) -> None:
    import soundfile

    try:
        about = soundfile.info(io.BytesIO(data))
    except soundfile.LibsndfileError:
        raise TflError(f"{name} is no sound that tfl reads", help="send WAV, FLAC, Ogg or MP3", code="data") from None
    if about.duration > MOST_SOUND_SECONDS or about.frames * about.channels > _MOST_SAMPLES:
        message = f"{name} is longer than the limit of {MOST_SOUND_SECONDS // 60} minutes, or {_MOST_SAMPLES:,} samples"
        raise TflError(message, help="send it in parts", code="too-large")
