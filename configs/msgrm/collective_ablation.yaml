# What each part of MSGRM adds on windows of Collective, from boxes alone. These scenes have no
# objects, so the paper's attention has nothing to weigh.
model:
  name: msgrm
  width: 32
  layers: 1
  inputs: geometry
  links: track
  lstm_in_head: true
  dropout: 0.2
data:
  train_on_validation: true
  mirror: true
train:
  batch_size: 16
  steps: 400
  learning_rate: 0.005
  schedule: cosine
  warmup: 0.05
  weight_decay: 0.3
  best_by: accuracy
sweep:
  grid:
    seed: [0, 1]
  variants:
    full: {model.scales: [1, 2, 4]}
    one scale: {model.scales: [1]}
    # As many weights as `full`, but no shorter windows: do scales help, or only their weights?
    three full windows: {model.scales: [1, 1, 1]}
    no graph: {model.graph: false}
    no LSTM: {model.lstm: false}
  baseline: full
