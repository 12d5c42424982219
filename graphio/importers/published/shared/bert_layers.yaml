description: The layers that BERT, RoBERTa and MPNet have in common
extends: text_encoder.yaml
blocks:
  self_attention(x):
    query: linear(x, width)
    key: linear(x, width)
    value: linear(x, width)
    return: reshape(attend(by_head(query, heads), by_head(key, heads), by_head(value, heads), attention_mask), shape(x))
  added(change, x):
    dense: linear(change, width)
    LayerNorm: normalized(x + dropout(dense, hidden_dropout), epsilon)
    return: LayerNorm
  attention_part(x):
    self: self_attention(x)
    output: added(self, x)
    return: output
  widened(x):
    dense: linear(x, config('intermediate_size', 3072))
    return: activated(dense, 'hidden_act', 'gelu')
  layer(x):
    attention: attention_part(x)
    intermediate: widened(attention)
    output: added(intermediate, attention)
    return: output
  layers(x):
    layer: repeat(layer, config('num_hidden_layers', 12), x)
    return: layer
  encoded(ids):
    embeddings: embedded(ids)
    encoder: layers(embeddings)
    return: encoder
  # RoBERTa and MPNet count positions from after the padding token's id, which is also the position of padding.
  positions_after(padding, ids):
    is_token: cast(ids != padding, int32)
    return: cumsum(is_token, 1) * is_token + padding
  summary(x, count):
    dense: linear(dropout(x[:, 0], head_dropout), width, scope='/classifier.dense')
    out_proj: linear(dropout(tanh(dense), head_dropout), count, scope='/classifier.out_proj')
    return: out_proj
nodes:
  width: config('hidden_size', 768)
  heads: config('num_attention_heads', 12)
  epsilon: config('layer_norm_eps', 1e-12)
  hidden_dropout: config('hidden_dropout_prob', 0.1)
  head_dropout: config('classifier_dropout', hidden_dropout)
  position_kind: config('position_embedding_type', 'absolute', among=['absolute'])
