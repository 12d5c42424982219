"""Reads the settings by which a published model's pictures or sounds become its input."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfl.graphio.data.tensors.file_bytes import parsing
from tfl.graphio.data.tensors.settings import optional_settings, read_settings
from tfl.graphio.syntax.data_source import Source

_PROCESSOR, _ITS_PARTS = "processor_config.json", ("feature_extractor", "image_processor", "audio_processor")
_DERIVED = ("mel_filters",)  # Large, and computed from the other settings.


def read_preprocessor(name: str, find: Callable[[str], Path]) -> str:
    """The settings as JSON. Newer models nest them in a processor_config.json beside the file `name`."""
    processor = optional_settings(find(os.path.join(os.path.dirname(name), _PROCESSOR)))
    settings = next((processor[part] for part in _ITS_PARTS if isinstance(processor.get(part), dict)), None)
    if settings is None:
        path = find(name)
        settings = optional_settings(path) if path.exists() else read_settings(path)  # Which says that it is missing.
    return json.dumps({key: value for key, value in settings.items() if key not in _DERIVED})


def preprocessor_of(source: Source) -> dict[str, Any]:
    """The file must have been read into what the source has learnt."""
    with parsing("the model's preprocessor"):
        return dict(json.loads(source.learnt["preprocessor"]))
