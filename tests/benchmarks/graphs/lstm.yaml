description: One LSTM layer of 256 units over 64 bytes
nodes:
  bytes: placeholder(int32, [batch, 64])
  label: placeholder(int32, [batch, 64])
  vectors: embedding(bytes, 256, 64)
  memory: lstm(vectors, 256)
  logits: dense(memory, 256)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
outputs: [logits]
train:
  loss: loss
  optimizer: adam
  batch_size: 32
