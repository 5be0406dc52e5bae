# The paper's design at a size that a CPU trains in a minute.
base: film_tagger/paper
model:
  width: 256
  layers: 1
  hidden: 256
  corrector_width: 48
  corrector_layers: 2
  corrector_heads: 4
  corrector_share: 0.4
train: {epochs: 75, learning_rates: {corrector: 0.01}}
