"""The checkpoint format: a safetensors file whose metadata holds, under `tfl`, a version, a checksum and state."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tfl.graphio.diagnostics import TflError
from tfl.graphio.results import write_safetensors
from tfl.graphio.tensors import Array, native, read_archive

CHECKPOINT_VERSION = 1


@dataclass
class Checkpoint:
    tensors: dict[str, Array]
    state: dict[str, Any] = field(default_factory=dict)  # Empty for a plain .safetensors or .npz file.


def checksum(tensors: Mapping[str, Array], record: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write_checkpoint(path: str | Path, checkpoint: Checkpoint) -> None:
    numeric = {name: array for name, array in checkpoint.tensors.items() if array.dtype.kind != "T"}
    strings = {
        name: [array.shape, array.ravel().tolist()] for name, array in checkpoint.tensors.items() if name not in numeric
    }
    record = {"format_version": CHECKPOINT_VERSION, "state": checkpoint.state, "strings": strings}
    # One key, because safetensors writes several in an order that changes from run to run.
    write_safetensors(
        path, numeric, {"tfl": json.dumps({**record, "checksum": checksum(numeric, record)}, sort_keys=True)}
    )


def read_checkpoint(path: str | Path) -> Checkpoint:
    """A checkpoint, or a plain file of named tensors. The error's code is `damaged` if it is not whole."""
    archive = read_archive(path)
    tensors = {name: native(archive.get(name)) for name in archive.entries}
    if "tfl" not in archive.metadata:
        return Checkpoint(tensors)
    damaged = TflError(
        f"{path} is damaged: its checksum does not match", help="use an earlier checkpoint", code="damaged"
    )
    try:
        record = json.loads(archive.metadata["tfl"])
        if record["format_version"] > CHECKPOINT_VERSION:
            message = (
                f"{path} has format version {record['format_version']}, and this tfl reads up to {CHECKPOINT_VERSION}"
            )
            raise TflError(message, help="upgrade tfl", code="version")
        if record.pop("checksum") != checksum(tensors, record):
            raise damaged
        strings = {name: np.array(items, "T").reshape(shape) for name, (shape, items) in record["strings"].items()}
        return Checkpoint(tensors | strings, dict(record["state"]))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged from None
