description: The inputs and heads of a text encoder. The architecture supplies `hidden`, and the block `summary`.
extends: layers.yaml
inputs:
  input_ids: {tokenizer: tokenizer_config.json, mask: attention_mask}
weights:
  unused: [pooler.*, cls.*, lm_head.*, embeddings.position_ids, embeddings.token_type_ids]
blocks:
  # One number, for a reranker or a regression. sentence-transformers notes whether it wants a sigmoid on that.
  single_score(logits):
    sigmoids: "['torch.nn.modules.activation.Sigmoid', 'torch.nn.modules.linear.Identity']"
    oldest: config('sbert_ce_default_activation_function', sigmoids[1] if problem == 'regression' else sigmoids[0], among=sigmoids)
    older: config(['sentence_transformers', 'activation_fn'], oldest, among=sigmoids)
    wanted: setting('config_sentence_transformers.json', 'activation_fn', older, optional=true, among=sigmoids)
    return: sigmoid(logits[:, 0]) if wanted == sigmoids[0] else logits[:, 0]

  mean_of(x, weights):
    return: reduce_sum(x * weights, 1) / reduce_sum(weights, 1)
  pooled_by(mode, x):
    counts: cast(attention_mask, float32)[:, :, None]
    return: >-
      x[:, 0] if mode == 'cls' else
      reduce_max(where(counts > 0, x, -inf), 1) if mode == 'max' else
      mean_of(x, counts) if mode == 'mean' else
      mean_of(x, counts) * sqrt(reduce_sum(counts, 1)) if mode == 'mean_sqrt_len_tokens' else
      mean_of(x, counts * cumsum(counts, 1)) if mode == 'weightedmean' else
      mean_of(x, counts * cast(cumsum(counts, 1) == reduce_sum(counts, 1, keepdims=true), float32))
  # Older folders have a flag for each mode, and newer ones a list.
  pooled(x):
    modes: "['cls', 'max', 'mean', 'mean_sqrt_len_tokens', 'weightedmean', 'lasttoken']"
    flags: >-
      [setting('1_Pooling/config.json', flag, false) for flag in ['pooling_mode_cls_token', 'pooling_mode_max_tokens',
      'pooling_mode_mean_tokens', 'pooling_mode_mean_sqrt_len_tokens', 'pooling_mode_weightedmean_tokens', 'pooling_mode_lasttoken']]
    flagged: "[modes[i] for i in range(6) if flags[i]] if reduce_any(flags) else ['mean']"
    return: concat([pooled_by(mode, x) for mode in reshape(setting('1_Pooling/config.json', 'pooling_mode', flagged, among=modes), [-1])], 1)
  projected(x):
    kinds: "['torch.nn.modules.activation.Tanh', 'torch.nn.modules.linear.Identity']"
    folder: setting('modules.json', ['2', 'path'], among=['2_Dense'])
    residual: setting('2_Dense/config.json', 'use_residual', false, among=[false])
    product: matmul(x, cast(load('2_Dense/model.safetensors', 'linear.weight'), float32), transpose_b=true)
    sum: product + cast(load('2_Dense/model.safetensors', 'linear.bias'), float32) if setting('2_Dense/config.json', 'bias', true) else product
    return: tanh(sum) if setting('2_Dense/config.json', 'activation_function', kinds[0], among=kinds) == kinds[0] else sum
  # Whether sentence-transformers' module at that place is one of `kinds`. Any that is not `allowed` there is refused.
  module_is(place, kinds, allowed):
    return: reduce_any(setting('modules.json', [place, 'type'], 'none', among=allowed) == kinds)
nodes:
  input_ids: placeholder(int32, [batch, length])
  attention_mask: placeholder(int32, [batch, length])
  is_decoder: config('is_decoder', false, among=[false])
heads:
  "*ForSequenceClassification":
    nodes:
      label_names: config('id2label', ['LABEL_0', 'LABEL_1'])
      problem: config('problem_type', 'single_label_classification', among=['single_label_classification', 'multi_label_classification', 'regression'])
      label_count: size(label_names)
      logits: summary(hidden, label_count)
      scores: logits if problem == 'regression' else sigmoid(logits) if problem == 'multi_label_classification' else softmax(logits)
      label: class_name(argmax(logits), names=label_names) if label_count > 1 else null
      score: reduce_max(scores, 1) if label_count > 1 else single_score(logits)
    outputs: [label, score]
  "*ForTokenClassification":
    task: entities
    inputs:
      input_ids: {pairs: false}
    nodes:
      label_names: config('id2label', ['LABEL_0', 'LABEL_1'])
      logits: linear(dropout(hidden, head_dropout), size(label_names), scope=classifier)
      tags: class_name(argmax(logits), names=label_names)
      scores: reduce_max(softmax(logits), 2)
    outputs: [tags, scores]
  "*ForQuestionAnswering":
    task: question_answering
    inputs:
      input_ids: {pairs: true, max_length: 384, overlap: 128}
    nodes:
      qa_outputs: linear(hidden, 2)
      start_logits: qa_outputs[:, :, 0]
      end_logits: qa_outputs[:, :, 1]
    outputs: [start_logits, end_logits]
  SentenceTransformer:
    inputs:
      input_ids: {pairs: false}
    nodes:
      poolers: "['sentence_transformers.models.Pooling', 'sentence_transformers.sentence_transformer.modules.pooling.Pooling']"
      denses: "['sentence_transformers.models.Dense', 'sentence_transformers.base.modules.dense.Dense']"
      normalizers: >-
        ['sentence_transformers.models.Normalize', 'sentence_transformers.base.modules.normalize.Normalize',
        'sentence_transformers.sentence_transformer.modules.normalize.Normalize']
      encoder_folder: setting('modules.json', ['0', 'path'], among=[''])
      second_module: setting('modules.json', ['1', 'type'], among=poolers)
      pooling_folder: setting('modules.json', ['1', 'path'], among=['1_Pooling'])
      fifth_module: setting('modules.json', ['4', 'type'], 'none', among=[])
      third_modules: concat([denses, normalizers], 0)
      pooling: pooled(hidden)
      vector: projected(pooling) if module_is('2', denses, third_modules) else pooling
      is_normalized: module_is('2', normalizers, third_modules) | module_is('3', normalizers, normalizers)
      whole: vector / maximum(norm(vector, axis=1, keepdims=true), 1e-12) if is_normalized else vector
      embedding: whole[:, :setting('config_sentence_transformers.json', 'truncate_dim', shape(whole)[1], optional=true)]
    outputs: [embedding]
  # A model without a head for a task gives the mean over its tokens, as sentence-transformers does.
  "Model, *BertModel, *RobertaModel, MPNetModel, *ForMaskedLM, *ForPreTraining":
    inputs:
      input_ids: {pairs: false}
    nodes:
      embedding: pooled_by('mean', hidden)
    outputs: [embedding]
