# tfl run conjugate_gradient.yaml
# tfl run conjugate_gradient.yaml --feed "a=[[2, 0], [0, 5]]" --feed "b=[1, 1]"
description: Solves a x = b, for a symmetric positive definite a, by conjugate gradients in a while_loop
blocks:
  times(matrix, vector):
    return: einsum('ij,j->i', matrix, vector)
  # The state is [iterations, x, residual, direction].
  unsolved(state):
    return: norm(state[2]) > tolerance * norm(b)
  improve(state):
    count, x, residual, direction: state
    image: times(a, direction)
    size: reduce_sum(square(residual))
    distance: size / reduce_sum(direction * image)
    remaining: residual - distance * image
    turned: remaining + reduce_sum(square(remaining)) / size * direction
    return: count + 1, x + distance * direction, remaining, turned
nodes:
  a: placeholder(float64, [n, n], default=[[4, 1, 0], [1, 3, -1], [0, -1, 2]])
  b: placeholder(float64, [n], default=[1, 2, 3])
  tolerance: 1e-10
  final: while_loop(unsolved, improve, [0, zeros_like(b), b, b], maximum_iterations=1000)
  iterations: final[0]
  x: final[1]
  error: norm(times(a, x) - b)
outputs: [x, iterations, error]
