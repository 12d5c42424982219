description: Gemma 3's text model. Most of its layers see only a sliding window, and have rotary positions of their own.
extends: llama.yaml
blocks:
  rms_norm(x):
    weight: variable(zeros([shape(x)[-1]]))
    return: x * rsqrt(reduce_mean(square(x), -1, keepdims=true) + config('rms_norm_eps', 1e-6)) * (1 + weight)
  activation(x):
    return: activated(x, 'hidden_activation', 'gelu_pytorch_tanh')
  layer(state):
    x, number: state
    usual: constant('sliding_attention') if (number + 1) % config('sliding_window_pattern', 6) > 0 else constant('full_attention')
    kind: config('layer_types', fill([layer_count], usual), among=['full_attention', 'sliding_attention'])[number]
    input_layernorm: rms_norm(x)
    self_attn: >-
      self_attention(input_layernorm, config('sliding_window', 4096), local_turns) if kind == 'sliding_attention' else
      self_attention(input_layernorm, null, turns)
    post_attention_layernorm: rms_norm(self_attn)
    attended: x + post_attention_layernorm
    pre_feedforward_layernorm: rms_norm(attended)
    mlp: gated(pre_feedforward_layernorm)
    post_feedforward_layernorm: rms_norm(mlp)
    return: attended + post_feedforward_layernorm, number + 1
  embedded(table, ids):
    return: gather(table, ids) * sqrt(width)
  scored(x):
    plain: matmul(x, lm_head, transpose_b=true)
    cap: config('final_logit_softcapping', 0)
    return: tanh(plain / cap) * cap if cap > 0 else plain
  rope_parameter(key):
    return: "['rope_parameters', 'full_attention', key]"
  local_rope(key, default, among=null):
    return: setting('config.json', ['rope_parameters', 'sliding_attention', key], default, among=among)
nodes:
  key_heads: config('num_key_value_heads', 4)
  depth: config('head_dim', 256)
  position_count: config('max_position_embeddings', 131072)
  is_tied: config('tie_word_embeddings', true)
  has_mlp_bias: false
  has_qk_norm: true
  attention_scale: rsqrt(config('query_pre_attn_scalar', 256))
  usual_rope_theta: 1000000
  local_rope_kind: local_rope('rope_type', 'default', among=['default'])
  local_turns: turns_at(positions, speeds_of(local_rope('rope_theta', config('rope_local_base_freq', 10000)), depth), 1)
  is_causal: config('use_bidirectional_attention', false, among=[false])
  has_plain_scores: config('attn_logit_softcapping', 0, among=[])
