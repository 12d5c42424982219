# tfl train vae.yaml
# tfl run runs/vae -o dreamed.npy
# The digits are by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository, under CC BY 4.0.
description: A variational autoencoder of digits
blocks:
  decoder(code):
    hidden: relu(dense(code, 128))
    logits: dense(hidden, 64)
    return: reshape(logits, [-1, 8, 8, 1])
nodes:
  image: placeholder(float32, [batch, 8, 8, 1])
  hidden: relu(dense(flatten(image / 16), 128))
  mean, log_variance: split(dense(hidden, 16), 2, -1)
  code: mean + exp(log_variance / 2) * random_normal(shape(mean))
  logits: decoder(code)
  reconstruction: reduce_sum(sigmoid_cross_entropy_with_logits(image / 16, logits)) / batch
  divergence: reduce_sum(exp(log_variance) + square(mean) - 1 - log_variance) / (2 * batch)
  loss: reconstruction + 0.25 * divergence
  dreamed: sigmoid(decoder(random_normal([16, 8]), scope=logits))
outputs: [dreamed]
train:
  loss: loss
  metrics: [reconstruction, divergence]
  summaries: [dreamed, code]
  optimizer: {name: adam, learning_rate: 3e-3}
  data: {image: "digits.npz:image"}
  validation: 0.1
  epochs: 40
