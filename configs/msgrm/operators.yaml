# The built-in graph operators on UT-Interaction. To compare your own with the GCN, add
#   --grid model.operator=gcn,my_ops:Mine
base: msgrm/ut_interaction
sweep:
  grid:
    model.operator: [gcn, gat, sage, gin, chebyshev, appnp, transformer, identity]
    seed: [0, 1, 2]
  baseline: model.operator=gcn
