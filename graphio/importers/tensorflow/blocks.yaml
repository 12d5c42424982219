# The TensorFlow ops that take several of tfl's. An imported graph gets a copy of those that it calls.
# `x` with axes of size 1 added at the end.
with_rank(x, count):
  return: reshape(x, concat([shape(x), fill([count - rank(x)], 1)], 0))
# Far from 0, `1 - erf(x)` has no digits left. The tail is Numerical Recipes' erfcc, with a relative error of 1.2e-7.
complementary_erf(x):
  z: maximum(widen(x), 1)
  t: 1 / (1 + z / 2)
  high: -1.13520398 + t * (1.48851587 + t * (-0.82215223 + t * 0.17087277))
  series: t * (1.00002368 + t * (0.37409196 + t * (0.09678418 + t * (-0.18628806 + t * (0.27886807 + t * high)))))
  near: 1 - erf(widen(x))
  # Rounding has spoilt `near` where adding a ten-millionth of it to 1 changes nothing.
  return: cast_like(where((x > 1) & (1 + near * 1e-7 == 1), t * exp(series - 1.26551223 - z * z), near), x)
ensured_shape(x, sizes):
  wanted: constant(sizes, int32)
  # Padding lets the two be compared whatever the rank is.
  found: pad(shape(x), [[0, size(wanted)]])[:size(wanted)]
  fits: (rank(x) == size(wanted)) & reduce_all((found == wanted) | (wanted < 0))
  return: identity(x, after=[assert_that(fits, 'the tensor does not have the shape that EnsureShape states')])
truncated_quotient(x, y):
  return: (x - sign(x) * (abs(x) % abs(y))) // y
# The axes along which the shape `own` is repeated when it meets the shape `other`.
repeated_axes(own, other):
  missing: maximum(size(other) - size(own), 0)
  mine: pad(own, [[missing, 0]], CONSTANT, 1)
  theirs: pad(other, [[size(mine) - size(other), 0]], CONSTANT, 1)
  repeated: cast((mine == 1) & ((size(own) != size(other)) | reduce_any(mine != theirs)), int32)
  return: cast_like(argsort(repeated, 0, DESCENDING)[:reduce_sum(repeated)], own)
# Where an index is repeated, the last row counts.
stitched(indices, parts):
  places: concat([reshape(index, [-1]) for index in indices], 0)
  row: shape(parts[0])[rank(indices[0]):]
  rows: concat([reshape(part, concat([[-1], row], 0)) for part in parts], 0)
  chosen: where(places == range(reduce_max(places) + 1)[:, None], range(size(places)), 0)
  return: gather(rows, reduce_max(chosen, 1))
rolled(x, shift, axis):
  length: shape(x, int64)[axis]
  return: gather(x, (range(length) - cast(shift, int64)) % maximum(length, 1), axis=axis)
reversed_sequences(x, lengths, time_axis, batch_axis):
  axes: range(rank(x))
  order: argsort(where(axes == batch_axis, -2, where(axes == time_axis, -1, axes)))
  time: range(shape(x)[time_axis])
  last: cast(lengths, int32)[:, None] - 1
  return: transpose(gather(transpose(x, order), where(time <= last, last - time, time), batch_dims=1), argsort(order))

filter_gradient(x, sizes, g, strides, padding, data_format=null, dilations=null):
  filters: cast_like(zeros(sizes), x)
  total: reduce_sum(conv2d(x, filters, strides, padding, data_format, dilations) * g)
  return: gradients(total, filters)
pool_gradient(pool, x, g, window, strides, padding, data_format=null):
  images: identity(x)
  return: gradients(reduce_sum(pool(images, window, strides, padding, data_format) * g), images)

# Where each of `count` new pixels lies among `length` old ones, in float32 as in TensorFlow.
source_places(length, count, align_corners, half_pixel):
  ends: cast((count > 1) & align_corners, float32)
  scale: (cast(length, float32) - ends) / (cast(count, float32) - ends)
  return: (cast(range(count), float32) + (0.5 if half_pixel else 0)) * scale
nearest(x, axis, count, align_corners, half_pixel):
  places: source_places(shape(x)[axis], count, align_corners, half_pixel)
  return: gather(x, minimum(cast(places + 0.5 if align_corners else places, int32), shape(x)[axis] - 1), axis=axis)
