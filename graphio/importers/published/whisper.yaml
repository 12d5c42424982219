description: Whisper, which transcribes and translates speech
extends: shared/decoding.yaml
weights:
  prefix: model.
  tied:
    model.decoder.embed_tokens.weight: [proj_out.weight]
inputs:
  input_features: {preprocessor: preprocessor_config.json}
  decoder_input_ids: {tokenizer: tokenizer_config.json}
blocks:
  convolution(x, stride):
    weight: variable(truncated_normal([width, shape(x)[-1], 3], stddev=0.02))
    bias: variable(zeros([width]))
    return: gelu(conv1d(pad(x, [[0, 0], [1, 1], [0, 0]]), transpose(weight), stride) + bias)

  encoder_layer(x):
    self_attn_layer_norm: normalized(x, 1e-5)
    self_attn: projected_attention('full', self_attn_layer_norm, self_attn_layer_norm, encoder_heads, has_key_bias=false)
    final_layer_norm: normalized(x + self_attn, 1e-5)
    fc1: linear(final_layer_norm, config('encoder_ffn_dim'))
    fc2: linear(activated(fc1, 'activation_function', 'gelu'), width)
    return: x + self_attn + fc2
  encode(features):
    conv1: convolution(transpose(features, [0, 2, 1]), 1)
    conv2: convolution(conv1, 2)
    embed_positions: table(window, width)
    layers: repeat(encoder_layer, config('encoder_layers'), conv2 + embed_positions)
    layer_norm: normalized(layers, 1e-5)
    return: layer_norm

  decoder_layer(x, memory):
    self_attn_layer_norm: normalized(x, 1e-5)
    self_attn: projected_attention('causal', self_attn_layer_norm, self_attn_layer_norm, decoder_heads, has_key_bias=false)
    encoder_attn_layer_norm: normalized(x + self_attn, 1e-5)
    encoder_attn: projected_attention('cross', encoder_attn_layer_norm, memory, decoder_heads, has_key_bias=false)
    final_layer_norm: normalized(x + self_attn + encoder_attn, 1e-5)
    fc1: linear(final_layer_norm, config('decoder_ffn_dim'))
    fc2: linear(activated(fc1, 'activation_function', 'gelu'), width)
    return: x + self_attn + encoder_attn + fc2
  decode(ids, memory):
    embed_tokens: table(config('vocab_size'), width)
    embed_positions: table(config('max_target_positions', 448), width)
    embedded: gather(embed_tokens, ids) + gather(embed_positions, positions_of(ids))
    layers: repeat(decoder_layer, config('decoder_layers'), embedded, memory=memory)
    layer_norm: normalized(layers, 1e-5)
    return: layer_norm, embed_tokens

  whisper(features, ids):
    encoder: encode(features)
    decoder: decode(ids, encoder)
    return: decoder
nodes:
  width: config('d_model')
  encoder_heads: config('encoder_attention_heads')
  decoder_heads: config('decoder_attention_heads')
  window: config('max_source_positions', 1500)
  input_features: placeholder(float32, [batch, config('num_mel_bins', 80), 2 * window])
  model: whisper(input_features, decoder_input_ids)
heads:
  "*ForConditionalGeneration, *Model":
    task: speech_to_text
    nodes:
      is_tied: config('tie_word_embeddings', true)
      proj_out: model[1] if is_tied else table(config('vocab_size'), width)
      logits: matmul(model[0], proj_out, transpose_b=true)
