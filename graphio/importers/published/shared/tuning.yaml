description: What fine-tuning adds to a model, with a part for each kind of thing that it can learn
nodes:
  tuning_steps: 1000
  tuning_rate: 5e-5
train:
  loss: loss
  group_by_length: true
  optimizer: {name: adam, epsilon: 1e-8, learning_rate: "cosine_decay(tuning_rate, tuning_steps - tuning_steps // 10, tuning_steps // 10)"}
heads:
  classes:
    nodes:
      labels: placeholder(int32, [batch])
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
  # A language model learns each token that follows, wherever next_ids has one and not -1.
  next_tokens:
    inputs:
      input_ids: {targets: next_ids}
    nodes:
      history: null
      next_ids: placeholder(int32, [rows, new])
      is_target: next_ids >= 0
      total_loss: reduce_sum(where(is_target, sparse_softmax_cross_entropy_with_logits(maximum(next_ids, 0), logits), 0))
      target_count: reduce_sum(cast(is_target, float32))
      loss: total_loss / target_count
      perplexity: exp(sum_batches(total_loss) / sum_batches(target_count))
    train:
      metrics: [perplexity]
