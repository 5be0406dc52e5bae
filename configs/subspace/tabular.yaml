# Subspace encoding for tables of hundreds to thousands of rows, dense or sparse.
model:
  name: subspace
  bins: 6
  decoder: []
  keep_lengths: true
  fit_steps: 1
  label_width: 128
  gcn: [256]
  training: label_free
  refit_share: 0.67
  prototypes: 512
  unit: true
  bias: true
  noise: 0.0625
  dropout: 0.5
data:
  validation: 0 # the rate ends at 0, so the last checkpoint serves and no row is held out
train:
  batch_size: 64
  steps: 750
  schedule: cosine
  optimizers: {decoders: sgd}
  learning_rate: 0.0009
  learning_rates: {examples: 1, decoders: 0.5, graph: 0.0005}
  best_by: average_precision
