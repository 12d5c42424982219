# tfl train regression.yaml
# tfl run runs/regression --fetch w --fetch b
description: Linear regression, which finds y = 3 x1 - 2 x2 + 0.5
nodes:
  x: placeholder(float32, [batch, 2])
  y: placeholder(float32, [batch, 1])
  w: variable(zeros([2, 1]))
  b: variable(0.0)
  prediction: x @ w + b
  loss: mean_squared_error(y, prediction)
outputs: [prediction]
train:
  loss: loss
  optimizer: {name: sgd, learning_rate: 0.1}
  data:
    x: {file: line.csv, columns: [x1, x2]}
    y: {file: line.csv, columns: [y]}
  validation: 0.2
  epochs: 30
