blocks:
  # A vector for each number, from how far it fills each bin of its column. A gap has a vector of its own.
  binned(x):
    edges: variable(zeros([bins + 1, shape(x)[1]]), trainable=false)
    limits: learnt(edges, bin_edges(concat_batches(x)))
    widths: limits[1:] - limits[:-1]
    is_gap: is_nan(x)
    shares: clip_by_value((where(is_gap, 0, x)[:, None] - limits[:-1]) / where(widths > 0, widths, 1), 0, 1)
    filled: where((widths > 0) & ~is_gap[:, None], shares - 0.5, 0)
    level: reduce_sum(filled, 1) * 3 / maximum(reduce_sum(sign(widths), 0), 1)
    slope: variable(random_uniform([shape(x)[1], depth], -1, 1))
    steps: variable(zeros([shape(x)[1], bins, depth]))
    gap: variable(random_uniform([shape(x)[1], depth], -0.3, 0.3))
    return: einsum('bnc,cnd->bcd', filled, steps) + level[..., None] * slope + cast(is_gap, float32)[..., None] * gap
  # Half of a bin's size counts rows, and half counts different values, so that a rare value gets a bin too.
  bin_edges(rows):
    sample: sort(gather(rows, range(8000, dtype=int64) * shape(rows)[0] // 8000), 0)
    counts: cast(is_finite(sample), float32)
    changes: counts * cast(sample != concat([sample[:1], sample[:-1]], 0), float32)
    ranks: cumsum(counts) / maximum(reduce_sum(counts, 0), 1) + cumsum(changes) / maximum(reduce_sum(changes, 0), 1)
    places: reduce_sum(cast(ranks[:, None] < maximum(range(bins + 1, dtype=float32) * 2 / bins, 1e-6)[:, None], int32), 0)
    found: gather_elements(sample, minimum(places, 7999))
    return: where(is_finite(found), found, 0)

  # A vector for each category. All the columns share one table of so many rows.
  embedded(ids, rows):
    sizes: variable(ones([shape(ids)[1]], int32), trainable=false)
    counts: learnt(sizes, reduce_max(concat_batches(ids), 0) + 1)
    table: variable(random_uniform([rows, depth], -0.1, 0.1))
    return: gather(table, (cumsum(counts, exclusive=true) + where(ids < counts, ids, 0)) % rows)

  # The mean of the vectors of a text's words.
  worded(ids, rows):
    table: variable(random_uniform([rows, 2 * depth], -0.01, 0.01))
    is_word: cast(ids > 0, float32)[..., None]
    return: reduce_sum(gather(table, ids) * is_word, 1) * rsqrt(maximum(reduce_sum(is_word, 1), 1))

  # Networks that share their matrices, and differ in how they scale each feature and unit: [batch, members, outputs].
  ensemble(x, outputs):
    scales: variable(random_normal([members, shape(x)[1]]))
    hidden: repeat(shared_layer, layers, x[:, None] * scales)
    w: variable(random_uniform([members, units, outputs], -1, 1) / units)
    b: variable(zeros([members, outputs]))
    return: einsum('bmu,muo->bmo', hidden, w) + b
  shared_layer(x):
    w: variable(random_uniform([shape(x)[2], units], -1, 1) * rsqrt(shape(x)[2]))
    scales: variable(ones([members, units]))
    b: variable(random_uniform([members, units], -0.1, 0.1))
    return: dropout(relu((x @ w) * scales + b), drop_rate)
