# The paper's figure 3: the weight of the action loss, which is 0.3 in `full`.
base: msir/volleyball
sweep:
  grid:
    seed: [0, 1, 2]
  variants:
    full: {}
    action weight 0.1: {model.action_weight: 0.1}
    action weight 0.5: {model.action_weight: 0.5}
  baseline: full
