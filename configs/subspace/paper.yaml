# Subspace encoding as in the paper: labels shape the free vectors, and SGD updates all in turn.
model:
  name: subspace
train:
  batch_size: 128
  epochs: 25
  optimizer: sgd
  learning_rate: 0.01
  learning_rates: {examples: 0.1, decoders: 0.1} # at 0.5, h overshoots as the decoders grow
  best_by: average_precision
