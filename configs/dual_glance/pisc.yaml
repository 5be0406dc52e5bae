# Dual-Glance as in its paper, on a dataset prepared with keep_frames=true. It needs a GPU.
model:
  name: dual_glance
  parts: [people, boxes, union]
  box_width: 256
  width: 4096
  person_backbone: {name: resnet101}
  union_backbone: {name: resnet101}
  context_backbone: {name: vgg16, dense: true}
  dropout: 0.5
data:
  mirror: true
train:
  batch_size: 32
  epochs: 60 # of photos, with one pair from each: about ten passes over the pairs for each glance
  optimizer: sgd
  momentum: 0.9
  learning_rate: 0.001
  learning_rates:
    person_backbone: 0.0001
    union_backbone: 0.0001
    scene_backbone: 0.0001
    context_backbone: 0.0001
