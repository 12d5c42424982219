"""Adapters for the tiny language models, as peft saves them, and chats to tune on."""

import json
import re
from pathlib import Path

from support.tiny_models import random_tensor, write_files

RATE, STEPS = 0.002, 3


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


CHATS = [
    chat("Hello there", "Hi"),
    chat("Name the sea", "The North Sea, and then another", "And a river?", "The Rhône", system="Be brief"),
    chat("2+2", "4", "thanks", "any time", "bye"),
]
_ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# The family, and the settings.
ADAPTERS = {
    "llama": ("llama", {"target_modules": _ALL}),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
    "mistral": ("mistral", {"target_modules": _ALL}),
    "qwen2": ("qwen2", {"target_modules": _ALL}),
    "gemma 3": ("gemma 3", {"target_modules": _ALL}),
    "some layers": ("qwen3", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "lora_alpha": 3}),
    "patterns": (
        "llama 3",
        {
            "target_modules": ["o_proj", "up_proj"],
            "rank_pattern": {"up_proj": 2},
            "alpha_pattern": {"1.mlp.up_proj": 9},
        },
    ),
}


def write_adapter(folder, base, name, weights, **changes):
    """`weights` are those of the `base`."""
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": str(base), "bias": "none"}
    settings |= {"r": 4, "lora_alpha": 8, "use_dora": False, "modules_to_save": None} | ADAPTERS[name][1] | changes
    tensors = {}
    for key, weight in weights.items():
        if found := re.fullmatch(rf"(.*\.({'|'.join(settings['target_modules'])}))\.weight", key):
            units, inputs = weight.shape[::-1] if settings.get("fan_in_fan_out") else weight.shape
            rank = settings.get("rank_pattern", {}).get(found[2], settings["r"])
            for side, shape in (("A", (rank, inputs)), ("B", (units, rank))):
                tensors[own] = random_tensor(own := f"base_model.model.{found[1]}.lora_{side}.weight", shape) / 2
    write_files(folder, {"adapter_config.json": settings, "adapter_model.safetensors": tensors})


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
