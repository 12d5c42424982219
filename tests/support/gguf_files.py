"""Random tensors in GGML's formats, and GGUF files of tiny models."""

import itertools
import json

import gguf
import numpy as np

from support.tiny_language_models import TEMPLATE, tokenizer_files
from support.tiny_models import random_tensor, write_files
from tfl.engine.graph.build import build_graph
from tfl.engine.graph.nodes import Ref
from tfl.engine.runtime.feeds import declared_shape
from tfl.graphio.models import read_document

# Where each type's block has its float16 scales.
SCALES = {"Q8_0": [0], "Q4_0": [0], "Q5_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


def random_blocks(rng, name, shape, deviation=1.0):
    """Bytes in which every bit of the codes is random, and the weights that the gguf package makes of them."""
    kind = gguf.GGMLQuantizationType[name]
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (shape[0], shape[1] // weights, nbytes), np.uint8)
    usual = {"Q8_0": 74, "Q4_0": 5, "Q5_0": 9, "Q4_K": 250, "Q5_K": 500, "Q6_K": 1400}[name]
    for at in SCALES[name]:
        scales = rng.normal(0, deviation / usual, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., at : at + 2] = scales.view(np.uint8)
    data = blocks.reshape(shape[0], -1)
    return data, gguf.dequantize(data, kind)


def stored_as(rng, name, shape, deviation):
    if name in SCALES:
        return random_blocks(rng, name, shape, deviation)
    values = rng.standard_normal(shape, np.float32) * np.float32(deviation)
    data = gguf.quantize(values, kind := gguf.GGMLQuantizationType[name])
    return data, gguf.dequantize(data, kind)


_KEYS = {
    "context_length": ("max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size", "n_embd"),
    "block_count": ("num_hidden_layers", "n_layer"),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("head_dim",),
    "attention.sliding_window": ("sliding_window",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_epsilon",),
    "rope.freq_base": ("rope_theta",),
    "final_logit_softcapping": ("final_logit_softcapping",),
}
_ARCHITECTURES = {"gemma3_text": "gemma3", "mistral": "llama"}


def architecture_of(config):
    return _ARCHITECTURES.get(config["model_type"], config["model_type"])


def is_conv1d(name):
    """GPT-2 stores these as [inputs, outputs], and GGUF does not."""
    return name.endswith((".c_attn.weight", ".c_proj.weight", ".c_fc.weight"))


def _llama3_factors(config):
    scaling, depth = config["rope_scaling"], config["head_dim"]
    lengths = 2 * np.pi * config["rope_theta"] ** (np.arange(0, depth, 2) / depth)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    smooth = np.clip((scaling["original_max_position_embeddings"] / lengths - low) / (high - low), 0, 1)
    return (1 / ((1 - smooth) / scaling["factor"] + smooth)).astype(np.float32)


def write_gguf(path, config, tensors, keys, **options):
    """As llama.cpp's converter would. `tensors` has an array or a (type, rows) for each of transformers' names."""
    name = architecture_of(config)
    own = {key: config[setting] for key, settings in _KEYS.items() for setting in settings if setting in config}
    scaling, tensors = config.get("rope_scaling") or {}, dict(tensors)
    if scaling.get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _llama3_factors(config)
    elif scaling:
        own |= {"rope.scaling.type": scaling["rope_type"], "rope.scaling.factor": scaling["factor"]}
        own |= {"rope.scaling.original_context_length": scaling.get("original_max_position_embeddings")}
    writer = gguf.GGUFWriter(path, name, **options)
    for key, value in ({f"{name}.{key}": value for key, value in own.items()} | keys).items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    layers = own["block_count"]
    names = gguf.get_tensor_name_map({v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[name], layers)
    heads = {"q_proj": config.get("num_attention_heads"), "k_proj": config.get("num_key_value_heads")}
    for key, tensor in tensors.items():
        kind, rows = tensor if isinstance(tensor, tuple) else ("F32", tensor)
        if name == "llama" and (count := heads.get(key.split(".")[-2])):
            rows = rows.reshape(count, 2, len(rows) // count // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
        rows = rows + 1 if name == "gemma3" and key.endswith("norm.weight") else rows
        key = names.get_name(key, try_suffixes=[".weight", ".bias"]) or key
        writer.add_tensor(key, rows, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


def byte_pair_keys(definition, pre, bos, eos, template=None):
    """From the mapping of a tokenizer.json."""
    added = {token["content"]: token for token in definition["added_tokens"]}
    ids = definition["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    own = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [1 if text not in added else 3 if added[text]["special"] else 4 for text in tokens],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in definition["model"]["merges"]],
        "bos_token_id": ids[bos],
        "eos_token_id": ids[eos],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {"tokenizer.chat_template": template}


_KEYS_OF_BYTES = byte_pair_keys(json.loads(tokenizer_files()["tokenizer.json"]), "gpt-2", "<s>", "<|end|>", TEMPLATE)
TINY_KEYS = _KEYS_OF_BYTES | {"tokenizer.ggml.add_bos_token": True}
_IDS = {"vocab_size": len(TINY_KEYS["tokenizer.ggml.tokens"]), "bos_token_id": 0, "eos_token_id": 2}
_SIZES = _IDS | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "max_position_embeddings": 256}
_SIZES |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "gpt2": _IDS
    | {"model_type": "gpt2", "n_embd": 256, "n_head": 2, "n_layer": 1, "n_positions": 256, "n_inner": 512}
    | {"layer_norm_epsilon": 1e-3},
    "llama 3": _SIZES
    | {"model_type": "llama", "attention_bias": True, "tie_word_embeddings": True}
    | {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 32}},
    "mistral": _SIZES | {"model_type": "mistral", "sliding_window": 7, "num_hidden_layers": 2},
    "qwen2": _SIZES
    | {"model_type": "qwen2"}
    | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    "qwen3": _SIZES | {"model_type": "qwen3", "head_dim": 128},
    "gemma 3": _SIZES
    | {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 9, "query_pre_attn_scalar": 64}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 3.0},
}
TYPES = ("Q6_K", "Q4_K", "Q5_0", "F16", "Q5_K", "Q8_0", "Q4_0", "BF16")


def write_twins(name, family, types=TYPES, keys=None, more=None, seed=0, **options):
    """NAME.gguf, whose matrices take the `types` in turn, and a folder NAME of the weights that those decode to."""
    config, rng, kinds = CONFIGS[family], np.random.default_rng(seed), itertools.cycle(types)
    write_files(name, {"config.json": config, **tokenizer_files()})
    tensors, weights = {}, {}
    for key, node in build_graph(read_document(name)).variables.items():
        if len(shape := declared_shape(Ref(node))) == 1:
            tensors[key] = weights[key] = random_tensor(key, shape, seed)
            continue
        rows, values = stored_as(rng, kind := next(kinds), shape[::-1] if is_conv1d(key) else shape, 0.08)
        tensors[key], weights[key] = (kind, rows), np.ascontiguousarray(values.T if is_conv1d(key) else values)
    write_files(name, {"model.safetensors": weights})
    write_gguf(f"{name}.gguf", config, tensors | (more or {}), TINY_KEYS | (keys or {}), **options)
