description: The 20-layer residual network for CIFAR-sized images
blocks:
  layer(x, filters, size=3, stride=1):
    linear: conv(x, filters, size, stride, bias=false)
    norm: batch_norm(linear)
    return: norm
  unit(x, filters, stride=1):
    first: relu(layer(x, filters, 3, stride))
    second: layer(first, filters)
    skip: layer(x, filters, 1, stride) if stride > 1 else x
    return: relu(second + skip)
nodes:
  image: placeholder(float32, [batch, 32, 32, 3])
  label: placeholder(int32, [batch])
  stem: relu(layer(image, 16))
  down16: unit(stem, 16)
  at16: repeat(unit, 2, down16, filters=16)
  down32: unit(at16, 32, 2)
  at32: repeat(unit, 2, down32, filters=32)
  down64: unit(at32, 64, 2)
  at64: repeat(unit, 2, down64, filters=64)
  logits: dense(reduce_mean(at64, [1, 2]), 10)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
outputs: [logits]
train:
  loss: loss
  optimizer: adam
  batch_size: 32
