"""Writes a fine-tuned model as a Hugging Face folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfl.graphio.data.checkpoints import read_checkpoint
from tfl.graphio.data.outputs.results import write_safetensors
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.data.tensors.settings import optional_settings
from tfl.graphio.files import read_bytes
from tfl.graphio.importers.published.folders import CONFIG, SAFETENSORS, TUNED_INPUT
from tfl.graphio.writer import atomic_file, together, write_text

# The base model's files that the tuned one has too. Those of sentence-transformers describe the head that it lost.
KEPT_FILES = (
    *(CONFIG, "preprocessor_config.json", "processor_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.txt", "vocab.json", "merges.txt"),
)
_OF_THE_OLD_HEAD = ("_num_labels", "num_labels", "sbert_ce_default_activation_function", "sentence_transformers")


class Head(NamedTuple):
    architecture: str
    classes: list[str]  # If there are none, it has learnt a number, in deviations from its mean.
    mean: float
    deviation: float
    lora_scale: float
    reading: dict[str, Any]  # How its texts were read, if it takes texts.


@together()
def write_tuned(base: Path, trained: Path, head: Head, out: Path) -> None:
    model = read_checkpoint(trained)
    tensors = _merged(dict(model.tensors), head.lora_scale)
    if head.classes:  # A resumed run keeps its first list, whatever its data has by now.
        head = head._replace(classes=model.state["classes"]["labels"]["0"])
    if not head.classes:
        last = max(name for name, x in tensors.items() if name.startswith("classifier") and x.shape == (1,))
        weight = last.removesuffix("bias") + "weight"
        tensors[last] = tensors[last] * np.float32(head.deviation) + np.float32(head.mean)
        tensors[weight] = tensors[weight] * np.float32(head.deviation)
    for name in [name for name in tensors if name.endswith(".running_mean")]:  # PyTorch's batch norm has a counter too.
        tensors[name.replace("running_mean", "num_batches_tracked")] = np.zeros((), np.int64)
    for name in (name for name in KEPT_FILES if name != CONFIG and (base / name).is_file()):
        with atomic_file(out / name, is_update=True) as file:
            file.write(read_bytes(base / name))
    write_safetensors(out / SAFETENSORS, tensors, {"format": "pt"}, is_update=True)
    write_text(
        out / CONFIG, json.dumps(_config(optional_settings(base / CONFIG), head), indent=2) + "\n", is_update=True
    )


def _merged(tensors: dict[str, Array], scale: float) -> dict[str, Array]:
    """With each change of low rank added to its weight."""
    for name in [name.removesuffix(".lora_a") for name in tensors if name.endswith(".lora_a")]:
        change = tensors.pop(f"{name}.lora_a") @ tensors.pop(f"{name}.lora_b")
        tensors[name] = tensors[name] + change.T.reshape(tensors[name].shape) * np.float32(scale)
    return tensors


def _config(base: dict[str, Any], head: Head) -> dict[str, Any]:
    labels = head.classes or ["LABEL_0"]
    config = {key: value for key, value in base.items() if key not in _OF_THE_OLD_HEAD}
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    config |= {TUNED_INPUT: head.reading} if head.reading else {}
    return config | {
        "architectures": [head.architecture],
        "problem_type": "single_label_classification" if head.classes else "regression",
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
    }
