description: The transformer of gpt.yaml, for texts of up to 256 bytes, with one update a step
blocks:
  layer(x):
    before_attention: layer_norm(x)
    attended: x + attention(before_attention, 4, causal=true)
    before_mlp: layer_norm(attended)
    up: gelu(dense(before_mlp, 512), approximate=true)
    down: dense(up, 128)
    return: attended + down
nodes:
  depth: 4
  bytes: placeholder(int32, [batch, length])
  label: placeholder(int32, [batch, length])
  what: embedding(bytes, 256, 128)
  where: embedding(range(length), 256, 128)
  layers: repeat(layer, depth, what + where)
  final: layer_norm(layers)
  logits: dense(final, 256)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
  update: minimize(loss, adam)
outputs: [update]
