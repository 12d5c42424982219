description: PyTorch's layers, with the names and layouts of their weights, and what every published model has
blocks:
  config(key, default=null, among=null):
    return: setting('config.json', key, default, among=among)
  linear(x, units, has_bias=true):
    weight: variable(truncated_normal([units, shape(x)[-1]], stddev=0.02))
    bias: variable(zeros([units])) if has_bias else null
    return: matmul(x, weight, transpose_b=true) + bias if has_bias else matmul(x, weight, transpose_b=true)
  normalized(x, epsilon):
    weight: variable(ones([shape(x)[-1]]))
    bias: variable(zeros([shape(x)[-1]]))
    mean, variance: moments(x, [-1], keepdims=true)
    return: batch_normalization(x, mean, variance, bias, weight, epsilon)
  table(rows, columns):
    weight: variable(truncated_normal([rows, columns], stddev=0.02))
    return: weight
  # The function that the setting `key` names.
  activated(x, key, default):
    kind: config(key, default, among=['gelu', 'gelu_python', 'gelu_new', 'gelu_fast', 'gelu_pytorch_tanh', 'relu', 'silu', 'swish', 'tanh'])
    return: >-
      gelu(x) if (kind == 'gelu') | (kind == 'gelu_python') else relu(x) if kind == 'relu' else
      silu(x) if (kind == 'silu') | (kind == 'swish') else tanh(x) if kind == 'tanh' else gelu(x, approximate=true)
  # [batch, length, width] as [batch, length, heads, width / heads].
  by_head(x, heads):
    return: reshape(x, [shape(x)[0], shape(x)[1], heads, shape(x)[2] // heads])
nodes:
  quantization: setting('config.json', ['quantization_config', 'quant_method'], 'none', among=[])
weights:
  rename: {"*.gamma": "*.weight", "*.beta": "*.bias"}
