description: RoBERTa
extends: shared/bert_layers.yaml
weights:
  prefix: roberta.
inputs:
  input_ids: {first_position: 2}
blocks:
  embedded(ids):
    word_embeddings: table(config('vocab_size'), width)
    token_type_embeddings: table(config('type_vocab_size', 2), width)
    position_embeddings: table(config('max_position_embeddings', 512), width)
    places: positions_after(config('pad_token_id', 1), ids)
    LayerNorm: normalized(gather(word_embeddings, ids) + token_type_embeddings[0] + gather(position_embeddings, places), epsilon)
    return: dropout(LayerNorm, hidden_dropout)
nodes:
  roberta: encoded(input_ids)
  hidden: roberta
