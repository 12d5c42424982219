description: The blocks that ship with tfl. A file's own block of the same name hides one of these.
blocks:
  # A fully connected layer on the last axis.
  dense(x, units, bias=true):
    w: variable(cast_like(glorot_uniform([shape(x)[-1], units]), x))
    b: variable(cast_like(zeros([units]), x)) if bias else null
    product: x @ w
    return: product + b if bias else product

  # A square convolution of [batch, height, width, channels].
  conv(x, filters, size, strides=1, padding=SAME, bias=true):
    w: variable(cast_like(glorot_uniform([size, size, shape(x)[-1], filters]), x))
    b: variable(cast_like(zeros([filters]), x)) if bias else null
    product: conv2d(x, w, strides, padding)
    return: product + b if bias else product

  # Normalises each channel: by the batch's statistics in training, and otherwise by their moving averages.
  batch_norm(x, momentum=0.9, epsilon=1e-5):
    scale: variable(cast_like(ones([shape(x)[-1]]), x))
    offset: variable(cast_like(zeros([shape(x)[-1]]), x))
    mean: variable(cast_like(zeros([shape(x)[-1]]), batch_mean), trainable=false)
    variance: variable(cast_like(ones([shape(x)[-1]]), batch_mean), trainable=false)
    batch_mean, batch_variance: moments(x, range(rank(x) - 1), widen=true)
    update_mean: assign(mean, mean * momentum + batch_mean * (1 - momentum), collections=[updates])
    update_variance: assign(variance, variance * momentum + batch_variance * (1 - momentum), collections=[updates])
    used_mean: where(training(), batch_mean, mean)
    used_variance: where(training(), batch_variance, variance)
    return: batch_normalization(x, used_mean, used_variance, offset, scale, epsilon)

  # Normalises the last axis of each example.
  layer_norm(x, epsilon=1e-5):
    scale: variable(cast_like(ones([shape(x)[-1]]), x))
    offset: variable(cast_like(zeros([shape(x)[-1]]), x))
    mean, variance: moments(x, [-1], keepdims=true, widen=true)
    return: batch_normalization(x, mean, variance, offset, scale, epsilon)

  # Looks up a learned vector for each integer below `count`.
  embedding(ids, count, width):
    table: variable(random_uniform([count, width], -0.05, 0.05))
    return: gather(table, ids)

  # An LSTM over [batch, time, features]. `initial` and `SCOPE.state` are the list [h, c].
  lstm(x, units, initial=null):
    w: variable(cast_like(glorot_uniform([shape(x)[-1], 4 * units]), x))
    u: variable(cast_like(glorot_uniform([units, 4 * units]), x))
    b: variable(cast_like(concat([zeros([units]), ones([units]), zeros([2 * units])], 0), x))
    blank: cast_like(zeros([shape(x)[0], units]), x)
    start: "[blank, blank] if initial == null else [initial[0], initial[1]]"
    projected: einsum('btf,fu->tbu', x, w) + b
    steps: scan(_lstm_step, projected, start, u=u)
    state: "[steps[0][-1], steps[1][-1]]"
    return: transpose(steps[0], [1, 0, 2])
  _lstm_step(state, x, u):
    enter, forget, candidate, leave: split(x + state[0] @ u, 4, -1)
    cell: sigmoid(forget) * state[1] + sigmoid(enter) * tanh(candidate)
    return: sigmoid(leave) * tanh(cell), cell

  # A GRU over [batch, time, features]. `initial` and `SCOPE.state` are [batch, units].
  gru(x, units, initial=null):
    w: variable(cast_like(glorot_uniform([shape(x)[-1], 3 * units]), x))
    u: variable(cast_like(glorot_uniform([units, 3 * units]), x))
    b: variable(cast_like(zeros([2, 3 * units]), x))
    start: cast_like(zeros([shape(x)[0], units]), x) if initial == null else initial
    projected: einsum('btf,fu->tbu', x, w) + b[0]
    steps: scan(_gru_step, projected, start, u=u, bias=b[1])
    state: steps[-1]
    return: transpose(steps, [1, 0, 2])
  _gru_step(state, x, u, bias):
    x_keep, x_reset, x_candidate: split(x, 3, -1)
    h_keep, h_reset, h_candidate: split(state @ u + bias, 3, -1)
    keep: sigmoid(x_keep + h_keep)
    candidate: tanh(x_candidate + sigmoid(x_reset + h_reset) * h_candidate)
    return: keep * state + (1 - keep) * candidate

  # Multi-head self-attention over [batch, time, width]. With `causal`, no position sees a later one.
  attention(x, heads, causal=false):
    width: shape(x)[-1]
    query: dense(x, width)
    key: dense(x, width)
    value: dense(x, width)
    q: reshape(query, [shape(x)[0], shape(x)[1], heads, width // heads])
    k: reshape(key, shape(q))
    v: reshape(value, shape(q))
    scores: einsum('bqhd,bkhd->bhqk', widen(q), widen(k)) * rsqrt(width // heads)
    time: range(shape(x)[1])
    weights: cast_like(softmax(where(time[None, :] <= time[:, None], scores, -inf) if causal else scores), v)
    out: dense(reshape(einsum('bhqk,bkhd->bqhd', weights, v), shape(x)), width)
    return: out

  # The share of examples whose largest logit is at the label.
  accuracy(labels, logits):
    chosen: reshape(argmax(logits), shape(labels))
    return: reduce_mean(cast(chosen == cast(labels, int32), float32))

  # The mean of the squared differences.
  mean_squared_error(labels, predictions):
    errors: labels - predictions
    return: cast_like(reduce_mean(square(widen(errors))), errors)

  # A learning rate that is multiplied by `factor` over every `steps` steps.
  exponential_decay(rate, steps, factor):
    return: rate * factor ** (global_step() / steps)

  # A learning rate that rises from 0 over `warmup` steps, then falls to 0 along a cosine over `steps` more.
  cosine_decay(rate, steps, warmup=0):
    progress: clip_by_value((global_step() - warmup) / steps, 0, 1)
    return: rate * where(global_step() < warmup, global_step() / maximum(warmup, 1), (1 + cos(pi * progress)) / 2)
