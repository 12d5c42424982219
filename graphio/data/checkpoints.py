"""The checkpoint format: a safetensors file whose metadata holds, under `tfl`, a version, a checksum and state."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tfl.graphio.data.outputs.results import write_safetensors
from tfl.graphio.data.tensors.file_bytes import parsing
from tfl.graphio.data.tensors.pieces import pieces_of, read_only_copy
from tfl.graphio.data.tensors.readers import Archive, Array, native, read_archive
from tfl.graphio.data.tensors.stored import StoredTensor
from tfl.graphio.diagnostics import TflError
from tfl.graphio.files import is_gguf

CHECKPOINT_VERSION = 1
FROZEN_FILE = re.compile(r"frozen-\d+\.safetensors")


class _OnDemand(Mapping[str, Array]):
    """Another tool's tensors, each read when it is asked for, so that one that is not needed can do no harm."""

    def __init__(self, archive: Archive) -> None:
        self.archive = archive

    def __getitem__(self, name: str) -> Array:
        if name not in self:
            raise KeyError(name)
        return native(self.archive.as_stored(name))

    def __contains__(self, name: object) -> bool:
        return name in self.archive.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.archive.entries)

    def __len__(self) -> int:
        return len(self.archive.entries)


@dataclass
class Checkpoint:
    tensors: Mapping[str, Array]
    state: dict[str, Any] = field(default_factory=dict)  # Empty for a plain .safetensors or .npz file.
    narrow: Mapping[str, StoredTensor] = field(default_factory=dict)  # Those that `tensors` widens, as they are stored.


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _is_text_by_name(value: Any) -> bool:
    return _is_texts(list(value.values()))


_RECORD: dict[str, Callable[[Any], bool]] = {
    "set": _is_text_by_name,
    "seed": _is_count,
    "learning_rate": lambda rate: rate is None or (type(rate) is float and 0 <= rate < math.inf),
    **dict.fromkeys(("data", "values", "directions"), _is_text_by_name),
}
# Anyone can compute a checksum, so what the state says is checked too.
_STATE: dict[str, Callable[[Any], object]] = {
    "step": lambda step: _is_count(step) and step < 2**62,
    "seed": _is_count,
    "position": lambda position: isinstance(position, list) and len(position) == 2 and all(map(_is_count, position)),
    "averages": lambda averages: (
        averages.keys() == {"examples", "sums"}
        and _is_count(averages["examples"])
        and all(type(total) is float and averages["examples"] for total in averages["sums"].values())
    ),
    "classes": lambda classes: all(_is_texts(names) for columns in classes.values() for names in columns.values()),
    "unset": _is_texts,
    "inputs": lambda inputs: all(isinstance(settings, dict) for settings in inputs.values()),
    "frozen": lambda frozen: FROZEN_FILE.fullmatch(frozen["file"]) and isinstance(frozen["checksum"], str),
    "stopping": lambda stopping: (
        all(_is_count(stopping[key]) for key in ("judged", "waited", "step"))
        and all(type(figure) is float for figure in stopping["figures"].values())
    ),
    "run": lambda record: (
        "seed" in record and all(_RECORD[key](value) for key, value in record.items() if key in _RECORD)
    ),
}


def checksum(tensors: Mapping[str, Array], record: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        for piece in pieces_of(array):
            digest.update(piece.view(np.uint8).data)
    return digest.hexdigest()


def write_checkpoint(path: str | Path, checkpoint: Checkpoint) -> str:
    """Gives its checksum. The caller decides whether it may replace what is there."""
    numeric = {name: array for name, array in checkpoint.tensors.items() if array.dtype.kind != "T"}
    strings = {
        name: [array.shape, array.ravel().tolist()] for name, array in checkpoint.tensors.items() if name not in numeric
    }
    record = {"format_version": CHECKPOINT_VERSION, "state": checkpoint.state, "strings": strings}
    digest = checksum(numeric, record)
    write_safetensors(
        path, numeric, {"tfl": json.dumps({**record, "checksum": digest}, sort_keys=True)}, is_update=True
    )
    return digest


def read_state(path: str | Path) -> dict[str, Any]:
    """What a checkpoint says of its run, without reading or checking its tensors."""
    with parsing(str(path)):
        state = dict(json.loads(read_archive(path).metadata.get("tfl", '{"state": {}}'))["state"])
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
        if all(_STATE[key](value) for key, value in state.items() if key in _STATE):
            return state
    raise TflError(f"{path} is damaged: its state is not valid", code="damaged")


def read_checkpoint(path: str | Path) -> Checkpoint:
    """A checkpoint, or a plain file of named tensors. The error's code is `damaged` if it is not whole."""
    # Tensors are copied out of the file, which may then be replaced or removed. Each gets memory of its own, so that a
    # step can take it over, or it can be freed.
    return _verified(path, read_only_copy)


def verified_state(path: str | Path) -> dict[str, Any]:
    """The state of a checkpoint that is whole, without keeping its tensors in memory."""
    return _verified(path, lambda mapped: mapped).state


def _verified(path: str | Path, hold: Callable[[Array], Array]) -> Checkpoint:
    if is_gguf(path):
        from tfl.graphio.data.tensors.gguf_tensors import read_gguf

        archive, narrow = read_gguf(Path(path))
        return Checkpoint(_OnDemand(archive), narrow=narrow)
    archive = read_archive(path)
    if "tfl" not in archive.metadata:
        return Checkpoint(_OnDemand(archive))
    tensors = {name: hold(array) for name, array in _OnDemand(archive).items()}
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
        for key, value in record["state"].items():
            if key in _STATE and not _STATE[key](value):
                raise TflError(f"{path} is damaged: its {key} is not valid", help=damaged.first.help, code="damaged")
        frozen = _frozen_tensors(Path(path), **record["state"]["frozen"]) if "frozen" in record["state"] else {}
        return Checkpoint({**frozen, **tensors, **strings}, record["state"])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
        raise damaged from None


def _frozen_tensors(path: Path, file: str, checksum: str) -> Mapping[str, Array]:
    """The variables that training never writes are in one file, which the run's checkpoints share."""
    beside = path.with_name(file)
    try:
        if "frozen" in read_state(beside) or checksum not in read_archive(beside).metadata.get("tfl", ""):
            raise TflError(f"{beside} belongs to another run")
        return read_checkpoint(beside).tensors
    except TflError as error:  # Not as `damaged`, since the checkpoint is whole and must not be set aside.
        help = "keep the two files together, or use the run's model.safetensors"
        raise TflError(f"{path} needs its frozen weights, and {error}", help=help, code="file") from None
