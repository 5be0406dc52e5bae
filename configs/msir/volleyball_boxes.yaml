# MSIR on Volleyball from boxes alone. Settings were chosen on the official validation videos,
# which data.train_on_validation=false holds out again.
model:
  name: msir
  width: 96
  inputs: geometry
  cues: [place, count, crowd, sides, neighbours, motion]
  team_layers: 1
  residual: true
  pool_first: true
  pooling: soft
  train_frames: 1
  mirror_average: true
  action_weight: 1
  dropout: 0.2
  jitter: 0.04
  sway: 0.1
  warp: 0.2
data:
  train_on_validation: true
  mirror: true
  zoom: 0.1
  shift: 0.04
train:
  batch_size: 32
  epochs: 40
  learning_rate: 0.003
  schedule: cosine
  warmup: 0.05
  weight_decay: 0.3
  best_by: accuracy
