"""How llama.cpp's converter spells each family's settings and tensors, as tables that lead back to transformers'."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tfl.graphio.data.gguf.header import Header
from tfl.graphio.diagnostics import TflError, listed

REQUIRED = object()


class Key(NamedTuple):
    setting: str  # In config.json. A dot leads into a mapping.
    kind: type = int
    default: Any = None  # llama.cpp's, where transformers has another.


class Family(NamedTuple):
    model_type: str
    keys: Mapping[str, Key]  # Each follows the architecture's name.
    tensors: Mapping[str, str]  # Without .weight or .bias. # is a layer's number.
    flags: Mapping[str, str] = {}  # The settings that are true if the file has a tensor.
    interleaved: tuple[str, ...] = ()  # Each head's rows alternate between its halves.
    transposed: tuple[str, ...] = ()
    norms_plus_one: bool = False


_ROTARY = {
    "context_length": Key("max_position_embeddings", int, REQUIRED),
    "embedding_length": Key("hidden_size", int, REQUIRED),
    "block_count": Key("num_hidden_layers", int, REQUIRED),
    "feed_forward_length": Key("intermediate_size", int, REQUIRED),
    "attention.head_count": Key("num_attention_heads", int, REQUIRED),
    "attention.head_count_kv": Key("num_key_value_heads"),
    "attention.key_length": Key("head_dim"),
    "attention.layer_norm_rms_epsilon": Key("rms_norm_eps", float, REQUIRED),
    "rope.freq_base": Key("rope_theta", float, 10000.0),
    "rope.scale_linear": Key("rope_scaling.factor", float),
    "rope.scaling.type": Key("rope_scaling.rope_type", str),
    "rope.scaling.factor": Key("rope_scaling.factor", float),
    "rope.scaling.original_context_length": Key("rope_scaling.original_max_position_embeddings"),
    "rope.scaling.yarn_beta_fast": Key("rope_scaling.beta_fast", float),
    "rope.scaling.yarn_beta_slow": Key("rope_scaling.beta_slow", float),
}
_WINDOW = {"attention.sliding_window": Key("sliding_window", int, 0)}
_GEMMA = {
    "attention.sliding_window_pattern": Key("sliding_window_pattern"),
    "rope.freq_base_swa": Key("rope_local_base_freq", float),
    "final_logit_softcapping": Key("final_logit_softcapping", float),
}
_GPT2 = {
    "context_length": Key("n_positions", int, REQUIRED),
    "embedding_length": Key("n_embd", int, REQUIRED),
    "block_count": Key("n_layer", int, REQUIRED),
    "feed_forward_length": Key("n_inner"),
    "attention.head_count": Key("n_head", int, REQUIRED),
    "attention.layer_norm_epsilon": Key("layer_norm_epsilon", float, REQUIRED),
}


def _in_layers(scope: str, **names: str) -> dict[str, str]:
    return {f"blk.#.{theirs}": f"{scope}.#.{ours}" for theirs, ours in names.items()}


_LLAMA_TENSORS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"} | _in_layers(
    "model.layers",
    attn_norm="input_layernorm",
    attn_q="self_attn.q_proj",
    attn_k="self_attn.k_proj",
    attn_v="self_attn.v_proj",
    attn_output="self_attn.o_proj",
    attn_q_norm="self_attn.q_norm",
    attn_k_norm="self_attn.k_norm",
    ffn_norm="post_attention_layernorm",
    ffn_gate="mlp.gate_proj",
    ffn_up="mlp.up_proj",
    ffn_down="mlp.down_proj",
)
_GEMMA_TENSORS = _LLAMA_TENSORS | _in_layers(
    "model.layers",
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_GPT2_LAYER = {"attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}
_GPT2_TENSORS = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
} | _in_layers("transformer.h", attn_norm="ln_1", ffn_norm="ln_2", **_GPT2_LAYER)
_BIASES = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}

FAMILIES = {
    "gemma3": Family("gemma3_text", _ROTARY | _WINDOW | _GEMMA, _GEMMA_TENSORS, norms_plus_one=True),
    "gpt2": Family("gpt2", _GPT2, _GPT2_TENSORS, transposed=tuple(_GPT2_LAYER)),
    "llama": Family("llama", _ROTARY | _WINDOW, _LLAMA_TENSORS, _BIASES, interleaved=("attn_q", "attn_k")),
    "qwen2": Family("qwen2", _ROTARY, _LLAMA_TENSORS),
    "qwen3": Family("qwen3", _ROTARY, _LLAMA_TENSORS, _BIASES),
}


def family_in(header: Header) -> tuple[str, Family]:
    """With its name."""
    if (kind := header.get("general.type", str, "model")) != "model":
        message = f"{header.path} has general.type: {kind[:60]}, so it is no whole model"
        raise TflError(message, help="name the language model's own file", code="unsupported")
    if (name := header.require("general.architecture", str)) not in FAMILIES:
        message = f"{header.path} has the architecture {name[:60]!r}; of GGUF's, tfl knows {listed(FAMILIES)}"
        raise TflError(message, help="look for the model as safetensors or ONNX", code="unsupported")
    return name, FAMILIES[name]
