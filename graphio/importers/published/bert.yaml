description: BERT
extends: shared/bert_layers.yaml
weights:
  prefix: bert.
inputs:
  input_ids: {types: token_type_ids}
blocks:
  embedded(ids):
    word_embeddings: table(config('vocab_size', 30522), width)
    token_type_embeddings: table(config('type_vocab_size', 2), width)
    position_embeddings: table(config('max_position_embeddings', 512), width)
    sum: gather(word_embeddings, ids) + gather(token_type_embeddings, token_type_ids) + gather(position_embeddings, range(shape(ids)[1]))
    LayerNorm: normalized(sum, epsilon)
    return: dropout(LayerNorm, hidden_dropout)
  summary(x, count):
    pooler: linear(x[:, 0], width, scope='/bert.pooler.dense')
    classifier: linear(dropout(tanh(pooler), head_dropout), count, scope='/classifier')
    return: classifier
nodes:
  token_type_ids: placeholder(int32, [batch, length])
  bert: encoded(input_ids)
  hidden: bert
