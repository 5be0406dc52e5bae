# What the label graph adds.
base: subspace/paper
sweep:
  grid:
    seed: [0, 1, 2]
  variants:
    label graph: {model.graph: true}
    identity: {model.graph: false}
  baseline: label graph
