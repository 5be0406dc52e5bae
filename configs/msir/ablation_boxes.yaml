# All of the paper's ablations from boxes alone, on a short schedule. There are no team layers, no
# cues of neighbours and no residual, which would do the work of the branches.
model:
  name: msir
  width: 48
  inputs: geometry
  cues: [place, count, crowd, motion]
  pool_first: true
  train_frames: 1
data:
  train_on_validation: true
  mirror: true
train:
  batch_size: 32
  epochs: 10
  learning_rate: 0.005
  schedule: cosine
  warmup: 0.05
  weight_decay: 0.1
  best_by: accuracy
sweep:
  grid:
    seed: [0, 1]
  variants:
    full: {}
    by distance: {model.division: distance}
    dilated: {model.dilation: 2}
    no sub-groups: {model.scales: []}
    k=2: {model.scales: [2]}
    k=3: {model.scales: [3]}
    k=4: {model.scales: [4]}
    k=5: {model.scales: [5]}
    k=6: {model.scales: [6]}
    all ones: {model.relations: ones}
    geometry alone: {model.relations: geometry}
    similarity alone: {model.relations: similarity}
    neither normalised nor sparse: {model.normalize: false, model.threshold: 0, model.node_dropout: 0}
    not normalised: {model.normalize: false}
    not sparse: {model.threshold: 0, model.node_dropout: 0}
    action weight 0.1: {model.action_weight: 0.1}
    action weight 0.5: {model.action_weight: 0.5}
    with residual: {model.residual: true}
  baseline: full
