# tfl train transformer.yaml
# tfl run runs/transformer --raw
description: A small byte-level transformer that learns a text and writes more of it
include: [_text.yaml]
blocks:
  layer(x):
    mixed: x + attention(layer_norm(x), 4, causal=true)
    wide: gelu(dense(layer_norm(mixed), 4 * width), approximate=true)
    narrow: dense(wide, width)
    return: mixed + dropout(narrow, 0.1)
  # Gives the logits of each next byte.
  model(bytes):
    tokens: embedding(bytes, 256, width)
    positions: embedding(range(shape(bytes)[1]), context, width)
    layers: repeat(layer, depth, tokens + positions)
    logits: dense(layer_norm(layers), 256)
    return: logits
  # The state is the last `context` bytes.
  write(recent, position):
    logits: model(recent[None], scope="/model")
    return: concat([recent[1:], categorical(logits[:, -1] / temperature)], 0)
nodes:
  width: 64
  depth: 2
  context: 32
  # Each training step cuts its examples from longer passages at a new place, so that no word is tied to one position.
  passage: placeholder(int32, [batch, 96])
  start: random_uniform([], 0, 96 - context, int32)
  first: where(training(), start, 0)
  text: slice(passage, [0, first], [batch, context])
  following: slice(passage, [0, first + 1], [batch, context])
  logits: model(text, scope=model)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(following, logits))
  accuracy: accuracy(following, logits)

  temperature: 0.4
  length: 300
  written: scan(write, range(length), fill([context], 32))[:, -1]
  story: text_of(written)
outputs: [story]
train:
  loss: loss
  metrics: [accuracy]
  optimizer: {name: adamw, learning_rate: "cosine_decay(5e-3, 950, warmup=50)"}
  data:
    passage: {file: story.txt, window: 96}
  batch_size: 16
  steps: 1000
