"""A GGUF file's keys as config.json would have them. One that tfl does not compute is refused."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tfl.graphio.data.gguf.families import REQUIRED, Family, family_in
from tfl.graphio.data.gguf.header import Header, contents_of, damaged
from tfl.graphio.diagnostics import TflError

Config = dict[str, Any]
ROPE_FACTORS = "rope_freqs.weight"  # What each pair's speed is divided by. It is how Llama 3's scaling is stored.
_ANY = (int, float, bool, str, list)
_INFORMATIVE = ("vocab_size", "rope.scaling.finetuned")
# Keys that change nothing if they have this value.
_NEUTRAL = {
    **dict.fromkeys(("expert_count", "expert_used_count", "pooling_type", "attn_logit_softcapping"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv"), 0),
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
}
_GEMMA_27B_LAYERS = 62  # That model alone scales attention by its width for each head. No key says so.


def model_config(header: Header) -> Config:
    name, family = family_in(header)
    config: Config = {"model_type": family.model_type} | _from_keys(header, name, family)
    config |= {setting: tensor in header.tensors for setting, tensor in family.flags.items()}
    if "token_embd.weight" not in header.tensors or len(table := header.tensors["token_embd.weight"].shape) != 2:
        raise damaged(header.path, "it has no table token_embd.weight")
    config |= {"vocab_size": table[0], "tie_word_embeddings": "output.weight" not in header.tensors}
    heads = config.get("num_attention_heads") or config["n_head"]
    depth = config.get("head_dim") or (config.get("hidden_size") or config["n_embd"]) // heads
    same = dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), depth)
    _refuse_others(header, name, family, _NEUTRAL | same | {"attention.head_count_kv": heads})
    if "rope_theta" in config:
        config = {"num_key_value_heads": heads, "head_dim": depth} | config
        config["rope_scaling"] = _rope_scaling(header, name, config.get("rope_scaling", {}), depth)
    return config | (_BY_FAMILY[name](config) if name in _BY_FAMILY else {})


def _from_keys(header: Header, name: str, family: Family) -> Config:
    config: Config = {}
    for key, (setting, kind, default) in family.keys.items():
        key = f"{name}.{key}"
        value = header.require(key, kind) if default is REQUIRED else header.get(key, kind, default)
        if isinstance(value, int | float) and (not 0 <= value < math.inf or (default is REQUIRED and not value)):
            raise damaged(header.path, f"its {key} is {value}")
        if value is not None:
            section, _, setting = setting.rpartition(".")
            (config.setdefault(section, {}) if section else config)[setting] = value
    if header.require(f"{name}.block_count", int) > len(header.tensors):
        raise damaged(header.path, f"its {name}.block_count is more than its {len(header.tensors)} tensors")
    return config


def _refuse_others(header: Header, name: str, family: Family, neutral: Config) -> None:
    for key in (key.removeprefix(f"{name}.") for key in header.keys if key.startswith(f"{name}.")):
        if key not in (*family.keys, *_INFORMATIVE) and header.get(f"{name}.{key}", _ANY) != neutral.get(key):
            raise not_computed(header, f"{name}.{key}")


def not_computed(header: Header, key: str) -> TflError:
    message = f"{header.path} has {key[:80]}: {str(header.get(key, _ANY))[:60]}, which tfl does not compute"
    return TflError(message, help="look for the model as safetensors or ONNX", code="unsupported")


def _rope_scaling(header: Header, name: str, given: Config, depth: int) -> Config:
    kind, factor = given.get("rope_type", "linear"), given.get("factor") or 1.0
    place = header.tensors.get(ROPE_FACTORS)
    if kind not in ("none", "linear", "yarn") or (kind == "yarn" and place):
        raise not_computed(header, f"{name}.rope.scaling.type")
    if kind == "yarn":
        return given | {"factor": factor}
    factor = 1.0 if kind == "none" else factor
    if place:
        if (place.type, place.shape) != ("F32", (depth // 2,)):
            raise damaged(header.path, f"its {ROPE_FACTORS} is not {depth // 2} numbers in F32")
        by_pair = np.frombuffer(contents_of(place.file), np.float32, depth // 2, place.offset)
        if not (np.isfinite(by_pair) & (by_pair > 0)).all():
            raise damaged(header.path, f"its {ROPE_FACTORS} has a number that is not positive")
        factor = [factor * own for own in by_pair.tolist()]
    return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}


def _llama(config: Config) -> Config:
    return {"model_type": "mistral"} if config["sliding_window"] else {}


def _gemma3(config: Config) -> Config:
    is_27b = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": scalar} | ({} if config["sliding_window"] else {"sliding_window_pattern": 1})


_BY_FAMILY = {"llama": _llama, "gemma3": _gemma3}
