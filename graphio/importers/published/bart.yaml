description: BART, which summarizes, translates or classifies texts
extends: [shared/decoding.yaml, shared/text_encoder.yaml]
weights:
  prefix: model.
  tied:
    model.shared.weight: [model.encoder.embed_tokens.weight, model.decoder.embed_tokens.weight, lm_head.weight]
  unused: ["*.version"]
blocks:
  # The table of positions starts with two rows that nothing uses.
  embedded(tokens, places, ids, positions):
    return: gather(tokens, ids) * (sqrt(width) if config('scale_embedding', false) else 1) + gather(places, positions + 2)

  encoder_layer(x):
    self_attn: projected_attention('full', x, x, config('encoder_attention_heads'), is_token)
    self_attn_layer_norm: normalized(x + self_attn, 1e-5)
    fc1: linear(self_attn_layer_norm, config('encoder_ffn_dim'))
    fc2: linear(activated(fc1, 'activation_function', 'gelu'), width)
    final_layer_norm: normalized(self_attn_layer_norm + fc2, 1e-5)
    return: final_layer_norm
  encode(ids, shared):
    embed_tokens: shared if is_tied else table(vocabulary, width)
    embed_positions: table(position_count + 2, width)
    layernorm_embedding: normalized(embedded(embed_tokens, embed_positions, ids, range(shape(ids)[1])), 1e-5)
    layers: repeat(encoder_layer, config('encoder_layers'), layernorm_embedding)
    return: layers

  decoder_layer(x, memory):
    self_attn: projected_attention('causal', x, x, config('decoder_attention_heads'))
    self_attn_layer_norm: normalized(x + self_attn, 1e-5)
    encoder_attn: projected_attention('cross', self_attn_layer_norm, memory, config('decoder_attention_heads'), is_token)
    encoder_attn_layer_norm: normalized(self_attn_layer_norm + encoder_attn, 1e-5)
    fc1: linear(encoder_attn_layer_norm, config('decoder_ffn_dim'))
    fc2: linear(activated(fc1, 'activation_function', 'gelu'), width)
    final_layer_norm: normalized(encoder_attn_layer_norm + fc2, 1e-5)
    return: final_layer_norm
  decode(ids, shared, memory):
    embed_tokens: shared if is_tied else table(vocabulary, width)
    embed_positions: table(position_count + 2, width)
    layernorm_embedding: normalized(embedded(embed_tokens, embed_positions, ids, positions_of(ids)), 1e-5)
    layers: repeat(decoder_layer, config('decoder_layers'), layernorm_embedding, memory=memory)
    return: layers

  bart(ids, decoder_ids):
    shared: table(vocabulary, width)
    encoder: encode(ids, shared)
    decoder: decode(decoder_ids, shared, encoder)
    return: decoder, shared

  # The decoder's state at the text's last end token stands for the text.
  summary(x, count):
    last_end: argmax(where((input_ids == config('eos_token_id', 2)) & is_token, range(length), -1))
    dense: linear(gather(x, last_end, axis=1, batch_dims=1), width, scope='/classification_head.dense')
    return: linear(tanh(dense), count, scope='/classification_head.out_proj')
nodes:
  width: config('d_model')
  vocabulary: config('vocab_size')
  position_count: config('max_position_embeddings', 1024)
  is_tied: config('tie_word_embeddings', true)
  is_token: not_equal(attention_mask, 0, collections=[encoded])
  model: bart(input_ids, decoder_input_ids)
heads:
  "*ForConditionalGeneration, BartModel":
    task: text_to_text
    inputs:
      decoder_input_ids: {tokenizer: tokenizer_config.json}
    weights:
      optional: [final_logits_bias]
    nodes:
      lm_head: model[1] if is_tied else table(vocabulary, width)
      final_logits_bias: variable(zeros([1, vocabulary]), trainable=false)
      logits: matmul(model[0], lm_head, transpose_b=true) + final_logits_bias
  "*ForSequenceClassification":
    nodes:
      # The decoder reads the text too, one place later.
      decoder_input_ids: pad(input_ids[:, :-1], [[0, 0], [1, 0]], constant_values=config('decoder_start_token_id', 2))
      history: null
      label_names: config('id2label', ['LABEL_0', 'LABEL_1', 'LABEL_2'])
      hidden: model[0]
  # BART has none of the text encoders' other heads.
  "*ForTokenClassification": null
  "*ForQuestionAnswering": null
  SentenceTransformer: null
  "Model, *BertModel, *RobertaModel, MPNetModel, *ForMaskedLM, *ForPreTraining": null
