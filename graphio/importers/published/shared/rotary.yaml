description: Rotary positions, which turn the queries and keys by angles that grow with a token's position
extends: layers.yaml
blocks:
  # [rows, time, heads, depth], with each pair of its halves turned. `turns` are from `rotations`.
  rotated(x, turns):
    first, second: split(x, 2, -1)
    return: concat([first * turns[0] - second * turns[1], second * turns[0] + first * turns[1]], -1)
  # The cosines and sines, [rows, time, 1, depth / 2]. The setting `dynamic` acts only past the model's length.
  rotations(positions, depth):
    kind: rope_kind('rope_type', rope_kind('type', 'default'))
    is_whole: rope('partial_rotary_factor', config('partial_rotary_factor', 1, among=[1]), among=[1])
    base: rope('rope_theta', config('rope_theta', usual_rope_theta))
    usual: speeds_of(base, depth)
    speeds: >-
      usual / rope('factor') if kind == 'linear' else llama3_speeds(usual) if kind == 'llama3' else
      yarn_speeds(usual, base) if kind == 'yarn' else usual
    return: turns_at(positions, speeds, yarn_gain() if kind == 'yarn' else 1)
  speeds_of(base, depth):
    return: 1 / cast(base, float32) ** (range(0, depth, 2, dtype=float32) / depth)
  turns_at(positions, speeds, gain):
    angles: cast(positions, float32)[..., None, None] * speeds
    return: cos(angles) * gain, sin(angles) * gain
  # transformers 5 renamed the section.
  rope(key, default=null, among=null):
    return: setting('config.json', ['rope_scaling', key] if has_rope_scaling else rope_parameter(key), default, among=among)
  rope_parameter(key):
    return: "['rope_parameters', key]"
  rope_kind(key, default):
    return: rope(key, default, among=['default', 'linear', 'dynamic', 'llama3', 'yarn'])
  trained_length():
    return: config('original_max_position_embeddings', rope('original_max_position_embeddings', config('max_position_embeddings')))

  # Llama 3 slows the slow turns down, keeps the fast ones, and blends those between.
  llama3_speeds(usual):
    turns: usual * trained_length() / (2 * pi)
    kept: clip_by_value((turns - rope('low_freq_factor')) / (rope('high_freq_factor') - rope('low_freq_factor')), 0, 1)
    return: usual * (kept + (1 - kept) / rope('factor'))
  # YaRN blends by a pair's number instead, and sharpens attention.
  yarn_speeds(usual, base):
    low: maximum(floor(pair_with(rope('beta_fast', 32), usual, base)), 0)
    high: minimum(ceil(pair_with(rope('beta_slow', 1), usual, base)), 2 * size(usual) - 1)
    slowed: clip_by_value((range(size(usual), dtype=float32) - low) / maximum(high - low, 0.001), 0, 1)
    is_plain: "[rope('truncate', true, among=[true]), rope('mscale_all_dim', 0, among=[0])]"
    return: usual * (1 - slowed + slowed / rope('factor'))
  # The number of the pair that makes so many whole turns over the trained length.
  pair_with(turns, usual, base):
    return: size(usual) * log(trained_length() / (2 * pi * turns)) / log(base * 1.0)
  yarn_gain():
    return: rope('attention_factor', 1 + 0.1 * log(maximum(rope('factor') * 1.0, 1)))
nodes:
  usual_rope_theta: 10000
  has_rope_scaling: setting('config.json', ['rope_scaling', 'rope_type'], setting('config.json', ['rope_scaling', 'type'], '')) != ''
