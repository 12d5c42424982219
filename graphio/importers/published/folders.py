"""Finds the graph file for a published model's folder, or says why tfl cannot open that."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path

from tfl.graphio.data.tensors.settings import optional_settings
from tfl.graphio.diagnostics import TflError, listed

CONFIG, SAFETENSORS, SHARD_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_ORIGIN = "tfl_base.json"  # Beside an adapter that tfl has tuned: more about its base than peft's file holds.
TUNED_INPUT = "tfl_input"  # In the config of a model that tfl has tuned: how its texts were read.
SHIPPED = Path(__file__).parent
SETTINGS_FILES = (
    *(CONFIG, "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("[0-9]_*/config.json", "[0-9]_*/model.safetensors"),
)
_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_RESAVE = (
    "import sys, torch, safetensors.torch as s; weights = torch.load(sys.argv[1], 'cpu', weights_only=True); "
    "s.save_file({k: v.clone().contiguous() for k, v in weights.items()}, sys.argv[2])"
)


def family_folders() -> list[Path]:
    """The user's come first."""
    return [*(Path(name) for name in os.environ.get("TFL_ARCHITECTURES", "").split(os.pathsep) if name), SHIPPED]


def own_families() -> dict[str, bytes]:
    """The user's graph files, which have a say in what a folder means."""
    return {str(file): file.read_bytes() for folder in family_folders()[:-1] for file in sorted(folder.rglob("*.yaml"))}


def family_file(config: Path, model: str, onnx_advice: Callable[[], str | None]) -> Path:
    """`model` is what the user called it. `onnx_advice` tells how to use its ONNX file, if it has one."""
    known = {file.stem: file for folder in reversed(family_folders()) for file in folder.glob("*.yaml")}
    settings = optional_settings(config)
    kind = settings.get("model_type")
    if not isinstance(kind, str):
        problem = f"the {CONFIG} of {model} names no model_type"
    elif kind not in known:
        problem = f"{model} has the architecture {kind[:60]!r}"
    elif own_code := [key for key in settings.get("auto_map") or () if str(key).startswith("AutoModel")]:
        message = f"{model} has code of its own (auto_map: {own_code[0]} in {CONFIG}), which tfl never runs"
        raise TflError(message, help=onnx_advice() or "export it to ONNX", code="unsupported")
    else:
        return known[kind]
    help = onnx_advice() or "export it to ONNX, or write a graph file for it and name its folder in TFL_ARCHITECTURES"
    raise TflError(f"{problem}; tfl knows {listed(sorted(known), most=len(known))}", help=help, code="unsupported")


def onnx_file(names: Collection[str]) -> str | None:
    """The plainest of them, since the variants have longer names."""
    return min((name for name in names if name.endswith(".onnx")), key=lambda name: (len(name), name), default=None)


def family_of(folder: Path) -> Path:
    def advice() -> str | None:
        found = onnx_file([str(path) for pattern in ("*.onnx", "onnx/*.onnx") for path in folder.glob(pattern)])
        return found and f"name its ONNX file instead: {shlex.quote(found)}"

    return family_file(folder / CONFIG, str(folder), advice)


def require_safetensors(model: str, names: Collection[str], is_local: bool) -> None:
    """`names` are the model's files."""
    if SAFETENSORS in names or SHARD_INDEX in names:
        return
    onnx = onnx_file(names)
    pickles = sorted(name for name in names if name.endswith(_PICKLES) and "model" in name and "/" not in name)
    if not pickles:
        help = f"name its ONNX file, {onnx}" if onnx else "download it too, or name the weights with --restore"
        raise TflError(f"{model} has no {SAFETENSORS}", help=help, code="file")
    folder = model if is_local else "FOLDER"
    paths = shlex.join(os.path.join(folder, name) for name in (pickles[0], SAFETENSORS))
    help = f'convert it once, with PyTorch: python -c "{_RESAVE}" {paths}'
    if len(pickles) > 1:
        help = "load it in transformers, and write it as safetensors with save_pretrained"
    elif not is_local:
        help = f"name a revision that has safetensors, such as @refs/pr/1, or download it to FOLDER and {help}"
    message = f"{model} has its weights only in {pickles[0]}, a Python pickle, which could run code"
    raise TflError(message, help=help, code="format")


def needed_files(names: Collection[str]) -> list[str]:
    """Those that tfl may read, apart from shards, which their index lists."""
    patterns = [*SETTINGS_FILES, SAFETENSORS if SAFETENSORS in names else SHARD_INDEX]
    patterns += (ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_ORIGIN) if CONFIG not in names else ()
    patterns += () if "tokenizer.json" in names else _VOCABULARIES
    return sorted(name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns))


def shards_of(index: Path) -> list[str]:
    weight_map = optional_settings(index).get("weight_map")
    files = {str(file) for file in weight_map.values()} if isinstance(weight_map, dict) else set()
    return sorted(file for file in files if Path(file).name == file and file.endswith(".safetensors"))


def files_of(folder: Path) -> list[str]:
    """All that tfl may read there."""
    paths = (*folder.glob("*"), *folder.glob("[0-9]_*/*"))
    names = needed_files([path.relative_to(folder).as_posix() for path in paths if path.is_file()])
    return names + (shards_of(folder / SHARD_INDEX) if SHARD_INDEX in names else [])


def require_readable(folder: Path, needs_weights: bool) -> None:
    family_of(folder)
    if needs_weights:
        names = [*os.listdir(folder), *(f"onnx/{path.name}" for path in folder.glob("onnx/*.onnx"))]
        require_safetensors(str(folder), names, is_local=True)
