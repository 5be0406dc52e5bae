# MSIR as in the paper, from the frames of Collective. It needs a GPU.
model:
  name: msir
  backbone: {name: inception_v3, stages: [2, 3], bins: 5, share: 0.2}
data:
  train_on_validation: true
train:
  batch_size: 17
  epochs: 100
  learning_rate: 1.0e-5
  best_by: accuracy
