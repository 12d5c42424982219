description: T5, with the gated and untied forms of T5 1.1 and FLAN-T5
extends: shared/decoding.yaml
weights:
  tied:
    shared.weight: [encoder.embed_tokens.weight, decoder.embed_tokens.weight, lm_head.weight]
    lm_head.weight: [shared.weight]
  unused: ["*.EncDecAttention.relative_attention_bias.weight"]
inputs:
  input_ids: {tokenizer: tokenizer_config.json, mask: attention_mask}
  decoder_input_ids: {tokenizer: tokenizer_config.json}
blocks:
  rms_normalized(x):
    weight: variable(ones([width]))
    return: x * rsqrt(reduce_mean(square(x), -1, keepdims=true) + config('layer_norm_epsilon', 1e-6)) * weight

  # Half of the buckets hold one distance each. The others grow geometrically, up to the largest distance.
  bucket(distances, count):
    exact: count // 2
    largest: config('relative_attention_max_distance', 128)
    growth: log(cast(maximum(distances, exact), float32) / exact) / log(largest / exact)
    return: where(distances < exact, distances, minimum(exact + cast(growth * (count - exact) + 1e-5, int32), count - 1))
  # [heads, queries, keys], for all the layers. The encoder has half of its buckets for the keys after a query.
  position_bias(queries, keys, is_causal, owner):
    count: config('relative_attention_num_buckets', 32)
    biases: table(count, heads, scope=owner)
    offsets: key_offsets(queries, keys)
    buckets: >-
      bucket(maximum(-offsets, 0), count) if is_causal else
      bucket(abs(offsets), count // 2) + where(offsets > 0, count // 2, 0)
    return: gather(transpose(biases), buckets, axis=1)

  attention(kind, x, memory, bias):
    q: linear(x, heads * depth, false)
    k: linear(memory, heads * depth, false)
    v: linear(memory, heads * depth, false)
    context: >-
      causal_attention(q, k, v, heads, bias, scale=1) if kind == 'causal' else
      cross_attention(q, k, v, heads, is_token, scale=1) if kind == 'cross' else
      full_attention(q, k, v, heads, is_token, bias, scale=1)
    o: linear(context, width, false)
    return: o
  dense_layers(x):
    wi: null if is_gated else linear(x, config('d_ff'), false)
    wi_0: linear(x, config('d_ff'), false) if is_gated else null
    wi_1: linear(x, config('d_ff'), false) if is_gated else null
    hidden: activated(wi_0 if is_gated else wi, 'dense_act_fn', usual_activation)
    wo: linear(hidden * wi_1 if is_gated else hidden, width, false)
    return: wo

  self_attention_layer(x, kind, bias):
    layer_norm: rms_normalized(x)
    SelfAttention: attention(kind, layer_norm, layer_norm, bias)
    return: x + SelfAttention
  cross_attention_layer(x, memory):
    layer_norm: rms_normalized(x)
    EncDecAttention: attention('cross', layer_norm, memory, null)
    return: x + EncDecAttention
  feed_forward_layer(x):
    layer_norm: rms_normalized(x)
    DenseReluDense: dense_layers(layer_norm)
    return: x + DenseReluDense

  encoder_block(x, bias):
    attended: self_attention_layer(x, 'full', bias, scope='layer.0')
    fed_forward: feed_forward_layer(attended, scope='layer.1')
    return: fed_forward
  encode(ids):
    bias: position_bias(length, length, false, '/encoder.block.0.layer.0.SelfAttention.relative_attention_bias')
    block: repeat(encoder_block, config('num_layers'), gather(shared, ids), bias=bias)
    final_layer_norm: rms_normalized(block)
    return: final_layer_norm

  decoder_block(x, memory, bias):
    attended: self_attention_layer(x, 'causal', bias, scope='layer.0')
    informed: cross_attention_layer(attended, memory, scope='layer.1')
    fed_forward: feed_forward_layer(informed, scope='layer.2')
    return: fed_forward
  decode(ids, memory):
    keys: shape(history)[1] + shape(ids)[1]
    bias: position_bias(shape(ids)[1], keys, true, '/decoder.block.0.layer.0.SelfAttention.relative_attention_bias')
    block: repeat(decoder_block, config('num_decoder_layers', config('num_layers')), gather(shared, ids), memory=memory, bias=bias)
    final_layer_norm: rms_normalized(block)
    return: final_layer_norm
nodes:
  width: config('d_model')
  heads: config('num_heads')
  depth: config('d_kv')
  form: config('feed_forward_proj', 'relu', among=['relu', 'gelu', 'silu', 'gated-relu', 'gated-gelu', 'gated-gelu_new', 'gated-silu'])
  is_gated: config('is_gated_act', (form != 'relu') & (form != 'gelu') & (form != 'silu'))
  usual_activation: >-
    'relu' if (form == 'relu') | (form == 'gated-relu') else
    'silu' if (form == 'silu') | (form == 'gated-silu') else 'gelu' if form == 'gelu' else 'gelu_new'
  input_ids: placeholder(int32, [batch, length])
  attention_mask: placeholder(int32, [batch, length])
  is_token: not_equal(attention_mask, 0, collections=[encoded])
  shared: table(config('vocab_size'), width)
  encoder: encode(input_ids)
  decoder: decode(decoder_input_ids, encoder)
heads:
  "*ForConditionalGeneration, T5WithLMHeadModel":
    task: text_to_text
    nodes:
      # The first T5 scales its last states down, and scores them against the embeddings.
      is_scaled: config('scale_decoder_outputs', config('tie_word_embeddings', true))
      lm_head: shared if is_scaled else table(config('vocab_size'), width)
      logits: matmul(decoder * rsqrt(width) if is_scaled else decoder, lm_head, transpose_b=true)
