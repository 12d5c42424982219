description: Matrix factorization, whose step touches 1,024 rows of each of two large tables
nodes:
  user: placeholder(int32, [1024])
  item: placeholder(int32, [1024])
  rating: placeholder(float32, [1024])
  u: embedding(user, 1000000, 64)
  v: embedding(item, 200000, 64)
  score: reduce_sum(u * v, -1)
  loss: mean_squared_error(rating, score)
outputs: [score]
train: {loss: loss, optimizer: adagrad}
