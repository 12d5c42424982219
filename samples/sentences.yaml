# hf download sentence-transformers/all-MiniLM-L6-v2 model.safetensors tokenizer.json --local-dir minilm
# tfl train sentences.yaml --restore minilm --restore-skip head --restore-skip '*.lora_*'
# tfl predict sentences.yaml new_messages.txt --restore runs/sentences -o answers.csv
description: A classifier for sentences, which adapts the published all-MiniLM-L6-v2 with LoRA
blocks:
  # The variables have the names and layouts of the published file: encoder.layer.0.attention.self.query.weight, ...
  linear(x, units, adapted=false):
    weight: variable(random_uniform([units, shape(x)[-1]], -0.03, 0.03))
    bias: variable(zeros([units]))
    plain: matmul(x, weight, transpose_b=true) + bias
    adapter: lora(x, units, lora_rank, alpha=2 * lora_rank) if adapted else null
    return: plain + adapter if adapted else plain
  normalized(x):
    weight: variable(ones([width]))
    bias: variable(zeros([width]))
    mean, variance: moments(x, [-1], keepdims=true)
    return: batch_normalization(x, mean, variance, bias, weight, 1e-12)
  table(rows):
    weight: variable(random_uniform([rows, width], -0.03, 0.03))
    return: weight
  embedded(ids):
    word_embeddings: table(words)
    position_embeddings: table(512)
    token_type_embeddings: table(2)
    places: gather(position_embeddings, range(shape(ids)[1]))
    LayerNorm: normalized(gather(word_embeddings, ids) + places + token_type_embeddings[0])
    return: LayerNorm
  attended(x):
    query: linear(x, width, adapted=true)
    key: linear(x, width)
    value: linear(x, width, adapted=true)
    q, k, v: "[reshape(part, [shape(x)[0], shape(x)[1], heads, width // heads]) for part in [query, key, value]]"
    return: reshape(attend(q, k, v, mask), shape(x))
  added(change, x):
    dense: linear(change, width)
    LayerNorm: normalized(x + dense)
    return: LayerNorm
  layer(x):
    mixed: added(attended(x, scope='attention.self'), x, scope='attention.output')
    output: added(gelu(linear(mixed, 4 * width, scope='intermediate.dense')), mixed)
    return: output
  layers(x):
    layer: repeat(layer, depth, x)
    return: layer
nodes:
  words: 30522
  width: 384
  heads: 12
  depth: 6
  lora_rank: 8
  ids: placeholder(int32, [batch, length])
  mask: placeholder(int32, [batch, length])
  label: placeholder(int32, [batch])

  embeddings: embedded(ids)
  encoder: layers(embeddings)
  counts: cast(mask, float32)[:, :, None]
  meaning: reduce_sum(encoder * counts, 1) / reduce_sum(counts, 1)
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
  variables: [head, "*.lora_*"]
  optimizer: {name: adam, learning_rate: 2e-3}
  data:
    ids: {file: messages.csv, columns: [message], tokenizer: minilm/tokenizer.json, mask: mask}
    label: {file: messages.csv, columns: [topic]}
  validation: 0.2
  batch_size: 16
  epochs: 8
  early_stopping: {monitor: loss, patience: 2}
