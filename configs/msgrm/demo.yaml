# A small MSGRM for the scenes of `jaxsocial prepare synthetic`.
model:
  name: msgrm
  width: 32
  query: frame
  gates: one
train:
  batch_size: 16
  steps: 300
  learning_rate: 0.01
  schedule: cosine
