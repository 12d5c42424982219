description: DistilBERT with a head for two classes. The variables have the published file's names
blocks:
  linear(x, units):
    weight: variable(random_uniform([units, shape(x)[-1]], -0.03, 0.03))
    bias: variable(zeros([units]))
    return: matmul(x, weight, transpose_b=true) + bias
  normalized(x):
    weight: variable(ones([768]))
    bias: variable(zeros([768]))
    mean, variance: moments(x, [-1], keepdims=true)
    return: batch_normalization(x, mean, variance, bias, weight, 1e-12)
  table(rows):
    weight: variable(random_uniform([rows, 768], -0.03, 0.03))
    return: weight
  embedded(ids):
    word_embeddings: table(30522)
    position_embeddings: table(512)
    LayerNorm: normalized(gather(word_embeddings, ids) + gather(position_embeddings, range(shape(ids)[1])))
    return: dropout(LayerNorm, 0.1)
  attended(x):
    q_lin: linear(x, 768)
    k_lin: linear(x, 768)
    v_lin: linear(x, 768)
    q, k, v: "[reshape(part, [shape(x)[0], shape(x)[1], 12, 64]) for part in [q_lin, k_lin, v_lin]]"
    out_lin: linear(reshape(attend(q, k, v, mask), shape(x)), 768)
    return: out_lin
  widened(x):
    lin1: linear(x, 3072)
    lin2: linear(gelu(lin1), 768)
    return: dropout(lin2, 0.1)
  layer(x):
    attention: attended(x)
    sa_layer_norm: normalized(x + attention)
    ffn: widened(sa_layer_norm)
    output_layer_norm: normalized(sa_layer_norm + ffn)
    return: output_layer_norm
  encoder(ids):
    embeddings: embedded(ids)
    return: repeat(layer, 6, embeddings, scope='transformer.layer')
nodes:
  ids: placeholder(int32, [batch, length])
  mask: placeholder(int32, [batch, length])
  label: placeholder(int32, [batch])
  distilbert: encoder(ids)
  head: dense(distilbert[:, 0], 2)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, head))
outputs: [head]
train:
  loss: loss
  optimizer: {name: adamw, learning_rate: 2e-5}
  data: {ids: "data.npz:ids", mask: "data.npz:mask", label: "data.npz:label"}
  batch_size: 16
