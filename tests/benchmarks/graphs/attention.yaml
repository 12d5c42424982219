description: One layer of causal attention, with four heads, over 4,096 tokens
nodes:
  x: placeholder(float32, [1, 4096, 256])
  y: attention(x, 4, causal=true)
  loss: reduce_mean(square(y))
outputs: [y]
train: {loss: loss, optimizer: adam}
