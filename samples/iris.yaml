# tfl train iris.yaml
# tfl run runs/iris --feed "flower=[[5.1, 3.5, 1.4, 0.2]]"
# The data is R. A. Fisher's (1936), from the UCI Machine Learning Repository, under CC BY 4.0.
description: Logistic regression from a CSV file with a text column of classes
nodes:
  flower: placeholder(float32, [batch, 4])
  species: placeholder(int32, [batch])
  logits: dense(flower - [5.8, 3.1, 3.8, 1.2], 3)
  probabilities: softmax(logits)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(species, logits))
  accuracy: accuracy(species, logits)
outputs: [probabilities]
train:
  loss: loss
  metrics: [accuracy]
  optimizer: {name: adam, learning_rate: 0.05}
  data:
    flower: {file: iris.csv, columns: [sepal_length, sepal_width, petal_length, petal_width]}
    species: {file: iris.csv, columns: [species]}
  validation: 0.2
  epochs: 60
