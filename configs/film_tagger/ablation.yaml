# The first three rows are the paper's table 2. The others take the corrector apart.
base: film_tagger/paper_small
sweep:
  grid:
    seed: [0, 1, 2]
  variants:
    cross-entropy: {model.corrector: false, model.similarity_weight: 0}
    with triplet: {model.corrector: false}
    both stages: {model.corrector: true}
    global heads alone: {model.local: 0}
    no masked nodes: {model.masked: 0}
    with evidence: {model.evidence: true, model.tokens: graph}
  baseline: both stages
