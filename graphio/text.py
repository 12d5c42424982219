"""Turns a file's bytes into text, as editors and spreadsheets save it."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from typing import IO

from tfl.graphio.diagnostics import TflError, announce

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030", "big5")
_CONFIDENT = 0.1  # A few accents in a Western text make the library guess another script, with far less than this.
_PIECE = 2**20
_HELP = "save it as UTF-8 text; a data source can also name its encoding, as in encoding: {}"


def decode_text(data: bytes, name: str, encoding: str | None = None) -> str:
    return "".join(text_pieces(io.BytesIO(data), name, encoding))


def is_encoding(name: str) -> bool:
    try:
        io.TextIOWrapper(io.BytesIO(), name).read()
    except (LookupError, ValueError):
        return False
    return codecs.lookup(name).name not in ("idna", "punycode")  # Those are for host names, and take quadratic time.


def text_pieces(file: IO[bytes], name: str, encoding: str | None = None) -> Iterator[str]:
    """The text, some whole lines at a time, with a line feed for every line end. It holds no NUL.

    `encoding` is for a file that is not Unicode, so that a model which was trained on such files reads UTF-8 too.
    """
    file.seek(0)
    blocks = iter(lambda: file.read(_PIECE) + file.readline(_PIECE), b"")
    telling = next((block for block in blocks if not block.isascii() or b"\0" in block), None)
    given, encoding = encoding, _encoding_of(telling, name, encoding) if telling else encoding or "ascii"
    if given and encoding == "utf-8" != codecs.lookup(given).name and not _is_utf8(file):
        encoding = given  # Only its beginning is UTF-8, as where another program has appended rows.
    file.seek(0)
    stream = io.TextIOWrapper(file, encoding)
    try:
        while piece := stream.read(_PIECE) + stream.readline():
            if "\0" in piece:
                raise TflError(f"{name} is not a text file", help=_HELP.format("utf-16"), code="encoding")
            yield piece.rstrip("\x1a")  # DOS programs end a file with Ctrl-Z. Other pieces end with a line feed.
    except UnicodeError as error:
        message = f"{name} is not in the encoding {encoding}: {getattr(error, 'reason', error)}"
        raise TflError(message, help=_HELP.format("cp1251"), code="encoding") from None
    finally:
        if not file.closed:
            stream.detach()  # Or it would close the caller's file.


def _is_utf8(file: IO[bytes]) -> bool:
    file.seek(0)
    try:
        for _ in codecs.iterdecode(iter(lambda: file.read(_PIECE), b""), "utf-8"):
            pass
    except UnicodeError:
        return False
    return True


def _encoding_of(sample: bytes, name: str, given: str | None) -> str:
    import chardet

    choices = (*_UNICODE, "cp1252", *_OTHER_SCRIPTS)
    guess = chardet.detect(sample, include_encodings=choices, max_bytes=len(sample), compat_names=False)
    if (found := guess["encoding"]) in _UNICODE:
        return str(found)
    if given or b"\0" in sample:
        return given or _short_utf16(sample) or "latin-1"  # Any bytes are that, so the error will be about the NUL.
    if found not in (None, "cp1252") and guess["confidence"] > _CONFIDENT:
        raise TflError(f"{name} is not Unicode, and looks like {found}", help=_HELP.format(found), code="encoding")
    announce(f"{name} is not Unicode, so it is read as Windows-1252", _HELP.format("cp1250"))
    return "cp1252"


def _short_utf16(sample: bytes) -> str | None:
    """The library needs a mark, or a text of some length. In a short one, most of the high bytes are zero."""
    for encoding, high, low in (("utf-16-be", sample[::2], sample[1::2]), ("utf-16-le", sample[1::2], sample[::2])):
        if len(high) == len(low) and 2 * high.count(0) > len(high) and 0 not in low:
            return encoding
    return None
