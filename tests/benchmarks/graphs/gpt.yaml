description: Four transformer layers of width 128 with four heads, over 128 bytes
blocks:
  layer(x):
    before_attention: layer_norm(x)
    attended: x + attention(before_attention, 4, causal=true)
    before_mlp: layer_norm(attended)
    up: gelu(dense(before_mlp, 512), approximate=true)
    down: dense(up, 128)
    return: attended + down
nodes:
  bytes: placeholder(int32, [batch, 128])
  label: placeholder(int32, [batch, 128])
  what: embedding(bytes, 256, 128)
  where: embedding(range(128), 128, 128)
  layers: repeat(layer, 4, what + where)
  final: layer_norm(layers)
  logits: dense(final, 256)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
outputs: [logits]
train:
  loss: loss
  optimizer: adam
  batch_size: 8
