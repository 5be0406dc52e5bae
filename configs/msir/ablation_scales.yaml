# The paper's table 3 on Volleyball: the sizes of sub-groups.
base: msir/volleyball
sweep:
  grid:
    seed: [0, 1, 2]
  variants:
    full: {}
    no sub-groups: {model.scales: []}
    k=2: {model.scales: [2]}
    k=3: {model.scales: [3]}
    k=4: {model.scales: [4]}
    k=5: {model.scales: [5]}
    k=6: {model.scales: [6]}
  baseline: full
