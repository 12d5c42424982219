# tfl train digits.yaml
# tfl eval runs/digits
# The digits are by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository, under CC BY 4.0.
description: A classifier of 8 x 8 handwritten digits, whose data comes with it
nodes:
  image: placeholder(float32, [batch, 8, 8, 1])
  label: placeholder(int32, [batch])
  edges: max_pool(relu(conv(image / 16, 32, 3)), 2)
  features: relu(dense(flatten(edges), 64))
  logits: dense(features, 10)
  digit: argmax(logits)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
  accuracy: accuracy(label, logits)
outputs: [digit]
train:
  loss: loss
  metrics: [accuracy]
  optimizer: {name: adam, learning_rate: "cosine_decay(5e-3, 900)"}
  data: {image: "digits.npz:image", label: "digits.npz:label"}
  validation: 0.2
  epochs: 20
