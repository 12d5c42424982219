description: LeNet with 20 and 50 filters
blocks:
  shrink(x, filters):
    edges: conv(x, filters, 5, padding=VALID)
    return: max_pool(relu(edges), 2)
nodes:
  image: placeholder(float32, [batch, 28, 28, 1])
  label: placeholder(int32, [batch])
  first: shrink(image, 20)
  second: shrink(first, 50)
  hidden: relu(dense(flatten(second), 500))
  logits: dense(hidden, 10)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
outputs: [logits]
train:
  loss: loss
  optimizer: adam
  batch_size: 64
