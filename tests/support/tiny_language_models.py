"""Tiny decoders of each family, with seeded weights and unusual settings. A token is a byte, or one of a few words."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from support.tiny_models import write_model

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SPECIAL = ["<s>", "<|start|>", "<|end|>"]
_MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("e", "r"), ("u", "s"), ("us", "er"), ("a", "n"), ("Ċ", "Ċ")]
_TOKENS = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]


def tokenizer_files(template=TEMPLATE):
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(_TOKENS)}, _MERGES))
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<|end|>"}
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": config | {"chat_template": template}}


_IDS = {"vocab_size": len(_TOKENS) + 3, "bos_token_id": 0, "eos_token_id": 2}  # The table has rows to spare.
_SIZES = _IDS | {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "max_position_embeddings": 256}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def _family(model_type, name, **settings):
    return {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]} | _SIZES | settings


_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA = {"head_dim": 16, "num_key_value_heads": 1, "sliding_window": 9, "query_pre_attn_scalar": 12}
CONFIGS = {
    "gpt2": _IDS
    | {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_embd": 32, "n_head": 2, "n_layer": 2}
    | {"n_positions": 256, "n_inner": 48, "scale_attn_by_inverse_layer_idx": True},
    "llama": _family("llama", "Llama", tie_word_embeddings=True, rope_theta=500),
    "llama 3": _family("llama", "Llama", attention_bias=True, mlp_bias=True, num_key_value_heads=4, head_dim=16)
    | {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 32}},
    "mistral": _family("mistral", "Mistral", sliding_window=7)
    | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0}},
    "qwen2": _family("qwen2", "Qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1)
    | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    "qwen3": _family("qwen3", "Qwen3", head_dim=16, sliding_window=5, rope_scaling={"type": "dynamic", "factor": 2.0}),
    "gemma 3": _family("gemma3_text", "Gemma3", **_GEMMA, num_hidden_layers=3, sliding_window_pattern=2)
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0},
    "gemma 3 by layers": _family("gemma3_text", "Gemma3", **_GEMMA, final_logit_softcapping=3.0)
    | {"layer_types": ["full_attention", "sliding_attention"], "tie_word_embeddings": False}
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        }
    },
}


def write_language_model(folder, name="llama", template=TEMPLATE, generation=None, **settings):
    """`settings` are added to its config.json. Gives the weights."""
    files = tokenizer_files(template) | ({"generation_config.json": generation} if generation else {})
    return write_model(folder, CONFIGS[name] | settings, files=files)
