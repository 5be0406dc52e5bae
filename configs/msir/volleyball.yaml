# MSIR as in the paper, from the frames of Volleyball. It needs a GPU.
model:
  name: msir
  backbone: {name: inception_v3, stages: [2, 3], bins: 5, share: 0.2}
data:
  train_on_validation: true
train:
  batch_size: 6
  epochs: 150
  learning_rate: 2.0e-4
  learning_rates: {backbone: 1.0e-5}
  schedule: cosine
  floor: 0.05
  best_by: accuracy
