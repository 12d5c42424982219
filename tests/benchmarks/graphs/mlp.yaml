description: Two hidden layers of 512 on MNIST-sized vectors
nodes:
  pixels: placeholder(float32, [batch, 784])
  label: placeholder(int32, [batch])
  first: relu(dense(pixels, 512))
  second: relu(dense(first, 512))
  logits: dense(second, 10)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
outputs: [logits]
train:
  loss: loss
  optimizer: adam
  batch_size: 128
