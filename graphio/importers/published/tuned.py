"""Writes a fine-tuned model as a Hugging Face folder: a whole one, or an adapter in peft's format."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfl.graphio.data.checkpoints import Checkpoint, read_checkpoint
from tfl.graphio.data.outputs.results import write_safetensors
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.data.tensors.settings import optional_settings
from tfl.graphio.data.text.columns import TUNED_RAW
from tfl.graphio.files import read_bytes
from tfl.graphio.importers.published.adapters import LORA_A, LORA_B, LORA_SCALE, PREFIX, Base
from tfl.graphio.importers.published.folders import (
    ADAPTER_CONFIG,
    ADAPTER_ORIGIN,
    ADAPTER_WEIGHTS,
    CONFIG,
    SAFETENSORS,
    TUNED_INPUT,
)
from tfl.graphio.writer import atomic_file, make_folder, together, write_text

# The base model's files that the tuned one has too. Those of sentence-transformers describe the head that it lost.
KEPT_FILES = (
    *(CONFIG, "preprocessor_config.json", "processor_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.txt", "vocab.json", "merges.txt"),
    *("chat_template.jinja", "generation_config.json"),
)
_OF_THE_OLD_HEAD = ("_num_labels", "num_labels", "sbert_ce_default_activation_function", "sentence_transformers")


class Head(NamedTuple):
    architecture: str
    classes: list[str]  # If there are none, it has learnt a number, in deviations from its mean.
    mean: float
    deviation: float
    reading: dict[str, Any]  # How its texts were read, if it takes texts.


def write_tuned(base: Path, trained: Path, head: Head, out: Path) -> None:
    model = read_checkpoint(trained)
    tensors = _merged(dict(model.tensors))
    if head.classes:  # A resumed run keeps its first list, whatever its data has by now.
        head = head._replace(classes=model.state["classes"]["labels"]["0"])
    if not head.classes:
        last = max(name for name, x in tensors.items() if name.startswith("classifier") and x.shape == (1,))
        weight = last.removesuffix("bias") + "weight"
        tensors[last] = tensors[last] * np.float32(head.deviation) + np.float32(head.mean)
        tensors[weight] = tensors[weight] * np.float32(head.deviation)
    for name in [name for name in tensors if name.endswith(".running_mean")]:  # PyTorch's batch norm has a counter too.
        tensors[name.replace("running_mean", "num_batches_tracked")] = np.zeros((), np.int64)
    _write_model([base], tensors, _config(optional_settings(base / CONFIG), head), out)


def write_language_model(base: Path, trained: Path, out: Path) -> None:
    model = read_checkpoint(trained)
    tensors = {name: x for name, x in model.tensors.items() if not name.startswith("train/")}
    _write_model([base], tensors, _with_raw(optional_settings(base / CONFIG), _was_raw(model)), out)


def write_merged(base: Path, adapter: Path, variables: Mapping[str, Array], out: Path) -> None:
    """`variables` are the base's and LoRA's."""
    config = _with_raw(optional_settings(base / CONFIG), bool(optional_settings(adapter / ADAPTER_ORIGIN).get("raw")))
    _write_model([adapter, base], _merged(dict(variables), _has_inputs_first(config)), config, out)


@together()
def write_adapter(base: Path, settings: Path, trained: Path, out: Path) -> None:
    """It has the tokenizer's files of the folder `settings`, and else those of its base."""
    model, origin = read_checkpoint(trained), Base.of(base, out)
    layers = [name.removesuffix(LORA_A) for name in model.tensors if name.endswith(LORA_A) and "/" not in name]
    sides = {"lora_A": LORA_A, "lora_B": LORA_B}
    tensors = {
        f"{PREFIX}{layer}.{key}.weight": model.tensors[layer + own].T for layer in layers for key, own in sides.items()
    }
    rank = model.tensors[layers[0] + LORA_A].shape[1]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin.name,
        "revision": origin.revision,
        "r": rank,
        "lora_alpha": rank * LORA_SCALE,
        "target_modules": sorted({layer.rpartition(".")[2] for layer in layers}),
        "fan_in_fan_out": base.is_dir() and _has_inputs_first(optional_settings(base / CONFIG)),
        "inference_mode": True,
    }
    _copy_settings([settings, base], out)
    write_safetensors(out / ADAPTER_WEIGHTS, tensors, {"format": "pt"}, is_update=True)
    tuning = {"quantize": model.state["run"].get("quantize"), "raw": _was_raw(model)}
    _write_json(out / ADAPTER_ORIGIN, {"way": origin.way, "fingerprint": origin.fingerprint, **tuning})
    _write_json(out / ADAPTER_CONFIG, config)


def _was_raw(model: Checkpoint) -> bool:
    sources = model.state.get("inputs", {}).values()
    return any(source.get("raw") or TUNED_RAW in source.get("learnt", {}) for source in sources)


def _with_raw(config: dict[str, Any], is_raw: bool) -> dict[str, Any]:
    return config | {TUNED_INPUT: {"raw": True}} if is_raw else config


def _has_inputs_first(config: Mapping[str, Any]) -> bool:
    """Whether its linear layers' weights are [inputs, units]."""
    return config.get("model_type") == "gpt2"


@together()
def _write_model(sources: Sequence[Path], tensors: Mapping[str, Array], config: dict[str, Any], out: Path) -> None:
    make_folder(out)
    _copy_settings(sources, out)
    write_safetensors(out / SAFETENSORS, tensors, {"format": "pt"}, is_update=True)
    _write_json(out / CONFIG, config | {key: "float32" for key in ("dtype", "torch_dtype") if key in config})


def _copy_settings(sources: Sequence[Path], out: Path) -> None:
    """Each from the first folder that has it."""
    for name in (name for name in KEPT_FILES if name != CONFIG):
        if found := next((folder / name for folder in sources if (folder / name).is_file()), None):
            with atomic_file(out / name, is_update=True) as file:
                file.write(read_bytes(found))


def _write_json(path: Path, settings: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(settings, indent=2) + "\n", is_update=True)


def _merged(tensors: dict[str, Array], has_inputs_first: bool = False) -> dict[str, Array]:
    """With each change of low rank added to its weight."""
    for name in [name.removesuffix(".lora_a") for name in tensors if name.endswith(".lora_a")]:
        change = tensors.pop(f"{name}.lora_a") @ tensors.pop(f"{name}.lora_b")
        change = change if has_inputs_first else change.T.reshape(tensors[name].shape)
        tensors[name] = tensors[name] + change * np.float32(LORA_SCALE)
    return tensors


def _config(base: dict[str, Any], head: Head) -> dict[str, Any]:
    labels = head.classes or ["LABEL_0"]
    config = {key: value for key, value in base.items() if key not in _OF_THE_OLD_HEAD}
    config |= {TUNED_INPUT: head.reading} if head.reading else {}
    return config | {
        "architectures": [head.architecture],
        "problem_type": "single_label_classification" if head.classes else "regression",
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
    }
