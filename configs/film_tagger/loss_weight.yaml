# The paper's figure 7: accuracy and the distances within and between classes, as lambda grows.
base: film_tagger/paper_small
model: {corrector: false}
sweep:
  grid:
    seed: [0, 1, 2]
    model.similarity_weight: [0, 0.2, 0.4, 0.6, 0.8, 1]
