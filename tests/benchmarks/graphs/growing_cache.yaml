description: A decoder whose cache of keys and values grows by a token a step
blocks:
  # The state is the token's activations, and the new keys and values of the layers so far.
  layer(state, cache):
    x, fresh: state
    parts: reshape(dense(layer_norm(x), 3 * width), [3, heads, 1, width // heads])
    keys, values: unstack(concat([cache[shape(fresh)[0]], parts[1:]], 2), 2)
    weights: softmax(einsum('hqd,hkd->hqk', parts[0], keys) * rsqrt(width // heads))
    attended: x + dense(reshape(einsum('hqk,hkd->qhd', weights, values), shape(x)), width)
    return: attended + dense(gelu(dense(layer_norm(attended), 4 * width)), width), concat([fresh, parts[None, 1:]], 0)
  # From the tokens so far and their cache, to both with one more.
  decode(state):
    tokens, cache: state
    x: embedding(tokens[-1:], 256, width) + embedding([shape(cache)[3]], 2048, width)
    layers: repeat(layer, depth, [x, zeros([0, 2, heads, 1, width // heads])], cache=cache)
    token: argmax(dense(layer_norm(layers[0]), 256))
    return: concat([tokens, token], 0), concat([cache, layers[1]], 3)
  unfinished(state):
    return: size(state[0]) <= count
nodes:
  depth: 30
  width: 128
  heads: 4
  count: 1000
  empty: zeros([depth, 2, heads, 0, width // heads])

  # One token a step: --carry text=next --carry cache=next_cache
  text: placeholder(int32, [1], default=[0])
  cache: placeholder(float32, [depth * 1, 2, heads * 1, past, width // heads], default=empty)
  stepped: decode([text, cache], scope=model)
  next: stepped[0][-1:]
  next_cache: identity(stepped[1])

  # All of them in one step.
  looped: while_loop(unfinished, decode, [text, empty], scope=model)[0][1:]
outputs: [next]
