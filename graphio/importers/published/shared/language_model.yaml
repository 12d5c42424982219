description: What every decoder that continues a text has. Its own file gives `hidden`, `token_table` and the sizes.
extends: causal_attention.yaml
inputs:
  input_ids: {tokenizer: tokenizer_config.json}
nodes:
  input_ids: placeholder(int32, [rows, new])
  history: placeholder(int32, [rows, earlier], zeros([shape(input_ids)[0], 0], int32))  # Null for no cache.
  positions: positions_of(input_ids)
  vocabulary: config('vocab_size')
  lm_head: token_table if is_tied else table(vocabulary, width)
  logits: scored(hidden)
  next_logits: scored(hidden[:, -1])  # Of the token after each row's last.
blocks:
  scored(x):
    return: matmul(x, lm_head, transpose_b=true)
outputs: [logits]
heads:
  "*ForCausalLM, *LMHeadModel, Model":
    task: text_generation
