# tfl train table.yaml
# tfl predict runs/table new_penguins.csv --keep tag -o answers.csv
# The penguins were measured by K. Gorman at the Palmer Station LTER; the data is under CC0.
description: A classifier for a table with blanks, categories and mixed scales
nodes:
  numbers: placeholder(float32, [batch, 4])
  categories: placeholder(int32, [batch, 2])
  label: placeholder(int32, [batch])

  scaled: standardize(numbers)
  flags: flatten(one_hot(categories, class_count(categories)))
  hidden: relu(dense(concat([scaled, flags], 1), 32))
  logits: dense(hidden, class_count(label))
  probabilities: softmax(logits)
  answer: class_name(argmax(logits), label)
  confidence: reduce_max(probabilities, 1)

  weights: class_weights(label, class_count(label))
  loss: reduce_mean(weights * sparse_softmax_cross_entropy_with_logits(label, logits))
  accuracy: accuracy(label, logits)
  auc: auc(label, probabilities)
  f1: f1_score(label, probabilities)
  confusion: confusion_matrix(label, probabilities)
outputs: [answer, confidence]
train:
  loss: loss
  metrics: [accuracy, auc, f1, confusion]
  optimizer: {name: adam, learning_rate: 3e-3}
  data:
    numbers:
      file: penguins.csv
      columns: [bill_length_mm, bill_depth_mm, flipper_length_mm, body_mass_g]
      fill: median
    categories: {file: penguins.csv, columns: [island, sex], unseen: other}
    label: {file: penguins.csv, columns: [species]}
  validation: 0.2
  epochs: 100
  early_stopping: {monitor: loss, patience: 10}
