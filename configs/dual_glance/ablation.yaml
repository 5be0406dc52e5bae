# The paper's nine variants. Scene needs model.scene_backbone.weights=FILE, trained on places.
base: dual_glance/pisc
model:
  second_glance: false
  scene_backbone: {name: resnet101}
train: {epochs: 30} # for one glance
sweep:
  variants:
    Union-CNN: {model.parts: [union]}
    BBox: {model.parts: [boxes]}
    Pair-CNN: {model.parts: [people]}
    Pair-CNN + BBox: {model.parts: [people, boxes]}
    Pair-CNN + BBox + Union: {model.parts: [people, boxes, union]}
    Pair-CNN + BBox + Global: {model.parts: [people, boxes, image]}
    Pair-CNN + BBox + Scene: {model.parts: [people, boxes, scene]}
    RCNN: {model.first_glance: false, model.second_glance: true, model.attention: false}
    Dual-Glance: {model.second_glance: true, train.epochs: 60}
  baseline: Dual-Glance
