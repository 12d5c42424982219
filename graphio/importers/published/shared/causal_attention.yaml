description: Attention over the earlier tokens, with the caches that tfl's generator looks for
extends: layers.yaml
blocks:
  # Takes and gives [rows, time, heads * depth]. A row's earlier tokens lie in `cache`, at the slots that `history` lists.
  # Keys and values may have fewer heads than the queries. With a `window`, a token sees so many, itself included.
  causal_attention(q, k, v, heads, bias=null, scale=null, window=null):
    key_heads: heads * shape(k)[2] // shape(q)[2]
    all: "[by_head(k, key_heads), by_head(v, key_heads)] if history == null else with_earlier(by_head(k, key_heads), by_head(v, key_heads))"
    is_token: null if history == null else pad(history >= 0, [[0, 0], [0, shape(k)[1]]], constant_values=true)
    offsets: key_offsets(shape(q)[1], shape(all[0])[1])
    is_past: offsets <= 0 if window == null else (offsets <= 0) & (offsets > -window)
    visible: is_past[None, None] if history == null else is_past & for_all_queries(is_token)
    keys, values: "[transpose(all[0], [0, 2, 1, 3]), transpose(all[1], [0, 2, 1, 3])]"
    return: >-
      mixed(heads_first(q, heads), keys, values, visible, bias, scale, -inf) if key_heads == heads else
      mixed_in_groups(heads_first(q, heads), keys, values, visible, scale)
  with_earlier(k, v):
    heads, depth: "[shape(k)[2], shape(k)[3]]"
    cache: placeholder(float32, [1, slots, 2, heads * 1, depth * 1], zeros([1, 1, 2, heads, depth]), collections=[caches])
    entries: stack([k, v], 2, collections=[cache_entries])
    all: concat([gather(cache[0], maximum(history, 0)), entries], 1)
    return: all[:, :, 0], all[:, :, 1]

  # How many tokens come before each of the decoder's new ones.
  positions_of(ids):
    return: range(shape(ids)[1]) + (0 if history == null else reduce_sum(cast(history >= 0, int32), 1, keepdims=true))
  # [queries, keys]: how far each key lies after each query. The queries are the last of the keys.
  key_offsets(queries, keys):
    return: range(keys)[None, :] - (range(queries) + (keys - queries))[:, None]

  heads_first(x, heads):
    return: transpose(by_head(x, heads), [0, 2, 1, 3])
  for_all_queries(mask):
    return: null if mask == null else mask[:, None, None, :]
  # Kernels skip the keys whose scores are `hidden` by -inf. That needs every query to see some key.
  mixed(q, k, v, visible, bias, scale, hidden=-1e30):
    scores: einsum('bhqd,bhkd->bhqk', q, k) * (rsqrt(shape(q)[3]) if scale == null else scale)
    biased: scores if bias == null else scores + bias
    weights: softmax(biased if visible == null else where(visible, biased, hidden))
    return: reshape(einsum('bhqk,bhkd->bqhd', weights, v), [shape(q)[0], shape(q)[2], shape(v)[1] * shape(v)[3]])
  # Each head of keys and values serves a group of neighbouring heads of queries.
  mixed_in_groups(q, k, v, visible, scale):
    rows, heads, queries, depth: "[shape(q)[0], shape(q)[1], shape(q)[2], shape(q)[3]]"
    grouped: reshape(q, [rows, shape(k)[1], heads // shape(k)[1], queries, depth])
    scores: einsum('bghqd,bgkd->bghqk', grouped, k) * (rsqrt(depth) if scale == null else scale)
    weights: softmax(where(visible[:, :, None], scores, -inf))
    return: reshape(einsum('bghqk,bgkd->bqghd', weights, v), [rows, queries, heads * depth])
