description: The vision transformer
extends: shared/picture_encoder.yaml
weights:
  prefix: vit.
  unused: [pooler.*, embeddings.mask_token]
blocks:
  patched(x):
    projection: convolved(x, width, patch, patch, has_bias=true)
    return: reshape(projection, [shape(x)[0], (height // patch) * (breadth // patch), width])
  embedded(x):
    patch_embeddings: patched(x)
    cls_token: variable(truncated_normal([1, 1, width], stddev=0.02))
    position_embeddings: variable(truncated_normal([1, 1 + shape(patch_embeddings)[1], width], stddev=0.02))
    tokens: concat([broadcast_to(cls_token, [shape(x)[0], 1, width]), patch_embeddings], 1)
    return: dropout(tokens + position_embeddings, hidden_dropout)
  self_attention(x):
    query: linear(x, width, config('qkv_bias', true))
    key: linear(x, width, config('qkv_bias', true))
    value: linear(x, width, config('qkv_bias', true))
    return: reshape(attend(by_head(query, heads), by_head(key, heads), by_head(value, heads)), shape(x))
  projected(x):
    dense: linear(x, width)
    return: dropout(dense, hidden_dropout)
  attention_part(x):
    attention: self_attention(x)
    output: projected(attention)
    return: output
  widened(x):
    dense: linear(x, config('intermediate_size', 3072))
    return: activated(dense, 'hidden_act', 'gelu')
  layer(x):
    layernorm_before: normalized(x, epsilon)
    attention: attention_part(layernorm_before)
    layernorm_after: normalized(x + attention, epsilon)
    intermediate: widened(layernorm_after)
    output: projected(intermediate)
    return: x + attention + output
  layers(x):
    layer: repeat(layer, config('num_hidden_layers', 12), x)
    return: layer
  encoded(x):
    embeddings: embedded(x)
    encoder: layers(embeddings)
    layernorm: normalized(encoder, epsilon)
    return: layernorm
  summary(x, count):
    return: linear(x, count, scope='/classifier')
nodes:
  width: config('hidden_size', 768)
  heads: config('num_attention_heads', 12)
  patch: config('patch_size', 16)
  epsilon: config('layer_norm_eps', 1e-12)
  hidden_dropout: config('hidden_dropout_prob', 0.0)
  height: reshape(config('image_size', 224), [-1])[0]
  breadth: reshape(config('image_size', 224), [-1])[-1]
  vit: encoded(picture)
  hidden: vit
  pooled: hidden[:, 0]
