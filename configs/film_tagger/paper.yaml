# The paper's two stages: 200 epochs of the tagger, then 40 of the corrector.
model:
  name: film_tagger
  standardize: false
  width: 1024
  layers: 6
  heads: 8
  hidden: 512
  features: 64
  dropout: 0
  view_dropout: 0
  similarity: triplet
  similarity_weight: 0.4
  held_out: 0
  corrector_share: 0.166667
  evidence: false
  tokens: learned
  corrector_width: 300
  corrector_layers: 6
  corrector_heads: 8
  masked: 0.3
train:
  batch_size: 64
  epochs: 240
  learning_rate: 0.001
  schedule: cosine
  warmup: 0.05
  best_by: accuracy
  checkpoint_every: 2500
