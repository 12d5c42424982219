# tfl bench alexnet.yaml --train
description: AlexNet in its one-tower form, for benchmarks
nodes:
  image: placeholder(float32, [batch, 224, 224, 3])
  label: placeholder(int32, [batch])
  c1: max_pool(relu(conv(image, 64, 11, 4, [[0, 0], [2, 2], [2, 2], [0, 0]])), 3, 2)
  c2: max_pool(relu(conv(c1, 192, 5)), 3, 2)
  c3: relu(conv(c2, 384, 3))
  c4: relu(conv(c3, 256, 3))
  c5: max_pool(relu(conv(c4, 256, 3)), 3, 2)
  f6: relu(dense(flatten(c5), 4096))
  f7: relu(dense(f6, 4096))
  logits: dense(f7, 1000)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
outputs: [logits]
train: {loss: loss, optimizer: sgd, batch_size: 16}
