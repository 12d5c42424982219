description: Llama, and the many models of its shape, such as SmolLM2
extends: [shared/language_model.yaml, shared/rotary.yaml]
weights:
  prefix: model.
  tied:
    model.embed_tokens.weight: [lm_head.weight]
blocks:
  rms_norm(x):
    weight: variable(ones([shape(x)[-1]]))
    return: x * rsqrt(reduce_mean(square(x), -1, keepdims=true) + config('rms_norm_eps', 1e-6)) * weight
  # `window` and `turns` are the layer's own.
  self_attention(x, window, turns):
    q_proj: linear(x, heads * depth, has_qkv_bias)
    k_proj: linear(x, key_heads * depth, has_qkv_bias)
    v_proj: linear(x, key_heads * depth, has_qkv_bias)
    q_norm: rms_norm(by_head(q_proj, heads)) if has_qk_norm else by_head(q_proj, heads)
    k_norm: rms_norm(by_head(k_proj, key_heads)) if has_qk_norm else by_head(k_proj, key_heads)
    queries: reshape(rotated(q_norm, turns), shape(q_proj))
    keys: reshape(rotated(k_norm, turns), shape(k_proj))
    context: causal_attention(queries, keys, v_proj, heads, scale=attention_scale, window=window)
    o_proj: linear(context, width, has_output_bias)
    return: o_proj
  gated(x):
    gate_proj: linear(x, config('intermediate_size'), has_mlp_bias)
    up_proj: linear(x, config('intermediate_size'), has_mlp_bias)
    down_proj: linear(activation(gate_proj) * up_proj, width, has_mlp_bias)
    return: down_proj
  activation(x):
    return: activated(x, 'hidden_act', 'silu')
  # The state is the activations, and the layer's number.
  layer(state):
    x, number: state
    input_layernorm: rms_norm(x)
    self_attn: self_attention(input_layernorm, window_of(number), turns)
    attended: x + self_attn
    post_attention_layernorm: rms_norm(attended)
    mlp: gated(post_attention_layernorm)
    return: attended + mlp, number + 1
  window_of(number):
    return: null
  decoder(ids):
    embed_tokens: table(vocabulary, width)
    layers: repeat(layer, layer_count, [embedded(embed_tokens, ids), 0])
    norm: rms_norm(layers[0])
    return: norm, embed_tokens
  embedded(table, ids):
    return: gather(table, ids)
nodes:
  width: config('hidden_size')
  layer_count: config('num_hidden_layers')
  heads: config('num_attention_heads')
  key_heads: config('num_key_value_heads', heads)
  depth: config('head_dim', width // heads)
  position_count: config('max_position_embeddings', 2048)
  is_tied: config('tie_word_embeddings', false)
  has_qkv_bias: config('attention_bias', false)
  has_output_bias: has_qkv_bias
  has_mlp_bias: config('mlp_bias', false)
  has_qk_norm: false
  attention_scale: rsqrt(depth)
  turns: rotations(positions, depth)
  model: decoder(input_ids)
  hidden: model[0]
  token_table: model[1]
