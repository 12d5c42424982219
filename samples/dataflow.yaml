# tfl run dataflow.yaml
# tfl run dataflow.yaml --feed "x=[[1, -1]]" --fetch y --fetch slope
description: A first graph, with constants, a placeholder, a gradient and a counter
nodes:
  x: placeholder(float32, [batch, 2], default=[[1, 2]])
  w: [[1, 2], [3, 4]]
  y: relu(x @ w + 1)
  total: reduce_sum(y)
  slope: gradients(total, x)
  runs: variable(0)
  count: assign_add(runs, 1)
outputs: [y, total, slope, count]
