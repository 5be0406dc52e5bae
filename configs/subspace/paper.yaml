# Subspace encoding as in the paper: labels shape the free vectors, and SGD updates all in turn.
model:
  name: subspace
train:
  batch_size: 128
  epochs: 25
  optimizer: sgd
  learning_rate: 0.01
  learning_rates: {examples: 0.5, decoders: 0.1}
  best_by: average_precision
