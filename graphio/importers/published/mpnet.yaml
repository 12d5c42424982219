description: MPNet
extends: shared/bert_layers.yaml
weights:
  prefix: mpnet.
inputs:
  input_ids: {first_position: 2}
blocks:
  embedded(ids):
    word_embeddings: table(config('vocab_size', 30527), width)
    position_embeddings: table(config('max_position_embeddings', 512), width)
    LayerNorm: normalized(gather(word_embeddings, ids) + gather(position_embeddings, positions_after(1, ids)), epsilon)
    return: dropout(LayerNorm, hidden_dropout)
  # [heads, queries, keys]. A distance below 8 has a bucket of its own, and longer ones share buckets that grow by √2.
  distance_bias(weight, length):
    ahead: range(length)[None, :] - range(length)[:, None]
    bucket: reduce_sum(cast(abs(ahead)[:, :, None] >= [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91], int32), 2)
    return: gather(transpose(weight), bucket + 16 * cast(ahead > 0, int32), axis=1)
  self_attention(x, bias):
    q: linear(x, width)
    k: linear(x, width)
    v: linear(x, width)
    scores: einsum('bqhd,bkhd->bhqk', by_head(q, heads), by_head(k, heads)) * rsqrt(width // heads) + bias
    weights: softmax(where(attention_mask[:, None, None, :] > 0, scores, -1e30))
    o: linear(reshape(einsum('bhqk,bkhd->bqhd', weights, by_head(v, heads)), shape(x)), width)
    return: o
  attention_part(x, bias):
    attn: self_attention(x, bias)
    LayerNorm: normalized(x + dropout(attn, hidden_dropout), epsilon)
    return: LayerNorm
  layer(x, bias):
    attention: attention_part(x, bias)
    intermediate: widened(attention)
    output: added(intermediate, attention)
    return: output
  layers(x):
    relative_attention_bias: table(config('relative_attention_num_buckets', 32), heads)
    bias: distance_bias(relative_attention_bias, shape(x)[1])
    layer: repeat(layer, config('num_hidden_layers', 12), x, bias=bias)
    return: layer
nodes:
  mpnet: encoded(input_ids)
  hidden: mpnet
