# The paper's model and training. Prepare its dataset with recipe=paper.
model:
  name: msgrm
  width: 512
  inputs: appearance
  links: different
  tau: 0.2
  layers: 2
  scales: [1, 2, 4]
  query: sequence
  gates: class
data:
  frames: 128
train:
  batch_size: 32
  epochs: 80
  optimizer: sgd
  optimizers:
    graph: adam
  learning_rate: 0.01
  schedule: step
  decay: 0.1
  decay_every: 20
  checkpoint_every: 400
