# hf download HuggingFaceTB/SmolLM2-135M-Instruct config.json generation_config.json model.safetensors tokenizer.json --local-dir .
# tfl run llama.yaml --restore model.safetensors --text 'tokens=Gravity is' --decode next --carry tokens=next --until finished
# The sizes come from config.json. The one that comes with this sample is of a tiny model, to try with random weights.
description: A Llama language model, such as the published SmolLM2, which streams text from a prompt
blocks:
  # The nodes are named as in the published files: model.layers.0.self_attn.q_proj.weight, and so on.
  matrix(rows, columns):
    weight: variable(cast(random_uniform([rows, columns], -0.03, 0.03), node('stored_as')))
    return: cast(weight, float32)
  linear(x, units):
    weight: variable(cast(random_uniform([units, shape(x)[-1]], -0.03, 0.03), node('stored_as')))
    return: matmul(x, cast(weight, float32), transpose_b=true)
  normalized(x):
    weight: variable(ones([width]))
    return: x * rsqrt(reduce_mean(square(x), -1, keepdims=true) + epsilon) * weight
  # [tokens, heads * depth] as [tokens, heads, depth], with each pair of its halves turned by the token's place.
  turned(x):
    first, second: split(reshape(x, [size(tokens), -1, depth]), 2, -1)
    return: concat([first * cosine - second * sine, second * cosine + first * sine], -1)
  self_attention(x):
    q_proj: linear(x, heads * depth)
    k_proj: linear(x, key_heads * depth)
    v_proj: linear(x, key_heads * depth)
    cache: variable(zeros([window, 2, key_heads, depth]), trainable=false, collections=[local_variables])
    fresh: stack([turned(k_proj), reshape(v_proj, [-1, key_heads, depth])], 1)
    past: assign(cache, tensor_scatter_nd_update(cache, places[:, None], fresh))
    mixed: attend(turned(q_proj)[None], past[None, :, 0], past[None, :, 1], mask=visible[None])
    o_proj: linear(reshape(mixed, [size(tokens), -1]), width)
    return: o_proj
  gated(x):
    gate_proj: linear(x, inner_width)
    up_proj: linear(x, inner_width)
    down_proj: linear(silu(gate_proj) * up_proj, width)
    return: down_proj
  layer(x):
    input_layernorm: normalized(x)
    self_attn: self_attention(input_layernorm)
    post_attention_layernorm: normalized(x + self_attn)
    mlp: gated(post_attention_layernorm)
    return: x + self_attn + mlp
  decoder(tokens):
    embed_tokens: matrix(vocabulary, width)
    layers: repeat(layer, layer_count, gather(embed_tokens, tokens))
    norm: normalized(layers)
    return: norm, embed_tokens

  # Llama 3 stretches the slow turns, keeps the fast ones, and blends those between.
  stretched(speeds):
    turns: speeds * rope('original_max_position_embeddings', 0) / (2 * pi)
    low, high: "[rope('low_freq_factor', 1), rope('high_freq_factor', 4)]"
    kept: clip_by_value((turns - low) / (high - low), 0, 1)
    return: speeds * (kept + (1 - kept) / rope('factor', 1))
  rope(key, otherwise):
    return: setting('config.json', ['rope_parameters', key], setting('config.json', ['rope_scaling', key], otherwise))

  scored(x, table):
    all: matmul(x, table, transpose_b=true)
    return: matmul(x[-1:], table, transpose_b=true)
  # The fewest likeliest tokens whose probabilities add up to top_p. Halving a range of logits finds them without a sort.
  nucleus(scores):
    bounds: scan(halved, range(24), [reduce_max(scores) - 30, reduce_max(scores)], scores=scores, chances=softmax(scores))
    return: where(scores >= bounds[0][-1], scores, -inf)
  halved(bounds, turn, scores, chances):
    middle: (bounds[0] + bounds[1]) / 2
    is_enough: reduce_sum(where(scores >= middle, chances, 0)) >= top_p
    return: where(is_enough, middle, bounds[0]), where(is_enough, bounds[1], middle)
nodes:
  temperature: 0  # 0 takes the likeliest token.
  top_p: 1
  sensible: assert_that((temperature >= 0) & (top_p > 0) & (top_p <= 1), 'temperature is 0 or more, and top_p above 0 and at most 1')
  window: minimum(2048, setting('config.json', 'max_position_embeddings'))  # How many tokens the cache holds.

  vocabulary: setting('config.json', 'vocab_size')
  width: setting('config.json', 'hidden_size')
  inner_width: setting('config.json', 'intermediate_size')
  layer_count: setting('config.json', 'num_hidden_layers')
  heads: setting('config.json', 'num_attention_heads')
  key_heads: setting('config.json', 'num_key_value_heads', heads)
  depth: setting('config.json', 'head_dim', width // heads)
  epsilon: setting('config.json', 'rms_norm_eps', 1e-6)
  stored_as: setting('config.json', 'dtype', setting('config.json', 'torch_dtype', constant('float32')))
  rope_type: rope('rope_type', rope('type', constant('default')))
  # Other models have the same names for their weights, and would restore without a word.
  is_llama: >-
    (setting('config.json', 'model_type') == constant('llama'))
    & (setting('config.json', 'hidden_act', constant('silu')) == constant('silu'))
    & ~setting('config.json', 'attention_bias', false) & ~setting('config.json', 'mlp_bias', false)
    & (setting('config.json', ['quantization_config', 'quant_method'], constant('')) == constant(''))
    & ((rope_type == constant('default')) | (rope_type == constant('llama3')))
  supported: assert_that(is_llama, 'config.json describes a model that this graph does not compute')

  # The whole prompt in the first step, and then one token a step. `position` counts the tokens before them.
  tokens: placeholder(int32, [null], default=[0])
  position: variable(0, collections=[local_variables])
  fits: assert_that(position + size(tokens) <= window, 'the cache is full; make it larger with --set window=N')
  count: assign_add(position, size(tokens), after=[fits, supported, sensible])
  places: count - size(tokens) + range(size(tokens))
  visible: range(window) <= places[:, None]
  usual_speeds: cast(rope('rope_theta', setting('config.json', 'rope_theta', 10000)), float32) ** (range(depth // 2, dtype=float32) / -(depth // 2))
  angles: cast(places, float32)[:, None, None] * (stretched(usual_speeds) if rope_type == constant('llama3') else usual_speeds)
  cosine: cos(angles)
  sine: sin(angles)

  model: decoder(tokens)
  lm_head: model[1] if setting('config.json', 'tie_word_embeddings', false) else matrix(vocabulary, width)
  logits: scored(model[0], lm_head)  # Of what follows the last token. `logits.all` has those after each token.
  next: argmax(logits) if temperature == 0 else categorical(logits / temperature if top_p == 1 else nucleus(logits / temperature))
  ends: setting('generation_config.json', 'eos_token_id', setting('config.json', 'eos_token_id'), optional=true)
  finished: reduce_any(next[0] == ends) | (count == window)
outputs: [next, finished]
