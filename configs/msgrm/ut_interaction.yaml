# MSGRM on UT-Interaction. `sweep` leaves out one sequence at a time; `train` takes data.fold=N.
model:
  name: msgrm
  width: 64
  inputs: both
  changes: true
  feature_dropout: 0.5
  links: track
  query: frame
  gates: one
  lstm_in_head: true
  dropout: 0.3
data:
  # Every clip gets the same length, which would otherwise give the label away.
  frames: 16
  short_clips: resample
  objects: 2
  mirror: true
  validation: 0 # 54 clips are too few to spare any: the last checkpoint is tested
train:
  batch_size: 16
  steps: 300
  learning_rate: 0.002
  schedule: cosine
  warmup: 0.1
  weight_decay: 0.05
sweep:
  grid:
    data.fold: all
