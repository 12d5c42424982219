description: LoRA. Every product and convolution learns a change of low rank, times lora_scale, and its own weight stays.
blocks:
  linear(x, units, has_bias=true):
    weight: variable(truncated_normal([units, shape(x)[-1]], stddev=0.02))
    bias: variable(zeros([units])) if has_bias else null
    sum: matmul(x, weight, transpose_b=true) + lora(x, units, lora_rank, lora_scale * lora_rank, scope='weight')
    return: sum + bias if has_bias else sum
  conv1d(x, units):
    weight: variable(truncated_normal([shape(x)[-1], units], stddev=0.02))
    bias: variable(zeros([units]))
    return: x @ weight + lora(x, units, lora_rank, lora_scale * lora_rank, scope='weight') + bias
  adapted(weight):
    inputs: size(weight) // shape(weight)[0]
    lora_a: variable(random_uniform([inputs, lora_rank], -rsqrt(inputs), rsqrt(inputs)))
    lora_b: variable(zeros([lora_rank, shape(weight)[0]]))
    return: weight + reshape(transpose(lora_a @ lora_b), shape(weight)) * lora_scale
nodes:
  lora_rank: 8
  lora_scale: 2
