# MSGRM on UT-Interaction. `sweep` leaves out one sequence at a time; `train` takes data.fold=N.
# A set has 60 clips of two people and no props, so this is the graph of people alone.
model:
  name: msgrm
  width: 64
  layers: 1
  inputs: both
  changes: true
  links: track
  lstm: false
  feature_dropout: 0.2
  dropout: 0.3
data:
  # Every clip gets the same length, which would otherwise give the label away.
  frames: 16
  short_clips: resample
  people: 2
  objects: 0
  mirror: true
  validation: 0 # 54 clips are too few to spare any: the last checkpoint is tested
train:
  batch_size: 16
  steps: 400
  learning_rate: 0.004
  schedule: cosine
  warmup: 0.1
  weight_decay: 4
sweep:
  grid:
    data.fold: all
