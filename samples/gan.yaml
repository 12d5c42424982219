# tfl train gan.yaml
# tfl run runs/gan -o fakes.npy
# The digits are by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository, under CC BY 4.0.
description: A generative adversarial network of digits, trained in two phases
blocks:
  generator(count):
    hidden: leaky_relu(dense(random_normal([count, 16]), 128))
    pixels: sigmoid(dense(hidden, 64))
    return: reshape(pixels, [-1, 8, 8, 1])
  critic(images):
    hidden: leaky_relu(dense(flatten(images), 128))
    score: dense(hidden, 1)
    return: score
nodes:
  image: placeholder(float32, [batch, 8, 8, 1])
  fake: generator(batch, scope=generator)
  real_score: critic(image / 16, scope=critic)
  fake_score: critic(fake, scope=critic)
  critic_loss: reduce_mean(softplus(-real_score) + softplus(fake_score))
  generator_loss: reduce_mean(softplus(-fake_score))
  # The losses of a GAN say little, so this watches how far the mean fake is from the mean digit.
  gap: reduce_mean(abs(reduce_mean(fake - image / 16, 0)))
  fakes: generator(16, scope=generator)
outputs: [fakes]
train:
  phases:
    - {loss: critic_loss, variables: ["critic.*"]}
    - {loss: generator_loss, variables: ["generator.*"]}
  optimizer: {name: adam, learning_rate: 1e-3, beta_1: 0.5}
  metrics: [gap]
  summaries: [fakes]
  data: {image: "digits.npz:image"}
  batch_size: 64
  epochs: 100
