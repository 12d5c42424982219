# tfl train messages.yaml
# tfl predict runs/messages new_messages.txt -o answers.csv
# To start from a published model instead: tfl train hf:sentence-transformers/all-MiniLM-L6-v2 messages.csv --target topic
description: A classifier for short texts, which learns a vector for each word
nodes:
  width: 32
  ids: placeholder(int32, [batch, length])
  mask: placeholder(int32, [batch, length])
  label: placeholder(int32, [batch])

  words: embedding(ids, class_count(ids), width)
  counts: cast(mask, float32)[:, :, None]
  meaning: reduce_sum(words * counts, 1) / maximum(reduce_sum(counts, 1), 1)
  head: dense(meaning, class_count(label))

  probabilities: softmax(head)
  answer: class_name(argmax(head), label)
  confidence: reduce_max(probabilities, 1)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, head))
  accuracy: accuracy(label, head)
  f1: f1_score(label, probabilities)
outputs: [answer, confidence]
train:
  loss: loss
  metrics: [accuracy, f1]
  optimizer: {name: adam, learning_rate: 2e-2}
  data:
    ids: {file: messages.csv, columns: [message], vocabulary: 20000, mask: mask}
    label: {file: messages.csv, columns: [topic]}
  validation: 0.2
  batch_size: 16
  epochs: 20
  early_stopping: {monitor: loss, patience: 3}
