# tfl bench overfeat.yaml --train
description: OverFeat's fast model, for benchmarks
nodes:
  image: placeholder(float32, [batch, 231, 231, 3])
  label: placeholder(int32, [batch])
  c1: max_pool(relu(conv(image, 96, 11, 4, VALID)), 2)
  c2: max_pool(relu(conv(c1, 256, 5, padding=VALID)), 2)
  c3: relu(conv(c2, 512, 3))
  c4: relu(conv(c3, 1024, 3))
  c5: max_pool(relu(conv(c4, 1024, 3)), 2)
  f6: relu(dense(flatten(c5), 3072))
  f7: relu(dense(f6, 4096))
  logits: dense(f7, 1000)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
outputs: [logits]
train: {loss: loss, optimizer: sgd, batch_size: 16}
