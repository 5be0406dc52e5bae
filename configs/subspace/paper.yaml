# Subspace encoding as in the paper: labels shape the free vectors, and SGD updates all in turn.
model:
  name: subspace
train:
  batch_size: 128
  epochs: 25
  optimizer: sgd
  learning_rate: 1
  learning_rates: {examples: 1, graph: 1}
  best_by: average_precision
