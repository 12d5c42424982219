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

  # Divides the last axis by its root mean square, and scales it by `weight`.
  rms_norm(x, epsilon=1e-6):
    weight: variable(cast_like(ones([shape(x)[-1]]), x))
    return: cast_like(widen(x) * rsqrt(reduce_mean(square(widen(x)), -1, keepdims=true) + epsilon), x) * weight

  # What LoRA adds to a frozen layer's result for `x`: a product through `rank` units, which starts at 0. `alpha` defaults to `rank`.
  lora(x, units, rank=8, alpha=null):
    limit: rsqrt(shape(x)[-1])
    lora_a: variable(cast_like(random_uniform([shape(x)[-1], rank], -limit, limit), x))
    lora_b: variable(cast_like(zeros([rank, units]), x))
    return: (x @ lora_a if alpha == null else x @ lora_a * (alpha / rank)) @ lora_b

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

  # Multi-head self-attention over [batch, time, width]. `mask` and `causal` are as in `attend`.
  attention(x, heads, causal=false, mask=null, key_heads=null):
    width: shape(x)[-1]
    groups: heads if key_heads == null else key_heads
    query: dense(x, width)
    key: dense(x, width // heads * groups)
    value: dense(x, width // heads * groups)
    q: reshape(query, [shape(x)[0], shape(x)[1], heads, width // heads])
    k: reshape(key, [shape(x)[0], shape(x)[1], groups, width // heads])
    v: reshape(value, shape(k))
    scores: _query_key(widen(q), widen(k), key_heads != null) * rsqrt(width // heads)
    time: range(shape(x)[1])
    visible: _visible(mask, time[None, :] <= time[:, None] if causal else null)
    sees_any: null if mask == null else reduce_any(visible, -1, true)
    weights: cast_like(softmax(_masked(scores, visible, mask)), v)
    out: dense(reshape(_unless_blind(_weighted_values(weights, v, key_heads != null), sees_any), shape(x)), width)
    return: out

  # Attention over [batch, time, heads, depth]; `k` and `v` may have fewer heads, each shared by a group. `mask` is true or 1 for the keys that count: [batch, keys], [batch, queries, keys] or [batch, heads, queries, keys]. With `causal`, the queries are the last positions, and none sees a later one. A query that sees no key gives zeros.
  attend(q, k, v, mask=null, causal=false, scale=null):
    is_grouped: shape(k)[2] != shape(q)[2]
    scores: _query_key(widen(q), widen(k), is_grouped) * (rsqrt(shape(q)[3]) if scale == null else scale)
    places: range(shape(q)[1])[:, None] + (shape(k)[1] - shape(q)[1])
    visible: _visible(mask, range(shape(k)[1])[None, :] <= maximum(places, 0) if causal else null)
    has_key: (places >= 0)[None, None] if causal else true
    sees_any: reduce_any(visible, -1, true) & has_key if mask != null else has_key if causal else null
    weights: cast_like(softmax(_masked(scores, visible, mask)), v)
    return: _unless_blind(_weighted_values(weights, v, is_grouped), sees_any)
  _query_key(q, k, is_grouped):
    batch, queries, heads, groups: "[shape(q)[0], shape(q)[1], shape(q)[2], shape(k)[2]]"
    grouped: reshape(q, [batch, queries, groups, heads // groups, shape(q)[3]]) if is_grouped else null
    return: >-
      reshape(einsum('bqgrd,bkgd->bgrqk', grouped, k), [batch, heads, queries, shape(k)[1]]) if is_grouped else
      einsum('bqhd,bkhd->bhqk', q, k)
  _weighted_values(weights, v, is_grouped):
    batch, heads, queries, groups: "[shape(weights)[0], shape(weights)[1], shape(weights)[2], shape(v)[2]]"
    grouped: reshape(weights, [batch, groups, heads // groups, queries, shape(v)[1]]) if is_grouped else null
    return: >-
      reshape(einsum('bgrqk,bkgd->bqgrd', grouped, v), [batch, queries, heads, shape(v)[3]]) if is_grouped else
      einsum('bhqk,bkhd->bqhd', weights, v)
  _visible(mask, earlier):
    counts: null if mask == null else cast(_for_each_query(mask), bool)
    return: earlier if mask == null else counts if earlier == null else counts & earlier
  # Under a mask a query may see no key. With -inf its softmax and gradient would be NaN; as it is, its result is dropped.
  _masked(scores, visible, mask):
    return: scores if visible == null else where(visible, scores, -inf if mask == null else -1e30)
  _unless_blind(mixed, sees_any):
    return: mixed if sees_any == null else where(transpose(sees_any, [0, 2, 1, 3]), mixed, 0)
  _for_each_query(mask):
    return: mask[:, None, None, :] if rank(mask) == 2 else mask[:, None] if rank(mask) == 3 else mask

  # Rotary positions for [batch, time, heads, depth], pairing the two halves of `depth` as Llama does. `positions` is [time] or [batch, time], and counts from 0 by default.
  rotary(x, positions=null, base=10000):
    half: shape(x)[-1] // 2
    places: cast(range(shape(x)[1]) if positions == null else positions, float32)
    speeds: cast(cast(base, float64) ** (cast(range(half), float64) / -half), float32)
    angles: cast_like(places[..., None, None] * speeds, widen(x))
    first, second: split(widen(x), 2, -1)
    return: cast_like(concat([first * cos(angles) - second * sin(angles), second * cos(angles) + first * sin(angles)], -1), x)

  # Gives each column of the last axis the mean 0 and the deviation 1 over the training examples. `train` learns `SCOPE.mean` and `SCOPE.deviation` before its first step.
  standardize(x):
    mean: variable(cast_like(zeros([shape(x)[-1]]), x), trainable=false)
    deviation: variable(cast_like(ones([shape(x)[-1]]), x), trainable=false)
    rows: cast(reshape(x, [-1, shape(x)[-1]]), float64)
    count: maximum(sum_batches(reduce_sum(cast(~is_nan(rows), float64), 0)), 1)
    average: sum_batches(reduce_sum(where(is_nan(rows), 0, rows), 0)) / count
    # A second pass, around the learnt mean. Around 0, a large offset such as a time's would swamp the squares.
    offsets: where(is_nan(rows), 0, rows - cast(mean, float64))
    bias: sum_batches(reduce_sum(offsets, 0)) / count
    variance: sum_batches(reduce_sum(square(offsets), 0)) / count - square(bias)
    # Less than this is the rounding of a column that never changes.
    spread: where(variance > 1e-9 * square(bias), sqrt(abs(variance)), 1)
    return: (x - learnt(mean, cast_like(average, x))) / learnt(deviation, cast_like(spread, x))

  # Each label's weight, such that all `classes` weigh the same in the training examples. Multiply the examples' losses by it.
  class_weights(labels, classes):
    weights: variable(ones([classes]), trainable=false)
    numbers: cast(labels, int32)
    counts: sum_batches(reduce_sum(one_hot(reshape(numbers, [-1]), classes, dtype=float64), 0))
    balanced: reduce_sum(counts) / (reduce_sum(sign(counts)) * maximum(counts, 1))
    return: gather(learnt(weights, cast(where(counts > 0, balanced, 1), float32)), numbers)

  # In training, mirrors half of the pictures of [batch, height, width, channels]: left to right, or along `axis`.
  random_flip(x, axis=2):
    flipped: where(random_uniform([shape(x)[0], 1, 1, 1]) < 0.5, reverse(x, [axis]), x)
    return: where(training(), flipped, x)

  # Cuts `height` by `width` pixels out of each picture: anywhere in training, and otherwise from the middle.
  random_crop(x, height, width):
    spare_rows, spare_columns: "[shape(x)[1] - height, shape(x)[2] - width]"
    rows: random_uniform([shape(x)[0], 1], 0, spare_rows + 1, int32) + range(height)
    columns: random_uniform([shape(x)[0], 1], 0, spare_columns + 1, int32) + range(width)
    anywhere: gather(gather(x, rows, axis=1, batch_dims=1), columns, axis=2, batch_dims=1)
    middle: x[:, spare_rows // 2:spare_rows // 2 + height, spare_columns // 2:spare_columns // 2 + width]
    return: where(training(), anywhere, middle)

  # In training, moves each picture by up to `pixels` along both axes. `mode` says what comes into view, as in `pad`.
  random_shift(x, pixels, mode=CONSTANT):
    padded: pad(x, [[0, 0], [pixels, pixels], [pixels, pixels], [0, 0]], mode)
    moved: random_crop(padded, shape(x)[1], shape(x)[2])
    return: where(training(), moved, x)

  # In training, brightens or darkens each picture by up to `factor` of the range from 0 to `white`.
  random_brightness(x, factor, white=255):
    change: cast_like(random_uniform([shape(x)[0], 1, 1, 1], -factor * white, factor * white), x)
    return: where(training(), clip_by_value(x + change, 0, white), x)

  # Counts over the whole set, with a row for each true class and a column for each chosen one. `probabilities` is [batch, classes], or one number an example: that of class 1.
  confusion_matrix(labels, probabilities):
    truth, chosen, classes: _choices(labels, probabilities)
    counts: scatter_nd((truth * classes + chosen)[:, None], ones_like(truth, int64), [classes * classes])
    return: sum_batches(reshape(counts, [classes, classes]))
  _choices(labels, probabilities):
    count: shape(probabilities)[-1] if rank(probabilities) > 1 else 1
    rows: reshape(probabilities, [-1, count])
    fits: assert_that((count > 1) | ~((rows < 0) | (rows > 1)), 'it needs probabilities; apply sigmoid to the logits')
    classes: maximum(count, 2)
    chosen: where(count > 1, argmax(rows), cast(rows[:, 0] > 0.5, int32), after=[fits])
    return: _class_numbers(labels, classes), chosen, classes
  # Looking them up fails on a label that is out of range.
  _class_numbers(labels, classes):
    return: gather(range(classes), cast(reshape(labels, [-1]), int32))

  # Over the whole set, the share of the examples chosen for a class that belong to it. That of class `positive`, which of two classes defaults to 1. Otherwise the mean over classes; `average` may say `'macro'`, `'weighted'` or `'micro'`.
  precision(labels, probabilities, average=null, positive=null):
    counts: _class_counts(labels, probabilities)
    return: _class_score(counts, counts[2], average, positive)

  # Over the whole set, the share of a class's examples that are chosen for it. Classes are averaged as in `precision`.
  recall(labels, probabilities, average=null, positive=null):
    counts: _class_counts(labels, probabilities)
    return: _class_score(counts, counts[1], average, positive)

  # Over the whole set, the harmonic mean of each class's precision and recall. Classes are averaged as in `precision`.
  f1_score(labels, probabilities, average=null, positive=null):
    counts: _class_counts(labels, probabilities)
    return: _class_score(counts, (counts[1] + counts[2]) / 2, average, positive)
  # For each class: how often it was chosen rightly, how often it occurs, and how often it was chosen.
  _class_counts(labels, probabilities):
    truth, chosen, classes: _choices(labels, probabilities)
    hits: scatter_nd(truth[:, None], cast(truth == chosen, int64), [classes])
    members: scatter_nd(truth[:, None], ones_like(truth, int64), [classes])
    choices: scatter_nd(chosen[:, None], ones_like(truth, int64), [classes])
    return: cast(sum_batches(stack([hits, members, choices])), float64)
  _class_score(counts, out_of, average, positive):
    classes: range(shape(counts)[1])
    occurs: sign(counts[1] + counts[2])
    weights: >-
      cast(classes == positive, float64) if positive != null else
      where(size(classes) == 2, cast(classes == 1, float64), occurs) if average == null else
      counts[1] if average == 'weighted' else out_of if average == 'micro' else occurs
    is_known: >-
      assert_that(true if average == null else (average == 'macro') | (average == 'weighted') | (average == 'micro'),
      'average must be macro, weighted or micro')
    is_a_class: >-
      assert_that(true if positive == null else (positive >= 0) & (positive < size(classes)) & (average == null),
      'positive must be the number of a class, and cannot go with average')
    score: reduce_sum(weights * counts[0] / where(out_of > 0, out_of, 1)) / reduce_sum(weights)
    return: identity(score, after=[is_known, is_a_class])

  # The area under the ROC curve, exactly, over the whole set. Of more than two classes, the mean of each one against the rest.
  auc(labels, probabilities):
    count: shape(probabilities)[-1] if rank(probabilities) > 1 else 1
    rows: reshape(probabilities, [-1, count])
    # A single column may hold any scores, since only their order counts.
    fits: assert_that((count == 1) | ~((rows < 0) | (rows > 1)), 'it needs probabilities; apply softmax to the logits')
    scores: concat_batches(rows, after=[fits])
    ranked_class: range(count) + cast(count == 1, int32)
    members: cast(concat_batches(_class_numbers(labels, maximum(count, 2)))[:, None] == ranked_class, float64)
    pairs: reduce_sum(members, 0) * reduce_sum(1 - members, 0)
    counts: where((count == 2) & (ranked_class == 0), 0, sign(pairs))
    # A tie counts as half a win, so it is decided once for each side.
    wins: (_wins(scores, members, argsort(members, 0)) + _wins(scores, members, argsort(-members, 0))) / 2
    return: reduce_sum(counts * wins / maximum(pairs, 1)) / reduce_sum(counts)
  _wins(scores, members, order):
    ranked: gather_elements(gather_elements(members, order), argsort(gather_elements(scores, order), 0))
    return: reduce_sum(ranked * cumsum(1 - ranked), 0)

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
