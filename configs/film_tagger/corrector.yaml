# Names a title from a part of its cast. A catalogue alone is enough.
base: film_tagger/default
model: {tagger: false}
data: {labels: [title]}
train: {steps: 400, learning_rate: 0.003, checkpoint_every: 100}
