description: DistilBERT
extends: shared/layers.yaml
weights:
  prefix: distilbert.
inputs:
  input_ids: {tokenizer: tokenizer_config.json, mask: attention_mask}
blocks:
  embedded(ids):
    word_embeddings: table(config('vocab_size'), width)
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
    lin1: linear(x, config('hidden_dim'))
    lin2: linear(activated(lin1, 'activation', 'gelu'), width)
    return: dropout(lin2, config('dropout', 0.1))
  layer(x):
    attention: self_attention(x)
    sa_layer_norm: normalized(x + attention, 1e-12)
    ffn: feed_forward(sa_layer_norm)
    output_layer_norm: normalized(sa_layer_norm + ffn, 1e-12)
    return: output_layer_norm
  layers(x):
    layer: repeat(layer, config('n_layers'), x)
    return: layer
  encoder(ids):
    embeddings: embedded(ids)
    transformer: layers(embeddings)
    return: transformer
nodes:
  width: config('dim')
  heads: config('n_heads')
  input_ids: placeholder(int32, [batch, length])
  attention_mask: placeholder(int32, [batch, length])
  distilbert: encoder(input_ids)
heads:
  "*ForSequenceClassification":
    nodes:
      label_names: config('id2label', ['LABEL_0', 'LABEL_1'])
      pre_classifier: linear(distilbert[:, 0], width)
      classifier: linear(relu(pre_classifier), size(label_names))
      label: class_name(argmax(classifier), names=label_names) if size(label_names) > 1 else null
      score: reduce_max(softmax(classifier), 1)
    outputs: [label, score]
