# The paper's table 4: the parts of the relation matrix.
base: msir/volleyball
sweep:
  grid:
    seed: [0, 1, 2]
  variants:
    full: {}
    no sub-groups: {model.scales: []}
    all ones: {model.relations: ones}
    geometry alone: {model.relations: geometry}
    similarity alone: {model.relations: similarity}
    neither normalised nor sparse: {model.normalize: false, model.threshold: 0, model.node_dropout: 0}
    not normalised: {model.normalize: false}
    not sparse: {model.threshold: 0, model.node_dropout: 0}
  baseline: full
