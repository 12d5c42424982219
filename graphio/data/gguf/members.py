"""The files of settings that a GGUF file stands for. Each has a path below it, such as model.gguf/config.json."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfl.graphio.data.gguf.config import model_config
from tfl.graphio.data.gguf.header import Header
from tfl.graphio.data.gguf.vocabulary import Vocabulary

MEMBERS: dict[str, Callable[[Header], dict[str, Any]]] = {
    "config.json": model_config,
    "generation_config.json": lambda header: Vocabulary(header).generation_config(),
    "tokenizer.json": lambda header: Vocabulary(header).tokenizer(),
    "tokenizer_config.json": lambda header: Vocabulary(header).tokenizer_config(),
}


def member_settings(path: Path) -> dict[str, Any]:
    return MEMBERS[path.name](Header(path.parent))


def settings_digest(file: Path) -> bytes:
    """Of all that decides its members, which leaves out the weights."""
    header = Header(file)
    return hashlib.sha256(header.bytes + json.dumps(model_config(header)).encode()).digest()
