# For Fashion-MNIST on Debian or Ubuntu: apt install dataset-fashion-mnist
# tfl train lenet.yaml --data-dir /usr/share/datasets/fashion-mnist
description: LeNet, for MNIST-format files
nodes:
  image: placeholder(float32, [batch, 28, 28, 1])
  label: placeholder(int32, [batch])
  c1: max_pool(relu(conv(image / 255, 20, 5, padding=VALID)), 2)
  c2: max_pool(relu(conv(c1, 50, 5, padding=VALID)), 2)
  hidden: relu(dense(flatten(c2), 500))
  logits: dense(hidden, 10)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
  accuracy: accuracy(label, logits)
outputs: [logits]
train:
  loss: loss
  metrics: [accuracy]
  optimizer: {name: adam, learning_rate: "exponential_decay(2e-3, 1000, 0.4)"}
  data: {image: train-images-idx3-ubyte.gz, label: train-labels-idx1-ubyte.gz}
  validation: {image: t10k-images-idx3-ubyte.gz, label: t10k-labels-idx1-ubyte.gz}
  batch_size: 64
  epochs: 2
