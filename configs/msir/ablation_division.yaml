# The paper's table 2: how sub-groups are chosen.
base: msir/volleyball
sweep:
  grid:
    seed: [0, 1, 2]
  variants:
    full: {}
    by distance: {model.division: distance}
    dilated: {model.dilation: 2}
  baseline: full
