# MSIR on Collective from boxes alone. Settings were chosen by cross-validation over the training
# sequences. They are few, so it trains briefly, and on no cue that tells one camera from another.
model:
  name: msir
  width: 48
  inputs: geometry
  cues: [count, neighbours, motion]
  residual: true
  pool_first: true
  pooling: mean
  train_frames: 1
  mirror_average: true
  action_weight: 1
  dropout: 0.1
  cue_dropout: 0.2
  jitter: 0.01
  sway: 0.2
  warp: 0.2
data:
  train_on_validation: true
  mirror: true
train:
  batch_size: 32
  epochs: 6
  learning_rate: 0.005
  schedule: cosine
  warmup: 0.05
  weight_decay: 0.3
  best_by: accuracy
