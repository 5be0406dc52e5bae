# The paper's table 3: cross-entropy alone, and with each of the three similarity losses.
base: film_tagger/paper_small
model: {corrector: false}
sweep:
  grid:
    seed: [0, 1, 2]
  variants:
    cross-entropy: {model.similarity_weight: 0}
    triplet: {model.similarity: triplet}
    SphereFace: {model.similarity: sphereface}
    ArcFace: {model.similarity: arcface}
  baseline: cross-entropy
