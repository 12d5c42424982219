# tfl run gpt2.yaml --restore model.safetensors --feed 'tokens=[464, 3290]' --steps 20 --raw \
#     --carry tokens=next --carry cache=next.cache --carry position=next.position
# model.safetensors is that of distilbert/distilgpt2 on Hugging Face. Without it the weights are random.
description: GPT-2 with a key/value cache, which continues a text from the published distilgpt2 weights
blocks:
  # The nodes are named as in the published file: transformer.h.0.attn.c_attn.weight, and so on.
  linear(x, units):
    weight: variable(random_uniform([shape(x)[-1], units], -0.03, 0.03))
    bias: variable(zeros([units]))
    return: x @ weight + bias
  normalized(x):
    weight: variable(ones([width]))
    bias: variable(zeros([width]))
    mean, variance: moments(x, [-1], keepdims=true)
    return: batch_normalization(x, mean, variance, bias, weight, 1e-5)
  table(rows):
    weight: variable(random_uniform([rows, width], -0.03, 0.03))
    return: weight
  # Also gives the new tokens' keys and values. They and `past` are [2, heads, tokens, width // heads].
  attend(x, past):
    c_attn: linear(x, 3 * width)
    parts: transpose(reshape(c_attn, [-1, 3, heads, width // heads]), [1, 2, 0, 3])
    keys, values: unstack(concat([past, parts[1:]], 2))
    scores: einsum('hqd,hkd->hqk', parts[0], keys) * rsqrt(width // heads)
    mixed: einsum('hqk,hkd->qhd', softmax(where(visible, scores, -inf)), values)
    c_proj: linear(reshape(mixed, shape(x)), width)
    return: c_proj, parts[1:]
  perceptron(x):
    c_fc: linear(x, 4 * width)
    c_proj: linear(gelu(c_fc, approximate=true), width)
    return: c_proj
  # The state is the activations, and the new keys and values of the layers so far.
  layer(state):
    x, fresh: state
    ln_1: normalized(x)
    attn: attend(ln_1, cache[shape(fresh)[0]])
    ln_2: normalized(x + attn[0])
    mlp: perceptron(ln_2)
    return: x + attn[0] + mlp, concat([fresh, attn[1][None]], 0)
  model(tokens):
    wte: table(vocabulary)
    wpe: table(positions)
    embedded: gather(wte, tokens) + gather(wpe, places)
    h: repeat(layer, depth, [embedded, zeros([0, 2, heads, size(tokens), width // heads])])
    ln_f: normalized(h[0])
    return: ln_f, h[1], wte
  # The next token, and what else the next step is fed.
  continued(last, past, fresh, count):
    token: categorical(last / temperature) if temperature > 0 else argmax(last)
    cache: concat([past, fresh], 3)[:, :, :, -window:]
    position: count + size(tokens)
    finished: token[0] == vocabulary - 1  # The end-of-text token, for --until.
    return: token
nodes:
  vocabulary: 50257
  positions: 1024
  width: 768
  heads: 12
  depth: 6
  prefixed: true  # Whether the file's names begin with `transformer.`
  window: 128  # How many tokens the cache holds.
  temperature: 0  # 0 takes the likeliest token.

  # The whole prompt in the first step, and then one token a step. `position` counts the tokens before them.
  tokens: placeholder(int32, [null], default=[vocabulary - 1])
  position: placeholder(int32, [], default=0)
  # The newest token is last, so the cache keeps its shape and one compiled step serves every position.
  # A bare `depth` would name a dimension here.
  cache: placeholder(float32, [depth * 1, 2, heads * 1, window * 1, width // heads], default=0)
  fits: assert_that(position <= window, 'the cache is full; make it larger with --set window=N')
  places: identity(position + range(size(tokens)), after=[fits])
  key_places: position + range(-window, size(tokens))
  visible: (key_places >= 0) & (key_places <= places[:, None])

  transformer: model(tokens, scope='transformer' if prefixed else '/')
  logits: matmul(transformer[0], transformer[2], transpose_b=true)
  next: continued(logits[-1:], cache, transformer[1], position)
outputs: [next]
