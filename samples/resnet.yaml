# For Fashion-MNIST on Debian or Ubuntu: apt install dataset-fashion-mnist
# tfl train resnet.yaml --data-dir /usr/share/datasets/fashion-mnist
description: A residual network with batch norm, for MNIST-format files
blocks:
  normed(x, filters, size, strides=1):
    conv: conv(x, filters, size, strides, bias=false)
    norm: batch_norm(conv)
    return: norm
  residual(x, filters, strides=1):
    first: relu(normed(x, filters, 3, strides))
    second: normed(first, filters, 3)
    shortcut: x if strides == 1 else normed(x, filters, 1, strides)
    return: relu(shortcut + second)
nodes:
  image: placeholder(float32, [batch, 28, 28, 1])
  label: placeholder(int32, [batch])
  stem: relu(normed(image / 255, 16, 3))
  stage1: residual(stem, 16)
  stage2: residual(stage1, 32, 2)
  stage3: residual(stage2, 64, 2)
  logits: dense(reduce_mean(stage3, [1, 2]), 10)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
  accuracy: accuracy(label, logits)
outputs: [logits]
train:
  loss: loss
  metrics: [accuracy]
  optimizer: {name: adamw, learning_rate: "cosine_decay(6e-3, 3552, warmup=200)", weight_decay: 0.02}
  data: {image: train-images-idx3-ubyte.gz, label: train-labels-idx1-ubyte.gz}
  validation: {image: t10k-images-idx3-ubyte.gz, label: t10k-labels-idx1-ubyte.gz}
  batch_size: 64
  epochs: 4
