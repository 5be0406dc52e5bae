# MSIR on Collective from boxes alone. It has few sequences, so this trains briefly on few cues.
# docs/msir.md says how the settings came about, and how little they can be trusted.
model:
  name: msir
  width: 32
  position_width: 4
  inputs: geometry
  cues: [count, motion]
  spans: [8]
  warp: 0.5
  balance: true
  residual: true
  pool_first: true
  pooling: mean
  train_frames: 1
  mirror_average: true
  action_weight: 1
  dropout: 0.1
data:
  train_on_validation: true
  mirror: true
train:
  batch_size: 32
  epochs: 2
  learning_rate: 0.01
  schedule: cosine
  warmup: 0.05
  weight_decay: 0.3
  best_by: accuracy
