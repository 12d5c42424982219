# tfl bench googlenet.yaml --train
description: GoogLeNet without its side heads, for benchmarks
blocks:
  inception(x, ones, before_threes, threes, before_fives, fives, pooled):
    one: relu(conv(x, ones, 1))
    narrow3: relu(conv(x, before_threes, 1))
    three: relu(conv(narrow3, threes, 3))
    narrow5: relu(conv(x, before_fives, 1))
    five: relu(conv(narrow5, fives, 5))
    pool: relu(conv(max_pool(x, 3, 1, SAME), pooled, 1))
    return: concat([one, three, five, pool], -1)
nodes:
  image: placeholder(float32, [batch, 224, 224, 3])
  label: placeholder(int32, [batch])
  c1: max_pool(relu(conv(image, 64, 7, 2, [[0, 0], [3, 3], [3, 3], [0, 0]])), 3, 2, SAME)
  c2: relu(conv(c1, 64, 1))
  c3: max_pool(relu(conv(c2, 192, 3)), 3, 2, SAME)
  i3a: inception(c3, 64, 96, 128, 16, 32, 32)
  i3b: max_pool(inception(i3a, 128, 128, 192, 32, 96, 64), 3, 2, SAME)
  i4a: inception(i3b, 192, 96, 208, 16, 48, 64)
  i4b: inception(i4a, 160, 112, 224, 24, 64, 64)
  i4c: inception(i4b, 128, 128, 256, 24, 64, 64)
  i4d: inception(i4c, 112, 144, 288, 32, 64, 64)
  i4e: max_pool(inception(i4d, 256, 160, 320, 32, 128, 128), 3, 2, SAME)
  i5a: inception(i4e, 256, 160, 320, 32, 128, 128)
  i5b: inception(i5a, 384, 192, 384, 48, 128, 128)
  logits: dense(reduce_mean(i5b, [1, 2]), 1000)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
outputs: [logits]
train: {loss: loss, optimizer: sgd, batch_size: 16}
