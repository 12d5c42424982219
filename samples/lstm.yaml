# tfl train lstm.yaml
# tfl run runs/lstm --raw
description: A byte-level LSTM that learns a text and writes more of it
include: [_text.yaml]
blocks:
  # Gives the logits of each next byte, and the last state.
  model(bytes, initial=null):
    embedded: embedding(bytes, 256, 32)
    memory: lstm(embedded, 128, initial)
    logits: dense(memory, 256)
    return: logits, memory.state[0], memory.state[1]
  # The state is [byte, h, c].
  write(state, position):
    logits, h, c: model(reshape(state[0], [1, 1]), state[1:], scope="/model")
    return: categorical(logits[0, 0] / temperature), h, c
nodes:
  text: placeholder(int32, [batch, time])
  following: placeholder(int32, [batch, time])
  logits: model(text, scope=model)[0]
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(following, logits))
  accuracy: accuracy(following, logits)

  temperature: 0.4
  length: 300
  written: scan(write, range(length), [10, zeros([1, 128]), zeros([1, 128])])[0]
  story: text_of(written)
outputs: [story]
train:
  loss: loss
  metrics: [accuracy]
  optimizer: {name: adam, learning_rate: 1e-2, global_clipnorm: 1}
  data:
    text: {file: story.txt, window: 48}
    following: {file: story.txt, window: 48, offset: 1}
  batch_size: 16
  steps: 400
