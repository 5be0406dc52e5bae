# Dual-Glance from people's boxes alone, for a CPU. The settings were chosen on PISC's validation
# split. `relative`, `first_share` and `balance` depart from the paper.
model:
  name: dual_glance
  parts: [boxes]
  box_width: 64
  width: 32
  relative: true
  first_share: 0
  balance: 0.5
data:
  mirror: true
train:
  batch_size: 128
  epochs: 60
  learning_rate: 0.005
  schedule: cosine
  warmup: 0.05
  weight_decay: 0.05
  checkpoint_every: 2000
  log_every: 200
sweep:
  grid:
    seed: [0, 1, 2]
