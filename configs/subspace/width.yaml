# The paper's figure 4: the size of h.
base: subspace/paper
sweep:
  grid:
    seed: [0, 1, 2]
    model.width: [64, 128, 256, 512, 1024, 2048]
