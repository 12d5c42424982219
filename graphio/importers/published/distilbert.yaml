description: DistilBERT
extends: shared/text_encoder.yaml
weights:
  prefix: distilbert.
blocks:
  embedded(ids):
    word_embeddings: table(config('vocab_size', 30522), width)
    position_embeddings: table(config('max_position_embeddings', 512), width)
    LayerNorm: normalized(gather(word_embeddings, ids) + gather(position_embeddings, range(shape(ids)[1])), 1e-12)
    return: dropout(LayerNorm, config('dropout', 0.1))
  self_attention(x):
    q_lin: linear(x, width)
    k_lin: linear(x, width)
    v_lin: linear(x, width)
    out_lin: linear(reshape(attend(by_head(q_lin, heads), by_head(k_lin, heads), by_head(v_lin, heads), attention_mask), shape(x)), width)
    return: out_lin
  feed_forward(x):
    lin1: linear(x, config('hidden_dim', 3072))
    lin2: linear(activated(lin1, 'activation', 'gelu'), width)
    return: dropout(lin2, config('dropout', 0.1))
  layer(x):
    attention: self_attention(x)
    sa_layer_norm: normalized(x + attention, 1e-12)
    ffn: feed_forward(sa_layer_norm)
    output_layer_norm: normalized(sa_layer_norm + ffn, 1e-12)
    return: output_layer_norm
  layers(x):
    layer: repeat(layer, config('n_layers', 6), x)
    return: layer
  encoded(ids):
    embeddings: embedded(ids)
    transformer: layers(embeddings)
    return: transformer
  summary(x, count):
    pre_classifier: linear(x[:, 0], width, scope='/pre_classifier')
    classifier: linear(dropout(relu(pre_classifier), config('seq_classif_dropout', 0.2)), count, scope='/classifier')
    return: classifier
nodes:
  width: config('dim', 768)
  heads: config('n_heads', 12)
  head_dropout: config('dropout', 0.1)
  distilbert: encoded(input_ids)
  hidden: distilbert
