description: What fine-tuning adds to a model's head for classifying. tuning.py chooses among these parts.
nodes:
  tuning_steps: 1000
  tuning_rate: 5e-5
  labels: placeholder(int32, [batch])
train:
  loss: loss
  group_by_length: true
  optimizer: {name: adam, epsilon: 1e-8, learning_rate: "cosine_decay(tuning_rate, tuning_steps - tuning_steps // 10, tuning_steps // 10)"}
heads:
  classes:
    nodes:
      label_count: class_count(labels)
      problem: constant('single_label_classification')
      label: class_name(argmax(logits), labels)
      score: reduce_max(scores, 1)
      loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(labels, logits))
      accuracy: accuracy(labels, logits)
      f1: f1_score(labels, scores)
      confusion: confusion_matrix(labels, scores)
    train:
      metrics: [accuracy, f1, confusion]
  # The head learns the number in deviations from its mean.
  number:
    nodes:
      label_count: 1
      problem: constant('regression')
      labels: placeholder(float32, [batch])
      label_mean: 0
      label_deviation: 1
      label: null
      score: logits[:, 0] * label_deviation + label_mean
      loss: reduce_mean(square((score - labels) / label_deviation))
      error: reduce_mean(abs(score - labels))
    train:
      metrics: [error]
  # Every product and convolution learns a change of low rank, times lora_scale, and its own weight stays.
  lora:
    blocks:
      linear(x, units, has_bias=true):
        weight: variable(truncated_normal([units, shape(x)[-1]], stddev=0.02))
        bias: variable(zeros([units])) if has_bias else null
        sum: matmul(x, weight, transpose_b=true) + lora(x, units, lora_rank, lora_scale * lora_rank, scope='weight')
        return: sum + bias if has_bias else sum
      adapted(weight):
        inputs: size(weight) // shape(weight)[0]
        lora_a: variable(random_uniform([inputs, lora_rank], -rsqrt(inputs), rsqrt(inputs)))
        lora_b: variable(zeros([lora_rank, shape(weight)[0]]))
        return: weight + reshape(transpose(lora_a @ lora_b), shape(weight)) * lora_scale
    nodes:
      lora_rank: 8
      lora_scale: 2
