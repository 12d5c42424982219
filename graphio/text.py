"""Turns a file's bytes into text, as editors and spreadsheets save it."""

from __future__ import annotations

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from tfl.graphio.diagnostics import TflError, announce

# In order of preference. The library tries UTF-16 and UTF-32 only on a file that begins with their mark.
_ENCODINGS = ("utf_8", "utf_32", "utf_16", "cp1252")
# Any bytes at all are some text in these, so they are candidates only if a zero byte says so.
_UNMARKED = {0: "utf_16_be", 1: "utf_16_le"}
_ANY_MESS = 1e9  # The library is to judge whether bytes decode, not whether they look like prose.
_PIECE = 2**20
_FENCE = re.compile(r"(\s*)```\w* *(?=\n)")
_PADDING = re.compile(r"""(?<!\0)\0++(?=[,;|\t\n"])""")
_SAVE_AS_UTF8 = "save it as UTF-8"


def decode_text(data: bytes, name: str, encoding: str | None = None) -> str:
    return "".join(text_pieces(data, name, encoding))


def is_encoding(name: str) -> bool:
    try:
        io.TextIOWrapper(io.BytesIO(), name).read()
    except (LookupError, ValueError):
        return False
    return True


def text_pieces(data: bytes, name: str, encoding: str | None = None) -> Iterator[str]:
    """The text, some whole lines at a time, with a line feed for every line end. It holds no NUL."""
    return _pieces(io.BytesIO(data), name, encoding or _encoding_of(data, name))


def streamed_pieces(file: BinaryIO, name: str, encoding: str | None = None) -> Iterator[str]:
    """Likewise, of a file that is never held whole. Its first lines that are not ASCII tell its encoding."""
    sample = file.read(_PIECE)
    if b"\0" not in sample[:2] and not sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        sample += file.readline()
        while sample.isascii() and (following := file.read(_PIECE) + file.readline()):
            sample = following
        with contextlib.suppress(UnicodeError):
            if encoding and not codecs.lookup(encoding).name.startswith("utf") and not sample.decode().isascii():
                announce(f"{name} is read as {encoding}, though it is valid UTF-8", "say encoding: utf-8 in the source")
    elif 0xD8 <= sample[-1 if sample.startswith(codecs.BOM_UTF16_LE) or sample[0] else -2] <= 0xDB:
        sample += file.read(2)  # The other half of a surrogate pair.
    file.seek(0)
    return _pieces(file, name, encoding or _encoding_of(sample, name))


def _pieces(file: BinaryIO, name: str, encoding: str) -> Iterator[str]:
    encoding = codecs.lookup(encoding).name
    stream = io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding)

    def read() -> str:
        try:
            return stream.read(_PIECE) + stream.readline()
        except UnicodeError as error:
            message = f"{name} is not in the encoding {encoding}: {getattr(error, 'reason', error)}"
            raise TflError(message, help=f"name its encoding, or {_SAVE_AS_UTF8}", code="encoding") from None

    piece = read()
    if fence := _FENCE.match(piece):  # The text was copied from a Markdown page.
        piece = fence[1] + piece[fence.end() :]
    while piece:
        if not (following := read()):
            piece = piece.rstrip("\x1a\0")
            piece = piece.rstrip().removesuffix("```") if fence else piece
        yield _without_padding(piece, name) if "\0" in piece else piece
        piece = following


def _encoding_of(data: bytes, name: str) -> str:
    if data.isascii() and b"\0" not in data[:2]:  # Spares most commands the library's import.
        return "ascii"
    from charset_normalizer import from_bytes

    unmarked = _UNMARKED.get(data[:2].find(0))
    choices = [unmarked] if unmarked and not data.startswith(codecs.BOM_UTF32_BE) else list(_ENCODINGS)
    matches = from_bytes(_sample(data), threshold=_ANY_MESS, cp_isolation=choices, preemptive_behaviour=False)
    found = next((choice for choice in choices for match in matches if choice in match.could_be_from_charset), None)
    if found is None:
        raise _not_text(name)
    if found == "cp1252":
        help = f"{_SAVE_AS_UTF8}; a data source can also name its encoding, as in encoding: cp1251"
        announce(f"{name} is not Unicode, so it is read as Windows-1252", help)
    return found


def _sample(data: bytes) -> bytes:
    """The library decodes all that it is given, so it gets the first lines that are not ASCII, if bytes tell lines."""
    if b"\0" in data[:2] or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data
    start = next(start for start in range(0, len(data), _PIECE) if not data[start : start + _PIECE].isascii())
    return data[data.rfind(b"\n", 0, start) + 1 : data.find(b"\n", start + _PIECE) + 1 or None]


def _without_padding(text: str, name: str) -> str:
    """Exports of fixed width pad their cells with NUL. Any other NUL means that this is no text."""
    if text.count("\0") >= len(text) / 2 or "\0" in (text := _PADDING.sub("", text)):
        raise _not_text(name)
    return text


def _not_text(name: str) -> TflError:
    help = f"{_SAVE_AS_UTF8} text, and a spreadsheet as CSV; a data source can also name its encoding"
    return TflError(f"{name} is not a text file", help=help, code="encoding")
