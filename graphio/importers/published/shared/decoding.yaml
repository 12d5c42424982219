description: What encoder-decoders share, with the nodes that tfl's generator looks for
extends: causal_attention.yaml
blocks:
  # Like causal_attention, these take and give [rows, time, heads * depth]. `bias` is added to the scores.

  # Over a whole input. `mask` is [rows, time], and true for the tokens that count.
  full_attention(q, k, v, heads, mask=null, bias=null, scale=null):
    return: mixed(heads_first(q, heads), heads_first(k, heads), heads_first(v, heads), for_all_queries(mask), bias, scale)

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
nodes:
  decoder_input_ids: placeholder(int32, [rows, new])
  history: placeholder(int32, [rows, earlier], zeros([shape(decoder_input_ids)[0], 0], int32))  # Null for no cache.
outputs: [logits]
