description: ResNet
extends: shared/picture_encoder.yaml
weights:
  prefix: resnet.
  unused: ["*.num_batches_tracked"]
blocks:
  # Training keeps the published statistics, which a few small batches would only spoil.
  batch_normalized(x):
    weight: variable(ones([shape(x)[-1]]))
    bias: variable(zeros([shape(x)[-1]]))
    running_mean: variable(zeros([shape(x)[-1]]), trainable=false)
    running_var: variable(ones([shape(x)[-1]]), trainable=false)
    return: batch_normalization(x, running_mean, running_var, bias, weight, 1e-5)
  unit(x, filters, size, strides=1):
    convolution: convolved(x, filters, size, strides, size // 2)
    normalization: batch_normalized(convolution)
    return: normalization
  active(x):
    return: activated(x, 'hidden_act', 'relu')
  # Its inner activation is a ReLU, whatever `hidden_act` is.
  basic(x, filters, strides):
    return: unit(relu(unit(x, filters, 3, strides, scope='0')), filters, 3, scope='1')
  bottleneck(x, filters, strides):
    early: strides if config('downsample_in_bottleneck', false) else 1
    narrow: relu(unit(x, filters // 4, 1, early, scope='0'))
    return: unit(relu(unit(narrow, filters // 4, 3, strides // early, scope='1')), filters, 1, scope='2')
  # Each layer hands the next its strides, since only a stage's first one takes any.
  residual(given, filters):
    x, strides: given
    layer: bottleneck(x, filters, strides) if layer_type == 'bottleneck' else basic(x, filters, strides)
    shortcut: unit(x, filters, 1, strides) if (shape(x)[-1] != filters) | (strides != 1) else x
    return: active(layer + shortcut), 1
  stage(given):
    x, number: given
    strides: 2 if (number > 0) | config('downsample_in_first_stage', false) else 1
    layers: repeat(residual, depths[number], [x, strides], filters=widths[number])
    return: layers[0], number + 1
  stages(x):
    stages: repeat(stage, size(depths), [x, 0])
    return: stages[0]
  stem(x):
    embedder: unit(x, config('embedding_size', 64), 7, 2)
    return: max_pool(pad(active(embedder), [[0, 0], [1, 1], [1, 1], [0, 0]], constant_values=-inf), 3, 2)
  encoded(x):
    embedder: stem(x)
    encoder: stages(embedder)
    return: encoder
  summary(x, count):
    return: linear(x, count, scope='/classifier.1')
  # The preprocessor decides the size of a picture. Its setting is a number, a height and a width, or a shortest edge.
  side(axis):
    key: "'crop_size' if preprocessing('do_center_crop', preprocessing(['crop_size', 'height'], 0) > 0) else 'size'"
    named: preprocessing([key, axis], preprocessing([key, 'shortest_edge'], 0))
    return: named if named > 0 else preprocessing(key, 224)
  preprocessing(key, default):
    return: setting('preprocessor_config.json', key, default, optional=true)
nodes:
  widths: config('hidden_sizes', [256, 512, 1024, 2048])
  depths: config('depths', [3, 4, 6, 3])
  layer_type: config('layer_type', 'bottleneck', among=['basic', 'bottleneck'])
  height: side('height')
  breadth: side('width')
  resnet: encoded(picture)
  hidden: resnet
  pooled: reduce_mean(hidden, [1, 2])
