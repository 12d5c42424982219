"""Reads a published model's tokenizer from all the files of its folder that have a say in it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from tfl.graphio.files import read_bytes
from tfl.graphio.text import decode_text

TOKENIZER_CONFIG = "tokenizer_config.json"


def folder_tokenizer(find: Callable[[str], Path]) -> str:
    """`find` gives the path of a file of the folder."""
    path = find("tokenizer.json")
    return decode_text(read_bytes(path), str(path))
