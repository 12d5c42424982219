description: Mistral, a Llama whose tokens may see only a sliding window
extends: llama.yaml
blocks:
  window_of(number):
    return: config('sliding_window') if config('sliding_window', 0) > 0 else null
nodes:
  position_count: config('max_position_embeddings', 131072)
  has_qkv_bias: false
  has_mlp_bias: false
  has_one_kind_of_layer: config('layer_types', 'sliding_attention', among=['sliding_attention'])
