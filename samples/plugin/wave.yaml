description: Learns a sine wave through the sample plugin's op
nodes:
  x: random_uniform([64, 1], -3, 3)
  hidden: mish(dense(x, 32))
  y: dense(mish(dense(hidden, 32)), 1)
  loss: mean_squared_error(sin(x), y)
outputs: [loss]
train:
  loss: loss
  optimizer: {name: adam, learning_rate: 0.01}
  steps: 400
