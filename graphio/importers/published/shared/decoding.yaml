description: Attention for models that generate, with the nodes that tfl's generator looks for
extends: layers.yaml
blocks:
  # The three kinds of attention take and give [rows, time, heads * depth]. `bias` is added to the scores.

  # Over a whole input. `mask` is [rows, time], and true for the tokens that count.
  full_attention(q, k, v, heads, mask=null, bias=null, scale=null):
    return: mixed(heads_first(q, heads), heads_first(k, heads), heads_first(v, heads), for_all_queries(mask), bias, scale)

  # Over each row's new tokens, and its earlier ones, which lie in `cache` at the slots that `history` lists.
  causal_attention(q, k, v, heads, bias=null, scale=null):
    all: "[by_head(k, heads), by_head(v, heads)] if history == null else with_earlier(by_head(k, heads), by_head(v, heads))"
    is_token: null if history == null else pad(history >= 0, [[0, 0], [0, shape(k)[1]]], constant_values=true)
    is_past: key_offsets(shape(q)[1], shape(all[0])[1]) <= 0
    visible: is_past if history == null else is_past & for_all_queries(is_token)
    return: mixed(heads_first(q, heads), transpose(all[0], [0, 2, 1, 3]), transpose(all[1], [0, 2, 1, 3]), visible, bias, scale)
  with_earlier(k, v):
    heads, depth: "[shape(k)[2], shape(k)[3]]"
    cache: placeholder(float32, [1, slots, 2, heads * 1, depth * 1], zeros([1, 1, 2, heads, depth]), collections=[caches])
    entries: stack([k, v], 2, collections=[cache_entries])
    all: concat([gather(cache[0], maximum(history, 0)), entries], 1)
    return: all[:, :, 0], all[:, :, 1]

  # Over the encoder's results, whose keys and values are computed once. An input's rows, such as beams, share them.
  cross_attention(q, k, v, heads, mask=null, scale=null):
    keys: identity(heads_first(k, heads), collections=[encoded])
    values: identity(heads_first(v, heads), collections=[encoded])
    queries: heads_first(reshape(q, [shape(keys)[0], -1, shape(q)[2]]), heads)
    return: reshape(mixed(queries, keys, values, for_all_queries(mask), null, scale), shape(q))

  # Attention with the four projections of BART and Whisper. `kind` is 'full', 'causal' or 'cross'.
  projected_attention(kind, x, memory, heads, mask=null, has_key_bias=true):
    q_proj: linear(x, shape(x)[2])
    k_proj: linear(memory, shape(x)[2], has_key_bias)
    v_proj: linear(memory, shape(x)[2])
    context: >-
      causal_attention(q_proj, k_proj, v_proj, heads) if kind == 'causal' else
      cross_attention(q_proj, k_proj, v_proj, heads, mask) if kind == 'cross' else
      full_attention(q_proj, k_proj, v_proj, heads, mask)
    out_proj: linear(context, shape(x)[2])
    return: out_proj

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
  mixed(q, k, v, visible, bias, scale):
    scores: einsum('bhqd,bhkd->bhqk', q, k) * (rsqrt(shape(q)[3]) if scale == null else scale)
    biased: scores if bias == null else scores + bias
    weights: softmax(biased if visible == null else where(visible, biased, -1e30))
    return: reshape(einsum('bhqk,bhkd->bqhd', weights, v), [shape(q)[0], shape(q)[2], shape(v)[1] * shape(v)[3]])
nodes:
  decoder_input_ids: placeholder(int32, [rows, new])
  history: placeholder(int32, [rows, earlier], zeros([shape(decoder_input_ids)[0], 0], int32))  # Null for no cache.
outputs: [logits]
