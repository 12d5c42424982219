# tfl train digits.yaml
# tfl train finetune.yaml --restore runs/digits --restore-skip head
# The digits are by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository, under CC BY 4.0.
description: Fine-tuning, with the digit classifier's layers frozen under a new head that tells odd from even
nodes:
  image: placeholder(float32, [batch, 8, 8, 1])
  label: placeholder(int32, [batch])
  # These two have the names that they have in the checkpoint.
  edges: max_pool(relu(conv(image / 16, 32, 3)), 2)
  features: relu(dense(flatten(edges), 64))
  head: dense(features, 2)
  is_odd: argmax(head) == 1
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label % 2, head))
  accuracy: accuracy(label % 2, head)
outputs: [is_odd]
train:
  loss: loss
  metrics: [accuracy]
  freeze: [edges, features]
  optimizer: {name: adam, learning_rate: 1e-2}
  data: {image: "digits.npz:image", label: "digits.npz:label"}
  validation: 0.2
  epochs: 10