interpolated(x, axis, count, align_corners, half_pixel):
  places: source_places(shape(x)[axis], count, align_corners, half_pixel) - (0.5 if half_pixel else 0)
  low: gather(cast(x, float32), maximum(cast(floor(places), int32), 0), axis=axis)
  high: gather(cast(x, float32), minimum(cast(ceil(places), int32), shape(x)[axis] - 1), axis=axis)
  return: low + (high - low) * with_rank(places - floor(places), 4 - axis)
depth_to_space(x, n):
  batch, height, width, depth: unstack(shape(x), 4)
  tiles: reshape(x, [batch, height, width, n, n, depth // (n * n)])
  return: reshape(transpose(tiles, [0, 1, 3, 2, 4, 5]), [batch, height * n, width * n, depth // (n * n)])
space_to_depth(x, n):
  batch, height, width, depth: unstack(shape(x), 4)
  tiles: reshape(x, [batch, height // n, n, width // n, n, depth])
  return: reshape(transpose(tiles, [0, 1, 3, 2, 4, 5]), [batch, height // n, width // n, depth * n * n])
space_to_batch(x, block, count, paddings):
  padded: pad(x, pad(paddings, [[1, rank(x) - count - 1], [0, 0]]))
  sizes: shape(padded)[1:count + 1] // block
  rest: shape(x)[count + 1:]
  tiles: reshape(padded, concat([shape(x)[:1], reshape(stack([sizes, block], 1), [-1]), rest], 0))
  order: concat([2 + 2 * range(count), [0], 1 + 2 * range(count), range(2 * count + 1, rank(tiles))], 0)
  return: reshape(transpose(tiles, order), concat([shape(x)[:1] * reduce_prod(block), sizes, rest], 0))
batch_to_space(x, block, count, crops):
  batch: shape(x)[:1] // reduce_prod(block)
  tiles: reshape(x, concat([block, batch, shape(x)[1:]], 0))
  pairs: reshape(stack([count + 1 + range(count), range(count)], 1), [-1])
  order: concat([[count], pairs, range(2 * count + 1, rank(tiles))], 0)
  whole: reshape(transpose(tiles, order), concat([batch, shape(x)[1:count + 1] * block, shape(x)[count + 1:]], 0))
  cut: pad(cast(crops, int32), [[1, rank(x) - count - 1], [0, 0]])
  return: slice(whole, cut[:, 0], shape(whole) - cut[:, 0] - cut[:, 1])

# Lists of tensors. The gather refuses an index that is out of range.
with_item(items, index, item):
  places: range(shape(items)[0])
  return: where(with_rank(places == gather(places, index), rank(item) + 1), item, with_rank(items, rank(item) + 1))
with_items(items, indices, rows):
  sizes: concat([shape(items)[:1], shape(rows)[1:]], 0)
  is_set: scatter_nd(indices[:, None], ones_like(indices), shape(items)[:1]) > 0
  return: where(with_rank(is_set, rank(rows)), scatter_nd(indices[:, None], rows, sizes), with_rank(items, rank(rows)))
with_length(items, length):
  more: concat([[maximum(length - shape(items)[0], 0)], shape(items)[1:]], 0)
  return: concat([items, cast_like(zeros(more), items)], 0)[:length]
shaped_like(items, filled):
  return: broadcast_to(with_rank(items, rank(filled)), concat([shape(items)[:1], shape(filled)[1:]], 0))

apply_momentum(w, velocity, rate, g, momentum, nesterov):
  moved: assign(velocity, velocity * momentum + g)
  return: assign_sub(w, rate * (g + moved * momentum if nesterov else moved))
apply_adagrad(w, total, rate, epsilon, g, accumulates):
  summed: assign_add(total, square(g)) if accumulates else identity(total)
  return: assign_sub(w, rate * g / (sqrt(summed) + epsilon))
apply_rmsprop(w, mean_square, velocity, rate, rho, momentum, epsilon, g):
  averaged: assign_add(mean_square, (square(g) - mean_square) * (1 - rho))
  return: assign_sub(w, assign(velocity, velocity * momentum + rate * g * rsqrt(averaged + epsilon)))
apply_adam(w, m, v, power_1, power_2, rate, beta_1, beta_2, epsilon, g, nesterov):
  first: assign_add(m, (g - m) * (1 - beta_1))
  second: assign_add(v, (square(g) - v) * (1 - beta_2))
  direction: first * beta_1 + g * (1 - beta_1) if nesterov else first
  return: assign_sub(w, rate * sqrt(1 - power_2) / (1 - power_1) * direction / (sqrt(second) + epsilon))
