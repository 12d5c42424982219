# hf download timm/resnet18.a1_in1k model.safetensors --local-dir resnet18
# tfl train pictures.yaml --restore resnet18 --restore-skip head
# tfl predict runs/pictures new_clothes -o answers.csv
# The pictures are from Fashion-MNIST, by Zalando Research, under the MIT licence.
description: A classifier for a folder of pictures, fine-tuned from the published timm/resnet18.a1_in1k
blocks:
  # The variables have the names and layouts of the published file: layer1.0.conv1.weight, and so on.
  convolved(x, filters, size, strides):
    weight: variable(transpose(he_normal([size, size, shape(x)[-1], filters]), [3, 2, 0, 1]))
    edge: "[size // 2, size // 2]"
    return: conv2d(pad(x, [[0, 0], edge, edge, [0, 0]]), transpose(weight, [2, 3, 1, 0]), strides)
  # It keeps the published statistics, which a few small batches would only spoil.
  normalized(x):
    weight: variable(ones([shape(x)[-1]]))
    bias: variable(zeros([shape(x)[-1]]))
    running_mean: variable(zeros([shape(x)[-1]]), trainable=false)
    running_var: variable(ones([shape(x)[-1]]), trainable=false)
    return: batch_normalization(x, running_mean, running_var, bias, weight, 1e-5)
  narrowed(x, filters, strides):
    return: normalized(convolved(x, filters, 1, strides, scope='0'), scope='1')
  residual(x, filters, strides):
    conv1: convolved(x, filters, 3, strides)
    bn1: normalized(conv1)
    conv2: convolved(relu(bn1), filters, 3, 1)
    bn2: normalized(conv2)
    downsample: narrowed(x, filters, strides) if strides > 1 else x
    return: relu(bn2 + downsample)
  stage(x, filters, strides):
    return: residual(residual(x, filters, strides, scope='0'), filters, 1, scope='1')
nodes:
  side: 64  # The sample's pictures are small. For photographs, --set side=224.
  image: placeholder(float32, [batch, side * 1, side * 1, 3])
  label: placeholder(int32, [batch])

  varied: random_brightness(random_shift(random_flip(image), side // 16), 0.1)
  conv1: convolved((varied / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], 64, 7, 2)
  bn1: normalized(conv1)
  layer1: stage(max_pool(pad(relu(bn1), [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2), 64, 1)
  layer2: stage(layer1, 128, 2)
  layer3: stage(layer2, 256, 2)
  layer4: stage(layer3, 512, 2)
  head: dense(reduce_mean(layer4, [1, 2]), class_count(label))

  probabilities: softmax(head)
  answer: class_name(argmax(head), label)
  confidence: reduce_max(probabilities, 1)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, head))
  accuracy: accuracy(label, head)
  confusion: confusion_matrix(label, probabilities)
outputs: [answer, confidence]
train:
  loss: loss
  metrics: [accuracy, confusion]
  freeze: [conv1, bn1, layer1, layer2, layer3]
  optimizer: {name: adam, learning_rate: 5e-4}
  data:
    image: {folder: clothes}
    label: {folder: clothes, labels: true}
  validation: 0.2
  epochs: 6
  early_stopping: {monitor: loss, patience: 2}
