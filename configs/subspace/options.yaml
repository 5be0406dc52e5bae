# What each option of subspace/tabular adds to the paper's way.
base: subspace/tabular
sweep:
  grid:
    seed: [0, 1, 2]
  variants:
    tabular: {model.graph: true}
    identity for the label graph: {model.graph: false}
    no noise: {model.noise: 0}
    no bins: {model.bins: 0}
    no prototypes: {model.prototypes: 0}
    classifiers on free vectors: {model.training: joint}
  baseline: tabular
