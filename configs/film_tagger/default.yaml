# A small tagger, and a corrector that begins with the graph's evidence.
model:
  name: film_tagger
train:
  batch_size: 64
  epochs: 40
  learning_rate: 0.001
  weight_decay: 0.05
  schedule: cosine
  warmup: 0.05
  best_by: accuracy
