description: Qwen3, which normalizes each head's queries and keys
extends: qwen2.yaml
nodes:
  depth: config('head_dim', 128)
  has_qkv_bias: config('attention_bias', false)
  has_output_bias: has_qkv_bias
  has_qk_norm: true
