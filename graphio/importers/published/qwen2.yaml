description: Qwen2 and Qwen2.5, a Llama with biases in attention, whose later layers may see only a sliding window
extends: llama.yaml
blocks:
  window_of(number):
    usual: constant('sliding_attention') if number >= config('max_window_layers', 28) else constant('full_attention')
    kind: config('layer_types', fill([layer_count], usual), among=['full_attention', 'sliding_attention'])[number]
    has_window: config('use_sliding_window', false) & (config('sliding_window', 0) > 0)
    return: config('sliding_window') if has_window & (kind == 'sliding_attention') else null
nodes:
  position_count: config('max_position_embeddings', 32768)
  has_qkv_bias: true
  has_output_bias: false
  has_mlp_bias: false
