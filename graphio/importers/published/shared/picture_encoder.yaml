description: The input and heads of an image model. The architecture supplies `hidden`, `pooled` and the block `summary`.
extends: layers.yaml
inputs:
  pixel_values: {preprocessor: preprocessor_config.json}
blocks:
  # Over [batch, height, width, channels].
  convolved(x, filters, size, strides, padding=0, has_bias=false):
    weight: variable(transpose(he_normal([size, size, shape(x)[-1], filters]), [3, 2, 0, 1]))
    bias: variable(zeros([filters])) if has_bias else null
    padded: pad(x, [[0, 0], [padding, padding], [padding, padding], [0, 0]])
    sum: conv2d(padded, transpose(adapted(weight, scope='weight'), [2, 3, 1, 0]), strides)
    return: sum + bias if has_bias else sum
  # Fine-tuning with LoRA replaces this.
  adapted(weight):
    return: weight
nodes:
  pixel_values: placeholder(float32, [batch, config('num_channels', 3), height * 1, breadth * 1])
  picture: transpose(pixel_values, [0, 2, 3, 1])
heads:
  "*ForImageClassification":
    nodes:
      label_names: config('id2label', ['LABEL_0', 'LABEL_1'])
      label_count: size(label_names)
      problem: config('problem_type', 'single_label_classification', among=['single_label_classification', 'multi_label_classification', 'regression'])
      logits: summary(pooled, label_count)
      is_each_alone: (problem == 'multi_label_classification') | (label_count == 1)
      scores: logits if problem == 'regression' else sigmoid(logits) if is_each_alone else softmax(logits)
      label: class_name(argmax(logits), names=label_names) if label_count > 1 else null
      score: reduce_max(scores, 1)
    outputs: [label, score]
  "Model, *Model":
    nodes:
      embedding: pooled
    outputs: [embedding]
