description: GPT-2
extends: shared/language_model.yaml
weights:
  prefix: transformer.
  tied:
    transformer.wte.weight: [lm_head.weight]
blocks:
  # A linear layer whose weight is stored as [inputs, units].
  conv1d(x, units):
    weight: variable(truncated_normal([shape(x)[-1], units], stddev=0.02))
    bias: variable(zeros([units]))
    return: x @ weight + bias
  self_attention(x, number):
    c_attn: conv1d(x, 3 * width)
    q, k, v: split(c_attn, 3, -1)
    by_depth: rsqrt(width // heads) if config('scale_attn_weights', true) else 1
    scale: by_depth / (number + 1) if config('scale_attn_by_inverse_layer_idx', false) else by_depth
    context: causal_attention(q, k, v, heads, scale=scale)
    c_proj: conv1d(context, width)
    return: c_proj
  perceptron(x):
    c_fc: conv1d(x, config('n_inner', 4 * width))
    c_proj: conv1d(activated(c_fc, 'activation_function', 'gelu_new'), width)
    return: c_proj
  # The state is the activations, and the layer's number.
  layer(state):
    x, number: state
    ln_1: normalized(x, epsilon)
    attn: self_attention(ln_1, number)
    attended: x + attn
    ln_2: normalized(attended, epsilon)
    mlp: perceptron(ln_2)
    return: attended + mlp, number + 1
  decoder(ids):
    wte: table(vocabulary, width)
    wpe: table(position_count, width)
    h: repeat(layer, config('n_layer', 12), [gather(wte, ids) + gather(wpe, positions), 0])
    ln_f: normalized(h[0], epsilon)
    return: ln_f, wte
nodes:
  vocabulary: config('vocab_size', 50257)
  width: config('n_embd', 768)
  heads: config('n_head', 12)
  position_count: config('n_positions', 1024)
  epsilon: config('layer_norm_epsilon', 1e-5)
  is_tied: config('tie_word_embeddings', true)
  has_no_encoder: config('add_cross_attention', false, among=[false])
  transformer: decoder(input_ids)
  hidden: transformer[0]
  token_table: transformer[1]
