"""LoRA adapters in peft's format: their settings, their changes to the weights, and the base model that they name."""

from __future__ import annotations

import hashlib
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tfl.graphio.data.tensors.file_bytes import parsing
from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.data.tensors.readers import Array, native, read_archive
from tfl.graphio.data.tensors.settings import optional_settings
from tfl.graphio.diagnostics import TflError
from tfl.graphio.files import reading
from tfl.graphio.importers.published.folders import ADAPTER_CONFIG, ADAPTER_ORIGIN, ADAPTER_WEIGHTS, CONFIG, files_of

LORA_SCALE = 2  # A graph multiplies each change by this. It is peft's lora_alpha / r.
LORA_A, LORA_B = ".weight.lora_a", ".weight.lora_b"  # After a layer's name, those of its two variables.
PREFIX = "base_model.model."  # Before a layer's name in the file.
_TENSOR = re.compile(rf"(?:{re.escape(PREFIX)})?(.+)\.lora_([AB])\.weight")
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})(/.+\.gguf)?")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SAMPLES, _SAMPLE_BYTES = 1024, 1024
# The settings that are computed, that the stored tensors say again, or that matter only while peft trains.
_UNDERSTOOD = {
    *("r", "lora_alpha", "alpha_pattern", "use_rslora", "base_model_name_or_path", "revision", "rank_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("auto_mapping", "inference_mode", "lora_dropout", "peft_version", "megatron_core", "qalora_group_size"),
    *("runtime_config", "eva_config", "ensure_weight_tying"),
}
# Any other must be unset, or have one of these values. The other ways to initialize also change the base's weights.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class Base(NamedTuple):
    """Where the model lies whose weights an adapter changes."""

    name: str  # On the hub, or a path.
    revision: str | None = None
    way: str | None = None  # From the folder that names it, in case the two have moved together.
    fingerprint: str | None = None

    @staticmethod
    def of(model: Path, seen_from: Path) -> Base:
        if snapshot := _SNAPSHOT.fullmatch(model.absolute().as_posix()):
            return Base(snapshot[1].replace("--", "/") + (snapshot[3] or ""), snapshot[2], None, fingerprint_of(model))
        way = os.path.relpath(model, seen_from) if model.absolute().drive == seen_from.absolute().drive else None
        return Base(os.path.abspath(model), None, way and Path(way).as_posix(), fingerprint_of(model))

    @staticmethod
    def recorded(fields: Any) -> Base:
        with parsing("the record of the base model"):
            return Base(str(fields["name"]), *(fields[key] and str(fields[key]) for key in Base._fields[1:]))

    def find(self, folder: Path) -> Path:
        """`folder` is the one that names it."""
        places = [Path(self.name), Path(os.path.normpath(folder / (self.way or self.name)))]
        found = [path for path in places if path.is_file() or (path / CONFIG).is_file()] if not self.revision else []
        if not found and (self.revision or _HUB_NAME.fullmatch(self.name)):
            from tfl.graphio.importers.published.hub import hub_folder

            try:
                found = [hub_folder(f"hf:{self.name}" + f"@{self.revision}" * bool(self.revision))]
            except TflError as error:
                raise TflError(f"{folder} needs its base model: {error}", help=error.first.help, code="file") from None
        help = f"put it back, or say where it is with base_model_name_or_path in {ADAPTER_CONFIG}"
        if not found:
            raise TflError(f"{folder} needs its base model, and {self.name} is none", help=help, code="file")
        if same := next((path for path in found if self.fingerprint in (None, fingerprint_of(path))), None):
            return same
        raise TflError(f"{found[0]} has changed since {folder} was tuned on it", help=help, code="restore")


def fingerprint_of(model: Path) -> str:
    """Of samples from all over its weights, so that it is quick. Any further training would change them."""
    digest = hashlib.sha256()
    names = [name for name in files_of(model) if name.endswith(".safetensors")] if model.is_dir() else [""]
    for path in (model / name for name in names):
        with reading(path), open(path, "rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


class Change(NamedTuple):
    """A layer adds `x @ a @ b * LORA_SCALE` to its result."""

    a: Array
    b: Array


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder, self._settings = folder, optional_settings(folder / ADAPTER_CONFIG)
        _require_computed(self._settings, folder)
        if not (folder / ADAPTER_WEIGHTS).exists():
            help = "load it in peft, and write it as safetensors with save_pretrained"
            raise TflError(f"{folder} has no {ADAPTER_WEIGHTS}", help=help, code="file")
        if not isinstance(name := self._settings.get("base_model_name_or_path"), str) or not name:
            help = "set base_model_name_or_path there to its name on the hub, or to its folder"
            raise TflError(f"{folder / ADAPTER_CONFIG} names no base model", help=help, code="format")
        origin = optional_settings(folder / ADAPTER_ORIGIN)
        named = {"name": name, "revision": self._settings.get("revision")}
        self._base = Base.recorded(dict.fromkeys(Base._fields) | origin | named)
        self.quantize, self.is_raw = origin.get("quantize"), bool(origin.get("raw"))
        self.changes = self._changes()
        self.rank = max(change.a.shape[1] for change in self.changes.values())

    def base_path(self) -> Path:
        """A folder may hold both a whole model and an adapter for it."""
        is_whole = (self.folder / CONFIG).is_file() and any(self.folder.glob("model*.safetensors"))
        return self.folder if is_whole else self._base.find(self.folder)

    def _changes(self) -> dict[str, Change]:
        """By the layer's name. Each one's own scale is folded into it."""
        path, sides = self.folder / ADAPTER_WEIGHTS, dict[str, dict[str, Array]]()
        for key in (archive := read_archive(path)).entries:
            if not (found := _TENSOR.fullmatch(key)):
                message = f"{path} holds {key[:100]}, and tfl computes only the changes of linear layers"
                raise TflError(message, help="merge the adapter into its base with peft", code="unsupported")
            sides.setdefault(found[1], {})[found[2]] = native(archive.as_stored(key))
        if not sides:
            raise TflError(f"{path} holds no tensors", help="get or save it again", code="damaged")
        return {layer: self._change(layer, pair) for layer, pair in sides.items()}

    def _change(self, layer: str, pair: Mapping[str, Array]) -> Change:
        is_pair = len(pair) == 2 and all(x.ndim == 2 and x.size and is_float(x.dtype) for x in pair.values())
        with parsing(str(self.folder / ADAPTER_CONFIG)):
            rank, alpha = self._setting(layer, "r", "rank_pattern"), self._setting(layer, "lora_alpha", "alpha_pattern")
        if not is_pair or not len(pair["A"]) == pair["B"].shape[1] == rank:
            message = f"{self.folder / ADAPTER_WEIGHTS} has no lora_A and lora_B of rank {rank:g} for {layer[:100]}"
            raise TflError(message, help="get or save it again", code="damaged")
        scale = alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
        return Change(pair["A"].astype("float32").T, pair["B"].astype("float32").T * (scale / LORA_SCALE))

    def _setting(self, layer: str, key: str, patterns: str) -> float:
        own = dict(self._settings.get(patterns) or {})
        fitting = (value for pattern, value in own.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        try:
            return float(next(fitting, self._settings.get(key, 8)))
        except re.error as error:
            raise ValueError(f"{patterns}: {error}") from None


def _require_computed(settings: Mapping[str, Any], folder: Path) -> None:
    for key, value in settings.items():
        if value and key not in _UNDERSTOOD and value not in _ALLOWED.get(key, ()):
            message = f"{folder / ADAPTER_CONFIG} has {key[:60]}: {str(value)[:60]}, which tfl does not compute"
            raise TflError(message, help="merge the adapter into its base with peft", code="unsupported")
