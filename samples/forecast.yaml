# tfl train forecast.yaml
# tfl predict runs/forecast weather.csv --keep date -o forecast.csv
# The weather is Seattle's, as NOAA recorded it; the data is in the public domain.
description: A forecast of the next three days' highest temperatures from the last two weeks' weather
nodes:
  past: placeholder(float32, [batch, 14, 4])
  day: placeholder(float32, [batch, 1])
  future: placeholder(float32, [batch, 3])

  scaled: standardize(past)
  memory: gru(scaled, 16)
  # The season as a point on a circle, on which December lies beside January.
  season: concat([sin(day * (2 * pi / 365.25)), cos(day * (2 * pi / 365.25))], 1)
  change: dense(concat([memory.state, season], 1), 3)
  # The first column is the temperature: the last one known, plus a change in degrees.
  forecast: past[:, -1, :1] + change * scaled.deviation[0]

  loss: mean_squared_error(future, forecast)
  mae: reduce_mean(abs(future - forecast))
  # What saying "the same as today" scores.
  naive_mae: reduce_mean(abs(future - past[:, -1, :1]))
outputs: [forecast]
train:
  loss: loss
  metrics: [mae, naive_mae]
  optimizer: {name: adam, learning_rate: 3e-3}
  data:
    past: {file: weather.csv, columns: [temp_max, temp_min, precipitation, wind], window: 14, stride: 1, fill: previous}
    day: {file: weather.csv, columns: [date], dates: [day_of_year], window: 1, offset: 13}
    future: {file: weather.csv, columns: [temp_max], window: 3, offset: 14, fill: previous}
  validation: 0.2
  epochs: 60
  early_stopping: {monitor: loss, patience: 8}
